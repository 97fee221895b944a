// Inclusion and exclusion, in linear time. If S(j) sums, over all sets of j positions, the blocks
// that agree with a block on that set, then those that agree on at least t positions number the
// sum over j >= t of (-1)^(j-t) C(j-1, t-1) S(j). It pays while there are few such sets.
//
// Blocks that agree on a set are kept side by side. Adding a position splits them by one more id,
// and a block left alone drops out, as it agrees with nothing from then on.
#pragma once

// Some blocks, column by column, in groups that agree at one position.
struct Piece {
  int32_t count;
  int later;                         // how many positions follow that one
  Buffer<int32_t> ids[15];           // at each of those
  Buffer<int32_t> group, shares[2];  // where its group starts; what it adds to each side's hits
  Buffer<float> idf;
  // Results: the other blocks of its group that agree on exactly t - 1 later positions, and the
  // lowest idf among them. It may also be that of a block which agrees on more.
  Buffer<int32_t> hits[2];
  Buffer<float> lowest;
};

class SubsetCounter {
 public:
  // The sets that start at the piece's position add up to its results.
  void count(Piece& piece, int threshold, int64_t id_count) {
    piece_ = &piece;
    threshold_ = threshold;
    if (clock_ > INT32_MAX / 2) {
      head_of_id_.clear();
      clock_ = 1;
    }
    room(head_of_id_, id_count);
    Member* members = room(lists_[1], piece.count);
    room(heads_, piece.count);
    room(classes_, piece.count);
    for (int32_t i = 0; i < piece.count; ++i) {
      members[i] = {i, heads_[i] = piece.group[i]};
      piece.hits[0][i] = piece.hits[1][i] = 0;
      piece.lowest[i] = INFINITY;
    }
    credit(members, piece.count, 1);
    extend(1, piece.count, 0);
  }

 private:
  struct Member {
    int32_t block, group;
  };
  struct Class {
    int32_t hits[2];
    float idf;
  };

  // lists_[size] holds `count` blocks, grouped by a set of `size` positions before `next`.
  void extend(int size, int32_t count, int next) {
    const int missing = std::max(1, threshold_ - size);
    const Member* members = lists_[size].data();
    for (int position = next; count > 0 && position + missing <= piece_->later; ++position) {
      split(members, count, piece_->ids[position].data());
      credit(members, count, size + 1);
      if (position + 1 < piece_->later)
        extend(size + 1, regroup(members, count, room(lists_[size + 1], count + 1)), position + 1);
    }
  }

  // Finds each block's head: the first of its group with the same id.
  void split(const Member* members, int32_t count, const int32_t* ids) {
    int32_t* __restrict head_of_id = head_of_id_.data(), * __restrict heads = heads_.data();
    const int32_t clock = clock_;  // what earlier passes left in the table is below it
    for (int32_t i = 0; i < count; ++i) {
      int32_t& known = head_of_id[ids[members[i].block]];
      const int32_t head = known - clock, stale = (head - members[i].group) >> 31;
      heads[i] = head + ((i - head) & stale);
      known = heads[i] + clock;
    }
    clock_ += count;
  }

  // Credits each block with the others that have its head, for a set of `size` positions.
  void credit(const Member* members, int32_t count, int size) {
    if (size < threshold_) return;
    int32_t factor = 1;
    for (int j = threshold_; j < size; ++j) factor = -factor * j / (j - threshold_ + 1);
    Piece& piece = *piece_;
    for (int32_t i = 0; i < count; ++i) {
      classes_[i] = {{0, 0}, INFINITY};
      Class& all = classes_[heads_[i]];
      for (int s = 0; s < 2; ++s) all.hits[s] += piece.shares[s][members[i].block];
      all.idf = std::min(all.idf, piece.idf[members[i].block]);
    }
    for (int32_t i = 0; i < count; ++i) {
      const Class all = classes_[heads_[i]];
      const int32_t block = members[i].block;
      for (int s = 0; s < 2; ++s)
        piece.hits[s][block] += factor * (all.hits[s] - piece.shares[s][block]);
      piece.lowest[block] = std::min(piece.lowest[block], all.idf);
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
      spans[i].start = spans[i].next = (count & alone) | (total & ~alone);  // `count` is spare
      total += size & ~alone;
    }
    for (int32_t i = 0; i < count; ++i)
      to[spans[heads[i]].next++] = {members[i].block, spans[heads[i]].start};
    return total;
  }

  Piece* piece_;
  int threshold_;
  int32_t clock_ = 1;
  Buffer<Member> lists_[17];
  Buffer<int32_t> head_of_id_, heads_;
  Buffer<Class> classes_;
};
