#include "attention_page.h"

#include <cmath>

#include "panel.h"

namespace ds4 {
namespace {

struct Page {
  const char* first;
  ptrdiff_t stride;
  Type type;

  Page(const Tensor& buffer, int head, int start, int count, Scratch& memory)
      : first(buffer.at(0, head, start)), stride(buffer.strides[2]), type(buffer.type) {
    if (buffer.has_dense_rows() && stride > 0) return;
    float* copy = memory.get(count * buffer.width());
    for (int i = 0; i < count; i++) buffer.read(first + i * stride, copy + i * buffer.width());
    first = reinterpret_cast<char*>(copy);
    stride = buffer.width() * sizeof(float);
    type = Type::float32;
  }
};

void hide(float* scores, const Tensor& mask, int row, int start, int count) {
  const char* visible = mask.row(row) + start * mask.strides[3];
  if (mask.strides[3] == 1 && !std::memchr(visible, false, count)) return;
  for (int i = 0; i < count; i++) {
    if (!visible[i * mask.strides[3]]) scores[i] = -INFINITY;
  }
}

// Turns the scores in [from, to) into weights, and the rest of the `count` into zeros.
void soften(float* scores, int from, int to, int count, float* partial) {
  int padded = round_up(count, kLanes);
  from = std::clamp(from, 0, count);
  to = std::clamp(to, from, count);
  std::fill(scores, scores + from, -INFINITY);
  std::fill(scores + to, scores + padded, -INFINITY);
  // A finite floor keeps a page with no visible key at zero mass, rather than NaN.
  Floats peaks = splat(-3e38f), masses = {};
  for (int i = 0; i < padded; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
  float peak = max_of(peaks);
  for (int i = 0; i < padded; i += kLanes) {
    Floats weights = exp_negative(load<Floats>(scores + i) - peak);
    masses += weights;
    store(scores + i, weights);
  }
  partial[kPeak] = peak;
  partial[kMass] = sum_of(masses);
}

template <Type T, int Queries, int Vectors>
void weigh_tile(const float* weights, const char* values, ptrdiff_t stride, int count, float* out,
                int out_stride, const char* upcoming) {
  Floats sums[Queries][Vectors] = {};
  for (int key = 0; key < count; key++, values += stride, upcoming += stride) {
    for (int i = 0; i < Vectors * kLanes * size_of(T); i += 64) __builtin_prefetch(upcoming + i);
    Floats value[Vectors];
    DS4_UNROLL for (int v = 0; v < Vectors; v++) {
      value[v] = load_floats<T>(values + v * kLanes * size_of(T));
    }
    DS4_UNROLL for (int q = 0; q < Queries; q++) {
      Floats weight = splat(weights[q * kPage + key]);
      DS4_UNROLL for (int v = 0; v < Vectors; v++) sums[q][v] = fma(weight, value[v], sums[q][v]);
    }
  }
  DS4_UNROLL for (int q = 0; q < Queries; q++) {
    DS4_UNROLL for (int v = 0; v < Vectors; v++) {
      store(out + q * out_stride + v * kLanes, sums[q][v]);
    }
  }
}

template <Type T>
void weigh(const float* weights, int queries, const Page& values, int count, int size, float* out,
           const char* upcoming) {
  constexpr int kVectors = kLanes / 4;
  in_tiles<6>(queries, [&](int first, auto tile) {
    auto from = [&](int i, auto kernel) {
      kernel(weights + first * kPage, values.first + i * size_of(T), values.stride, count,
             out + first * (kSum + size) + kSum + i, kSum + size, upcoming + i * size_of(T));
    };
    int i = 0;
    for (; i + kVectors * kLanes <= size; i += kVectors * kLanes) {
      from(i, weigh_tile<T, tile, kVectors>);
    }
    for (; i < size; i += kLanes) from(i, weigh_tile<T, tile, 1>);
  });
}

}  // namespace

void attend_page(const Task& task, const float* queries, int page, float* partials) {
  thread_local struct {
    Scratch keys, values, panel, scores;
  } memory;
  const Segment& segment = *task.segment;
  int size = segment.keys.width(), value_size = segment.values.width();
  int start = (task.first_page() + page) * kPage;
  int count = std::min(kPage, task.end_of_keys() - start);
  Page keys(segment.keys, task.key_head, start, count, memory.keys);
  Page values(segment.values, task.key_head, start, count, memory.values);
  int row_bytes = size * size_of(keys.type);
  Column* panel = memory.panel.get<Column>(columns_for(row_bytes));
  float* scores = memory.scores.get(task.queries() * kPage);
  for (int i = 0; i < count; i += kPanel) {
    Lookahead ahead{values.first + i * values.stride};
    ahead =
        transpose(keys.first + i * keys.stride, keys.stride, row_bytes, count - i, panel, ahead);
    multiply_floats(panel, keys.type, size, queries, size, task.queries(), scores + i, kPage,
                    ahead);
  }
  for (int q = 0; q < task.queries(); q++) {
    if (segment.mask) hide(scores + q * kPage, *segment.mask, task.row(q), start, count);
    soften(scores + q * kPage, task.first_key(q) - start, task.end_key(q) - start, count,
           partials + q * (kSum + value_size));
  }
  const char* next_keys = keys.first + kPage * keys.stride;
  with_type(values.type, [&](auto type) {
    weigh<type>(scores, task.queries(), values, count, value_size, partials, next_keys);
  });
}

}  // namespace ds4
