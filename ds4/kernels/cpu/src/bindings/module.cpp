// The Python module, and the ops that have no weights.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "../kernels/attention.h"
#include "../kernels/gated_delta.h"
#include "mlx/ops.h"
#include "primitive.h"
#include "../kernels/sampling.h"

namespace ds4 {
namespace {

// A packed batch has its rows on the first axis.
Tensor as_one_sequence(Tensor tensor) {
  if (tensor.shape[0] > 1) {
    std::swap(tensor.shape[0], tensor.shape[2]);
    std::swap(tensor.strides[0], tensor.strides[2]);
  }
  return tensor;
}

mx::array launch_attend(const Threads& threads, const mx::array& queries, nb::sequence sources,
                        float scale, std::optional<mx::array> sinks,
                        std::optional<mx::array> mask) {
  type_of(queries);
  require(queries.ndim() == 4 && (queries.shape(0) == 1 || queries.shape(2) == 1),
          "queries must be one sequence, or packed");
  std::vector<mx::array> inputs{queries};
  std::vector<Segment> segments;
  int rows = 0;
  for (nb::handle source : sources) {
    auto keys = nb::cast<mx::array>(source.attr("keys"));
    auto values = nb::cast<mx::array>(source.attr("values"));
    Segment segment{nb::cast<int>(source.attr("rows")), nb::cast<int>(source.attr("length"))};
    segment.window = nb::cast<std::optional<int>>(source.attr("window")).value_or(segment.length);
    inputs.insert(inputs.end(), {keys, values});
    for (auto& buffer : {keys, values}) {
      type_of(buffer);
      require(buffer.ndim() == 4 && buffer.shape(0) == 1 && buffer.shape(1) == keys.shape(1) &&
                  buffer.size() > 0 && buffer.shape(2) >= segment.length &&
                  buffer.shape(3) % 16 == 0,
              "a cache buffer does not fit its segment");
    }
    require(keys.shape(3) == queries.shape(3) && queries.shape(1) % keys.shape(1) == 0 &&
                values.shape(3) == inputs[2].shape(3),
            "a cache buffer does not fit the queries");
    require(segment.rows > 0 && segment.rows <= segment.length && segment.window > 0,
            "a segment's rows must see at least their own keys");
    segments.push_back(segment);
    rows += segment.rows;
  }
  require(rows > 0 && rows == queries.shape(0) * queries.shape(2), "segments must cover the rows");
  mx::Shape shape = queries.shape();
  shape.back() = inputs[2].shape(3);
  mx::Dtype dtype = mx::promote_types(queries.dtype(), inputs[1].dtype());
  dtype = mx::promote_types(dtype, inputs[2].dtype());
  if (mask) {
    require(segments.size() == 1 && mask->dtype() == mx::bool_ &&
                mask->shape() == mx::Shape{rows, segments[0].length},
            "a mask does not fit its segment");
    inputs.push_back(*mask);
  }
  if (sinks) {
    type_of(*sinks);
    require(sinks->shape() == mx::Shape{queries.shape(1)}, "expected one sink for each head");
    inputs.push_back(*sinks);
  }
  auto kernel = [pool = pool_of(threads), segments, scale, has_sinks = bool(sinks),
                 has_mask = bool(mask)](Tensors in, Tensors out) mutable {
    if (has_mask) segments[0].mask = &in[3];
    for (size_t i = 0; i < segments.size(); i++) {
      segments[i].keys = in[1 + 2 * i];
      segments[i].values = in[2 + 2 * i];
    }
    attend(*pool, as_one_sequence(in[0]), segments, scale, has_sinks ? &in.back() : nullptr,
           as_one_sequence(out[0]));
  };
  return launch(std::move(kernel), std::move(inputs), shape, dtype);
}

// From [rows, heads, size] to [1, heads, rows, size], starting at row `first`.
Tensor by_head(Tensor tensor, int first = 0) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  tensor.data += first * tensor.strides[2];
  return tensor;
}

// A row sees `behind` keys before its own and `ahead` after it, within its sequence.
mx::array launch_attend_whole(const Threads& threads, const mx::array& queries,
                              const mx::array& keys, const mx::array& values,
                              std::vector<int> lengths, float scale, int behind, int ahead) {
  for (auto& input : {queries, keys, values}) type_of(input);
  require(queries.ndim() == 3 && keys.ndim() == 3 && keys.size() > 0 &&
              values.shape() == keys.shape() && keys.shape(0) == queries.shape(0) &&
              keys.shape(2) == queries.shape(2) && keys.shape(2) % 16 == 0 &&
              queries.shape(1) % keys.shape(1) == 0,
          "keys and values do not fit the queries");
  require(std::reduce(lengths.begin(), lengths.end(), int64_t{0}) == queries.shape(0) &&
              std::ranges::min(lengths) > 0 && behind >= 0 && ahead >= 0,
          "sequences must cover the rows, and each row see its own key");
  auto kernel = [=, pool = pool_of(threads)](Tensors in, Tensors out) {
    std::vector<Segment> segments;
    int first = 0;
    for (int length : lengths) {
      segments.push_back({length, length, std::min(behind, length) + 1, by_head(in[1], first),
                          by_head(in[2], first), nullptr, std::min(ahead, length)});
      first += length;
    }
    attend(*pool, by_head(in[0]), segments, scale, nullptr, by_head(out[0]));
  };
  mx::Dtype dtype = mx::promote_types(queries.dtype(), keys.dtype());
  return launch(kernel, {queries, keys, values}, queries.shape(),
                mx::promote_types(dtype, values.dtype()));
}

void launch_write_rows(const mx::array& rows, std::vector<mx::array*> buffers,
                       std::vector<int> starts, std::vector<int> counts) {
  type_of(rows);
  require(rows.ndim() == 4 && (rows.shape(0) == 1 || rows.shape(2) == 1),
          "rows must be one sequence, or packed");
  require(!buffers.empty() && starts.size() == buffers.size() && counts.size() == buffers.size() &&
              std::reduce(counts.begin(), counts.end()) == rows.shape(0) * rows.shape(2),
          "the buffers must take all the rows");
  std::vector<mx::array> inputs;
  for (size_t i = 0; i < buffers.size(); i++) {
    require(buffers[i] && buffers[i]->ndim() == 4, "a cache buffer has four axes");
    const mx::array& buffer = inputs.emplace_back(*buffers[i]);
    type_of(buffer);
    require(buffer.shape() == mx::Shape{1, rows.shape(1), buffer.shape(2), rows.shape(3)} &&
                starts[i] >= 0 && counts[i] >= 0 && counts[i] <= buffer.shape(2) - starts[i],
            "rows do not fit their cache buffer");
  }
  inputs.push_back(rows);
  auto kernel = [starts, counts](Tensors in, Tensors out) {
    Tensor all = as_one_sequence(in.back());
    for (size_t i = 0, first = 0; i < out.size(); first += counts[i++]) {
      if (in[i].data != out[i].data) copy_rows(in[i], 0, out[i], 0, in[i].shape[2]);
      copy_rows(all, first, out[i], starts[i], counts[i]);
    }
  };
  std::vector<mx::array> outputs = launch_update(std::move(kernel), std::move(inputs));
  for (size_t i = 0; i < buffers.size(); i++) buffers[i]->overwrite_descriptor(outputs[i]);
}

// `inputs` are those of DeltaInputs, in order. Returns the output, the history and the state.
std::vector<mx::array> launch_gated_delta(const Threads& threads, std::vector<mx::array> inputs,
                                          float eps) {
  require(inputs.size() == 7 && inputs[0].ndim() == 3 && inputs[1].ndim() == 3 &&
              inputs[2].ndim() == 4 && inputs[2].size() > 0,
          "the gated-delta layer takes seven inputs, of which the first have 3, 3 and 4 axes");
  for (auto& input : inputs) type_of(input);
  mx::Shape projected = inputs[0].shape(), history = inputs[1].shape(), state = inputs[2].shape();
  int sequences = state[0], heads = state[1], values = heads * state[2], channels = history[2];
  int key_heads = (channels - values) / (2 * state[3]);
  require(key_heads > 0 && heads % key_heads == 0 && state[3] % 16 == 0 &&
              channels == 2 * key_heads * state[3] + values && history[0] == sequences &&
              projected == mx::Shape{sequences, projected[1], channels + values + 2 * heads} &&
              inputs[3].shape() == mx::Shape{channels, history[1] + 1, 1} &&
              inputs[4].shape() == mx::Shape{heads} && inputs[5].shape() == mx::Shape{heads} &&
              inputs[6].shape() == mx::Shape{state[2]},
          "the inputs of the gated-delta layer do not fit each other");
  inputs[3] = mx::flatten(inputs[3]);
  mx::Dtype dtype = inputs[0].dtype();
  auto kernel = [pool = pool_of(threads), eps](Tensors in, Tensors out) {
    gated_delta(*pool, {in[0], in[1], in[2], in[3], in[4], in[5], in[6], eps},
                {out[0], out[1], out[2]});
  };
  return launch(kernel, std::move(inputs), {{sequences, projected[1], values}, history, state},
                {dtype, dtype, mx::float32});
}

mx::array launch_sample(const Threads& threads, const mx::array& logits, nb::sequence sources) {
  type_of(logits);
  std::vector<Draw> draws;
  for (nb::handle source : sources) {
    auto number = [&](const char* name) { return nb::cast<float>(source.attr(name)); };
    // As a float, since Python's integers have no bound and any large top_k keeps every token.
    int64_t top_k = std::min(number("top_k"), 1e18f);
    draws.push_back({nb::cast<uint64_t>(source.attr("key")), number("temperature"), top_k,
                     number("top_p"), number("min_p")});
  }
  require(logits.ndim() == 2 && logits.shape(0) == int(draws.size()) && logits.shape(1) > 0,
          "expected one draw for each row of logits");
  auto kernel = [pool = pool_of(threads), draws](Tensors in, Tensors out) {
    sample(*pool, in[0], draws, reinterpret_cast<uint32_t*>(out[0].data));
  };
  return launch(kernel, {logits}, mx::Shape{logits.shape(0)}, mx::uint32);
}

Threads start_threads(int count) {
  require(count > 0, "expected at least one thread");
  return Threads(new std::shared_ptr(std::make_shared<Pool>(count)),
                 [](void* pool) noexcept { delete static_cast<std::shared_ptr<Pool>*>(pool); });
}

void bind_all(nb::module_& module) {
  module.def("start_threads", start_threads);
  module.def("attend", launch_attend, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
  module.def("attend_whole", launch_attend_whole);
  module.def("write_rows", launch_write_rows);
  module.def("gated_delta", launch_gated_delta);
  module.def("sample", launch_sample);
  bind_layers(module);
}

}  // namespace
}  // namespace ds4

NB_MODULE(ds4_cpu_kernels, module) { ds4::bind_all(module); }
