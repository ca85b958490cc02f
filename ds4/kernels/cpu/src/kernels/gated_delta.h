#pragma once

#include <span>

#include "pool.h"
#include "tensor.h"

namespace ds4 {

// See Ops.gated_delta in ops.py. The key size is a multiple of 16.
struct DeltaInputs {
  Tensor q, k, v, decay, beta, state;
};

void gated_delta(Pool& pool, const DeltaInputs& in, std::span<const int> stops, const Tensor& out,
                 std::span<const Tensor> states);

}  // namespace ds4
