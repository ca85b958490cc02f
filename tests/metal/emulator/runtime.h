// What the two halves of the runtime share. It is built without system headers.
#pragma once
#include "interface.h"

extern "C" {
void* calloc(size_t count, size_t size);
void free(void* memory);
void* mmap(void* address, size_t size, int protection, int flags, int file, long offset);
int snprintf(char* text, size_t size, const char* format, ...);
int vsnprintf(char* text, size_t size, const char* format, __builtin_va_list arguments);
}

namespace emu {

// Address space that costs nothing until it is touched.
inline char* reserve(size_t size) {
  constexpr int kReadWrite = 0x3, kPrivateAnonymousNoReserve = 0x4022;
  return static_cast<char*>(mmap(nullptr, size, kReadWrite, kPrivateAnonymousNoReserve, -1, 0));
}

// Who made an access, and after how many barriers on that memory.
struct Moment {
  uint group;  // from 1; 0 is never
  uint group_barriers;
  uint simd_barriers;
  short thread, simd;  // kSeveral, for reads that were not ordered among themselves
};
constexpr short kSeveral = -1;

Moment now(int memory);
const size_t* buffer_addresses();
void forget_threadgroup_memory();

}  // namespace emu
