// Vector loads and stores of each floating-point type.
#pragma once

#include <type_traits>

#include "simd.h"
#include "tensor.h"

namespace ds4 {

template <Type T>
DS4_INLINE Floats load_floats(const char* from) {
  if constexpr (T == Type::bfloat16) return Floats(extend(load<Halves>(from)) << 16);
  if constexpr (T == Type::float16) return from_float16(load<Halves>(from));
  if constexpr (T == Type::float32) return load<Floats>(from);
}

template <Type T>
DS4_INLINE void store_floats(char* to, Floats x) {
  if constexpr (T == Type::bfloat16) {
    Words bits = Words(x);
    Words to_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    store(to, truncate(x == x ? to_even : Words{} + 0x7FC0));
  }
  if constexpr (T == Type::float16) store(to, to_float16(x));
  if constexpr (T == Type::float32) store(to, x);
}

// The first or second float in each 32-bit word. A float32 word has only a first.
template <Type T>
DS4_INLINE Floats float_in(Words words, int index) {
  if constexpr (T == Type::bfloat16) return Floats(index ? words & 0xFFFF0000 : words << 16);
  if constexpr (T == Type::float16) return from_float16(truncate(index ? words >> 16 : words));
  if constexpr (T == Type::float32) return Floats(words);
}

// Calls `body` with the type as a compile-time constant.
template <class Body>
DS4_INLINE void with_type(Type type, Body body) {
  if (type == Type::bfloat16) body(std::integral_constant<Type, Type::bfloat16>());
  if (type == Type::float16) body(std::integral_constant<Type, Type::float16>());
  if (type == Type::float32) body(std::integral_constant<Type, Type::float32>());
}

// Covers `count` rows with calls of body(first, rows), where rows is a constant up to Most.
template <int Most, class Body>
DS4_INLINE void in_tiles(int count, Body body, int first = 0) {
  for (; first + Most <= count; first += Most) body(first, std::integral_constant<int, Most>());
  if constexpr (Most > 1) {
    if (first < count) in_tiles<Most - 1>(count, body, first);
  }
}

}  // namespace ds4
