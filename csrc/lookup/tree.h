// A screen for codebooks of low intrinsic dimension, as trained ones are.
//
// A point becomes a few 16-bit coordinates: its leading principal components and the length of the
// rest. That never lengthens a distance, except by rounding. Sixteen codes make a leaf and sixteen
// leaves a branch; a leaf or branch whose bounding box is out of reach is skipped.
#pragma once

#include "exact.h"

class Tree {
 public:
  static constexpr int kFan = 16, kMaxPairs = 16;

  // `projected` holds each code's components on all the axes, then its squared length.
  Tree(const CodesInput& in, const std::vector<double>& projected, int pairs)
      : pairs_(pairs),
        components_(in.dim <= 2 * pairs ? in.dim : 2 * pairs - 1),
        dim_(in.dim),
        size_(in.size),
        branches_(ceil_div(in.size, kFan * kFan)),
        axes_(round_up(in.dim, 2) * round_up(2 * pairs, kDoubles)) {
    for (int64_t d = 0; d < dim_; ++d)
      std::copy_n(in.axes + d * in.axis_count, components_,
                  &axes_[d * round_up(2 * pairs, kDoubles)]);
    points_.resize(branches_ * kFan * kFan * 2 * pairs);
    leaf_boxes_.resize(branches_ * kFan * 4 * pairs);
    branch_boxes_.resize(round_up(branches_, kFan) * 4 * pairs);
    for (int64_t code = 0; code < branches_ * kFan * kFan; ++code) {
      const double* from = &projected[std::min(code, size_ - 1) * (in.axis_count + 1)];
      double components[2 * kMaxPairs] = {};
      std::copy_n(from, components_, components);
      int16_t point[2 * kMaxPairs];
      quantise(components, from[in.axis_count], 2 * pairs, point);
      for (int c = 0; c < 2 * pairs; ++c) {
        points_[place(code, c, 1)] = point[c];
        widen(leaf_boxes_, kFan, code, c, point[c]);
        widen(branch_boxes_, kFan * kFan, code, c, point[c]);
      }
    }
  }

  // Finishes the queries that cost less than `budget`, and leaves the others in the list.
  // Returns the total cost, with `budget` for each of those.
  template <class Q>
  int64_t search(const ExactCodes& exact, std::vector<Q*>& queries, int64_t budget) const {
    switch (pairs_) {
      case 2:
        return Search<2, Q>(*this, exact, budget).run(queries);
      case 4:
        return Search<4, Q>(*this, exact, budget).run(queries);
      case 6:
        return Search<6, Q>(*this, exact, budget).run(queries);
      case 8:
        return Search<8, Q>(*this, exact, budget).run(queries);
      case 12:
        return Search<12, Q>(*this, exact, budget).run(queries);
      default:
        return Search<16, Q>(*this, exact, budget).run(queries);
    }
  }

 private:
  static constexpr int kParts = kFan / kLanes;
  // Codes lie within kUnit and latents within kFar: no difference or sum of squares overflows.
  static constexpr double kUnit = 12000, kFar = 20000;

  // Sixteen items share a run of vectors, one for each pair of coordinates and each of `sides`.
  int64_t place(int64_t item, int c, int sides) const {
    return ((item / kFan * pairs_ + c / 2) * sides * kFan + item % kFan) * 2 + c % 2;
  }

  // Makes the box of `span` codes that holds `code` hold its coordinate `c`.
  void widen(Buffer<int16_t>& boxes, int64_t span, int64_t code, int c, int16_t value) const {
    int16_t* low = &boxes[place(code / span, c, 2)];
    low[0] = code % span ? std::min(low[0], value) : value;
    low[2 * kFan] = code % span ? std::max(low[2 * kFan], value) : value;
  }

  // Pulling a far latent in towards the centre only brings it nearer to every code.
  CIGE_INLINE void quantise(const double* components, double squared, int count,
                            int16_t* to) const {
    const double scale = std::min(kUnit, kFar / std::sqrt(squared));
    const auto rounded = [scale](double value) {
      return static_cast<int32_t>(value * scale + 32768.5) - 32768;
    };
    for (int c = 0; c < count; ++c) {
      squared -= components[c] * components[c];
      to[c] = rounded(components[c]);
    }
    if (components_ < dim_) to[count - 1] = rounded(std::sqrt(std::max(squared, 0.0)));
  }

