// Ragged decode attention, second half. A threadgroup folds the splits of one row and head.
//
// PARTIALS        a list of GROUPS buffers, each from one launch of attend_split
// plan            as in attend_split, for the rows of all those launches
// sinks           [HEADS], read only if SINKS: a score that takes mass and has no value
// out             T [rows, HEADS, SIZE]

// ---- kernel body ----
constexpr int COLUMNS = SIZE / 4;
constexpr int TEAMS = THREADS / COLUMNS;
constexpr int STRIDE = HEADS * (SIZE + 4);

threadgroup float scratch[THREADS / 32];
threadgroup float4 sums[THREADS];

const int id = thread_position_in_threadgroup.x;
const int head = threadgroup_position_in_grid.y;
const int row = threadgroup_position_in_grid.z;

const device int* task = plan + 8 * row;
const int splits = task[6];
const device float* all_partials[GROUPS] = {PARTIALS};
const device float* first = all_partials[task[7]] + (size_t(task[5]) * HEADS + head) * (SIZE + 4);

float sink = Limits<float>::finite_min;
if (SINKS) {
  sink = static_cast<float>(sinks[head]);
}
float peak = sink;
for (int s = id; s < splits; s += THREADS) {
  peak = metal::max(peak, first[s * STRIDE + SIZE]);
}
peak = ds4::group_max<THREADS>(peak, scratch, id);

float mass = 0.0f;
float4 sum = float4(0.0f);
for (int s = id / COLUMNS; s < splits; s += TEAMS) {
  const device float* partial = first + s * STRIDE;
  const float fade = metal::fast::exp(partial[SIZE] - peak);
  sum += ds4::load4(partial, id % COLUMNS) * fade;
  if (id % COLUMNS == 0) {
    mass += partial[SIZE + 1] * fade;
  }
}
mass = ds4::group_sum<THREADS>(mass, scratch, id);
if (SINKS) {
  mass += metal::fast::exp(sink - peak);
}

sums[id] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);
if (id < COLUMNS) {
  for (int other = 1; other < TEAMS; other++) {
    sum += sums[other * COLUMNS + id];
  }
  ds4::store4(out + (row * HEADS + head) * SIZE, id, sum / mass);
}
