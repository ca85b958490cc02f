// A panel is kPanel rows of a matrix, transposed so that each row has a vector lane to itself.
// An output is then summed in one lane, in one order, however many inputs are multiplied at once:
// that is why batching never changes a result. Panels are made on the fly, in the CPU's cache.
#pragma once

#include "floats.h"

namespace ds4 {

constexpr int kPanel = 2 * kLanes;
// How many inputs the registers can hold sums for.
constexpr int kTile = kLanes / 2;

// The same 32-bit word of every row.
struct Column {
  Words half[2];
};

constexpr int columns_for(int row_bytes) { return round_up(row_bytes, 16) / 4; }

// Memory that is needed next. Transposing a panel fetches half as much as it reads, and so does
// multiplying by it: an even flow keeps the bus busy, where bursts would stall.
struct Lookahead {
  static constexpr int kIntoSecondLevel = 2;

  const char* next;

  DS4_INLINE void fetch(int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(next + i, 0, kIntoSecondLevel);
    next += bytes;
  }
};

// Fills columns_for(row_bytes) columns. Of the `rows` that exist from `first` on, it takes up to
// kPanel; missing ones are zero. Returns what is left to fetch.
Lookahead transpose(const char* first, size_t stride, int row_bytes, int rows, Column* columns,
                    Lookahead ahead);

// out[r * out_stride + n] is the dot product of x's row r with the panel's row n.
void multiply_floats(const Column* panel, Type type, int width, const float* x, int x_stride,
                     int rows, float* out, int out_stride, Lookahead ahead);

}  // namespace ds4
