#include "panel.h"

#include <algorithm>

namespace ds4 {
namespace {

Lookahead transpose_whole(const char* first, size_t stride, int row_bytes, Column* columns,
                          Lookahead ahead) {
  for (int half = 0; half < 2; half++) {
    const char* from = first + half * kLanes * stride;
    Column* to = columns;
    for (const char* end = from + row_bytes; from < end; from += 16, to += 4) {
      ahead.fetch(sizeof(Column));
      Floats a = load_quads(from, 4 * stride), b = load_quads(from + stride, 4 * stride);
      Floats c = load_quads(from + 2 * stride, 4 * stride);
      Floats d = load_quads(from + 3 * stride, 4 * stride);
      Floats ab_low = zip_low(a, b), cd_low = zip_low(c, d);
      Floats ab_high = zip_high(a, b), cd_high = zip_high(c, d);
      to[0].half[half] = Words(join_low(ab_low, cd_low));
      to[1].half[half] = Words(join_high(ab_low, cd_low));
      to[2].half[half] = Words(join_low(ab_high, cd_high));
      to[3].half[half] = Words(join_high(ab_high, cd_high));
    }
  }
  return ahead;
}

template <Type T, int Rows>
void multiply_tile(const Column* panel, int width, const float* x, int x_stride, float* out,
                   int out_stride, Lookahead ahead) {
  constexpr int kPerWord = 4 / size_of(T);
  Floats sums[Rows][2] = {};
  for (const float* end = x + width; x < end; x += kPerWord, panel++) {
    ahead.fetch(sizeof(Column) / 2);
    DS4_UNROLL for (int i = 0; i < kPerWord; i++) {
      Floats left = float_in<T>(panel->half[0], i), right = float_in<T>(panel->half[1], i);
      DS4_UNROLL for (int r = 0; r < Rows; r++) {
        Floats input = splat(x[r * ptrdiff_t(x_stride) + i]);
        sums[r][0] = fma(left, input, sums[r][0]);
        sums[r][1] = fma(right, input, sums[r][1]);
      }
    }
  }
  DS4_UNROLL for (int r = 0; r < Rows; r++) {
    store(out + r * out_stride, sums[r][0]);
    store(out + r * out_stride + kLanes, sums[r][1]);
  }
}

}  // namespace

Lookahead transpose(const char* first, size_t stride, int row_bytes, int rows, Column* columns,
                    Lookahead ahead) {
  size_t padded = round_up(row_bytes, 16);
  // Rows are read 16 bytes at a time, which may run into later rows but not past the last.
  if (rows >= kPanel && (rows - kPanel) * stride >= padded - row_bytes) {
    return transpose_whole(first, stride, row_bytes, columns, ahead);
  }
  thread_local Scratch scratch;
  char* copy = scratch.get<char>(kPanel * padded);
  std::memset(copy, 0, kPanel * padded);
  for (int r = 0; r < std::min(rows, kPanel); r++) {
    std::memcpy(copy + r * padded, first + r * stride, row_bytes);
  }
  return transpose_whole(copy, padded, row_bytes, columns, ahead);
}

void multiply_floats(const Column* panel, Type type, int width, const float* x, int x_stride,
                     int rows, float* out, int out_stride, Lookahead ahead) {
  with_type(type, [&](auto constant) {
    constexpr Type T = constant;
    in_tiles<kTile>(rows, [&](int first, auto tile) {
      multiply_tile<T, tile>(panel, width, x + first * x_stride, x_stride, out + first * out_stride,
                             out_stride, ahead);
    });
  });
}

}  // namespace ds4
