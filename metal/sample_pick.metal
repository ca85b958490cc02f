// Sampling, second half. A threadgroup takes one row, and picks the kept token with the best
// score plus Gumbel noise. Nothing is sorted:
//   top-k  finds the k-th logit bit by bit, by counting the logits above a guess;
//   top-p  picks first, then checks the mass above the pick, and picks again above it if need be.
// Every pass skips the blocks whose peak is too low to matter.
//
// logits, peaks  as in sample_peaks
// draws          for each row, 8 words: key (low, high), top-k, and as floats the temperature,
//                top-p and min-p
// tokens         uint [rows]

namespace ds4 {

// Unsigned numbers in the order of the floats that they stand for.
inline uint rank_of(float x) {
  const uint bits = as_type<uint>(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

inline uint scramble(uint bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  return bits ^ (bits >> 16);
}

// Between -2.9 and 16.7.
inline float gumbel(int token, uint low, uint high) {
  const uint bits = scramble(scramble(uint(token) ^ low) + high);
  const float unit = (static_cast<float>(bits >> 9) + 0.5f) / 8388608.0f;
  return -metal::precise::log(-metal::precise::log(unit));
}

// One thread's view of a row. All threads must call each pass together, and get the same result.
template <typename T, int VOCABULARY, int THREADS>
struct Row {
  const device T* logits;
  const device float* peaks;
  threadgroup float* scratch;
  int id;
  float top;
  float temperature;

  float logit(int token) const thread {
    return static_cast<float>(logits[token]);
  }

  float score(float x) const thread {
    return (x - top) / temperature;
  }

  int end_of(int block) const thread {
    return metal::min(32 * block + 32, VOCABULARY);
  }

  bool has_at_least(float wanted, uint rank) const thread {
    float count = 0.0f;
    for (int block = id; 32 * block < VOCABULARY; block += THREADS) {
      count += rank_of(peaks[block]) >= rank ? 1.0f : 0.0f;
    }
    // So the loop below never opens as many blocks as are wanted.
    if (group_sum<THREADS>(count, scratch, id) >= wanted) {
      return true;
    }
    count = 0.0f;
    for (int block = id; 32 * block < VOCABULARY; block += THREADS) {
      if (rank_of(peaks[block]) >= rank) {
        for (int token = 32 * block; token < end_of(block); token++) {
          count += rank_of(logit(token)) >= rank ? 1.0f : 0.0f;
        }
      }
    }
    return group_sum<THREADS>(count, scratch, id) >= wanted;
  }

  // Only the first `digits` bits of a logit can be set.
  float kth_logit(uint k, int digits) const thread {
    uint rank = 0;
    for (int digit = 0; digit < digits; digit++) {
      const uint guess = rank | (0x80000000u >> digit);
      if (has_at_least(static_cast<float>(k), guess)) {
        rank = guess;
      }
    }
    const uint bits = rank >> 31 ? rank & 0x7FFFFFFFu : ~rank;
    return as_type<float>(bits & (0xFFFFFFFFu << (32 - digits)));
  }

  float mass_from(float least) const thread {
    float mass = 0.0f;
    for (int block = id; 32 * block < VOCABULARY; block += THREADS) {
      if (score(peaks[block]) >= least) {
        for (int token = 32 * block; token < end_of(block); token++) {
          const float s = score(logit(token));
          mass += s >= least ? metal::precise::exp(s) : 0.0f;
        }
      }
    }
    return group_sum<THREADS>(mass, scratch, id);
  }

  // The lowest of the tokens that hold the best merit. Token 0 if the logits are not numbers.
  int best_of(float merit, int token) const thread {
    const bool best = merit == group_max<THREADS>(merit, scratch, id);
    const float lowest = -group_max<THREADS>(best ? -float(token) : -INFINITY, scratch, id);
    return lowest < float(VOCABULARY) ? static_cast<int>(lowest) : 0;
  }

  int greedy() const thread {
    int first = VOCABULARY;
    for (int block = id; 32 * block < VOCABULARY; block += THREADS) {
      if (peaks[block] == top) {
        for (int token = 32 * block; token < end_of(block); token++) {
          first = logit(token) == top ? metal::min(first, token) : first;
        }
      }
    }
    return best_of(0.0f, first);
  }

  int pick_from(float least, uint low, uint high) const thread {
    float merit = -INFINITY;
    int pick = VOCABULARY;
    for (int block = id; 32 * block < VOCABULARY; block += THREADS) {
      if (score(peaks[block]) >= least) {
        for (int token = 32 * block; token < end_of(block); token++) {
          const float s = score(logit(token));
          const float noisy = s >= least ? s + gumbel(token, low, high) : -INFINITY;
          if (noisy > merit) {
            merit = noisy;
            pick = token;
          }
        }
      }
    }
    return best_of(merit, pick);
  }
};

} // namespace ds4

// ---- kernel body ----
constexpr int BLOCKS = (VOCABULARY + 31) / 32;

threadgroup float scratch[THREADS / 32];

const int id = thread_position_in_threadgroup.x;
const size_t index = threadgroup_position_in_grid.y;
const device uint* draw = draws + 8 * index;
const uint top_k = draw[2];
const float top_p = as_type<float>(draw[4]);
const float min_p = as_type<float>(draw[5]);

ds4::Row<T, VOCABULARY, THREADS> row;
row.logits = logits + index * VOCABULARY;
row.peaks = peaks + index * BLOCKS;
row.scratch = scratch;
row.id = id;
row.temperature = as_type<float>(draw[3]);

float top = -INFINITY;
for (int block = id; block < BLOCKS; block += THREADS) {
  top = metal::max(top, row.peaks[block]);
}
row.top = ds4::group_max<THREADS>(top, scratch, id);

int token = 0;
if (row.temperature == 0.0f) {
  token = row.greedy();
} else {
  // The best score is 0. Those under -32 add nothing to a float sum.
  float least = -32.0f;
  if (top_k > 0) {
    least = metal::max(least, row.score(row.kth_logit(top_k, DIGITS)));
  }
  float allowed = 0.0f;
  if (top_p < 1.0f) {
    allowed = top_p * row.mass_from(least);
  }
  if (min_p > 0.0f) {
    least = metal::max(least, metal::precise::log(min_p));
  }
  // No noise lifts a score under -20 past the best.
  least = metal::max(least, -20.0f);

  // A round leaves about half the mass of the one before, and always raises the floor.
  while (true) {
    token = row.pick_from(least, draw[0], draw[1]);
    const float picked = row.score(row.logit(token));
    if (top_p >= 1.0f || !(picked < 0.0f && picked >= least)) {
      break;
    }
    least = as_type<float>(as_type<uint>(picked) - 1u); // the next float up
    if (row.mass_from(least) < allowed) {
      break;
    }
  }
}
if (id == 0) {
  tokens[index] = uint(token);
}
