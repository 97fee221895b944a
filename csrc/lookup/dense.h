// Screens that measure every code: in bytes where that tells codes apart, or else in floats.
#pragma once

#include "../tile.h"
#include "exact.h"

// A latent as a dense screen holds it. A code matters only if its measure is at most limit().
struct Probe {
  Query* query;
  uint32_t* words;
  float factor = 0;
  double margin = 0;
};

// Measures |code|² - 2 latent·code with both rounded to bytes.
class ByteScreen {
 public:
  ByteScreen(const CodesInput& in, const ExactCodes& exact)
      : depth(ceil_div(in.dim, 4)),
        dim_(in.dim),
        panels_(round_up(in.size, kPanel) * depth),
        offsets_(round_up(in.size, kPanel)),
        lengths_(offsets_.size(), INFINITY) {
    std::vector<double> code(dim_);
    std::vector<int8_t> bytes(4 * depth);
    for (int64_t k = 0; k < in.size; ++k) {
      exact.centred(in, k, code.data());
      step_ = std::max(step_, largest(code.data()) / 127);
    }
    for (int64_t k = 0; k < in.size; ++k) {
      exact.centred(in, k, code.data());
      rounding_ = std::max(rounding_, round(code.data(), step_, 0, bytes.data()));
      double squared = 0;
      for (int64_t d = 0; d < dim_; ++d) {
        squared += code[d] * code[d];
        offsets_[k] -= (kByteLevels + 1) * bytes[d];
      }
      lengths_[k] = squared;
      for (int64_t word = 0; word < depth; ++word)
        panels_[panel_place(k, word, depth)] = load<uint32_t>(&bytes[4 * word]);
    }
  }

  void start(Probe& probe) const {
    const Query& query = *probe.query;
    const double step = largest(query.centred) / kByteLevels;
    probe.words[depth - 1] = 0;
    const double moved =
        round(query.centred, step, kByteLevels + 1, reinterpret_cast<int8_t*>(probe.words));
    probe.factor = -2 * step * step_;
    probe.margin = 2 * (moved * (1 + rounding_) + query.length * rounding_) +
                   1e-6 * (1 + query.length) + 1e-12 * query.length * query.length;
  }

  float limit(const Probe& probe) const {
    const Query& query = *probe.query;
    return (query.reach - query.length) * (query.reach + query.length) + probe.margin;
  }

  CIGE_INLINE Tile<Floats> measure(const uint32_t* const* rows, const float* factors,
                                   int64_t first) const {
    Tile<Ints> products(&offsets_[first]);
    products.add<ByteScreen>(rows, &panels_[first * depth], depth);
    Tile<Floats> measures(&lengths_[first]);
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) CIGE_UNROLL
    for (int c = 0; c < kColumns; ++c)
      measures.sums[r][c] += factors[r] * __builtin_convertvector(products.sums[r][c], Floats);
    return measures;
  }

  static CIGE_INLINE Ints step(Ints sum, Words a, Words b) {
    return add_bytes(sum, (Ints)a, (Ints)b);
  }

  int64_t cost() const { return lengths_.size() / kLanes * (depth * kByteCost + 4); }

  const int64_t depth;

 private:
  double largest(const double* values) const {
    int64_t bits = 0;  // the bits of a magnitude order as integers, which vectorises
    for (int64_t d = 0; d < dim_; ++d) bits = std::max(bits, load<int64_t>(values + d) & INT64_MAX);
    return std::max(load<double>(&bits), 1e-15);
  }

  // Writes offset + the nearest multiple of `step`; returns how far that moves the point.
  double round(const double* values, double step, int offset, int8_t* __restrict to) const {
    const double inverse = 1 / step;
    int64_t moved = 0;  // in 1024ths of a step, rounded up, as integer sums vectorise
    for (int64_t d = 0, dim = dim_; d < dim; ++d) {
      const int32_t level = static_cast<int32_t>(values[d] * inverse + 256.5) - 256;
      const int32_t error = static_cast<int32_t>(std::abs(values[d] * inverse - level) * 1024) + 1;
      to[d] = static_cast<int8_t>(level + offset);
      moved += error * error;
    }
    return std::sqrt(static_cast<double>(moved)) * step / 1024;
  }

  int64_t dim_;
  double step_ = 0, rounding_ = 0;
  Buffer<uint32_t> panels_;
  Buffer<int32_t> offsets_;  // undo the offset of the latent's unsigned bytes
  Buffer<float> lengths_;
};

// Measures |latent - code|² term by term, which stays accurate however the codes crowd.
class FloatScreen {
 public:
  FloatScreen(const CodesInput& in, const ExactCodes& exact)
      : depth(in.dim),
        panels_(round_up(in.size, kPanel) * depth),
        starts_(round_up(in.size, kPanel), INFINITY) {
    std::vector<double> code(depth);
    for (int64_t k = 0; k < in.size; ++k) {
      exact.centred(in, k, code.data());
      starts_[k] = 0;
      for (int64_t d = 0; d < depth; ++d) store<float>(&panels_[panel_place(k, d, depth)], code[d]);
    }
  }

  void start(Probe& probe) const {
    for (int64_t d = 0; d < depth; ++d) store<float>(probe.words + d, probe.query->centred[d]);
  }

  float limit(const Probe& probe) const {
    const double reach = probe.query->reach + 0x1p-23 * (probe.query->length + probe.query->reach);
    return reach * reach * (1 + 0x1p-24 * 1.01 * (depth + 4)) + 1e-37 * depth;
  }

  CIGE_INLINE Tile<Floats> measure(const uint32_t* const* rows, const float*, int64_t first) const {
    Tile<Floats> measures(&starts_[first]);
    measures.add<FloatScreen>(rows, &panels_[first * depth], depth);
    return measures;
  }

