#pragma once

#include <vector>

#include "pool.h"
#include "tensor.h"

namespace ds4 {

// See Draw in reference_sampling.py, which defines the token that each draw gives.
struct Draw {
  uint64_t key;
  float temperature;
  int64_t top_k;
  float top_p, min_p;
};

void sample(Pool& pool, const Tensor& logits, const std::vector<Draw>& draws, uint32_t* tokens);

}  // namespace ds4