  template <int kPairs, class Q>
  class Search {
   public:
    Search(const Tree& tree, const ExactCodes& exact, int64_t budget)
        : tree_(tree), exact_(exact), budget_(budget), slots_(round_up(tree.branches_, kFan)) {
      static thread_local Buffer<int32_t> scratch;
      const int64_t leaves = slots_ * kFan, codes = leaves * kFan + kFan;
      bounds_ = room(scratch, 2 * codes + (1 + kParts) * leaves + (kGroup + 1) * slots_ + 2 * kFan);
      codes_ = bounds_ + codes;
      to_branches_ = codes_ + codes;
      branches_ = to_branches_ + kGroup * slots_;
      leaves_ = branches_ + slots_ + kFan;
      firsts_ = leaves_ + leaves + kFan;
    }

    // Each step is a chain of dependent operations. Taking several queries through one step
    // before the next lets the processor overlap their chains.
    __attribute__((noinline)) int64_t run(std::vector<Q*>& queries) {
      int64_t total = 0;
      size_t kept = 0;
      for (size_t begin = 0; begin < queries.size(); begin += kGroup) {
        Walk walks[kGroup];
        const int count = std::min<size_t>(kGroup, queries.size() - begin);
        for (int i = 0; i < count; ++i)
          embed(walks[i], queries[begin + i], to_branches_ + i * slots_);
        for (int i = 0; i < count; ++i) find_home(walks[i]);
        if constexpr (kSeveral) {
          for (int i = 0; i < count; ++i) offer_guesses(walks[i]);
        } else {
          for (int i = 0; i < count; ++i) guess(walks[i]);
          for (int i = 0; i < count; ++i) offer(walks[i], walks[i].guess);
        }
        for (int i = 0; i < count; ++i) {
          if (!finish(walks[i])) queries[kept++] = walks[i].query;
          total += std::min(walks[i].spent, budget_);
        }
      }
      queries.resize(kept);
      return total;
    }

   private:
    static constexpr int kGroup = 16;
    static constexpr bool kSeveral = std::is_same_v<Q, Shortlist>;
    static constexpr int32_t kNever = std::numeric_limits<int32_t>::max();

    struct Walk {
      Q* query;
      int32_t* to_branch;  // squared distances, like `limit`
      int32_t point[kPairs];
      int32_t home, guess, limit;
      int64_t spent;
    };
    struct Point {
      CIGE_INLINE explicit Point(const Walk& walk) {
        CIGE_UNROLL
        for (int p = 0; p < kPairs; ++p) pairs[p] = (Shorts)splat<Ints>(walk.point[p]);
      }
      Shorts pairs[kPairs];
    };

    CIGE_INLINE void embed(Walk& walk, Q* query, int32_t* to_branch) const {
      constexpr int kVectors = ceil_div(2 * kPairs, kDoubles);
      Doubles sums[2][kVectors] = {};  // two chains hide the latency
      const double* axes = tree_.axes_.data();
      for (int64_t d = 0; d < tree_.dim_; d += 2) CIGE_UNROLL
      for (int odd = 0; odd < 2; ++odd) CIGE_UNROLL
      for (int v = 0; v < kVectors; ++v, axes += kDoubles)
        sums[odd][v] += query->centred[d + odd] * load<Doubles>(axes);
      double components[kVectors * kDoubles];
      CIGE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(components + v * kDoubles, sums[0][v] + sums[1][v]);
      int16_t point[2 * kPairs];
      tree_.quantise(components, query->length * query->length, 2 * kPairs, point);
      std::memcpy(walk.point, point, sizeof point);
      walk.query = query;
      walk.to_branch = to_branch;
      walk.spent = tree_.dim_ * kVectors * 2 + (slots_ / kFan + 1 + kFan) * kStepCost;
    }

