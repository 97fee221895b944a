// Fuzzy block counts and their TF-IDF cosine.
#pragma once

#include "score/bitmaps.h"
#include "score/groups.h"

CIGE_INLINE Floats term_frequency(Ints hits, int form) {
  const Floats count = __builtin_convertvector(hits, Floats);
  if (form != 1) return form == 0 ? count : least(count, splat<Floats>(1.f));
  // ln(1 + h) = e ln 2 + 2 atanh((m - 1) / (m + 1)) for 1 + h = m 2^e, with m within √2 of 1.
  const Ints bits = (Ints)(count + 1.f), exponent = (bits - 0x3F3504F3) >> 23;
  const Floats m = (Floats)(bits - (exponent << 23)), x = (m - 1.f) / (m + 1.f), square = x * x;
  const Floats series = 2.f + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7)));
  return __builtin_convertvector(exponent, Floats) * 0.69314718f + x * series;
}

// The product of the two weight vectors, and their squared norms.
struct Sums {
  double product, ours, theirs;
  double cosine() const {
    return ours > 0 && theirs > 0 ? std::min(1.0, product / std::sqrt(ours * theirs)) : 0;
  }
};

inline Sums add_terms(const Pair& pair, int form) {
  constexpr int kRun = 16 * kLanes;  // float sums this short lose nothing that matters
  double product = 0, ours = 0, theirs = 0;
  for (int32_t begin = 0; begin < pair.size; begin += kRun) {
    Floats sums[3] = {};
    for (int32_t i = begin; i < std::min(pair.size, begin + kRun); i += kLanes) {
      const Ints g = load<Ints>(&pair.hits[0][i]), r = load<Ints>(&pair.hits[1][i]);
      const Floats idf = load<Floats>(&pair.idf[i]);
      const Floats weight = __builtin_convertvector(load<Ints>(&pair.repeats[i]), Floats) * idf *
                            idf / __builtin_convertvector(greatest(g + r, splat<Ints>(1)), Floats);
      const Floats a = term_frequency(g, form), b = term_frequency(r, form);
      sums[0] += weight * (a * b);
      sums[1] += weight * (a * a);
      sums[2] += weight * (b * b);
    }
    product += fold<float, true>(sums[0]);
    ours += fold<float, true>(sums[1]);
    theirs += fold<float, true>(sums[2]);
  }
  return {product, ours, theirs};
}

// This thread's pair, with its hits counted; null if an id is out of range.
inline const Pair* count_pair(const Grids& generated, const Grids& reference, const Table& table,
                              const ScoreSettings& settings) {
  struct Scratch {
    Pair pair;
    BitmapCounter bitmaps;
    GroupCounter groups;
  };
  static thread_local const auto memory = std::make_unique<Scratch>();
  Scratch& scratch = *memory;
  Pair& pair = scratch.pair;
  if (!pair.prepare(generated, reference, table, settings)) return nullptr;
  GroupCounter::suits(pair) ? scratch.groups.count(pair) : scratch.bitmaps.count(pair);
  return &pair;
}

// Each generated grid has the same number of references. NaN where an id is out of range.
void score(const Grids& generated, const Grids& references, const Table& table,
           const ScoreSettings& settings, float* scores, int threads) {
  const int64_t each = references.count / generated.count;
  std::vector<double> pairs(references.count);
  parallel_for(references.count, 1, threads, [&](int64_t i, int64_t) {
    const Pair* pair = count_pair(generated.one(i / each), references.one(i), table, settings);
    pairs[i] = pair ? add_terms(*pair, settings.form).cosine() : NAN;
  });
  for (int64_t sample = 0; sample < generated.count; ++sample) {
    double total = 0;
    for (int64_t j = 0; j < each; ++j) total += pairs[sample * each + j];
    scores[sample] = static_cast<float>(total / each);
  }
}
