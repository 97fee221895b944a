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
        axes_(in.dim * round_up(2 * pairs, kDoubles)) {
    for (int64_t d = 0; d < dim_; ++d)
      std::copy_n(in.axes + d * in.axis_count, components_, &axes_[d * round_up(2 * pairs, kDoubles)]);
    points_.resize(branches_ * kFan * kFan * 2 * pairs);
    leaf_boxes_ = empty_boxes(branches_ * kFan);
    branch_boxes_ = empty_boxes(round_up(branches_, kFan));
    for (int64_t code = 0; code < branches_ * kFan * kFan; ++code) {
      const double* from = &projected[std::min(code, size_ - 1) * (in.axis_count + 1)];
      double components[2 * kMaxPairs] = {};
      std::copy_n(from, components_, components);
      int16_t point[2 * kMaxPairs];
      quantise(components, from[in.axis_count], 2 * pairs, point);
      for (int c = 0; c < 2 * pairs; ++c) {
        points_[place(code, c, 1)] = point[c];
        widen(leaf_boxes_, code / kFan, c, point[c]);
        widen(branch_boxes_, code / (kFan * kFan), c, point[c]);
      }
    }
  }

  // Finishes the query and returns its cost, or gives up before it costs `budget` and returns that.
  int64_t search(const ExactCodes& exact, Query& query, int64_t budget) const {
    switch (pairs_) {
      case 2: return Search<2>(*this, exact, query, budget).run();
      case 4: return Search<4>(*this, exact, query, budget).run();
      case 6: return Search<6>(*this, exact, query, budget).run();
      case 8: return Search<8>(*this, exact, query, budget).run();
      case 12: return Search<12>(*this, exact, query, budget).run();
      default: return Search<16>(*this, exact, query, budget).run();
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

  Buffer<int16_t> empty_boxes(int64_t count) const {
    Buffer<int16_t> boxes(count * 4 * pairs_);
    for (size_t i = 0; i < boxes.size(); ++i) boxes[i] = i / (2 * kFan) % 2 ? -kUnit : kUnit;
    return boxes;
  }

  void widen(Buffer<int16_t>& boxes, int64_t box, int c, int16_t value) const {
    int16_t* low = &boxes[place(box, c, 2)];
    low[0] = std::min(low[0], value);
    low[2 * kFan] = std::max(low[2 * kFan], value);
  }

  // Pulling a far latent in towards the centre only brings it nearer to every code.
  CIGE_INLINE void quantise(const double* components, double squared, int count, int16_t* to) const {
    const double scale = std::min(kUnit, kFar / std::sqrt(squared));
    const auto rounded = [scale](double value) { return static_cast<int32_t>(value * scale + 32768.5) - 32768; };
    for (int c = 0; c < count; ++c) {
      squared -= components[c] * components[c];
      to[c] = rounded(components[c]);
    }
    if (components_ < dim_) to[count - 1] = rounded(std::sqrt(std::max(squared, 0.0)));
  }

  template <int kPairs>
  class Search {
   public:
    Search(const Tree& tree, const ExactCodes& exact, Query& query, int64_t budget)
        : tree_(tree), exact_(exact), query_(query), budget_(budget) {}

    CIGE_INLINE int64_t run() {
      static thread_local Buffer<int32_t> scratch;
      const int64_t slots = round_up(tree_.branches_, kFan), most = slots * kFan * kFan + kFan;
      int32_t* to_branch = room(scratch, slots * (2 + kFan) + 2 * kFan + 2 * most);
      int32_t* branches = to_branch + slots;
      leaves_ = branches + slots + kFan;
      codes_ = leaves_ + slots * kFan + kFan;
      bounds_ = codes_ + most;
      embed();

      // The nearest leaf, then the rest of its branch, narrow the reach before the wide search.
      for (int64_t i = 0; i < slots; i += kFan) measure_boxes(tree_.branch_boxes_, i, to_branch + i);
      const int home = nearest(to_branch, tree_.branches_);
      alignas(64) int32_t to_leaf[kFan];
      measure_boxes(tree_.leaf_boxes_, home * kFan, to_leaf);
      const int first = nearest(to_leaf, kFan);
      leaves_[0] = home * kFan + first;
      if (!visit(1)) return budget_;
      to_leaf[first] = to_branch[home] = kNever;
      if (!visit(select(to_leaf, home * kFan, leaves_))) return budget_;

      int64_t branch_count = 0, leaf_count = 0;
      for (int64_t i = 0; i < slots; i += kFan)
        branch_count += select(to_branch + i, i, branches + branch_count);
      if (!afford((slots / kFan + branch_count) * kParts * (4 * kPairs + 4))) return budget_;
      for (int64_t i = 0; i < branch_count; ++i) {
        measure_boxes(tree_.leaf_boxes_, branches[i] * kFan, to_leaf);
        leaf_count += select(to_leaf, branches[i] * kFan, leaves_ + leaf_count);
      }
      return visit(leaf_count) ? spent_ : budget_;
    }

   private:
    static constexpr int32_t kNever = std::numeric_limits<int32_t>::max();

    CIGE_INLINE bool afford(int64_t cost) { return (spent_ += cost) < budget_; }

    CIGE_INLINE void embed() {
      constexpr int kVectors = ceil_div(2 * kPairs, kDoubles);
      Doubles sums[2][kVectors] = {};  // two chains hide the latency
      const double* axes = tree_.axes_.data();
      for (int64_t d = 0; d < tree_.dim_; d += 2)
        CIGE_UNROLL for (int odd = 0; odd < 2; ++odd, axes += kVectors * kDoubles)
          CIGE_UNROLL for (int v = 0; v < kVectors; ++v)
            if (d + odd < tree_.dim_) sums[odd][v] += query_.centred[d + odd] * load<Doubles>(axes + v * kDoubles);
      double components[kVectors * kDoubles];
      CIGE_UNROLL for (int v = 0; v < kVectors; ++v) store(components + v * kDoubles, sums[0][v] + sums[1][v]);
      int16_t point[2 * kPairs];
      tree_.quantise(components, query_.length * query_.length, 2 * kPairs, point);
      CIGE_UNROLL for (int p = 0; p < kPairs; ++p) point_[p] = (Shorts)splat<Ints>(load<int32_t>(point + 2 * p));
      spent_ = tree_.dim_ * kVectors * 2;
    }

    CIGE_INLINE void measure_boxes(const Buffer<int16_t>& boxes, int64_t first, int32_t* to) const {
      CIGE_UNROLL for (int part = 0; part < kParts; ++part) {
        const int16_t* low = &boxes[first * 4 * kPairs + part * 2 * kLanes];
        Ints sum{};
        CIGE_UNROLL for (int p = 0; p < kPairs; ++p, low += 4 * kFan) {
          const Shorts inside = least(greatest(point_[p], load<Shorts>(low)), load<Shorts>(low + 2 * kFan));
          sum = add_squares(sum, point_[p] - inside);
        }
        store(to + part * kLanes, sum);
      }
    }

    // The place of the least of `count` values. It overwrites the rest of their last 16.
    static CIGE_INLINE int nearest(int32_t* values, int64_t count) {
      Ints best = splat<Ints>(kNever), places{};
      for (int i = 0; i < round_up(count, kFan); i += kLanes) {
        const Ints here = lane_numbers() + i;
        const Ints v = here < static_cast<int32_t>(count) ? load<Ints>(values + i) : splat<Ints>(kNever);
        store(values + i, v);
        places = v < best ? here : places;
        best = least(v, best);
      }
      return places[__builtin_ctz(at_most(best, splat<Ints>(lane_min(best))))];
    }

    // Lists those of sixteen boxes that are within reach.
    CIGE_INLINE int select(const int32_t* distances, int32_t first, int32_t* to) const {
      int count = 0;
      CIGE_UNROLL for (int i = 0; i < kFan; i += kLanes) {
        const uint32_t bits = at_most(load<Ints>(distances + i), splat<Ints>(limit_));
        append(to + count, bits, lane_numbers() + (first + i));
        count += __builtin_popcount(bits);
      }
      return count;
    }

    CIGE_INLINE void offer(int32_t code) {
      exact_.offer(query_, std::min<int64_t>(code, tree_.size_ - 1));
      // Rounding both points moves each coordinate's difference by at most 1.
      const double reach = std::min(query_.reach * kUnit + std::sqrt(2.0 * kPairs) + 0.1, 40000.0);
      limit_ = query_.reach < 0 ? -1 : static_cast<int32_t>(reach * reach);
    }

    // Offers the codes of the listed leaves that may be within reach, the likeliest first.
    CIGE_INLINE bool visit(int64_t leaf_count) {
      if (!afford(leaf_count * kParts * (4 * kPairs + 6))) return false;
      const Ints limit = splat<Ints>(limit_);
      int64_t count = 0;
      for (int64_t i = 0; i < leaf_count; ++i) {
        CIGE_UNROLL for (int part = 0; part < kParts; ++part) {
          const int16_t* from = &tree_.points_[(int64_t{leaves_[i]} * kPairs * kFan + part * kLanes) * 2];
          Ints sum{};
          CIGE_UNROLL for (int p = 0; p < kPairs; ++p)
            sum = add_squares(sum, point_[p] - load<Shorts>(from + p * 2 * kFan));
          const uint32_t bits = at_most(sum, limit);
          append(bounds_ + count, bits, sum);
          append(codes_ + count, bits, lane_numbers() + (leaves_[i] * kFan + part * kLanes));
          count += __builtin_popcount(bits);
        }
      }
      if (count == 0) return true;
      const int likeliest = nearest(bounds_, count);
      offer(codes_[likeliest]);
      bounds_[likeliest] = kNever;
      int64_t left = 0;
      for (int64_t i = 0; i < count; i += kLanes) {
        const uint32_t bits = at_most(load<Ints>(bounds_ + i), splat<Ints>(limit_));
        append(codes_ + left, bits, load<Ints>(codes_ + i));
        append(bounds_ + left, bits, load<Ints>(bounds_ + i));
        left += __builtin_popcount(bits);
      }
      if (!afford((left + 1) * exact_.offer_cost())) return false;
      for (int64_t i = 0; i < left; ++i)
        if (bounds_[i] <= limit_) offer(codes_[i]);
      return true;
    }

    const Tree& tree_;
    const ExactCodes& exact_;
    Query& query_;
    const int64_t budget_;
    int64_t spent_ = 0;
    int32_t limit_ = kNever - 1;
    Shorts point_[kPairs];
    int32_t *leaves_, *codes_, *bounds_;
  };

  int pairs_, components_;
  int64_t dim_, size_, branches_;
  Buffer<double> axes_;
  Buffer<int16_t> points_, leaf_boxes_, branch_boxes_;
};
