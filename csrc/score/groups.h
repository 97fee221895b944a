// Counting in linear time, for large grids. For each position, blocks are grouped by their id
// there. Two blocks that agree on t or more positions are counted once: in the group of the
// position after which they agree on exactly t - 1.
#pragma once

#include "pair.h"
#include "subsets.h"

class GroupCounter {
 public:
  static bool suits(const Pair& pair) {
    return pair.n == 1 || ((pair.n == 2 || pair.threshold == pair.n * pair.n) && pair.size > 3000);
  }

  void count(Pair& pair) {
    std::copy_n(pair.idf.data(), pair.size, room(own_idf_, pair.size));
    for (int s = 0; s < 2; ++s) {  // each block matches its own run
      const auto [start, height, width] = pair.sides[s];
      std::copy_n(&pair.repeats[start], height * width, &pair.hits[s][start]);
    }
    for (int position = 0; position + pair.threshold <= pair.n * pair.n; ++position) {
      const auto [small, total] = sort(pair, position);
      for (int32_t begin = 0, end; begin < total; begin = end) {  // in pieces that stay in cache
        const int32_t limit = begin < small ? small : total;
        end = std::min(limit, begin + kPiece);
        while (end < limit && sorted_[end].group < end) ++end;
        gather(pair, &sorted_[begin], end - begin, position);
        begin < small ? compare_within_groups(pair.threshold)
                      : subsets_.count(piece_, pair.threshold, pair.id_count);
        for (int32_t i = 0; i < end - begin; ++i) {
          const int32_t place = sorted_[begin + i].place;
          for (int s = 0; s < 2; ++s) pair.hits[s][place] += piece_.hits[s][i];
          pair.idf[place] = std::min(pair.idf[place], piece_.lowest[i]);
        }
      }
    }
  }

 private:
  static constexpr int32_t kPiece = 512, kSmallGroup = 12 * kLanes;
  struct Entry {
    int32_t place, group;
  };
  // From a block's place to that of its token at one position.
  struct Offset {
    Offset(const Pair& pair, int position)
        : second(pair.sides[1].start),
          step(position / pair.n * pair.sides[1].width + position % pair.n),
          more(position / pair.n * (pair.sides[0].width - pair.sides[1].width)) {}
    int32_t operator()(int32_t place) const {
      return place + step + (more & (place - second) >> 31);
    }
    int32_t second, step, more;
  };

  // Sorts the leaders by their id at `position`: small groups, then large ones, and no block that
  // is alone. Returns where each of the two parts ends.
  std::array<int32_t, 2> sort(const Pair& pair, int position) {
    const int32_t count = pair.leader_count, largest_small = pair.n == 2 ? kSmallGroup : 0;
    const int32_t *ids = pair.ids.data(), *leaders = pair.leaders.data();
    const Offset offset(pair, position);
    Entry* __restrict next = room(next_, pair.id_count), * __restrict sorted =
                                                             room(sorted_, count + 1);
    std::fill_n(next, pair.id_count, Entry{0, 0});
    for (int32_t i = 0; i < count; ++i) ++next[ids[offset(leaders[i])]].place;
    int32_t small = 0, large = 0;
    for (int64_t id = 0; id < pair.id_count; ++id)
      large += next[id].place > 1 && next[id].place <= largest_small ? next[id].place : 0;
    for (int64_t id = 0; id < pair.id_count; ++id) {
      const int32_t size = next[id].place, alone = (size - 2) >> 31;
      int32_t start = (count & alone) | (small & ~alone);  // `count` is a spare slot
      if (size > std::max(1, largest_small)) {
        start = large;
        large += size;
      } else {
        small += size & ~alone;
      }
      next[id] = {start, start};
    }
    for (int32_t i = 0; i < count; ++i) {
      Entry& slot = next[ids[offset(leaders[i])]];
      sorted[slot.place++] = {leaders[i], slot.group};
    }
    return {small, large};
  }

  void gather(const Pair& pair, const Entry* entries, int32_t count, int position) {
    Piece& piece = piece_;
    piece.count = count;
    piece.later = pair.n * pair.n - position - 1;
    const int32_t padded = count + kLanes, second = pair.sides[1].start, *ids = pair.ids.data();
    for (int p = 0; p < piece.later; ++p) {
      const Offset offset(pair, position + 1 + p);
      int32_t* __restrict column = room(piece.ids[p], padded);
      for (int32_t i = 0; i < count; ++i) column[i] = ids[offset(entries[i].place)];
    }
    for (auto* column :
         {&piece.group, &piece.shares[0], &piece.shares[1], &piece.hits[0], &piece.hits[1]})
      room(*column, padded);
    for (auto* column : {&piece.idf, &piece.lowest}) room(*column, padded);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t place = entries[i].place, repeats = pair.repeats[place],
                    generated = (place - second) >> 31;
      piece.group[i] = entries[i].group - entries[0].group;
      piece.shares[0][i] = repeats & generated;
      piece.shares[1][i] = repeats & ~generated;
      piece.idf[i] = own_idf_[place];
    }
    piece.group[count] = count;
  }

  // For small groups, comparing every block with every other is cheaper than splitting them.
  template <int kLater = 3>
  void compare_within_groups(int threshold) {
    Piece& piece = piece_;
    if constexpr (kLater > 0) {
      if (piece.later < kLater) return compare_within_groups<kLater - 1>(threshold);
    }
    const int32_t* groups = piece.group.data();
    for (int32_t i = 0, end = 0; i < piece.count; i += kLanes) {
      const Ints group = load<Ints>(groups + i);
      Ints ids[kLater + 1], hits[2] = {};
      Ints lowest = (Ints)splat<Floats>(INFINITY);  // an idf's bits order as an integer
      CIGE_UNROLL
      for (int p = 0; p < kLater; ++p) ids[p] = load<Ints>(&piece.ids[p][i]);
      const int32_t last = std::min(piece.count, i + kLanes) - 1;
      for (end = std::max(end, last); groups[end] <= last;) ++end;
      for (int32_t j = groups[i]; j < end; ++j) {
        Ints agreed = group == groups[j] ? Ints{} : splat<Ints>(-4);
        CIGE_UNROLL
        for (int p = 0; p < kLater; ++p) agreed = ids[p] == piece.ids[p][j] ? agreed + 1 : agreed;
        const Ints counted = agreed == threshold - 1;
        CIGE_UNROLL
        for (int s = 0; s < 2; ++s) hits[s] = counted ? hits[s] + piece.shares[s][j] : hits[s];
        lowest = least(
            lowest, counted ? splat<Ints>(load<int32_t>(&piece.idf[j])) : splat<Ints>(INT32_MAX));
      }
      CIGE_UNROLL
      for (int s = 0; s < 2; ++s)
        store(&piece.hits[s][i],
              kLater == threshold - 1 ? hits[s] - load<Ints>(&piece.shares[s][i]) : hits[s]);
      store(&piece.lowest[i], lowest);
    }
  }

  Piece piece_;
  SubsetCounter subsets_;
  Buffer<Entry> sorted_, next_;
  Buffer<float> own_idf_;  // as it was before any block lowered another's
};
