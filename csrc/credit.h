// What each generated token adds to its pair's cosine; cige_fast/ops/credit.py has the formula.
#pragma once

#include "score.h"

constexpr float kMostOfNorm = 0.75f;  // MOST_OF_NORM of cige_fast/ops/credit.py

// Adds `share` of each generated block's effect to the credits of its tokens.
inline void add_credits(const Pair& pair, int form, float share, float* __restrict credits) {
  const Sums sums = add_terms(pair, form);
  if (!(sums.product > 0)) return;
  const auto [start, height, width] = pair.sides[0];
  const int32_t size = height * width, last = (pair.n - 1) * (width + 1);
  static thread_local Buffer<float> scratch;
  float* __restrict effects = room(scratch, size + kLanes);
  const float by_product = 1 / sums.product, by_norm = 1 / sums.ours, scale = share * sums.cosine();
  for (int32_t i = 0; i < size; i += kLanes) {
    const Ints g = greatest(load<Ints>(&pair.hits[0][i]), splat<Ints>(1));
    const Floats idf = load<Floats>(&pair.idf[i]), with = term_frequency(g, form);
    const Floats without = term_frequency(g - 1, form), lost = idf * idf * (with - without);
    const Floats one = splat<Floats>(1.f);
    const Floats product =
        least(lost * term_frequency(load<Ints>(&pair.hits[1][i]), form) * by_product, one);
    const Floats norm = least(lost * (with + without) * by_norm, splat<Floats>(kMostOfNorm));
    const Floats root = square_root(1.f - norm);
    store(effects + i, scale * (product - norm / (1.f + root)) / root);
  }
  // Only the first block of a run was counted. No block starts in the last columns.
  float effect = 0;
  for (int32_t i = 0, end = 0; i < size - last; ++i) {
    effect = pair.repeats[i] ? effects[i] : effect;
    end = pair.repeats[i] ? i + pair.repeats[i] : end;
    effects[i] = i < end ? effect : 0;
  }
  for (int dy = 0; dy < pair.n; ++dy)
    for (int dx = 0; dx < pair.n; ++dx)
      for (int32_t i = 0; i < size - last; ++i) credits[i + dy * width + dx] += effects[i];
}

// Each generated grid has the same number of references. NaN where an id is out of range.
void credit(const Grids& generated, const Grids& references, const Table& table,
            const ScoreSettings& settings, float* credits, int threads) {
  const int64_t each = references.count / generated.count;
  const int64_t size = generated.height * generated.width;
  parallel_for(generated.count, 1, threads, [&](int64_t i, int64_t) {
    float* own = credits + i * size;
    std::fill_n(own, size, 0.f);
    for (int64_t j = i * each; j < (i + 1) * each; ++j) {
      const Pair* pair = count_pair(generated.one(i), references.one(j), table, settings);
      pair ? add_credits(*pair, settings.form, 1.f / each, own) : void(std::fill_n(own, size, NAN));
    }
  });
}
