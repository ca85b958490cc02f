#include "primitive.h"

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace ds4 {
namespace {

Tensor view(const mx::array& array) {
  // Integers pass as float32, which is as wide.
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
    size_t bytes = 0;
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      bytes += output.nbytes();
    }
    if (bytes == 0) return;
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

 private:
  Kernel kernel_;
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
