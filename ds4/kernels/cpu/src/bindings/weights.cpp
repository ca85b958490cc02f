#include "weights.h"

#include "mlx/ops.h"

namespace ds4 {
namespace {

mx::array array_at(nb::handle source, const char* name) {
  return nb::cast<mx::array>(source.attr(name));
}

mx::array dense(mx::array array) {
  array.eval();
  if (array.flags().row_contiguous) return array;
  array = mx::contiguous(array);
  array.eval();
  return array;
}

std::vector<float> floats_of(const mx::array& array) {
  mx::array floats = dense(mx::astype(array, mx::float32));
  return {floats.data<float>(), floats.data<float>() + floats.size()};
}

bool share_inputs(const Matrix& a, const Matrix& b) {
  return a.width == b.width && a.bits == b.bits && a.group == b.group &&
         (a.bits || a.type == b.type);
}

}  // namespace

const char* Weights::hold(const mx::array& array) {
  return held_.emplace_back(dense(array)).data<char>();
}

Type Weights::promote(const mx::array& array) {
  dtype_ = dtype_ ? mx::promote_types(*dtype_, array.dtype()) : array.dtype();
  return type_of(array);
}

mx::Dtype Weights::result_type(const mx::array& x) const {
  type_of(x);
  return dtype_ ? mx::promote_types(*dtype_, x.dtype()) : x.dtype();
}

Matrix Weights::matrix(nb::handle source) {
  mx::array weight = array_at(source, "weight");
  require(weight.ndim() == 2 && weight.size() > 0, "a weight is not a matrix");
  Matrix matrix{.weight = hold(weight), .outputs = weight.shape(0), .width = weight.shape(1)};
  if (nb::object packing = source.attr("quantization"); packing.is_none()) {
    matrix.type = promote(weight);
    require(matrix.row_bytes() % 4 == 0, "16-bit weights need an even width");
  } else {
    mx::array scales = array_at(packing, "scales"), biases = array_at(packing, "biases");
    matrix.bits = nb::cast<int>(packing.attr("bits"));
    matrix.group = nb::cast<int>(packing.attr("group_size"));
    require(matrix.bits == 4 || matrix.bits == 8, "weights must have 4 or 8 bits");
    require(matrix.group == 32 || matrix.group == 64 || matrix.group == 128,
            "groups must be of 32, 64 or 128");
    matrix.width *= 32 / matrix.bits;
    require(weight.dtype() == mx::uint32 && matrix.width % matrix.group == 0 &&
                scales.shape() == mx::Shape{matrix.outputs, matrix.groups()} &&
                biases.shape() == scales.shape() && biases.dtype() == scales.dtype(),
            "scales and biases do not fit their weights");
    matrix.type = promote(scales);
    matrix.scales = hold(scales);
    matrix.biases = hold(biases);
  }
  if (!source.attr("bias").is_none()) {
    mx::array bias = array_at(source, "bias");
    require(bias.shape() == mx::Shape{matrix.outputs}, "a bias does not fit its weights");
    promote(bias);
    matrix.bias = reinterpret_cast<const float*>(hold(mx::astype(bias, mx::float32)));
  }
  return matrix;
}

Norm Weights::norm(nb::handle source) {
  mx::array weight = array_at(source, "weight");
  promote(weight);
  return {floats_of(weight), nb::cast<float>(source.attr("eps"))};
}

Rotation Weights::rotation(nb::handle source) {
  std::vector<float> frequencies = floats_of(array_at(source, "periods"));
  for (float& value : frequencies) value = 1 / value;
  return {frequencies, nb::cast<bool>(source.attr("interleaved")),
          nb::cast<float>(source.attr("scale"))};
}

FeedForward Weights::feed_forward(nb::handle source) {
  auto uses = [&](const char* name) { return source.attr("activation").equal(nb::str(name)); };
  FeedForward f{{}, matrix(source.attr("up")), matrix(source.attr("down"))};
  if (!source.attr("gate").is_none()) f.gate = matrix(source.attr("gate"));
  f.activation = uses("silu") ? Activation::silu
                 : uses("gelu") ? Activation::gelu
                                : Activation::gelu_tanh;
  Matrix gate = f.gate.value_or(f.up);
  require(share_inputs(gate, f.up) && gate.outputs == f.down.width && f.up.outputs == f.down.width,
          "the matrices of a feed-forward layer differ in shape or format");
  return f;
}

LayerNorm Weights::layer_norm(nb::handle source) {
  mx::array bias = array_at(source, "bias");
  promote(bias);
  LayerNorm result{norm(source), floats_of(bias)};
  require(int(bias.size()) == result.scaling.width(), "a bias does not fit its norm");
  return result;
}

Block Weights::block(nb::handle source) {
  int size = nb::cast<int>(source.attr("head_size"));
  auto head_norm = [&](nb::object given) -> std::optional<Norm> {
    if (given.is_none()) return {};
    Norm result = norm(given);
    require(result.width() == size, "a norm does not fit its heads");
    return result;
  };
  Block b{norm(source.attr("attention_norm")),
          matrix(source.attr("query")),
          matrix(source.attr("key")),
          matrix(source.attr("value")),
          size,
          head_norm(source.attr("query_norm")),
          head_norm(source.attr("key_norm")),
          rotation(source.attr("rotation")),
          matrix(source.attr("output")),
          norm(source.attr("feed_forward_norm")),
          feed_forward(source.attr("feed_forward"))};
  require(share_inputs(b.query, b.key) && share_inputs(b.query, b.value),
          "queries, keys and values differ in format");
  for (int outputs : {b.query.outputs, b.key.outputs, b.value.outputs}) {
    require(size > 0 && outputs % size == 0 && b.rotation.width() <= size, "heads do not fit");
  }
  for (int width : {b.attention_norm.width(), b.output.outputs, b.feed_forward_norm.width(),
                    b.feed_forward.up.width, b.feed_forward.down.outputs}) {
    require(width == b.query.width, "the parts of a block differ in width");
  }
  return b;
}

}  // namespace ds4
