// Puts a kernel into MLX's lazy graph.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <span>

#include "mlx/array.h"
#include "../kernels/pool.h"
#include "../kernels/tensor.h"

namespace ds4 {

namespace mx = mlx::core;
namespace nb = nanobind;

using Tensors = std::span<const Tensor>;
// Runs on MLX's stream thread, long after Python has moved on: it must own all that it uses.
using Kernel = std::function<void(Tensors inputs, Tensors outputs)>;

// Inputs have at most four axes, with any strides. Outputs are dense.
std::vector<mx::array> launch(Kernel kernel, std::vector<mx::array> inputs,
                              std::vector<mx::Shape> shapes, const std::vector<mx::Dtype>& dtypes);
mx::array launch(Kernel kernel, std::vector<mx::array> inputs, mx::Shape shape, mx::Dtype dtype);

// One output for each input but the last, of its shape and type. Where nothing else needs an
// input, its output is the same memory; otherwise the kernel must copy.
std::vector<mx::array> launch_update(Kernel kernel, std::vector<mx::array> inputs);

// Raises ValueError in Python. Kernels trust their shapes, so every call is checked first.
void require(bool condition, const char* message);

// Requires a type that the kernels read.
Type type_of(const mx::array& array);

// Python's handle on a pool. Unlike a bound class, it lets several builds share a process.
using Threads = nb::capsule;

inline std::shared_ptr<Pool> pool_of(const Threads& threads) {
  return *static_cast<std::shared_ptr<Pool>*>(threads.data());
}

void bind_layers(nb::module_& module);

}  // namespace ds4