    CIGE_INLINE void find_home(Walk& walk) const {
      const Point point(walk);
      for (int64_t i = 0; i < slots_; i += kLanes)
        store(walk.to_branch + i, to_boxes(point, tree_.branch_boxes_, i));
      walk.home = nearest(walk.to_branch, tree_.branches_);
    }

    // A near code of the nearest branch: its distance narrows the search.
    CIGE_INLINE void guess(Walk& walk) const {
      const Point point(walk);
      const int32_t first = walk.home * kFan * kFan;
      Ints best = splat<Ints>(kNever);  // the low byte holds the code
      for (int i = 0; i < kFan * kFan; i += kLanes)
        best = least(best, (to_codes(point, first + i) & ~255) | (lane_numbers() + i));
      walk.guess = first + (lane_min(best) & 255);
    }

    // For a shortlist: offers about as many of the nearest branch's codes as it holds. `guess`
    // becomes the distance up to which they were offered.
    CIGE_INLINE void offer_guesses(Walk& walk) const {
      const Point point(walk);
      const int32_t first = walk.home * kFan * kFan;
      const int32_t wanted = walk.query->wanted;
      for (int i = 0; i < kFan * kFan; i += kLanes) store(bounds_ + i, to_codes(point, first + i));
      const auto within = [&](int i) {
        return at_most(load<Ints>(bounds_ + i), splat<Ints>(walk.guess));
      };
      const auto set_guess = [&](int32_t level) {  // bisecting a float's bits bisects its logarithm
        walk.guess = static_cast<int32_t>(load<float>(&level)) - 1;
      };
      int32_t level = 0x4EFC0000;  // above every distance, and below 2³¹
      for (int32_t step = 1 << 27; step >= 1 << 19; step >>= 1) {
        set_guess(level - step);
        int count = 0;
        for (int i = 0; i < kFan * kFan; i += kLanes) count += __builtin_popcount(within(i));
        level -= count >= wanted ? step : 0;
      }
      set_guess(level);
      int count = 0;
      for (int i = 0; i < kFan * kFan; i += kLanes)
        count += list(codes_ + count, within(i), first + i);
      for (int i = 0; i < count; ++i) offer(walk, codes_[i]);
    }

    // Which of kLanes codes from `first` on were offered as guesses.
    static CIGE_INLINE uint32_t guessed(const Walk& walk, int32_t first, Ints distances) {
      if constexpr (kSeveral)
        return first / (kFan * kFan) == walk.home ? at_most(distances, splat<Ints>(walk.guess)) : 0;
      return uint32_t{walk.guess / kLanes == first / kLanes} << walk.guess % kLanes;
    }

