// Helpers that precede every kernel.

namespace ds4 {

// The index-th run of four values, in one load.
template <typename T>
inline float4 load4(const device T* values, int index) {
  return float4(((const device vec<T, 4>*)values)[index]);
}

template <typename T>
inline void store4(device T* values, int index, float4 x) {
  for (int i = 0; i < 4; i++) {
    values[4 * index + i] = static_cast<T>(x[i]);
  }
}

// A team is LANES neighbouring lanes of a SIMD group. Each of them gets the result.
template <int LANES>
inline float team_sum(float x) {
  if (LANES == 32) {
    return simd_sum(x);
  }
  for (ushort apart = 1; apart < LANES; apart *= 2) {
    x += simd_shuffle_xor(x, apart);
  }
  return x;
}

template <int LANES>
inline float team_max(float x) {
  for (ushort apart = 1; apart < LANES; apart *= 2) {
    x = metal::max(x, simd_shuffle_xor(x, apart));
  }
  return x;
}

// Reductions over a threadgroup of THREADS threads, through one scratch slot a SIMD group.
// Every thread must call them, and gets the result.
template <int THREADS>
inline float gather(float x, float neutral, threadgroup float* scratch, int id) {
  const int lane = id % 32;
  if (lane == 0) {
    scratch[id / 32] = x;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  x = neutral;
  if (lane < THREADS / 32) {
    x = scratch[lane];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return x;
}

template <int THREADS>
inline float group_sum(float x, threadgroup float* scratch, int id) {
  return simd_sum(gather<THREADS>(simd_sum(x), 0.0f, scratch, id));
}

template <int THREADS>
inline float group_max(float x, threadgroup float* scratch, int id) {
  return simd_max(gather<THREADS>(simd_max(x), -INFINITY, scratch, id));
}

} // namespace ds4
