#include "layers.h"

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace ds4 {
namespace {

// One row for the calling thread, with space for a whole vector at its end.
float* row_buffer(int width) {
  thread_local Scratch scratch;
  return scratch.get(width + kLanes);
}

template <class Body>
void in_parts(int rows, Body body) {
  for (int first = 0; first < rows; first += kMostInputs) {
    body(first, std::min(kMostInputs, rows - first));
  }
}

// Inputs for `matrix`, each filled by fill(row, values). They last until the next call.
template <class Fill>
Inputs gather(Pool& pool, const Matrix& matrix, Type precision, int rows, Fill fill) {
  thread_local Scratch scratch;
  Inputs inputs(matrix, precision, rows, scratch);
  pool.run_light(rows, [&](int row) {
    float* values = row_buffer(matrix.width);
    fill(row, values);
    inputs.set(row, values);
  });
  return inputs;
}

Inputs gather(Pool& pool, const Matrix& matrix, Type precision, const Tensor& x, int first,
              int rows) {
  return gather(pool, matrix, precision, rows,
                [&](int row, float* values) { x.read(x.row(first + row), values); });
}

DS4_INLINE Floats activate(Activation activation, Floats x) {
  if (activation == Activation::silu) return silu(x);
  return activation == Activation::gelu ? gelu(x) : gelu_tanh(x);
}

void feed_forward_part(Pool& pool, const FeedForward& weights, const Inputs& inputs, Type precision,
                       void* out, Type out_type) {
  thread_local Scratch scratch;
  size_t hidden = weights.up.outputs;
  float* ups = scratch.get(2 * inputs.rows * hidden + kLanes);
  float* gates = weights.gate ? ups + inputs.rows * hidden : ups;
  if (weights.gate) {
    multiply(pool, inputs, {{*weights.gate, gates}, {weights.up, ups}});
  } else {
    multiply(pool, inputs, {{weights.up, ups}});
  }
  Inputs active = gather(pool, weights.down, precision, inputs.rows, [&](int row, float* values) {
    for (size_t i = 0, at = row * hidden; i < hidden; i += kLanes, at += kLanes) {
      Floats y = activate(weights.activation, load<Floats>(gates + at));
      store(values + i, weights.gate ? y * load<Floats>(ups + at) : y);
    }
  });
  multiply(pool, active, {{weights.down, out, out_type}});
}

}  // namespace

void Norm::apply(const float* from, float* to) const {
  Floats squares = {};
  int i = 0, count = width();
  for (; i + kLanes <= count; i += kLanes) {
    Floats x = load<Floats>(from + i);
    squares = fma(x, x, squares);
  }
  float total = sum_of(squares);
  for (; i < count; i++) total += from[i] * from[i];
  float factor = 1 / std::sqrt(total / count + eps);
  for (i = 0; i < count; i++) to[i] = from[i] * factor * weight[i];
}

void Rotation::turns_at(int position, float* turns) const {
  size_t pairs = frequencies.size();
  for (size_t i = 0; i < pairs; i++) {
    sincosf(position * scale * frequencies[i], turns + i, turns + pairs + i);
  }
}

void Rotation::apply(const float* turns, float* head) const {
  int pairs = frequencies.size();
  auto turn = [&](int i, float& a, float& b) {
    float sin = turns[i], cos = turns[pairs + i], old_a = a;
    a = old_a * cos - b * sin;
    b = old_a * sin + b * cos;
  };
  if (interleaved) {
    for (int i = 0; i < pairs; i++) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; i++) turn(i, head[i], head[pairs + i]);
  }
}

void linear(Pool& pool, const Matrix& matrix, const Tensor& x, const Tensor& out) {
  in_parts(x.rows(), [&](int first, int rows) {
    Inputs inputs = gather(pool, matrix, out.type, x, first, rows);
    multiply(pool, inputs, {{matrix, out.row(first), out.type}});
  });
}

void embed(Pool& pool, const Matrix& matrix, const Tensor& tokens, const Tensor& out) {
  pool.run_light(out.rows(), [&](int row) {
    int width = tokens.width();
    int64_t token = load<int32_t>(tokens.row(row / width) + row % width * tokens.strides[3]);
    if (token < 0) token += matrix.outputs;
    float* values = row_buffer(matrix.width);
    if (token >= 0 && token < matrix.outputs) {
      matrix.read_row(token, values);
    } else {
      // It is too late to raise, and reading would leave the table.
      std::fill_n(values, matrix.width, NAN);
    }
    out.write(out.row(row), values);
  });
}

void rms_norm(Pool& pool, const Norm& norm, const Tensor& x, const Tensor& out) {
  pool.run_light(x.rows(), [&](int row) {
    float* values = row_buffer(x.width());
    x.read(x.row(row), values);
    norm.apply(values, values);
    out.write(out.row(row), values);
  });
}