    // Offers every other code that is within reach, the likeliest first.
    CIGE_INLINE bool finish(Walk& walk) const {
      const auto afford = [&](int64_t cost) { return (walk.spent += cost) < budget_; };
      const Point point(walk);
      const Ints limit = splat<Ints>(walk.limit);
      int32_t* __restrict branches = branches_, * __restrict leaves = leaves_, * __restrict firsts = firsts_;
      int32_t* __restrict codes = codes_, * __restrict bounds = bounds_;
      int64_t branch_count = 0, leaf_count = 0, count = 0;
      for (int i = 0; i < slots_; i += kLanes)
        branch_count +=
            list(branches + branch_count, at_most(load<Ints>(walk.to_branch + i), limit), i);
      if (!afford(branch_count * kStepCost)) return false;
      for (int64_t i = 0; i < branch_count; ++i) CIGE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int32_t first = branches[i] * kFan + part * kLanes;
        leaf_count += list(leaves + leaf_count,
                           at_most(to_boxes(point, tree_.leaf_boxes_, first), limit), first);
      }
      if (!afford(leaf_count * kStepCost)) return false;
      // Few vectors of codes hold one within reach, so those are picked out first.
      int64_t vectors = 0;
      for (int64_t i = 0; i < leaf_count; ++i) CIGE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int32_t first = leaves[i] * kFan + part * kLanes;
        const Ints distances = to_codes(point, first);
        store(bounds + vectors * kLanes, distances);
        firsts[vectors] = first;
        vectors += at_most(distances, limit) != 0;
      }
      for (int64_t i = 0; i < vectors; ++i) {
        const Ints distances = load<Ints>(bounds + i * kLanes);
        const int32_t first = firsts[i];
        const uint32_t real =
            at_most(lane_numbers(), splat<Ints>(static_cast<int32_t>(tree_.size_ - 1 - first)));
        const uint32_t bits = at_most(distances, limit) & real & ~guessed(walk, first, distances);
        append(bounds + count, bits, distances);
        count += list(codes + count, bits, first);
      }
      if (count == 0) return true;
      const int likeliest = nearest(bounds, count);
      offer(walk, codes[likeliest]);
      bounds[likeliest] = kNever;
      int64_t left = 0;
      for (int64_t i = 0; i < count; i += kLanes) {
        const uint32_t bits = at_most(load<Ints>(bounds + i), splat<Ints>(walk.limit));
        append(codes + left, bits, load<Ints>(codes + i));
        append(bounds + left, bits, load<Ints>(bounds + i));
        left += __builtin_popcount(bits);
      }
      if (!afford((left + 1) * exact_.offer_cost())) return false;
      for (int64_t i = 0; i < left; ++i)
        if (bounds[i] <= walk.limit) offer(walk, codes[i]);
      return true;
    }

    CIGE_INLINE void offer(Walk& walk, int32_t code) const {
      exact_.offer(*walk.query, std::min<int64_t>(code, tree_.size_ - 1));
      // Rounding both points moves each coordinate's difference by at most 1.
      const double reach =
          std::min(walk.query->reach * kUnit + std::sqrt(2.0 * kPairs) + 0.1, 40000.0);
      walk.limit = walk.query->reach < 0 ? -1 : static_cast<int32_t>(reach * reach);
    }

    // Squared distances to kLanes codes, or boxes, from `first` on.
    CIGE_INLINE Ints to_codes(const Point& point, uint64_t first) const {
      const int16_t* from = &tree_.points_[(first / kFan * kPairs * kFan + first % kFan) * 2];
      Ints sum{};
      CIGE_UNROLL
      for (int p = 0; p < kPairs; ++p)
        sum = add_squares(sum, point.pairs[p] - load<Shorts>(from + p * 2 * kFan));
      return sum;
    }

    static CIGE_INLINE Ints to_boxes(const Point& point, const Buffer<int16_t>& boxes,
                                     uint64_t first) {
      const int16_t* low = &boxes[(first / kFan * kPairs * 2 * kFan + first % kFan) * 2];
      Ints sum{};
      CIGE_UNROLL
      for (int p = 0; p < kPairs; ++p, low += 4 * kFan) {
        const Shorts inside =
            least(greatest(point.pairs[p], load<Shorts>(low)), load<Shorts>(low + 2 * kFan));
        sum = add_squares(sum, point.pairs[p] - inside);
      }
      return sum;
    }

    // Appends first + lane for each lane in `bits`, and says how many.
    static CIGE_INLINE int list(int32_t* to, uint32_t bits, int32_t first) {
      append(to, bits, lane_numbers() + first);
      return __builtin_popcount(bits);
    }

    // The place of the least of `count` values. It overwrites the rest of their last 16.
    static CIGE_INLINE int nearest(int32_t* values, int64_t count) {
      Ints best = splat<Ints>(kNever), places{};
      for (int i = 0; i < round_up(count, kFan); i += kLanes) {
        const Ints here = lane_numbers() + i;
        const Ints v =
            here < static_cast<int32_t>(count) ? load<Ints>(values + i) : splat<Ints>(kNever);
        store(values + i, v);
        places = v < best ? here : places;
        best = least(v, best);
      }
      return places[__builtin_ctz(at_most(best, splat<Ints>(lane_min(best))))];
    }

    static constexpr int64_t kStepCost = kParts * (4 * kPairs + 6);  // of sixteen codes or boxes
    const Tree& tree_;
    const ExactCodes& exact_;
    const int64_t budget_, slots_;
    int32_t *bounds_, *codes_, *to_branches_, *branches_, *leaves_, *firsts_;
  };

  int pairs_, components_;
  int64_t dim_, size_, branches_;
  Buffer<double> axes_;
  Buffer<int16_t> points_, leaf_boxes_, branch_boxes_;
};
