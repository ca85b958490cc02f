// Checkpoint restore from 8 bits, to the start of buffers whose other rows are zero.
//
// *_codes, *_scales  as in pack_8bit
// span               count, target rows
// keys, values       T [heads, target rows, KEY_SIZE or VALUE_SIZE]

namespace ds4 {

// The index-th run of four codes, in one load.
inline float4 load_codes(const device int8_t* codes, size_t index) {
  const uint bytes = ((const device uint*)codes)[index];
  float4 x = float4(0.0f);
  for (int i = 0; i < 4; i++) {
    const int code = static_cast<int>((bytes >> (8 * i)) & 0xFFu);
    x[i] = static_cast<float>(code < 128 ? code : code - 256);
  }
  return x;
}

} // namespace ds4

// ---- kernel body ----
constexpr int COLUMNS = (KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE) / 4;

const int column = thread_position_in_grid.x % COLUMNS;
const int row = thread_position_in_grid.x / COLUMNS;
const size_t head = thread_position_in_grid.y;

const bool live = row < span[0];
const size_t from = head * span[0] + row;
const size_t to = head * span[1] + row;

if (column < KEY_SIZE / 4) {
  const size_t at = from * (KEY_SIZE / 4) + column;
  float4 x = float4(0.0f);
  if (live) {
    x = ds4::load_codes(key_codes, at) * float(key_scales[at / 8]);
  }
  ds4::store4(keys + to * KEY_SIZE, column, x);
}
if (column < VALUE_SIZE / 4) {
  const size_t at = from * (VALUE_SIZE / 4) + column;
  float4 x = float4(0.0f);
  if (live) {
    x = ds4::load_codes(value_codes, at) * float(value_scales[at / 8]);
  }
  ds4::store4(values + to * VALUE_SIZE, column, x);
}
