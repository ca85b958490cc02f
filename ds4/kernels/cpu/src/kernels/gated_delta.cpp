#include "gated_delta.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "simd.h"

namespace ds4 {
namespace {

// Moves one row of a head's state towards recalling `value` for `key`; returns what it gives
// `query`.
float update_row(float* state, int size, const float* query, const float* key, float value,
                 float decay, float beta) {
  Floats recalled = {}, answer = {};
  for (int i = 0; i < size; i += kLanes) {
    recalled = fma(load<Floats>(state + i) * decay, load<Floats>(key + i), recalled);
  }
  Floats delta = splat((value - sum_of(recalled)) * beta);
  for (int i = 0; i < size; i += kLanes) {
    Floats updated = fma(load<Floats>(key + i), delta, load<Floats>(state + i) * decay);
    store(state + i, updated);
    answer = fma(updated, load<Floats>(query + i), answer);
  }
  return sum_of(answer);
}

void read_columns(Tensor tensor, const char* row, int first, int count, float* to) {
  tensor.shape[3] = count;
  tensor.read(row + first * tensor.strides[3], to);
}

float column_at(const Tensor& tensor, const char* row, int column) {
  float value;
  read_columns(tensor, row, column, 1, &value);
  return value;
}

void write_columns(const Tensor& tensor, char* row, int first, int count, const float* from) {
  from_float32(from, count, tensor.type, row + first * tensor.strides[3]);
}

// Divides `x` by the root of `factor` times its squared length, plus `eps`. `size` is whole vectors.
void normalize_by(float* x, int size, float factor, float eps) {
  Floats squares = {};
  for (int i = 0; i < size; i += kLanes) {
    squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
  }
  float scale = 1 / std::sqrt(sum_of(squares) * factor + eps);
  for (int i = 0; i < size; i += kLanes) store(x + i, load<Floats>(x + i) * scale);
}

// A run of channels that a head reads, and where it lies among that head's features.
struct Channels {
  int first, count, feature;
};

void run_delta_head(const DeltaInputs& in, const DeltaOutputs& out, int sequence, int head) {
  int heads = in.state.shape[1], value_size = in.state.shape[2], key_size = in.state.width();
  int rows = in.projected.shape[2], past = in.history.shape[2], taps = past + 1;
  int channels = in.history.width(), key_width = (channels - heads * value_size) / 2;
  int sharing = heads / (key_width / key_size), key_at = head / sharing * key_size;
  const Channels parts[] = {{key_at, key_size, 0},
                            {key_width + key_at, key_size, key_size},
                            {2 * key_width + head * value_size, value_size, 2 * key_size}};

  // The padding stays zero, so every loop below can run over whole vectors.
  thread_local Scratch scratch;
  int padded = round_up(value_size, kLanes), size = 2 * key_size + padded;
  int floats = (2 * taps + 1) * size + 2 * padded;
  float* weights = scratch.get(floats);
  std::fill_n(weights, floats, 0.0f);
  float *window = weights + taps * size, *features = window + taps * size;
  float *gains = features + size, *z = gains + padded;
  float *query = features, *key = query + key_size, *values = key + key_size;

  // The window is a ring of rows. It first serves to turn the weights from channels to taps.
  for (auto [first, count, feature] : parts) {
    read_columns(in.convolution, in.convolution.data, first * taps, count * taps, window);
    for (int tap = 0; tap < taps; tap++) {
      for (int i = 0; i < count; i++) weights[tap * size + feature + i] = window[i * taps + tap];
    }
  }
  std::fill_n(window, taps * size, 0.0f);
  auto slot = [&](int row) { return window + row % taps * size; };
  auto take = [&](const Tensor& from, int from_row, int row) {
    for (auto [first, count, feature] : parts) {
      read_columns(from, from.at(0, sequence, from_row), first, count, slot(row) + feature);
    }
  };
  for (int row = 0; row < past; row++) take(in.history, row, row);

  float* state = reinterpret_cast<float*>(out.state.at(sequence, head, 0));
  for (int i = 0; i < value_size; i++) {
    in.state.read(in.state.at(sequence, head, i), state + i * key_size);
  }
  in.norm.read(in.norm.data, gains);
  float speed = std::exp(column_at(in.a_log, in.a_log.data, head));
  float bias = column_at(in.dt_bias, in.dt_bias.data, head);

  for (int row = 0; row < rows; row++) {
    take(in.projected, row, past + row);
    std::fill_n(features, size, 0.0f);
    for (int tap = 0; tap < taps; tap++) {
      const float *x = slot(row + tap), *w = weights + tap * size;
      for (int i = 0; i < size; i += kLanes) {
        store(features + i,
              fma(load<Floats>(x + i), load<Floats>(w + i), load<Floats>(features + i)));
      }
    }
    for (int i = 0; i < size; i += kLanes) store(features + i, silu(load<Floats>(features + i)));
    normalize_by(query, key_size, key_size, 1e-6f * key_size);
    normalize_by(key, key_size, 1, 1e-6f);

    const char* token = in.projected.at(0, sequence, row);
    int gates = channels + heads * value_size;
    float beta = 1 / (1 + std::exp(-column_at(in.projected, token, gates + head)));
    float a = column_at(in.projected, token, gates + heads + head) + bias;
    float decay = std::exp(-speed * (std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)))));
    for (int i = 0; i < value_size; i++) {
      values[i] = update_row(state + i * key_size, key_size, query, key, values[i], decay, beta);
    }

    normalize_by(values, padded, 1.0f / value_size, in.eps);
    read_columns(in.projected, token, channels + head * value_size, value_size, z);
    for (int i = 0; i < padded; i += kLanes) {
      store(values + i,
            load<Floats>(values + i) * load<Floats>(gains + i) * silu(load<Floats>(z + i)));
    }
    write_columns(out.output, out.output.at(0, sequence, row), head * value_size, value_size,
                  values);
  }

  // Of the heads that share queries and keys, only the first writes their history.
  for (auto [first, count, feature] : std::span(parts).subspan(head % sharing ? 2 : 0)) {
    for (int row = 0; row < past; row++) {
      write_columns(out.history, out.history.at(0, sequence, row), first, count,
                    slot(rows + row) + feature);
    }
  }
}

}  // namespace

void gated_delta(Pool& pool, const DeltaInputs& in, const DeltaOutputs& out) {
  int sequences = in.state.shape[0], heads = in.state.shape[1];
  pool.run(sequences * heads,
           [&](int task) { run_delta_head(in, out, task / heads, task % heads); });
}

}  // namespace ds4
