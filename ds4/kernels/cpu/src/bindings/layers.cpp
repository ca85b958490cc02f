// Each function here takes a layer's weights once, and returns the callable that Ops describes.
#include <nanobind/stl/vector.h>

#include "mlx/ops.h"
#include "weights.h"

namespace ds4 {
namespace {

template <class Layer>
struct Bound {
  Bound(const Threads& threads, nb::handle source, Layer (Weights::*read)(nb::handle))
      : pool(pool_of(threads)), layer((weights.*read)(source)) {}

  std::shared_ptr<Pool> pool;
  Weights weights;
  Layer layer;
};

template <class Layer>
auto bind(const Threads& threads, nb::handle source, Layer (Weights::*read)(nb::handle)) {
  return std::make_shared<const Bound<Layer>>(threads, source, read);
}

// A layer that maps each row of `width` features to one of `outputs`.
template <class Layer, class Run>
nb::object row_by_row(std::shared_ptr<const Bound<Layer>> bound, int width, int outputs, Run run) {
  return nb::cpp_function([=](const mx::array& x) {
    require(x.ndim() > 0 && x.shape(-1) == width, "an input does not fit its layer");
    auto kernel = [=](Tensors in, Tensors out) { run(*bound->pool, bound->layer, in[0], out[0]); };
    mx::Shape shape = x.shape();
    shape.back() = outputs;
    mx::Dtype dtype = bound->weights.result_type(x);
    if (x.ndim() <= 4) return launch(kernel, {x}, shape, dtype);
    mx::array rows = mx::flatten(x, 0, -2);
    return mx::reshape(launch(kernel, {rows}, {rows.shape(0), outputs}, dtype), shape);
  });
}

// An int is returned. An array joins the inputs, where `positions` finds it.
int take_offset(nb::handle offset, int batch, std::vector<mx::array>& inputs) {
  if (nb::isinstance<nb::int_>(offset)) return nb::cast<int>(offset);
  mx::array starts = nb::cast<mx::array>(offset);
  require(starts.ndim() <= 1 && (starts.size() == 1 || starts.size() == size_t(batch)),
          "expected one offset, or one for each row");
  inputs.push_back(mx::astype(starts, mx::int32));
  return 0;
}

Positions positions(int start, Tensors in) { return {start, in.size() > 1 ? &in[1] : nullptr}; }

nb::object make_linear(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::matrix);
  return row_by_row(bound, bound->layer.width, bound->layer.outputs, linear);
}

nb::object make_rms_norm(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::norm);
  return row_by_row(bound, bound->layer.width(), bound->layer.width(), rms_norm);
}

nb::object make_feed_forward(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::feed_forward);
  return row_by_row(bound, bound->layer.up.width, bound->layer.down.outputs, feed_forward);
}

nb::object make_layer_norm(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::layer_norm);
  int width = bound->layer.scaling.width();
  return row_by_row(bound, width, width, layer_norm);
}

nb::object make_embedding(const Threads& threads, nb::handle source) {
  return nb::cpp_function([bound = bind(threads, source, &Weights::matrix)](mx::array tokens) {
    require(mx::issubdtype(tokens.dtype(), mx::integer) && tokens.ndim() <= 3,
            "tokens must be integers, with at most three axes");
    if (tokens.itemsize() != 4) tokens = mx::astype(tokens, mx::int32);
    mx::Shape shape = tokens.shape();
    shape.push_back(bound->layer.width);
    return launch(
        [=](Tensors in, Tensors out) { embed(*bound->pool, bound->layer, in[0], out[0]); },
        {tokens}, shape, bound->weights.dtype());
  });
}

nb::object make_rope(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::rotation);
  return nb::cpp_function([=](const mx::array& x, nb::handle offset) {
    require(x.ndim() >= 3 && x.shape(-1) >= bound->layer.width(), "an input does not fit its RoPE");
    mx::array heads = x.ndim() == 3 ? mx::expand_dims(x, 1) : mx::flatten(x, 1, -3);
    std::vector<mx::array> inputs{heads};
    int start = take_offset(offset, x.shape(0), inputs);
    auto kernel = [=](Tensors in, Tensors out) {
      rope(*bound->pool, bound->layer, in[0], positions(start, in), out[0]);
    };
    mx::Dtype dtype = bound->weights.result_type(x);
    return mx::reshape(launch(kernel, std::move(inputs), heads.shape(), dtype), x.shape());
  });
}

void require_hidden(const mx::array& x, const Block& block) {
  require(x.ndim() == 3 && x.shape(2) == block.query.width, "an input does not fit its block");
}

mx::Shape heads_shape(const mx::array& x, const Block& block, int features) {
  return {x.shape(0), features / block.head_size, x.shape(1), block.head_size};
}

nb::object make_block_start(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::block);
  return nb::cpp_function([=](const mx::array& x, nb::handle offset) {
    const Block& block = bound->layer;
    require_hidden(x, block);
    std::vector<mx::array> inputs{x};
    int start = take_offset(offset, x.shape(0), inputs);
    auto kernel = [=](Tensors in, Tensors out) {
      block_start(*bound->pool, bound->layer, in[0], positions(start, in), out[0], out[1], out[2]);
    };
    mx::Dtype dtype = bound->weights.result_type(x);
    return launch(
        kernel, std::move(inputs),
        {heads_shape(x, block, block.query.outputs), heads_shape(x, block, block.key.outputs),
         heads_shape(x, block, block.value.outputs)},
        {dtype, dtype, dtype});
  });
}

nb::object make_block_end(const Threads& threads, nb::handle source) {
  auto bound = bind(threads, source, &Weights::block);
  return nb::cpp_function([=](const mx::array& x, const mx::array& attended) {
    const Block& block = bound->layer;
    require_hidden(x, block);
    require(block.output.width % block.head_size == 0 &&
                attended.shape() == heads_shape(x, block, block.output.width),
            "attention does not fit its block");
    auto kernel = [=](Tensors in, Tensors out) {
      block_end(*bound->pool, bound->layer, in[0], in[1], out[0]);
    };
    const Weights& weights = bound->weights;
    mx::Dtype dtype = mx::promote_types(weights.result_type(x), weights.result_type(attended));
    return launch(kernel, {x, attended}, x.shape(), dtype);
  });
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("linear", make_linear);
  module.def("embedding", make_embedding);
  module.def("rms_norm", make_rms_norm);
  module.def("rope", make_rope);
  module.def("feed_forward", make_feed_forward);
  module.def("layer_norm", make_layer_norm);
  module.def("block_start", make_block_start);
  module.def("block_end", make_block_end);
}

}  // namespace ds4
