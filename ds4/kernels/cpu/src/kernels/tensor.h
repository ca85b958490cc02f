// Views of MLX's buffers. Kernels read rows as float32 and round once, when they write.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ds4 {

enum class Type { bfloat16, float16, float32 };

constexpr int size_of(Type type) { return type == Type::float32 ? 4 : 2; }

void to_float32(const char* from, Type type, int count, float* to);
void from_float32(const float* from, int count, Type type, char* to);

// Always four axes: an array with fewer has leading axes of length 1.
struct Tensor {
  char* data;
  Type type;
  int shape[4];
  int64_t strides[4];  // in bytes

  int width() const { return shape[3]; }
  int rows() const { return shape[0] * shape[1] * shape[2]; }
  bool has_dense_rows() const { return width() == 1 || strides[3] == size_of(type); }

  char* at(int a, int b, int c) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2];
  }
  char* row(int index) const {
    return at(index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]);
  }

  void read(const char* row, float* to) const;
  // Only for outputs, whose rows are dense.
  void write(char* row, const float* from) const { from_float32(from, width(), type, row); }
};

// Between tensors of [1, heads, rows, size], for every head.
void copy_rows(const Tensor& from, int from_row, const Tensor& to, int to_row, int count);

// Working memory that only grows. Declare it thread_local; its contents do not survive growth.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T = float>
  T* get(size_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return static_cast<T*>(data_);
  }

 private:
  void grow(size_t bytes);

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace ds4
