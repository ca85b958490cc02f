// All that lies between attention's projection and its cache: the norms of the query and key
// heads, their rotation, and the sigmoid of the output gates. A SIMD group takes one head of one
// row.
//
// projected     T [rows, WIDTH]: the query heads, each followed by its gate if GATED, then the
//               key heads, then anything else
// turns         float [rows, SIZE]: a pair's cosine at its first feature and its sine at its second
// query_weight  T [SIZE], read only if NORMED; key_weight likewise
// queries       T [rows, HEADS, SIZE]; keys likewise with KV_HEADS
// GATES         T [rows, HEADS, SIZE], written only if GATED

// ---- kernel body ----
constexpr int QUERY_STRIDE = GATED ? 2 * SIZE : SIZE;

const int lane = thread_position_in_grid.x;
const int head = thread_position_in_grid.y;
const size_t row = thread_position_in_grid.z;

const bool is_query = head < HEADS;
const int column = is_query ? head * QUERY_STRIDE : HEADS * QUERY_STRIDE + (head - HEADS) * SIZE;
const size_t slot = is_query ? row * HEADS + head : row * KV_HEADS + (head - HEADS);
const device T* source = projected + row * WIDTH + column;
const device T* weight = is_query ? query_weight : key_weight;
const device float* turn = turns + row * SIZE;
device T* target = (is_query ? queries : keys) + slot * SIZE;

float scale = 1.0f;
if (NORMED) {
  float squares = 0.0f;
  for (int i = lane; i < SIZE; i += 32) {
    const float value = static_cast<float>(source[i]);
    squares += value * value;
  }
  scale = metal::precise::rsqrt(simd_sum(squares) / SIZE + eps);
}

// Features past ROTATED are taken in pairs too, and are turned by no angle.
for (int pair = lane; pair < SIZE / 2; pair += 32) {
  const bool turned = pair < ROTATED / 2;
  const bool apart = turned && !INTERLEAVED;
  const int first = apart ? pair : 2 * pair;
  const int second = apart ? pair + ROTATED / 2 : first + 1;
  float a = static_cast<float>(source[first]);
  float b = static_cast<float>(source[second]);
  if (NORMED) {
    a *= scale * static_cast<float>(weight[first]);
    b *= scale * static_cast<float>(weight[second]);
  }
  const float cosine = turned ? turn[first] : 1.0f;
  const float sine = turned ? turn[second] : 0.0f;
  target[first] = static_cast<T>(a * cosine - b * sine);
  target[second] = static_cast<T>(a * sine + b * cosine);
}

if (GATED && is_query) {
  for (int i = lane; i < SIZE; i += 32) {
    // The exponent is never positive, so it cannot overflow.
    const float gate = static_cast<float>(source[SIZE + i]);
    const float small = metal::precise::exp(-metal::abs(gate));
    GATES[slot * SIZE + i] = static_cast<T>((gate < 0.0f ? small : 1.0f) / (1.0f + small));
  }
}
