#include "matmul.h"

#include <algorithm>

#include "panel.h"

namespace ds4 {
namespace {

constexpr int kRowsAhead = 2 * kPanel;

struct QuantizedPanel {
  const Column* codes;
  const Column* scales;  // float32, a column for each group
  const Column* biases;
};

template <int Bits, int Rows>
void multiply_tile(const QuantizedPanel& panel, const Inputs& inputs, int first, float* out,
                   Lookahead ahead) {
  constexpr int kPairs = 16 / Bits;
  constexpr uint32_t kMask = ((1u << Bits) - 1) * 0x10001;
  // A lone row would wait on its own sums. Integer sums are exact, so they can be split freely.
  constexpr int kChains = Rows == 1 ? 2 : 1;
  const ptrdiff_t width = inputs.width;
  const int groups = inputs.width / inputs.group;
  const int16_t* x = inputs.codes + first * width;
  const float* group_sums = inputs.group_sums + first * groups;
  const Column* column = panel.codes;
  Floats totals[Rows][2] = {};
  for (int g = 0; g < groups; g++) {
    Ints sums[kChains][Rows][2] = {};
    for (const int16_t* end = x + inputs.group; x < end; x += 2 * kPairs, column++) {
      ahead.fetch(sizeof(Column) / 2);
      DS4_UNROLL for (int pair = 0; pair < kPairs; pair++) {
        Words left = column->half[0] >> Bits * pair & kMask;
        Words right = column->half[1] >> Bits * pair & kMask;
        DS4_UNROLL for (int r = 0; r < Rows; r++) {
          Ints input = splat(load<int32_t>(x + r * width + 2 * pair));
          sums[pair % kChains][r][0] = add_pairs(sums[pair % kChains][r][0], left, input);
          sums[pair % kChains][r][1] = add_pairs(sums[pair % kChains][r][1], right, input);
        }
      }
    }
    DS4_UNROLL for (int r = 0; r < Rows; r++) {
      DS4_UNROLL for (int h = 0; h < 2; h++) {
        Ints sum = kChains == 1 ? sums[0][r][h] : sums[0][r][h] + sums[kChains - 1][r][h];
        Floats total = fma(to_floats(sum), Floats(panel.scales[g].half[h]), totals[r][h]);
        Floats group_sum = splat(group_sums[r * groups + g]);
        totals[r][h] = fma(group_sum, Floats(panel.biases[g].half[h]), total);
      }
    }
  }
  DS4_UNROLL for (int r = 0; r < Rows; r++) {
    store(out + r * kPanel, totals[r][0] * inputs.steps[first + r]);
    store(out + r * kPanel + kLanes, totals[r][1] * inputs.steps[first + r]);
  }
}

template <int Bits>
void multiply_integers(const QuantizedPanel& panel, const Inputs& inputs, float* out,
                       Lookahead ahead) {
  in_tiles<kTile>(inputs.rows, [&](int first, auto tile) {
    multiply_tile<Bits, tile>(panel, inputs, first, out + first * kPanel, ahead);
  });
}

template <int Rows>
void multiply_bfloat16(const Column* column, const Inputs& inputs, int first, float* out,
                       Lookahead ahead) {
  const ptrdiff_t width = inputs.width;
  const int16_t* x = inputs.codes + first * width;
  Floats sums[Rows][2] = {};
  for (const int16_t* end = x + width; x < end; x += 2, column++) {
    ahead.fetch(sizeof(Column) / 2);
    DS4_UNROLL for (int r = 0; r < Rows; r++) {
      Ints input = splat(load<int32_t>(x + r * width));
      sums[r][0] = add_bfloat16_pairs(sums[r][0], column->half[0], input);
      sums[r][1] = add_bfloat16_pairs(sums[r][1], column->half[1], input);
    }
  }
  DS4_UNROLL for (int r = 0; r < Rows; r++) {
    store(out + r * kPanel, sums[r][0]);
    store(out + r * kPanel + kLanes, sums[r][1]);
  }
}

// A panel's scales or biases, as float32.
const Column* group_columns(const Matrix& matrix, const char* all, int first, Scratch& memory) {
  int groups = matrix.groups(), row_bytes = groups * size_of(matrix.type);
  Column* floats = memory.get<Column>(groups + columns_for(row_bytes));
  Column* words = floats + groups;
  const char* own = all + size_t(first) * row_bytes;
  transpose(own, row_bytes, row_bytes, matrix.outputs - first, words, {own});
  Lookahead{own + kRowsAhead * row_bytes}.fetch(kPanel * row_bytes);
  with_type(matrix.type, [&](auto constant) {
    constexpr Type T = constant;
    constexpr int kPerWord = 4 / size_of(T);
    for (int g = 0; g < groups; g++) {
      for (int h = 0; h < 2; h++) {
        floats[g].half[h] = Words(float_in<T>(words[g / kPerWord].half[h], g % kPerWord));
      }
    }
  });
  return floats;
}

const Column* dequantize(const Matrix& matrix, const QuantizedPanel& panel, Scratch& memory) {
  Column* floats = memory.get<Column>(matrix.width);
  uint32_t mask = (1u << matrix.bits) - 1;
  for (int g = 0, i = 0; g < matrix.groups(); g++) {
    for (int end = i + matrix.group; i < end; i++) {
      int bit = i * matrix.bits;
      for (int h = 0; h < 2; h++) {
        Floats codes = to_floats(Ints(panel.codes[bit / 32].half[h] >> bit % 32 & mask));
        Floats scale = Floats(panel.scales[g].half[h]), bias = Floats(panel.biases[g].half[h]);
        floats[i].half[h] = Words(fma(codes, scale, bias));
      }
    }
  }
  return floats;
}

// Outputs `first` to `first + kPanel` for every input, as out[input][kPanel].
void multiply_panel(const Matrix& matrix, const Inputs& inputs, int first, float* out) {
  thread_local struct {
    Scratch words, scales, biases, floats;
  } memory;
  size_t row_bytes = matrix.row_bytes();
  const char* own = matrix.weight + first * row_bytes;
  int rows_left = matrix.outputs - first;
  Column* words = memory.words.get<Column>(columns_for(row_bytes));
  Lookahead ahead{own + kRowsAhead * row_bytes};
  ahead = transpose(own, row_bytes, row_bytes, rows_left, words, ahead);

  auto with_floats = [&](const Column* panel, Type type) {
    multiply_floats(panel, type, inputs.width, inputs.floats, inputs.width, inputs.rows, out,
                    kPanel, ahead);
  };
  if (inputs.bfloat16) {
    return in_tiles<kTile>(inputs.rows, [&](int row, auto tile) {
      multiply_bfloat16<tile>(words, inputs, row, out + row * kPanel, ahead);
    });
  }
  if (!matrix.bits) return with_floats(words, matrix.type);
  QuantizedPanel panel{words, group_columns(matrix, matrix.scales, first, memory.scales),
                       group_columns(matrix, matrix.biases, first, memory.biases)};
  if (!inputs.integer) return with_floats(dequantize(matrix, panel, memory.floats), Type::float32);
  (matrix.bits == 4 ? multiply_integers<4> : multiply_integers<8>)(panel, inputs, out, ahead);
}

void write_panel(const Product& product, int rows, int first, float* sums) {
  const Matrix& matrix = product.matrix;
  int count = std::min(kPanel, matrix.outputs - first);
  for (size_t r = 0; r < size_t(rows); r++, sums += kPanel) {
    if (matrix.bias) {
      for (int i = 0; i < count; i++) sums[i] += matrix.bias[first + i];
    }
    size_t offset = (r * matrix.outputs + first) * size_of(product.type);
    from_float32(sums, count, product.type, static_cast<char*>(product.out) + offset);
  }
}

int panels_in(const Product& product) { return ceil_div(product.matrix.outputs, kPanel); }

}  // namespace

void multiply(Pool& pool, const Inputs& inputs, std::initializer_list<Product> products) {
  int panels = 0;
  for (const Product& product : products) panels += panels_in(product);
  pool.run(panels, [&](int panel) {
    const Product* product = products.begin();
    while (panel >= panels_in(*product)) panel -= panels_in(*product++);
    alignas(64) float sums[kMostInputs * kPanel];
    multiply_panel(product->matrix, inputs, panel * kPanel, sums);
    write_panel(*product, inputs.rows, panel * kPanel, sums);
  });
}

void Matrix::read_row(int index, float* to) const {
  const char* row = weight + size_t(index) * row_bytes();
  if (!bits) return to_float32(row, type, width, to);
  for (int g = 0, i = 0; g < groups(); g++) {
    float scale, offset;
    size_t at = (size_t(index) * groups() + g) * size_of(type);
    to_float32(scales + at, type, 1, &scale);
    to_float32(biases + at, type, 1, &offset);
    for (int end = i + group; i < end; i++) {
      int code = uint8_t(row[i * bits / 8]) >> i * bits % 8 & ((1 << bits) - 1);
      to[i] = code * scale + offset;
    }
  }
}

}  // namespace ds4
