// The vector operations that differ between AVX2 and AVX-512. All else is written once.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define DS4_INLINE inline __attribute__((always_inline))
#define DS4_UNROLL _Pragma("GCC unroll 16")

namespace ds4 {

#ifdef __AVX512VNNI__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
DS4_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
DS4_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

#ifdef __AVX512VNNI__

DS4_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
DS4_INLINE Ints splat(int32_t x) { return Ints(_mm512_set1_epi32(x)); }
DS4_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
DS4_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
DS4_INLINE Ints nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
DS4_INLINE Words extend(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
DS4_INLINE Halves truncate(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
DS4_INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
DS4_INLINE Halves to_float16(Floats x) { return Halves(_mm512_cvtps_ph(x, 0)); }
DS4_INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
DS4_INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x); }

// Adds to each lane the dot product of its two int16 halves in `a` and in `b`.
DS4_INLINE Ints add_pairs(Ints total, Words a, Ints b) {
  // With the intrinsic, GCC 12 copies the accumulator at every step.
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}

inline bool multiplies_bfloat16() { return __builtin_cpu_supports("avx512bf16"); }

// The same for two bfloat16 halves. As assembly it needs no build of its own for such CPUs.
DS4_INLINE Floats add_bfloat16_pairs(Floats total, Words a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}

// 16 bytes from each of the rows that lie `step` bytes apart.
DS4_INLINE Floats load_quads(const char* from, size_t step) {
  __m512 x = _mm512_castps128_ps512(load<__m128>(from));
  x = _mm512_insertf32x4(x, load<__m128>(from + step), 1);
  x = _mm512_insertf32x4(x, load<__m128>(from + 2 * step), 2);
  return _mm512_insertf32x4(x, load<__m128>(from + 3 * step), 3);
}
DS4_INLINE Floats zip_low(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
DS4_INLINE Floats zip_high(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }
DS4_INLINE Floats join_low(Floats a, Floats b) { return _mm512_shuffle_ps(a, b, 0x44); }
DS4_INLINE Floats join_high(Floats a, Floats b) { return _mm512_shuffle_ps(a, b, 0xEE); }

#else

DS4_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
DS4_INLINE Ints splat(int32_t x) { return Ints(_mm256_set1_epi32(x)); }
DS4_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
DS4_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
DS4_INLINE Ints nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
DS4_INLINE Words extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
DS4_INLINE Halves truncate(Words x) {
  __m256i low = __m256i(x & 0xFFFF);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
DS4_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
DS4_INLINE Halves to_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, 0)); }
DS4_INLINE float sum_of(Floats x) {
  __m128 y = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  y += _mm_movehl_ps(y, y);
  return y[0] + y[1];
}
DS4_INLINE float max_of(Floats x) {
  __m128 y = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  y = _mm_max_ps(y, _mm_movehl_ps(y, y));
  return y[0] > y[1] ? y[0] : y[1];
}

DS4_INLINE Ints add_pairs(Ints total, Words a, Ints b) {
  total += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  // Stops the compiler from regrouping the sums, which takes more registers than there are.
  asm("" : "+x"(total));
  return total;
}

inline bool multiplies_bfloat16() { return false; }
DS4_INLINE Floats add_bfloat16_pairs(Floats, Words, Ints) { __builtin_trap(); }

DS4_INLINE Floats load_quads(const char* from, size_t step) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(from)), load<__m128>(from + step),
                              1);
}
DS4_INLINE Floats zip_low(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
DS4_INLINE Floats zip_high(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }
DS4_INLINE Floats join_low(Floats a, Floats b) { return _mm256_shuffle_ps(a, b, 0x44); }
DS4_INLINE Floats join_high(Floats a, Floats b) { return _mm256_shuffle_ps(a, b, 0xEE); }

#endif

DS4_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// e^x for x <= 0, within two units in the last place. Below -87 it is exactly 0; NaN stays NaN.
DS4_INLINE Floats exp_negative(Floats x) {
  Ints twos = nearest(x * 1.44269504f);
  Floats rest = fma(to_floats(twos), splat(-0.693359375f), x);
  rest = fma(to_floats(twos), splat(2.12194440e-4f), rest);
  Floats series = fma(rest, splat(1.0f / 5040), splat(1.0f / 720));
  series = fma(series, rest, splat(1.0f / 120));
  series = fma(series, rest, splat(1.0f / 24));
  series = fma(series, rest, splat(1.0f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.0f));
  series = fma(series, rest, splat(1.0f));
  return x < -87.0f ? Floats{} : series * Floats(Words(twos + 127) << 23);
}

DS4_INLINE Floats silu(Floats x) {
  Floats small = exp_negative(x < 0 ? x : -x);
  return (x < 0 ? x * small : x) / (1.0f + small);
}

// With erfc from Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
DS4_INLINE Floats gelu(Floats x) {
  Floats z = (x < 0 ? -x : x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Floats series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  Floats tail = 0.5f * t * series * exp_negative(-z * z);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// GELU's tanh approximation, since (1 + tanh(u)) / 2 is the sigmoid of 2u.
DS4_INLINE Floats gelu_tanh(Floats x) {
  Floats slope = fma(x * x, splat(0.0713548163f), splat(1.5957691216f));
  return silu(x * slope) / slope;
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

}  // namespace ds4
