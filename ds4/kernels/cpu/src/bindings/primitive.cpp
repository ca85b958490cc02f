#include "primitive.h"

#include <algorithm>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace ds4 {
namespace {

Tensor view(const mx::array& array) {
  // Kernels read tokens, offsets and masks as bytes, and ignore their type.
  Type type = array.dtype() == mx::bfloat16  ? Type::bfloat16
              : array.dtype() == mx::float16 ? Type::float16
                                             : Type::float32;
  Tensor tensor{const_cast<char*>(array.data<char>()), type, {1, 1, 1, 1}, {}};
  for (int axis = 0, skipped = 4 - array.ndim(); axis + skipped < 4; axis++) {
    tensor.shape[skipped + axis] = array.shape()[axis];
    tensor.strides[skipped + axis] = array.strides()[axis] * array.itemsize();
  }
  return tensor;
}

class Launch : public mx::Primitive {
 public:
  explicit Launch(Kernel kernel)
      : Primitive(mx::default_stream(mx::Device::cpu)), kernel_(std::move(kernel)) {}

  const char* name() const override { return "Ds4Kernel"; }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    allocate(inputs, outputs);
    if (std::ranges::all_of(outputs, [](auto& output) { return output.size() == 0; })) return;
    std::vector<Tensor> views;
    views.reserve(inputs.size() + outputs.size());
    for (auto& input : inputs) views.push_back(view(input));
    for (auto& output : outputs) views.push_back(view(output));
    mx::cpu::get_command_encoder(stream()).dispatch(
        [kernel = kernel_, views = std::move(views), count = inputs.size()] {
          kernel(Tensors(views).first(count), Tensors(views).subspan(count));
        });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("A CPU kernel was scheduled on the GPU.");
  }

 protected:
  virtual void allocate(const std::vector<mx::array>&, std::vector<mx::array>& outputs) {
    for (auto& output : outputs) output.set_data(mx::allocator::malloc(output.nbytes()));
  }

 private:
  Kernel kernel_;
};

class Update : public Launch {
 public:
  using Launch::Launch;

 protected:
  void allocate(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    // Each output has its own list of the inputs, which makes them look shared. MLX drops those
    // lists after this call anyway, unless it throws.
    auto set_other_lists = [&](const std::vector<mx::array>& list) {
      for (auto& output : outputs) {
        if (&output.inputs() != &inputs) output.inputs() = list;
      }
    };
    set_other_lists({});
    try {
      for (size_t i = 0; i < outputs.size(); i++) {
        if (inputs[i].is_donatable() && inputs[i].flags().row_contiguous) {
          outputs[i].copy_shared_buffer(inputs[i]);
        } else {
          outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
        }
      }
    } catch (...) {
      set_other_lists(inputs);
      throw;
    }
  }
};

void require_four_axes(const std::vector<mx::array>& inputs) {
  for (auto& input : inputs) require(input.ndim() <= 4, "an input has more than four axes");
}

}  // namespace

std::vector<mx::array> launch(Kernel kernel, std::vector<mx::array> inputs,
                              std::vector<mx::Shape> shapes, const std::vector<mx::Dtype>& dtypes) {
  require_four_axes(inputs);
  auto primitive = std::make_shared<Launch>(std::move(kernel));
  return mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
}

mx::array launch(Kernel kernel, std::vector<mx::array> inputs, mx::Shape shape, mx::Dtype dtype) {
  require_four_axes(inputs);
  auto primitive = std::make_shared<Launch>(std::move(kernel));
  return mx::array(std::move(shape), dtype, std::move(primitive), std::move(inputs));
}

std::vector<mx::array> launch_update(Kernel kernel, std::vector<mx::array> inputs) {
  require_four_axes(inputs);
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (auto& input : std::span(inputs).first(inputs.size() - 1)) {
    shapes.push_back(input.shape());
    dtypes.push_back(input.dtype());
  }
  auto primitive = std::make_shared<Update>(std::move(kernel));
  return mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string("CPU kernels: ") + message);
}

Type type_of(const mx::array& array) {
  if (array.dtype() == mx::bfloat16) return Type::bfloat16;
  if (array.dtype() == mx::float16) return Type::float16;
  require(array.dtype() == mx::float32, "expected bfloat16, float16 or float32");
  return Type::float32;
}

}  // namespace ds4