void feed_forward(Pool& pool, const FeedForward& weights, const Tensor& x, const Tensor& out) {
  in_parts(x.rows(), [&](int first, int rows) {
    Inputs inputs = gather(pool, weights.up, out.type, x, first, rows);
    feed_forward_part(pool, weights, inputs, out.type, out.row(first), out.type);
  });
}

void layer_norm(Pool& pool, const LayerNorm& norm, const Tensor& x, const Tensor& out) {
  pool.run_light(x.rows(), [&](int row) {
    int width = x.width();
    float* values = row_buffer(width);
    x.read(x.row(row), values);
    store(values + width, Floats{});
    Floats sums = {};
    for (int i = 0; i < width; i += kLanes) sums += load<Floats>(values + i);
    float mean = sum_of(sums) / width;
    for (int i = 0; i < width; i++) values[i] -= mean;
    norm.scaling.apply(values, values);
    for (int i = 0; i < width; i++) values[i] += norm.bias[i];
    out.write(out.row(row), values);
  });
}

void rope(Pool& pool, const Rotation& rotation, const Tensor& x, Positions positions,
          const Tensor& out) {
  int tokens = x.shape[2];
  pool.run_light(x.shape[0] * tokens, [&](int index) {
    int row = index / tokens, token = index % tokens;
    float* values = row_buffer(x.width() + rotation.width());
    float* turns = values + x.width();
    rotation.turns_at(positions.at(row, token), turns);
    for (int head = 0; head < x.shape[1]; head++) {
      x.read(x.at(row, head, token), values);
      rotation.apply(turns, values);
      out.write(out.at(row, head, token), values);
    }
  });
}

void block_start(Pool& pool, const Block& block, const Tensor& x, Positions positions,
                 const Tensor& queries, const Tensor& keys, const Tensor& values) {
  thread_local Scratch scratch;
  int tokens = x.shape[2];
  in_parts(x.rows(), [&](int first, int rows) {
    Inputs inputs = gather(pool, block.query, queries.type, rows, [&](int row, float* normed) {
      x.read(x.row(first + row), normed);
      block.attention_norm.apply(normed, normed);
    });
    float* q = scratch.get(rows * (block.query.outputs + block.key.outputs + block.value.outputs));
    float* k = q + rows * block.query.outputs;
    float* v = k + rows * block.key.outputs;
    multiply(pool, inputs, {{block.query, q}, {block.key, k}, {block.value, v}});
    pool.run_light(rows, [&](int index) {
      int row = (first + index) / tokens, token = (first + index) % tokens;
      float* turns = row_buffer(block.rotation.width());
      block.rotation.turns_at(positions.at(row, token), turns);
      auto write_heads = [&](float* all, const Tensor& out, auto finish) {
        for (int h = 0; h < out.shape[1]; h++) {
          float* head = all + (index * out.shape[1] + h) * block.head_size;
          finish(head);
          out.write(out.at(row, h, token), head);
        }
      };
      auto rotate = [&](const std::optional<Norm>& norm, float* head) {
        if (norm) norm->apply(head, head);
        block.rotation.apply(turns, head);
      };
      write_heads(q, queries, [&](float* head) { rotate(block.query_norm, head); });
      write_heads(k, keys, [&](float* head) { rotate(block.key_norm, head); });
      write_heads(v, values, [](float*) {});
    });
  });
}

void block_end(Pool& pool, const Block& block, const Tensor& x, const Tensor& attended,
               const Tensor& out) {
  thread_local Scratch scratch;
  int tokens = x.shape[2], width = x.width();
  in_parts(x.rows(), [&](int first, int rows) {
    float* residuals = scratch.get(2 * rows * width);
    float* updates = residuals + rows * width;
    Inputs heads = gather(pool, block.output, out.type, rows, [&](int index, float* values) {
      int row = (first + index) / tokens, token = (first + index) % tokens;
      for (int h = 0; h < attended.shape[1]; h++) {
        attended.read(attended.at(row, h, token), values + h * attended.width());
      }
    });
    multiply(pool, heads, {{block.output, residuals}});
    const FeedForward& weights = block.feed_forward;
    Inputs normed = gather(pool, weights.up, out.type, rows, [&](int row, float* values) {
      float* residual = residuals + row * width;
      x.read(x.row(first + row), values);
      for (int i = 0; i < width; i++) residual[i] += values[i];
      block.feed_forward_norm.apply(residual, values);
    });
    feed_forward_part(pool, weights, normed, out.type, updates, Type::float32);
    pool.run_light(rows, [&](int row) {
      float* residual = residuals + row * width;
      for (int i = 0; i < width; i++) residual[i] += updates[row * width + i];
      out.write(out.row(first + row), residual);
    });
  });
}

}  // namespace ds4
