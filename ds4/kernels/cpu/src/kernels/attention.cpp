// Keys are cut into pages at fixed positions. A query takes a softmax over each page, and the
// pages are merged in order. So its result is the same in prefill, in decode and in any batch,
// and whether one thread or several read its pages.
#include "attention.h"

#include <algorithm>
#include <cmath>

#include "panel.h"

namespace ds4 {
namespace {

constexpr int kPage = 128;
// The queries that share one pass over the keys.
constexpr int kMostQueries = 96;

// A softmax in progress is laid out as these, then the weighted sum of the values.
constexpr int kPeak = 0, kMass = 1, kSum = 16;

// Some rows of a segment, in all the heads that share one key head.
struct Task {
  const Segment* segment;
  int key_head, heads;
  int first_row, rows;  // among all rows
  int position;         // of the first row

  int queries() const { return rows * heads; }
  int head(int query) const { return key_head * heads + query % heads; }
  int row(int query) const { return first_row + query / heads; }
  int end_key(int query) const { return position + query / heads + 1; }
  int first_key(int query) const { return std::max(0, end_key(query) - segment->window); }
  int first_page() const { return first_key(0) / kPage; }
  int pages() const { return ceil_div(position + rows, kPage) - first_page(); }
};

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

// Each query's softmax over one page.
void attend_page(const Task& task, const float* queries, int page, float* partials) {
  thread_local struct {
    Scratch keys, values, panel, scores;
  } memory;
  const Segment& segment = *task.segment;
  int size = segment.keys.width(), value_size = segment.values.width();
  int start = (task.first_page() + page) * kPage;
  int count = std::min(kPage, task.position + task.rows - start);
  Page keys(segment.keys, task.key_head, start, count, memory.keys);
  Page values(segment.values, task.key_head, start, count, memory.values);
  int row_bytes = size * size_of(keys.type);
  Column* panel = memory.panel.get<Column>(columns_for(row_bytes));
  float* scores = memory.scores.get(task.queries() * kPage);
  for (int i = 0; i < count; i += kPanel) {
    Lookahead ahead{values.first + i * values.stride};
    ahead = transpose(keys.first + i * keys.stride, keys.stride, row_bytes, count - i, panel, ahead);
    multiply_floats(panel, keys.type, size, queries, size, task.queries(), scores + i, kPage,
                    ahead);
  }
  for (int q = 0; q < task.queries(); q++) {
    soften(scores + q * kPage, task.first_key(q) - start, task.end_key(q) - start, count,
           partials + q * (kSum + value_size));
  }
  const char* next_keys = keys.first + kPage * keys.stride;
  with_type(values.type, [&](auto type) {
    weigh<type>(scores, task.queries(), values, count, value_size, partials, next_keys);
  });
}

void merge(float* total, const float* part, int size) {
  if (part[kMass] == 0) return;
  float gap = part[kPeak] - total[kPeak], fade = std::exp(-std::abs(gap));
  float keep = gap > 0 ? fade : 1, add = gap > 0 ? 1 : fade;
  total[kPeak] = std::max(total[kPeak], part[kPeak]);
  total[kMass] = total[kMass] * keep + part[kMass] * add;
  for (int i = kSum; i < kSum + size; i++) total[i] = total[i] * keep + part[i] * add;
}

const float* read_queries(const Task& task, const Tensor& queries, float scale) {
  thread_local Scratch scratch;
  int size = queries.width();
  float* scaled = scratch.get(task.queries() * size);
  for (int q = 0; q < task.queries(); q++) {
    queries.read(queries.at(0, task.head(q), task.row(q)), scaled + q * size);
  }
  for (int i = 0, end = task.queries() * size; i < end; i++) scaled[i] *= scale;
  return scaled;
}

// Merges what partials_of(page) returns, and writes the task's results.
template <class Partials>
void finish(const Task& task, const float* sinks, const Tensor& out, Partials partials_of) {
  thread_local Scratch scratch;
  int size = out.width(), stride = kSum + size;
  float* totals = scratch.get(task.queries() * stride);
  std::fill_n(totals, task.queries() * stride, 0.0f);
  for (int q = 0; q < task.queries(); q++) {
    totals[q * stride + kPeak] = sinks ? sinks[task.head(q)] : -INFINITY;
    totals[q * stride + kMass] = sinks ? 1 : 0;
  }
  for (int page = 0; page < task.pages(); page++) {
    const float* partials = partials_of(page);
    for (int q = 0; q < task.queries(); q++) {
      merge(totals + q * stride, partials + q * stride, size);
    }
  }
  for (int q = 0; q < task.queries(); q++) {
    float* total = totals + q * stride;
    float share = 1 / total[kMass];
    for (int i = kSum; i < stride; i++) total[i] *= share;
    out.write(out.at(0, task.head(q), task.row(q)), total + kSum);
  }
}

std::vector<Task> plan(const std::vector<Segment>& segments, int all_heads) {
  std::vector<Task> tasks;
  int first_row = 0;
  for (const Segment& segment : segments) {
    int key_heads = segment.keys.shape[1], heads = all_heads / key_heads;
    int step = std::max(1, kMostQueries / heads);
    for (int key_head = 0; key_head < key_heads; key_head++) {
      for (int row = 0; row < segment.rows; row += step) {
        tasks.push_back({&segment, key_head, heads, first_row + row,
                         std::min(step, segment.rows - row), segment.length - segment.rows + row});
      }
    }
    first_row += segment.rows;
  }
  return tasks;
}

}  // namespace

void attend(Pool& pool, const Tensor& queries, const std::vector<Segment>& segments, float scale,
            const Tensor* sinks, const Tensor& out) {
  std::vector<float> sink_values(sinks ? sinks->width() : 0);
  if (sinks) sinks->read(sinks->data, sink_values.data());
  const float* head_sinks = sinks ? sink_values.data() : nullptr;

  std::vector<Task> tasks = plan(segments, queries.shape[1]);
  int count = tasks.size(), pages = 0;
  size_t page_floats = 0;
  for (const Task& task : tasks) {
    pages = std::max(pages, task.pages());
    page_floats = std::max<size_t>(page_floats, task.queries() * (kSum + out.width()));
  }
  // Few tasks would leave threads idle, so they share pages, if the partial results stay small.
  constexpr size_t kMostSharedFloats = 1 << 20;
  if (count >= 4 * pool.threads() || count * page_floats * pages > kMostSharedFloats) {
    return pool.run(count, [&](int t) {
      thread_local Scratch scratch;
      float* partials = scratch.get(page_floats);
      const float* scaled = read_queries(tasks[t], queries, scale);
      finish(tasks[t], head_sinks, out, [&](int page) {
        attend_page(tasks[t], scaled, page, partials);
        return partials;
      });
    });
  }
  thread_local Scratch shared;
  float* partials = shared.get(count * page_floats * pages);
  pool.run(count * pages, [&](int index) {
    const Task& task = tasks[index / pages];
    if (index % pages >= task.pages()) return;
    attend_page(task, read_queries(task, queries, scale), index % pages,
                partials + index * page_floats);
  });
  pool.run_light(count, [&](int t) {
    finish(tasks[t], head_sinks, out,
           [&](int page) { return partials + (t * pages + page) * page_floats; });
  });
}

}  // namespace ds4
