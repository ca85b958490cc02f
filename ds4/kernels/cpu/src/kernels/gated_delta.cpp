#include "gated_delta.h"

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

float gate_at(const Tensor& gates, int token, int head) {
  float gate;
  to_float32(gates.row(token) + head * gates.strides[3], gates.type, 1, &gate);
  return gate;
}

}  // namespace

void gated_delta(Pool& pool, const DeltaInputs& in, std::span<const int> stops, const Tensor& out,
                 std::span<const Tensor> states) {
  int heads = in.v.shape[2], key_size = in.k.width(), value_size = in.v.width();
  pool.run(heads, [&](int head) {
    thread_local Scratch scratch;
    float* query = scratch.get(2 * key_size + value_size);
    float *key = query + key_size, *values = key + key_size;
    int key_head = head / (heads / in.k.shape[2]), token = 0;
    for (size_t part = 0; part < stops.size(); part++) {
      const Tensor& before = part ? states[part - 1] : in.state;
      float* state = reinterpret_cast<float*>(states[part].at(0, head, 0));
      for (int i = 0; i < value_size; i++) before.read(before.at(0, head, i), state + i * key_size);
      for (; token < stops[part]; token++) {
        in.q.read(in.q.at(0, token, key_head), query);
        in.k.read(in.k.at(0, token, key_head), key);
        in.v.read(in.v.at(0, token, head), values);
        float decay = gate_at(in.decay, token, head), beta = gate_at(in.beta, token, head);
        for (int i = 0; i < value_size; i++) {
          values[i] =
              update_row(state + i * key_size, key_size, query, key, values[i], decay, beta);
        }
        out.write(out.at(0, token, head), values);
      }
    }
  });
}

}  // namespace ds4
