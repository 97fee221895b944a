// Two grids, ready for counting. A block is known by the place of its first token.
#pragma once

#include "../block_hash.h"
#include "../frequency.h"

struct Pair {
  struct Side {
    int32_t start, height, width;
  };
  struct Common {
    int32_t place, count;
    float idf;
  };

  // False if an id is out of range.
  bool prepare(const Grids& generated, const Grids& reference, const Table& table,
               const ScoreSettings& settings) {
    n = settings.n;
    threshold = settings.threshold;
    sides[0] = {0, static_cast<int32_t>(generated.height), static_cast<int32_t>(generated.width)};
    sides[1] = {sides[0].height * sides[0].width, static_cast<int32_t>(reference.height),
                static_cast<int32_t>(reference.width)};
    size = sides[1].start + sides[1].height * sides[1].width;
    const int64_t padded = size + 2 * kLanes;
    for (auto* buffer : {&ids, &leaders, &repeats, &hits[0], &hits[1]}) room(*buffer, padded + 1);
    for (auto* buffer : {&repeats, &hits[0], &hits[1]}) std::fill_n(buffer->data(), padded, 0);
    std::fill_n(room(idf, padded), padded, std::log(static_cast<double>(settings.documents)));
    room(keys_, padded);

    uint64_t largest = 0;
    leader_count = 0;
    for (int s = 0; s < 2; ++s) {
      const int64_t* given = (s ? reference : generated).ids;
      const auto [start, height, width] = sides[s];
      int32_t* __restrict to = &ids[start];
      for (int32_t i = 0, count = height * width; i < count; ++i) {
        largest = std::max(largest, static_cast<uint64_t>(given[i]));
        to[i] = static_cast<int32_t>(given[i]);
      }
      hash_run(given, width, n, (height - n + 1) * width - n + 1, &keys_[start]);
      list_leaders(sides[s]);
    }
    if (largest >= static_cast<uint64_t>(settings.id_limit)) return false;
    id_count = largest + 1;
    if (id_count > std::max<int64_t>(1 << 15, 4 * size)) renumber();
    weigh(table, settings.documents);
    return true;
  }

  int side_of(int32_t place) const { return place >= sides[1].start; }

  int n, threshold;
  Side sides[2];
  int32_t size;      // of both grids together
  int64_t id_count;  // the ids are below this, and fit a table
  Buffer<int32_t> ids;
  // The first block of each run of identical ones in a row stands for the run.
  Buffer<int32_t> leaders;
  int32_t leader_count;
  Buffer<Common> common;  // the leaders that two or more corpus images have, commonest first
  int32_t common_count;
  // By place. Counting fills in the leaders' hits, and lowers their idf to that of their matches.
  Buffer<int32_t> repeats;  // the length of the run that starts here, or 0
  Buffer<int32_t> hits[2];
  Buffer<float> idf;

 private:
  void list_leaders(Side side) {
    const int32_t across = side.width - n + 1;
    const int32_t* tokens = ids.data();
    for (int32_t y = 0; y + n <= side.height; ++y) {
      const int32_t row = side.start + y * side.width;
      int32_t* list = &leaders[leader_count];
      int32_t count = 1;
      list[0] = row;
      for (int32_t x = 1; x < across; x += kLanes) {
        Ints change{};
        for (int dy = 0; dy < n; ++dy) {
          const int32_t* line = tokens + row + dy * side.width + x;
          for (int dx = 0; dx < n; ++dx)
            change |= load<Ints>(line + dx) ^ load<Ints>(line + dx - 1);
        }
        const uint32_t inside = at_most(lane_numbers(), splat<Ints>(across - x - 1));
        const uint32_t bits = inside & ~at_most(change & INT32_MAX, Ints{});
        append(list + count, bits, lane_numbers() + (row + x));
        count += __builtin_popcount(bits);
      }
      list[count] = row + across;
      int32_t* __restrict lengths = repeats.data();
      for (int32_t i = 0; i < count; ++i) lengths[list[i]] = list[i + 1] - list[i];
      leader_count += count;
    }
  }

  // Replaces large ids by small ones that are equal in the same places.
  void renumber() {
    int bits = 2;
    while (int64_t{1} << bits < 4 * size) ++bits;
    id_count = int64_t{1} << bits;
    int32_t* slots = room(slots_, id_count);
    std::fill_n(slots, id_count, -1);
    for (int32_t i = 0; i < size; ++i) {
      uint64_t slot = ids[i] * 0x9E3779B97F4A7C15 >> (64 - bits);
      while ((slots[slot] >= 0) & (slots[slot] != ids[i])) slot = (slot + 1) & (id_count - 1);
      slots[slot] = ids[i];
      ids[i] = static_cast<int32_t>(slot);
    }
  }

  void weigh(const Table& table, int64_t documents) {
    Common* found = room(common, leader_count);
    room(sorted_, leader_count);
    int32_t count = 0, all_bits = 0;
    find_counts(
        table, leader_count,
        [keys = keys_.data(), list = leaders.data()](int64_t i) { return keys[list[i]]; },
        [&](int64_t i, int32_t images) {
          found[count] = {leaders[i], images, 0};
          count += images > 1;
          all_bits |= images;
        });
    for (int shift = 0; shift < 31 && all_bits >> shift; shift += 6) {  // a radix sort, descending
      int32_t starts[65] = {};
      for (int32_t i = 0; i < count; ++i) ++starts[(~common[i].count >> shift & 63) + 1];
      for (int digit = 0; digit < 64; ++digit) starts[digit + 1] += starts[digit];
      for (int32_t i = 0; i < count; ++i)
        sorted_[starts[~common[i].count >> shift & 63]++] = common[i];
      common.swap(sorted_);
    }
    float weight = 0;
    for (int32_t i = 0; i < count; ++i) {
      if (i == 0 || common[i].count != common[i - 1].count)
        weight = std::log(static_cast<double>(documents) / common[i].count);
      idf[common[i].place] = common[i].idf = weight;
    }
    common_count = count;
  }

  Buffer<int64_t> keys_;
  Buffer<int32_t> slots_;
  Buffer<Common> sorted_;
};
