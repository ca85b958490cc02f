#pragma once

#include <algorithm>

#include "attention.h"
#include "simd.h"

namespace ds4 {

constexpr int kPage = 128;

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
  int own_key(int query) const { return position + query / heads; }
  int first_key(int query) const { return std::max(0, own_key(query) + 1 - segment->window); }
  int end_key(int query) const {
    return std::min(segment->length, own_key(query) + 1 + segment->ahead);
  }
  int end_of_keys() const { return end_key(queries() - 1); }
  int first_page() const { return first_key(0) / kPage; }
  int pages() const { return ceil_div(end_of_keys(), kPage) - first_page(); }
};

// Each query's softmax over one of the task's pages. Queries are float32, and already scaled.
void attend_page(const Task& task, const float* queries, int page, float* partials);

}  // namespace ds4
