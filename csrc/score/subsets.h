// Counting in linear time, by inclusion and exclusion. If S(j) sums, over all sets of j positions,
// the blocks that agree with a block on that set, then those that agree on at least t number
// the sum over j >= t of (-1)^(j-t) C(j-1, t-1) S(j). It pays while there are few such sets.
//
// Blocks that agree on a set are kept side by side as a group. Adding a position splits the groups
// by one more id, and a block left alone drops out, as it agrees with nothing from then on.
#pragma once

#include "pair.h"

class SubsetCounter {
 public:
  static bool suits(const Pair& pair) {
    return pair.n == 1 || ((pair.n == 2 || pair.threshold == pair.n * pair.n) && pair.size > 3000);
  }

  void count(Pair& pair) {
    const int positions = pair.n * pair.n;
    // What a block adds to a count: its run's length, in the low half for the generated side.
    const auto share = [&](int32_t place) {
      return static_cast<uint64_t>(pair.repeats[place]) << 32 * pair.side_of(place);
    };
    Member* all = room(groups_[0], pair.leader_count + 1);
    Block* blocks = room(blocks_, pair.size);
    for (int32_t i = 0; i < pair.leader_count; ++i) {
      const int32_t place = pair.leaders[i];
      all[i] = {place, 0};
      blocks[place] = {share(place), share(place), pair.idf[place], pair.idf[place]};
    }
    std::fill_n(room(head_of_id_, pair.id_count), pair.id_count, -1);
    room(heads_, pair.leader_count);
    room(classes_, pair.leader_count);
    clock_ = 0;
    extend(pair, 0, pair.leader_count, 0, positions);
    for (int32_t i = 0; i < pair.leader_count; ++i) {
      const int32_t place = pair.leaders[i];
      pair.hits[0][place] = static_cast<uint32_t>(blocks[place].hits);
      pair.hits[1][place] = blocks[place].hits >> 32;
      pair.idf[place] = blocks[place].lowest;
    }
  }

 private:
  struct Member {
    int32_t place, group;  // `group` is where the group starts in the list
  };
  struct Block {
    uint64_t share, hits;
    float idf, lowest;
  };
  struct Class {
    uint64_t total;
    float idf;
  };

  // groups_[depth] holds `count` blocks, grouped by a set of `depth` positions below `next`.
  void extend(const Pair& pair, int depth, int32_t count, int next, int positions) {
    const int size = depth + 1, spare = std::max(0, pair.threshold - size);
    for (int position = next; count > 0 && position + spare < positions; ++position) {
      const Member* members = groups_[depth].data();
      split(pair, members, count, position);
      if (size >= pair.threshold) credit(members, count, size, pair.threshold);
      if (position + 1 < positions)
        extend(pair, size, regroup(members, count, room(groups_[size], count + 1)), position + 1, positions);
    }
  }

  // Finds each block's head: the first of its group with the same id at `position`.
  void split(const Pair& pair, const Member* members, int32_t count, int position) {
    const int32_t second = pair.sides[1].start, dy = position / pair.n, clock = clock_;
    const int32_t offsets[] = {dy * pair.sides[0].width, dy * pair.sides[1].width};
    const int32_t* ids = pair.ids.data() + position % pair.n;
    int32_t *__restrict head_of_id = head_of_id_.data(), *__restrict heads = heads_.data();
    for (int32_t i = 0; i < count; ++i) {
      const auto [place, group] = members[i];
      int32_t& known = head_of_id[ids[place + offsets[place >= second]]];
      const int32_t head = known - clock, stale = (head - group) >> 31;
      heads[i] = (i & stale) | (head & ~stale);
      known = heads[i] + clock;
    }
    clock_ += count;  // what this pass left in the table is stale for the next
  }

  void credit(const Member* members, int32_t count, int size, int threshold) {
    int64_t factor = 1;
    for (int j = threshold; j < size; ++j) factor = -factor * j / (j - threshold + 1);
    Class* __restrict classes = classes_.data();
    Block* __restrict blocks = blocks_.data();
    const int32_t* heads = heads_.data();
    std::fill_n(classes, count, Class{0, INFINITY});
    for (int32_t i = 0; i < count; ++i) {
      const Block& block = blocks[members[i].place];
      classes[heads[i]].total += block.share;
      classes[heads[i]].idf = std::min(classes[heads[i]].idf, block.idf);
    }
    for (int32_t i = 0; i < count; ++i) {
      Block& block = blocks[members[i].place];
      block.hits += factor * (classes[heads[i]].total - block.share);
      block.lowest = std::min(block.lowest, classes[heads[i]].idf);
    }
  }

  // Lists the blocks that share a head with another, group by group.
  int32_t regroup(const Member* members, int32_t count, Member* __restrict to) {
    struct Span {
      int32_t start, next;
    };
    static thread_local Buffer<Span> scratch;
    Span* __restrict spans = room(scratch, count);
    const int32_t* heads = heads_.data();
    std::fill_n(spans, count, Span{0, 0});
    for (int32_t i = 0; i < count; ++i) ++spans[heads[i]].next;
    int32_t total = 0;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t size = spans[i].next, alone = (size - 2) >> 31;
      spans[i].start = spans[i].next = (count & alone) | (total & ~alone);  // `count` is a spare slot
      total += size & ~alone;
    }
    for (int32_t i = 0; i < count; ++i) to[spans[heads[i]].next++] = {members[i].place, spans[heads[i]].start};
    return total;
  }

  Buffer<Member> groups_[17];
  Buffer<Block> blocks_;
  Buffer<Class> classes_;
  Buffer<int32_t> head_of_id_, heads_;
  int32_t clock_;
};
