// Sampling, first half: the largest logit of each block of 32, found by the whole GPU.
//
// logits  T [rows, VOCABULARY]
// peaks   float [rows, blocks]

// ---- kernel body ----
constexpr int BLOCKS = (VOCABULARY + 31) / 32;

const int token = thread_position_in_grid.x;
const size_t row = thread_position_in_grid.y;

float logit = -INFINITY;
if (token < VOCABULARY) {
  logit = static_cast<float>(logits[row * VOCABULARY + token]);
}
const float peak = simd_max(logit);
if (thread_index_in_simdgroup == 0) {
  peaks[row * BLOCKS + token / 32] = peak;
}
