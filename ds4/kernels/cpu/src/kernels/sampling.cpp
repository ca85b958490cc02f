#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "simd.h"

namespace ds4 {
namespace {

// A row of scores, padded with -inf to whole vectors.
struct Scores {
  float* values;
  int count, padded;
};

float top_k_floor(Scores scores, int k) {
  std::vector<float> best(k);
  std::partial_sort_copy(scores.values, scores.values + scores.count, best.begin(), best.end(),
                         std::greater());
  return best.back();
}

// Sorts only the narrow band of scores in which the mass runs out.
float top_p_floor(Scores scores, float floor, float top_p) {
  constexpr int kBands = 1024, kBandsPerUnit = 32;
  auto band_of = [](float score) { return int(std::min(-score * kBandsPerUnit, kBands - 1.0f)); };
  double masses[kBands] = {}, total = 0;
  for (int i = 0; i < scores.padded; i += kLanes) {
    Floats own = load<Floats>(scores.values + i), weights = exp_negative(own);
    if (max_of(own) < floor) continue;
    for (int lane = 0; lane < kLanes; lane++) {
      if (own[lane] >= floor) masses[band_of(own[lane])] += weights[lane];
    }
  }
  for (double mass : masses) total += mass;
  double wanted = top_p * total, above = 0;
  int band = 0;
  while (band < kBands - 1 && above + masses[band] < wanted) above += masses[band++];

  std::vector<float> ranked;
  for (int i = 0; i < scores.count; i++) {
    float score = scores.values[i];
    if (score >= floor && band_of(score) == band) ranked.push_back(score);
  }
  std::sort(ranked.begin(), ranked.end(), std::greater());
  for (float score : ranked) {
    floor = score;
    above += std::exp(score);
    if (above >= wanted) break;
  }
  return floor;
}

Words scramble(Words bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

uint32_t noisy_argmax(Scores scores, float floor, uint64_t key) {
  Words ids;
  for (int lane = 0; lane < kLanes; lane++) ids[lane] = lane;
  float best = -INFINITY;
  uint32_t token = 0;
  for (int i = 0; i < scores.padded; i += kLanes, ids += kLanes) {
    Floats own = load<Floats>(scores.values + i);
    Words bits = scramble(scramble(ids ^ uint32_t(key)) + uint32_t(key >> 32));
    Floats uniform = (to_floats(Ints(bits >> 9)) + 0.5f) * 0x1p-23f;
    // The noise is below -log(1 - uniform), which the exponent bounds. Few ids need logarithms.
    Floats most_noise = to_floats(127 - (Ints(1.0f - uniform) >> 23)) * 0.7f;
    Floats hopes = own >= floor ? own + most_noise : splat(-INFINITY);
    if (max_of(hopes) <= best) continue;
    for (int lane = 0; lane < kLanes; lane++) {
      if (hopes[lane] <= best) continue;
      float noisy = own[lane] - std::log(-std::log(uniform[lane]));
      if (noisy > best) best = noisy, token = i + lane;
    }
  }
  return token;
}

uint32_t sample_row(Scores scores, const Draw& draw) {
  Floats peaks = splat(-INFINITY);
  for (int i = 0; i < scores.padded; i += kLanes) {
    peaks = max(load<Floats>(scores.values + i), peaks);  // in this order, NaN loses
  }
  float peak = max_of(peaks);
  if (draw.temperature == 0 || !std::isfinite(peak)) {
    return (std::find(scores.values, scores.values + scores.count, peak) - scores.values) %
           scores.count;
  }
  for (int i = 0; i < scores.padded; i += kLanes) {
    Floats tempered = (load<Floats>(scores.values + i) - peak) / draw.temperature;
    store(scores.values + i, tempered <= 0 ? tempered : splat(-INFINITY));
  }
  float floor = -INFINITY;
  if (draw.top_k > 0 && draw.top_k < scores.count) floor = top_k_floor(scores, draw.top_k);
  if (draw.top_p < 1) floor = top_p_floor(scores, floor, draw.top_p);
  if (draw.min_p > 0) floor = std::max(floor, std::log(draw.min_p));
  return noisy_argmax(scores, floor, draw.key);
}

}  // namespace

void sample(Pool& pool, const Tensor& logits, const std::vector<Draw>& draws, uint32_t* tokens) {
  pool.run(draws.size(), [&](int row) {
    thread_local Scratch scratch;
    int count = logits.width(), padded = round_up(count, kLanes);
    float* values = scratch.get(padded);
    logits.read(logits.row(row), values);
    std::fill(values + count, values + padded, -INFINITY);
    tokens[row] = sample_row({values, count, padded}, draws[row]);
  });
}

}  // namespace ds4
