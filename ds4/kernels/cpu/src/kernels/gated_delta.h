#pragma once

#include "pool.h"
#include "tensor.h"

namespace ds4 {

// See Ops.gated_delta in ops.py. The convolution is flat, and the key size a multiple of 16.
struct DeltaInputs {
  Tensor projected, history, state, convolution, a_log, dt_bias, norm;
  float eps;
};

struct DeltaOutputs {
  Tensor output, history, state;
};

void gated_delta(Pool& pool, const DeltaInputs& in, const DeltaOutputs& out);

}  // namespace ds4
