// Reads the dataclasses of layers.py. Matrices point into the model's own buffers.
#pragma once

#include "../kernels/layers.h"
#include "primitive.h"

namespace ds4 {

class Weights {
 public:
  Matrix matrix(nb::handle source);
  Norm norm(nb::handle source);
  Rotation rotation(nb::handle source);
  FeedForward feed_forward(nb::handle source);
  LayerNorm layer_norm(nb::handle source);
  Block block(nb::handle source);

  // What MLX's own ops would give for this input and every weight read so far.
  mx::Dtype result_type(const mx::array& x) const;
  mx::Dtype dtype() const { return *dtype_; }

 private:
  const char* hold(const mx::array& array);
  Type promote(const mx::array& array);

  std::vector<mx::array> held_;
  std::optional<mx::Dtype> dtype_;
};

}  // namespace ds4
