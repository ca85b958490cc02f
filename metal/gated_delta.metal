// The gated delta rule over a few rows, writing its state out at each stop. Eight lanes hold one
// row of the state in registers from first to last.
//
// q, k         T [rows, KEY_HEADS, KEY_SIZE]
// v, out       T [rows, HEADS, VALUE_SIZE]
// decay, beta  [rows, HEADS]
// state        float [HEADS, VALUE_SIZE, KEY_SIZE]
// stops        SLOTS ascending row counts; 0 for an idle slot
// STATES       a list of SLOTS buffers, each like state, or of one float if idle

// ---- kernel body ----
constexpr int LANES = 8;
constexpr int VECS = KEY_SIZE / (4 * LANES);

const int lane = thread_position_in_grid.x % LANES;
const int state_row = thread_position_in_grid.x / LANES;
const int head = state_row / VALUE_SIZE;
const int key_head = head / (HEADS / KEY_HEADS);
const int state_at = state_row * (KEY_SIZE / 4) + lane;

float4 memory[VECS];
MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < VECS; i++) {
  memory[i] = ds4::load4(state, state_at + i * LANES);
}

device float* captured[SLOTS] = {STATES};
int row = 0;
for (int slot = 0; slot < SLOTS; slot++) {
  const int stop = stops[slot];
  if (stop == 0) {
    if (thread_position_in_grid.x == 0) {
      captured[slot][0] = 0.0f;
    }
    continue;
  }

  for (; row < stop; row++) {
    const int key_at = (row * KEY_HEADS + key_head) * (KEY_SIZE / 4) + lane;
    const int value_at = row * HEADS * VALUE_SIZE + state_row;
    const float fade = static_cast<float>(decay[row * HEADS + head]);
    const float rate = static_cast<float>(beta[row * HEADS + head]);

    float4 key[VECS];
    float recalled = 0.0f;
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VECS; i++) {
      key[i] = ds4::load4(k, key_at + i * LANES);
      memory[i] *= fade;
      recalled += dot(memory[i], key[i]);
    }
    recalled = ds4::team_sum<LANES>(recalled);
    const float delta = (static_cast<float>(v[value_at]) - recalled) * rate;

    float answer = 0.0f;
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VECS; i++) {
      memory[i] += key[i] * delta;
      answer += dot(memory[i], ds4::load4(q, key_at + i * LANES));
    }
    answer = ds4::team_sum<LANES>(answer);
    if (lane == 0) {
      out[value_at] = static_cast<T>(answer);
    }
  }

  device float4* copy = (device float4*)captured[slot];
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < VECS; i++) {
    copy[state_at + i * LANES] = memory[i];
  }
}
