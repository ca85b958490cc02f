// A residual sum and its RMS norm. A threadgroup takes one row, and keeps it in registers.
//
// x, y         T [rows, WIDTH]
// weight       T [WIDTH]
// sum, normed  T [rows, WIDTH]

// ---- kernel body ----
constexpr int COLUMNS = WIDTH / 4;
constexpr int EACH = (COLUMNS + THREADS - 1) / THREADS;

threadgroup float scratch[THREADS / 32];

const int id = thread_position_in_threadgroup.x;
const size_t start = size_t(threadgroup_position_in_grid.y) * WIDTH;

float4 own[EACH];
float squares = 0.0f;
MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < EACH; i++) {
  const int column = i * THREADS + id;
  own[i] = float4(0.0f);
  if (column < COLUMNS) {
    own[i] = ds4::load4(x + start, column) + ds4::load4(y + start, column);
    ds4::store4(sum + start, column, own[i]);
  }
  squares += dot(own[i], own[i]);
}
squares = ds4::group_sum<THREADS>(squares, scratch, id);
const float scale = metal::precise::rsqrt(squares / WIDTH + eps);

MLX_MTL_PRAGMA_UNROLL
for (int i = 0; i < EACH; i++) {
  const int column = i * THREADS + id;
  if (column < COLUMNS) {
    ds4::store4(normed + start, column, own[i] * scale * ds4::load4(weight, column));
  }
}
