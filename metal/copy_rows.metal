// Lossless checkpoint pack and restore. Row r of each output is row (first + r) % source rows of
// its input while r < count, and zero after that. A thread moves 16 bytes of keys and of values.
//
// keys, values          [heads, source rows, KEY_WORDS or VALUE_WORDS of 16 bytes]
// span                  source rows, first, count, target rows
// new_keys, new_values  [heads, target rows, the same]

// ---- kernel body ----
constexpr int WORDS = KEY_WORDS > VALUE_WORDS ? KEY_WORDS : VALUE_WORDS;

const int word = thread_position_in_grid.x % WORDS;
const int row = thread_position_in_grid.x / WORDS;
const size_t head = thread_position_in_grid.y;

const bool live = row < span[2];
const size_t from = head * span[0] + (span[1] + row) % span[0];
const size_t to = head * span[3] + row;

if (word < KEY_WORDS) {
  uint4 bits = uint4(0u);
  if (live) {
    bits = ((const device uint4*)keys)[from * KEY_WORDS + word];
  }
  ((device uint4*)new_keys)[to * KEY_WORDS + word] = bits;
}
if (word < VALUE_WORDS) {
  uint4 bits = uint4(0u);
  if (live) {
    bits = ((const device uint4*)values)[from * VALUE_WORDS + word];
  }
  ((device uint4*)new_values)[to * VALUE_WORDS + word] = bits;
}
