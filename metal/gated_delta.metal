// The gated-delta layer between its projections: convolution, SiLU, the norms of queries and
// keys, the gates, the recurrence and the gated norm. A threadgroup takes one head of one sequence.
// Four lanes hold one row of the head's state in registers from the first token to the last.
//
// projected             T [sequences, rows, WIDTH]: queries, keys, values, z, b and a
// history, new_history  T [sequences, TAPS - 1, CHANNELS]
// state, new_state      float [sequences, HEADS, VALUE_SIZE, KEY_SIZE]
// convolution           [CHANNELS, TAPS]
// a_log, dt_bias        [HEADS]
// norm                  [VALUE_SIZE]
// eps                   float, of the gated norm
// sizes                 rows
// out                   T [sequences, rows, HEADS, VALUE_SIZE]

namespace ds4 {

inline float logistic(float x) {
  const float small = metal::exp(-metal::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

inline float softplus(float x) {
  return metal::max(x, 0.0f) + metal::log(1.0f + metal::exp(-metal::abs(x)));
}

inline float4 shared4(const threadgroup float* values, int index) {
  const int at = 4 * index;
  return float4(values[at], values[at + 1], values[at + 2], values[at + 3]);
}

// Where the index-th of a head's query, key and value features lies among all the channels.
template <int KEY_HEADS, int KEY_SIZE, int VALUE_SIZE>
inline int channel_of(int index, int key_head, int head) {
  if (index < 2 * KEY_SIZE) {
    return (index / KEY_SIZE * KEY_HEADS + key_head) * KEY_SIZE + index % KEY_SIZE;
  }
  return 2 * (KEY_HEADS - 1) * KEY_SIZE + head * VALUE_SIZE + index;
}

} // namespace ds4

// ---- kernel body ----
constexpr int LANES = 4;
constexpr int THREADS = LANES * VALUE_SIZE;
constexpr int VECS = KEY_SIZE / (4 * LANES);
constexpr int FEATURES = 2 * KEY_SIZE + VALUE_SIZE;
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE;
constexpr int GATES = CHANNELS + HEADS * VALUE_SIZE;
constexpr int WIDTH = GATES + 2 * HEADS;
constexpr int PAST = TAPS - 1;

const int rows = sizes[0];
const int id = thread_position_in_threadgroup.x;
const int head = threadgroup_position_in_grid.x;
const int sequence = threadgroup_position_in_grid.y;
const int key_head = head / (HEADS / KEY_HEADS);
const int lane = id % LANES;
const int state_row = id / LANES;
const int state_at = ((sequence * HEADS + head) * VALUE_SIZE + state_row) * (KEY_SIZE / 4) + lane;
const device T* earlier = history + sequence * PAST * CHANNELS;
const device T* tokens = projected + sequence * rows * WIDTH;

threadgroup float features[FEATURES];
threadgroup float scratch[32];

float4 memory[VECS];
MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < VECS; i++) {
  memory[i] = ds4::load4(state, state_at + i * LANES);
}

const float speed = metal::exp(static_cast<float>(a_log[head]));
const float bias = static_cast<float>(dt_bias[head]);
const float gain = static_cast<float>(norm[state_row]);

for (int row = 0; row < rows; row++) {
  for (int index = id; index < FEATURES; index += THREADS) {
    const int channel = ds4::channel_of<KEY_HEADS, KEY_SIZE, VALUE_SIZE>(index, key_head, head);
    float total = 0.0f;
    MLX_MTL_PRAGMA_UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
      const int at = row + tap;
      const T x =
          at < PAST ? earlier[at * CHANNELS + channel] : tokens[(at - PAST) * WIDTH + channel];
      total += static_cast<float>(x) * static_cast<float>(convolution[channel * TAPS + tap]);
    }
    features[index] = total * ds4::logistic(total);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const device T* token = tokens + row * WIDTH;
  const float rate = ds4::logistic(static_cast<float>(token[GATES + head]));
  const float pause = ds4::softplus(static_cast<float>(token[GATES + HEADS + head]) + bias);
  const float fade = metal::exp(-speed * pause);

  // Queries and keys stay unnormalized. Their lengths are divided out of the dot products.
  float recalled = 0.0f;
  float key_square = 0.0f;
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < VECS; i++) {
    const float4 key = ds4::shared4(features, KEY_SIZE / 4 + lane + i * LANES);
    memory[i] *= fade;
    recalled += dot(memory[i], key);
    key_square += dot(key, key);
  }
  const float key_scale = metal::precise::rsqrt(ds4::team_sum<LANES>(key_square) + 1e-6f);
  recalled = ds4::team_sum<LANES>(recalled) * key_scale;
  const float value = features[2 * KEY_SIZE + state_row];
  const float delta = (value - recalled) * rate * key_scale;

  float answer = 0.0f;
  float query_square = 0.0f;
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < VECS; i++) {
    const float4 query = ds4::shared4(features, lane + i * LANES);
    memory[i] += ds4::shared4(features, KEY_SIZE / 4 + lane + i * LANES) * delta;
    answer += dot(memory[i], query);
    query_square += dot(query, query);
  }
  answer = ds4::team_sum<LANES>(answer);
  answer *= metal::precise::rsqrt((ds4::team_sum<LANES>(query_square) + 1e-6f) * KEY_SIZE);

  // The barriers in this sum also keep the next row's features from overwriting this row's.
  const float mean_square = ds4::group_sum<THREADS>(answer * answer, scratch, id) / THREADS;
  if (lane == 0) {
    const float z = static_cast<float>(token[CHANNELS + head * VALUE_SIZE + state_row]);
    const float normed = answer * metal::precise::rsqrt(mean_square + eps) * gain;
    out[((sequence * rows + row) * HEADS + head) * VALUE_SIZE + state_row] =
        static_cast<T>(normed * z * ds4::logistic(z));
  }
}

device float4* next = (device float4*)new_state;
MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < VECS; i++) {
  next[state_at + i * LANES] = memory[i];
}

// Of the heads that share queries and keys, only the first writes their history.
const int first = head % (HEADS / KEY_HEADS) == 0 ? 0 : 2 * KEY_SIZE;
for (int index = first + id; index < FEATURES; index += THREADS) {
  const int channel = ds4::channel_of<KEY_HEADS, KEY_SIZE, VALUE_SIZE>(index, key_head, head);
  for (int slot = 0; slot < PAST; slot++) {
    const int at = rows + slot;
    new_history[(sequence * PAST + slot) * CHANNELS + channel] =
        at < PAST ? earlier[at * CHANNELS + channel] : tokens[(at - PAST) * WIDTH + channel];
  }
}
