// Keys are cut into pages at fixed positions. A query takes a softmax over each page, and the
// pages are merged in order. So its result is the same in prefill, in decode and in any batch,
// and whether one thread or several read its pages.
#include "attention.h"

#include <algorithm>
#include <cmath>

#include "attention_page.h"

namespace ds4 {
namespace {

// The queries that share one pass over the keys.
constexpr int kMostQueries = 96;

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
