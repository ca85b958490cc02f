#pragma once

#include <vector>

#include "pool.h"
#include "tensor.h"

namespace ds4 {

// See Segment in segment.py.
struct Segment {
  int rows, length;
  int window;  // `length` where there is none
  Tensor keys, values;
  const Tensor* mask;  // may be null; [rows, length] of bool, which hides more keys
  int ahead;           // how many later keys a row sees; 0 is causal
};

// Queries and out are [1, heads, all rows, size]. Sizes are multiples of 16. Sinks may be null.
void attend(Pool& pool, const Tensor& queries, const std::vector<Segment>& segments, float scale,
            const Tensor* sinks, const Tensor& out);

}  // namespace ds4
