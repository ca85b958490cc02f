// Checkpoint pack to 8 bits. Row r of the outputs is row (first + r) % source rows of the input.
// Eight lanes take a group of 32 values, and agree on its scale.
//
// keys, values  T [heads, source rows, KEY_SIZE or VALUE_SIZE]
// span          source rows, first, count
// *_codes       int8 [heads, count, size]
// *_scales      float [heads, count, size / 32]

namespace ds4 {

// Every lane must call this, for the shuffles. Those past the end of the row write nothing.
template <typename T, int SIZE>
inline void quantize(
    const device T* row, device int8_t* codes, device float* scales, int column) {
  const float4 x = load4(row, metal::min(column, SIZE / 4 - 1));
  float largest = 0.0f;
  for (int i = 0; i < 4; i++) {
    largest = metal::max(largest, metal::abs(x[i]));
  }
  const float scale = team_max<8>(largest) / 127.0f;
  if (column >= SIZE / 4) {
    return;
  }

  uint bytes = 0;
  for (int i = 0; i < 4; i++) {
    const float code = metal::rint(x[i] / (scale > 0.0f ? scale : 1.0f));
    const int clipped = static_cast<int>(metal::min(metal::max(code, -127.0f), 127.0f));
    bytes |= uint(clipped & 0xFF) << (8 * i);
  }
  ((device uint*)codes)[column] = bytes;
  if (column % 8 == 0) {
    scales[column / 8] = scale;
  }
}

} // namespace ds4

// ---- kernel body ----
constexpr int COLUMNS = (KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE) / 4;

const int column = thread_position_in_grid.x % COLUMNS;
const int row = thread_position_in_grid.x / COLUMNS;
const size_t head = thread_position_in_grid.y;

const size_t from = head * span[0] + (span[1] + row) % span[0];
const size_t to = head * span[2] + row;

ds4::quantize<T, KEY_SIZE>(
    keys + from * KEY_SIZE,
    key_codes + to * KEY_SIZE,
    key_scales + to * (KEY_SIZE / 32),
    column);
ds4::quantize<T, VALUE_SIZE>(
    values + from * VALUE_SIZE,
    value_codes + to * VALUE_SIZE,
    value_scales + to * (VALUE_SIZE / 32),
    column);
