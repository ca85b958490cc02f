// The part of Metal's library, and of MLX's prelude, that the emulator knows.
// Whatever is missing here is a compile error.
#pragma once
#include "interface.h"

typedef unsigned short ushort;
typedef unsigned long ulong;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t;
typedef _Float16 half, float16_t;
typedef __bf16 bfloat, bfloat16_t;

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
#define INFINITY __builtin_inff()
#define MLX_MTL_PRAGMA_UNROLL

#define EMU_SITE int site = __builtin_LINE() * 1024 + __builtin_COLUMN()
#define EMU_THREADGROUP(type, name, extents)    \
  typedef threadgroup type name##_type extents; \
  name##_type& name =                           \
      *(name##_type*)emu_threadgroup_variable(__COUNTER__, #name, sizeof(name##_type))

namespace metal {

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

}  // namespace metal

namespace emu {

// Vector constructors. Clang's own casts would reinterpret the bits.
template <typename T, typename U>
metal::vec<T, 4> make4(metal::vec<U, 4> v) { return {T(v[0]), T(v[1]), T(v[2]), T(v[3])}; }
template <typename T>
metal::vec<T, 4> make4(T x) { return {x, x, x, x}; }
template <typename T>
metal::vec<T, 4> make4(T x, T y, T z, T w) { return {x, y, z, w}; }

template <typename T>
T offer_of(const Offers* offers, uint lane) {
  T value;
  __builtin_memcpy(&value, offers->values[lane], sizeof value);
  return value;
}

// The first lane to resume folds the offers, in a tree of neighbours, for all of them.
template <typename T, typename Fold>
T reduce(T x, int site, Fold fold) {
  static T values[kLanes];
  const Offers* offers = emu_exchange(&x, sizeof x, site);
  uint present = offers->present;
  if (emu_lane() != __builtin_ctz(present)) return values[0];
  for (uint lane = 0; lane < kLanes; lane++) values[lane] = offer_of<T>(offers, lane);
  for (uint apart = 1; apart < kLanes; apart *= 2) {
    for (uint lane = 0; lane < kLanes; lane += 2 * apart) {
      if (!(present >> (lane + apart) & 1)) continue;
      const T other = values[lane + apart];
      values[lane] = present >> lane & 1 ? fold(values[lane], other) : other;
      present |= 1u << lane;
    }
  }
  return values[0];
}

template <typename T>
T shuffle(T x, uint from, int site) {
  const Offers* offers = emu_exchange(&x, sizeof x, site);
  if (from >= kLanes || !(offers->present >> from & 1)) {
    emu_fail(site / 1024, "shuffle from lane %u, which is not running", from);
  }
  return offer_of<T>(offers, from);
}

}  // namespace emu

namespace metal {

typedef vec<float, 4> float4;
typedef vec<uint, 3> uint3;
typedef vec<uint, 4> uint4;
#define float4(...) emu::make4<float>(__VA_ARGS__)
#define uint4(...) emu::make4<uint>(__VA_ARGS__)

template <typename To, typename From>
To as_type(From x) { return __builtin_bit_cast(To, x); }

// One overload a type, so that mixed arguments are ambiguous, as they are in Metal.
#define EMU_UNARY(name, result)                                 \
  inline float name(float x) { return result; }                 \
  inline half name(half x) { return half(name(float(x))); }     \
  inline bfloat name(bfloat x) { return bfloat(name(float(x))); }
EMU_UNARY(abs, __builtin_fabsf(x))
EMU_UNARY(exp, __builtin_expf(x))
EMU_UNARY(log, __builtin_logf(x))
EMU_UNARY(rint, __builtin_rintf(x))
EMU_UNARY(rsqrt, 1.0f / __builtin_sqrtf(x))

#define EMU_ORDERED(T)                                   \
  inline T max(T a, T b) { return a > b || b != b ? a : b; } \
  inline T min(T a, T b) { return a < b || b != b ? a : b; }
EMU_ORDERED(float)
EMU_ORDERED(half)
EMU_ORDERED(int)
EMU_ORDERED(uint)
EMU_ORDERED(long)
EMU_ORDERED(ulong)

inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

namespace fast { using metal::exp, metal::log, metal::rsqrt; }
namespace precise { using metal::exp, metal::log, metal::rsqrt; }

enum class mem_flags { mem_none, mem_device = emu::kDevice, mem_threadgroup = emu::kThreadgroup };
inline void threadgroup_barrier(mem_flags flags, EMU_SITE) { emu_barrier(true, int(flags), site); }
inline void simdgroup_barrier(mem_flags flags, EMU_SITE) { emu_barrier(false, int(flags), site); }

template <typename T>
T simd_sum(T x, EMU_SITE) { return emu::reduce(x, site, [](T a, T b) { return T(a + b); }); }
template <typename T>
T simd_max(T x, EMU_SITE) { return emu::reduce(x, site, [](T a, T b) { return max(a, b); }); }
template <typename T>
T simd_min(T x, EMU_SITE) { return emu::reduce(x, site, [](T a, T b) { return min(a, b); }); }
template <typename T>
T simd_shuffle_xor(T x, ushort mask, EMU_SITE) { return emu::shuffle(x, emu_lane() ^ mask, site); }

}  // namespace metal

using namespace metal;

template <typename T>
struct Limits;
template <>
struct Limits<float> {
  static constexpr float finite_max = __FLT_MAX__, finite_min = -__FLT_MAX__;
};

#pragma clang poison double goto new
