#include <algorithm>
#include <bit>

#include "matmul.h"
#include "simd.h"

namespace ds4 {
namespace {

// Compared as integers, so that NaN wins and reaches the output.
float largest_magnitude(const float* values, int count) {
  Ints largest = {};
  for (int i = 0; i < count; i += kLanes) {
    Ints magnitude = load<Ints>(values + i) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  int32_t result = 0;
  for (int lane = 0; lane < kLanes; lane++) result = std::max(result, largest[lane]);
  return std::bit_cast<float>(result);
}

// Masking a word of weights yields its codes in pairs that lie half a word apart.
__m128i pair_order(int bits) {
  return bits == 4 ? _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)
                   : _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
}

}  // namespace

Inputs::Inputs(const Matrix& format, Type precision, int rows, Scratch& memory)
    : rows(rows),
      width(format.width),
      bits(format.bits),
      group(format.group),
      integer(format.bits && precision != Type::float32),
      bfloat16(!format.bits && format.type == Type::bfloat16 && precision == Type::bfloat16 &&
               width % 2 == 0 && multiplies_bfloat16()) {
  // The integer form and its sums take less memory than the floats would.
  floats = memory.get(size_t(rows) * width);
  codes = reinterpret_cast<int16_t*>(floats);
  steps = floats + size_t(rows) * width / 2;
  group_sums = steps + rows;
}

void Inputs::set(int row, const float* values) const {
  if (bfloat16) {
    char* to = reinterpret_cast<char*>(codes + size_t(row) * width);
    from_float32(values, width, Type::bfloat16, to);
    return;
  }
  if (!integer) {
    std::copy_n(values, width, floats + size_t(row) * width);
    return;
  }
  float largest = std::max(largest_magnitude(values, width), 1e-30f);
  steps[row] = largest / 32767;
  float per_step = 32767 / largest;
  __m128i order = pair_order(bits);
  int16_t* to = codes + size_t(row) * width;
  float* sums = group_sums + row * (width / group);
  for (int start = 0; start < width; start += group) {
    Floats sum = {};
    for (int i = start; i < start + group; i += kLanes) {
      Ints rounded = nearest(load<Floats>(values + i) * per_step);
      sum += to_floats(rounded);
      Halves narrow = truncate(Words(rounded));
      for (int part = 0; part < kLanes / 8; part++) {
        __m128i eight = load<__m128i>(reinterpret_cast<const char*>(&narrow) + 16 * part);
        store(to + i + 8 * part, _mm_shuffle_epi8(eight, order));
      }
    }
    *sums++ = sum_of(sum);
  }
}

}  // namespace ds4
