#include "tensor.h"

#include <new>

#include "floats.h"

namespace ds4 {

void to_float32(const char* from, Type type, int count, float* to) {
  with_type(type, [&](auto constant) {
    constexpr Type T = constant;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats<T>(from + i * size_of(T)));
    if (i == count) return;
    char rest[sizeof(Floats)] = {};
    std::memcpy(rest, from + i * size_of(T), (count - i) * size_of(T));
    Floats last = load_floats<T>(rest);
    std::memcpy(to + i, &last, (count - i) * sizeof(float));
  });
}

void from_float32(const float* from, int count, Type type, char* to) {
  with_type(type, [&](auto constant) {
    constexpr Type T = constant;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store_floats<T>(to + i * size_of(T), load<Floats>(from + i));
    }
    if (i == count) return;
    Floats last = {};
    char rest[sizeof(Floats)];
    std::memcpy(&last, from + i, (count - i) * sizeof(float));
    store_floats<T>(rest, last);
    std::memcpy(to + i * size_of(T), rest, (count - i) * size_of(T));
  });
}

void Tensor::read(const char* row, float* to) const {
  if (has_dense_rows()) return to_float32(row, type, width(), to);
  for (int i = 0; i < width(); i++) to_float32(row + i * strides[3], type, 1, to + i);
}

void copy_rows(const Tensor& from, int from_row, const Tensor& to, int to_row, int count) {
  thread_local Scratch scratch;
  float* values = scratch.get(from.width());
  bool alike = from.type == to.type && from.has_dense_rows();
  for (int head = 0; head < from.shape[1]; head++) {
    for (int i = 0; i < count; i++) {
      char *source = from.at(0, head, from_row + i), *target = to.at(0, head, to_row + i);
      if (alike) {
        std::memcpy(target, source, from.width() * size_of(from.type));
      } else {
        from.read(source, values);
        to.write(target, values);
      }
    }
  }
}

constexpr std::align_val_t kCacheLine{64};

Scratch::~Scratch() { operator delete(data_, kCacheLine); }

void Scratch::grow(size_t bytes) {
  void* larger = operator new(bytes, kCacheLine);
  operator delete(data_, kCacheLine);
  data_ = larger;
  bytes_ = bytes;
}

}  // namespace ds4
