// The dense layers. Between a layer's input and its output nothing is rounded to the model's type.
#pragma once

#include <optional>
#include <vector>

#include "matmul.h"

namespace ds4 {

struct Norm {
  std::vector<float> weight;
  float eps;

  int width() const { return weight.size(); }
  void apply(const float* from, float* to) const;
};

struct LayerNorm {
  Norm scaling;  // of the centred row
  std::vector<float> bias;
};

struct Rotation {
  std::vector<float> frequencies;
  bool interleaved;
  float scale;

  int width() const { return 2 * frequencies.size(); }
  // Fills width() floats, which every head at this position shares.
  void turns_at(int position, float* turns) const;
  void apply(const float* turns, float* head) const;
};

// The position of each token in a batch.
struct Positions {
  int start;             // of every row, unless there are `starts`
  const Tensor* starts;  // int32, one for each row or one for all

  int at(int row, int token) const {
    if (!starts) return start + token;
    const char* own = starts->data + row % starts->width() * starts->strides[3];
    return *reinterpret_cast<const int32_t*>(own) + token;
  }
};

enum class Activation { silu, gelu, gelu_tanh };

struct FeedForward {
  std::optional<Matrix> gate;
  Matrix up, down;
  Activation activation;
};

struct Block {
  Norm attention_norm;
  Matrix query, key, value;
  int head_size;
  std::optional<Norm> query_norm, key_norm;
  Rotation rotation;
  Matrix output;
  Norm feed_forward_norm;
  FeedForward feed_forward;
};

void linear(Pool& pool, const Matrix& matrix, const Tensor& x, const Tensor& out);
void embed(Pool& pool, const Matrix& matrix, const Tensor& tokens, const Tensor& out);
void rms_norm(Pool& pool, const Norm& norm, const Tensor& x, const Tensor& out);
void feed_forward(Pool& pool, const FeedForward& weights, const Tensor& x, const Tensor& out);
void layer_norm(Pool& pool, const LayerNorm& norm, const Tensor& x, const Tensor& out);

// Here x and out are [batch, heads, tokens, size].
void rope(Pool& pool, const Rotation& rotation, const Tensor& x, Positions positions,
          const Tensor& out);

// Here x is [batch, tokens, width], and the others but out are [batch, heads, tokens, size].
void block_start(Pool& pool, const Block& block, const Tensor& x, Positions positions,
                 const Tensor& queries, const Tensor& keys, const Tensor& values);
void block_end(Pool& pool, const Block& block, const Tensor& x, const Tensor& attended,
               const Tensor& out);

}  // namespace ds4
