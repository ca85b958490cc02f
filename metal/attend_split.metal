// Ragged decode attention, first half. A SIMD group takes one query row, SHARE query heads of
// one KV head, and one split of the keys that the row sees. It reads each key and value once
// for all those heads, and leaves an unnormalised softmax for attend_merge.
//
// queries   T [rows, HEADS, SIZE]
// KEYS      a list of SLOTS buffers, T [KV_HEADS, capacity, SIZE]; VALUES likewise
// plan      for each row: buffer, capacity, first key, end key, keys a split,
//           first split, splits, and which launch of this kernel takes the row
// partials  float [all splits, HEADS, SIZE + 4]: weighted values, then peak score and mass

// ---- kernel body ----
constexpr int LANES = SIZE < 128 ? SIZE / 4 : 32; // that share one key
constexpr int TEAMS = 32 / LANES;
constexpr int VECS = SIZE / (4 * LANES);
constexpr int BATCH = SHARE * VECS > 4 ? 2 : 4; // keys in flight, as registers allow

const int split = thread_position_in_grid.x / 32;
const int head = thread_position_in_grid.y * SHARE;
const int row = thread_position_in_grid.z;
const int team = thread_index_in_simdgroup / LANES;
const int lane = thread_index_in_simdgroup % LANES;

const device int* task = plan + 8 * row;
if (split >= task[6]) {
  return;
}
const int begin = task[2] + split * task[4];
const int end = metal::min(begin + task[4], task[3]);

const device T* all_keys[SLOTS] = {KEYS};
const device T* all_values[SLOTS] = {VALUES};
const size_t kv_start = size_t(head / (HEADS / KV_HEADS)) * task[1] * SIZE;
const device T* keys = all_keys[task[0]] + kv_start;
const device T* values = all_values[task[0]] + kv_start;

float4 query[SHARE][VECS];
float4 sum[SHARE][VECS];
float peak[SHARE];
float mass[SHARE];
MLX_MTL_PRAGMA_UNROLL
for (int h = 0; h < SHARE; h++) {
  const device T* own = queries + (row * HEADS + head + h) * SIZE;
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < VECS; i++) {
    query[h][i] = ds4::load4(own, i * LANES + lane) * float(scale);
    sum[h][i] = float4(0.0f);
  }
  peak[h] = Limits<float>::finite_min;
  mass[h] = 0.0f;
}

for (int base = begin; base < end; base += BATCH * TEAMS) {
  float4 key[BATCH][VECS];
  float4 value[BATCH][VECS];
  bool live[BATCH];
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < BATCH; j++) {
    const int position = base + j * TEAMS + team;
    live[j] = position < end;
    // Rows past the end may hold NaN, so an idle team reads the last row and gives it no weight.
    const int at = metal::min(position, end - 1) * (SIZE / 4) + lane;
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VECS; i++) {
      key[j][i] = ds4::load4(keys, at + i * LANES);
      value[j][i] = ds4::load4(values, at + i * LANES);
    }
  }

  MLX_MTL_PRAGMA_UNROLL
  for (int h = 0; h < SHARE; h++) {
    float score[BATCH];
    float top = peak[h];
    MLX_MTL_PRAGMA_UNROLL
    for (int j = 0; j < BATCH; j++) {
      float part = 0.0f;
      MLX_MTL_PRAGMA_UNROLL
      for (int i = 0; i < VECS; i++) {
        part += dot(query[h][i], key[j][i]);
      }
      score[j] = ds4::team_sum<LANES>(part);
      top = metal::max(top, score[j]);
    }

    const float fade = metal::fast::exp(peak[h] - top);
    peak[h] = top;
    mass[h] *= fade;
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VECS; i++) {
      sum[h][i] *= fade;
    }
    MLX_MTL_PRAGMA_UNROLL
    for (int j = 0; j < BATCH; j++) {
      const float weight = live[j] ? metal::fast::exp(score[j] - top) : 0.0f;
      mass[h] += weight;
      MLX_MTL_PRAGMA_UNROLL
      for (int i = 0; i < VECS; i++) {
        sum[h][i] += value[j][i] * weight;
      }
    }
  }
}

MLX_MTL_PRAGMA_UNROLL
for (int h = 0; h < SHARE; h++) {
  // Teams exist only where a lane holds a single vector.
  for (ushort apart = LANES; apart < 32; apart *= 2) {
    const float top = metal::max(peak[h], simd_shuffle_xor(peak[h], apart));
    const float fade = metal::fast::exp(peak[h] - top);
    peak[h] = top;
    mass[h] *= fade;
    mass[h] += simd_shuffle_xor(mass[h], apart);
    MLX_MTL_PRAGMA_UNROLL
    for (int c = 0; c < 4; c++) {
      const float faded = sum[h][0][c] * fade;
      sum[h][0][c] = faded + simd_shuffle_xor(faded, apart);
    }
  }

  const size_t slot = size_t(task[5] + split) * HEADS + head + h;
  device float4* partial = (device float4*)(partials + slot * (SIZE + 4));
  if (team == 0) {
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VECS; i++) {
      partial[i * LANES + lane] = sum[h][i];
    }
    if (lane == 0) {
      partial[SIZE / 4] = float4(peak[h], mass[h], 0.0f, 0.0f);
    }
  }
}
