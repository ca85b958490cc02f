#pragma once

#include <initializer_list>

#include "pool.h"
#include "tensor.h"

namespace ds4 {

// The most inputs in one product. Longer batches go in parts, which bounds working memory.
constexpr int kMostInputs = 96;

// Weights in MLX's own layout, one row for each output.
struct Matrix {
  const char* weight;
  const char* scales;
  const char* biases;
  const float* bias;  // may be null
  Type type;          // of dense weights, or of scales and biases
  int bits;           // 4, 8, or 0 for dense weights
  int group;
  int outputs;
  int width;

  int row_bytes() const { return bits ? width * bits / 8 : width * size_of(type); }
  int groups() const { return width / group; }
  void read_row(int index, float* to) const;
};

// Rows to multiply by matrices of one format. For quantized weights in a 16-bit model they are
// held as int16, which multiplies twice as fast as float32. Its error stays near that of the
// model's own type, where int8 would drown small features beside the outliers.
struct Inputs {
  Inputs(const Matrix& format, Type precision, int rows, Scratch& memory);

  // May be called for different rows at once.
  void set(int row, const float* values) const;

  int rows, width, bits, group;
  bool integer;
  bool bfloat16;  // held in `codes`, for bfloat16 weights on a CPU that multiplies that type
  float* floats;
  int16_t* codes;     // ordered as the weights' codes come out of a word
  float* steps;       // what 1 stands for in each row's codes
  float* group_sums;  // of the codes
};

struct Product {
  const Matrix& matrix;
  void* out;  // [inputs, matrix.outputs]
  Type type = Type::float32;
};

void multiply(Pool& pool, const Inputs& inputs, std::initializer_list<Product> products);

}  // namespace ds4
