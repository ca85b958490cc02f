// What a compiled kernel and the runtime know of each other.
#pragma once

typedef unsigned char uchar;
typedef unsigned int uint;
typedef unsigned long size_t;

namespace emu {

constexpr uint kLanes = 32;
constexpr int kDevice = 1, kThreadgroup = 2;  // as bits of mem_flags

typedef uint Triple __attribute__((ext_vector_type(3)));

struct Place {
  Triple thread_position_in_grid;
  Triple thread_position_in_threadgroup;
  Triple threadgroup_position_in_grid;
  Triple threads_per_threadgroup;
  uint thread_index_in_simdgroup;
  uint simdgroup_index_in_threadgroup;
};

// What the lanes of a SIMD group brought to one call.
struct Offers {
  uint present;  // a bit a lane
  uchar values[kLanes][16];
};

}  // namespace emu

// A site is a line times 1024 plus a column.
extern "C" {
const emu::Offers* emu_exchange(const void* value, int size, int site);
void emu_barrier(bool whole_group, int memories, int site);
size_t emu_threadgroup_variable(int id, const char* name, size_t size);
uint emu_lane();
void emu_fail(int line, const char* format, ...);
}