  static CIGE_INLINE Floats step(Floats sum, Words a, Words b) {
    const Floats difference = (Floats)a - (Floats)b;
    return sum + difference * difference;
  }

  int64_t cost() const { return starts_.size() / kLanes * (2 * depth + 3); }

  const int64_t depth;

 private:
  Buffer<uint32_t> panels_;
  Buffer<float> starts_;  // infinite for the padding
};

constexpr int kChunk = 1024;  // codes whose measures, for kRows latents, stay in the first cache

template <class Screen>
__attribute__((noinline)) void measure_chunk(const Screen& screen, const Probe* probes, int count,
                                             int64_t first, int size, float* measures,
                                             Floats* lowest) {
  const uint32_t* rows[kRows];
  float factors[kRows];
  for (int r = 0; r < kRows; ++r) {
    rows[r] = probes[std::min(r, count - 1)].words;
    factors[r] = probes[std::min(r, count - 1)].factor;
    lowest[r] = splat<Floats>(INFINITY);
  }
  for (int column = 0; column < size; column += kPanel) {
    const Tile<Floats> tile = screen.measure(rows, factors, first + column);
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Floats low = lowest[r];
      CIGE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        store(measures + r * kChunk + column + c * kLanes, tile.sums[r][c]);
        low = least(low, tile.sums[r][c]);
      }
      lowest[r] = low;
    }
  }
}

// A measure that at least `wanted` codes of a chunk do not exceed, and few more: the wanted-th
// least of the minima of disjoint groups. Neighbouring codes fall into different groups.
inline float shortlist_bound(const float* measures, int size, int wanted) {
  constexpr int kGroups = 2 * kMaxNearest, kVectors = kGroups / kLanes;
  float minima[kGroups];
  for (int v = 0; v < kVectors; ++v) {
    Floats low = splat<Floats>(std::numeric_limits<float>::max());  // the padding is beyond it
    for (int i = v * kLanes; i < size; i += kGroups) low = least(low, load<Floats>(measures + i));
    store(minima + v * kLanes, low);
  }
  Ints at_or_below[kVectors] = {};
  for (const float minimum : minima) CIGE_UNROLL
  for (int v = 0; v < kVectors; ++v) at_or_below[v] -= minimum <= load<Floats>(minima + v * kLanes);
  Floats bound = splat<Floats>(INFINITY);
  for (int v = 0; v < kVectors; ++v)
    bound = at_or_below[v] >= wanted ? least(bound, load<Floats>(minima + v * kLanes)) : bound;
  return lane_min(bound);
}

// Offers the codes of one chunk that may matter, the likeliest first. False past `most` offers.
template <class Q, class Screen>
bool offer_chunk(const Screen& screen, const ExactCodes& exact, const Probe& probe, int64_t first,
                 int size, float* measures, float lowest, int64_t most) {
  Q& query = static_cast<Q&>(*probe.query);
  const auto current_limit = [&] {  // finite, so that the padding is never offered
    return std::min(screen.limit(probe), std::numeric_limits<float>::max());
  };
  if (query.reach < 0 || lowest > current_limit()) return true;
  // Which vectors of measures hold one at most `limit`: found first, with no branch to mispredict.
  const auto offer_up_to = [&](float limit, bool once) {
    int32_t places[kChunk / kLanes];
    int count = 0;
    for (int i = 0; i < size; i += kLanes) {
      places[count] = i;
      count += at_most(load<Floats>(measures + i), splat<Floats>(limit)) != 0;
    }
    for (int v = 0; v < count; ++v) {
      for (uint32_t bits;
           (bits = at_most(load<Floats>(measures + places[v]), splat<Floats>(limit)));) {
        const int i = places[v] + __builtin_ctz(bits);
        exact.offer(query, first + i);
        measures[i] = INFINITY;
        if (once || query.reach < 0 || query.offers > most) return;
        limit = std::min(limit, current_limit());
      }
    }
  };
  if constexpr (std::is_same_v<Q, Shortlist>) {
    if (query.count < query.wanted)
      offer_up_to(shortlist_bound(measures, size, query.wanted), false);
  } else {
    offer_up_to(lowest, true);
  }
  if (query.reach >= 0) offer_up_to(current_limit(), false);
  return query.offers <= most;
}

// Finishes the queries that need at most `most` offers in all, and leaves the others in the list.
template <class Screen, class Q>
void sweep(const Screen& screen, const ExactCodes& exact, std::vector<Q*>& queries, int64_t most) {
  static thread_local Buffer<uint32_t> words;
  alignas(64) float measures[kRows * kChunk];
  room(words, queries.size() * screen.depth);
  std::vector<Probe> probes;
  probes.reserve(queries.size());
  for (Query* query : queries) {
    probes.push_back({query, &words[probes.size() * screen.depth]});
    screen.start(probes.back());
  }
  queries.clear();
  for (int64_t first = 0; first < exact.size; first += kChunk) {
    const int size = std::min<int64_t>(kChunk, round_up(exact.size - first, kPanel));
    size_t kept = 0;
    for (size_t row = 0; row < probes.size(); row += kRows) {
      const int count = std::min<size_t>(kRows, probes.size() - row);
      Floats lowest[kRows];
      measure_chunk(screen, &probes[row], count, first, size, measures, lowest);
      for (int r = 0; r < count; ++r) {
        const Probe probe = probes[row + r];
        if (offer_chunk<Q>(screen, exact, probe, first, size, measures + r * kChunk,
                           lane_min(lowest[r]), most)) {
          probes[kept++] = probe;
        } else {
          queries.push_back(static_cast<Q*>(probe.query));
        }
      }
    }
    probes.resize(kept);
  }
}
