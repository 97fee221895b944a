// Counting with bitmaps. In a window of 32×32 tokens, each id has a bitmap of its places. The
// blocks that match a block are then n² shifted bitmaps and a bitwise "at least t". Every block
// meets every window, so the cost grows with the square of the area.
#pragma once

#include "pair.h"

class BitmapCounter {
 public:
  // For n from 2 to 4.
  void count(Pair& pair) {
    room(map_of_id_, pair.id_count);  // all zero between windows
    room(maps_, (kSide * kSide + 2) * kSide);
    room(map_at_, pair.size + 2 * kLanes);
    room(chosen_, pair.size + kLanes);
    switch (pair.n) {
      case 2:
        return with_digits<2, 2>(pair);
      case 3:
        return with_digits<3, 4>(pair);
      default:
        return with_digits<4, 4>(pair);
    }
  }

 private:
  static constexpr int kSide = 32, kParts = kSide / kLanes;
  struct Window {
    int side;
    int32_t corner, height, width, pitch;
  };
  struct Bitmap {
    Words parts[kParts];
  };

  // Picks the fewest binary digits that count to the threshold.
  template <int kN, int kDigits>
  void with_digits(Pair& pair) {
    if constexpr (kDigits > 0) {
      if (pair.threshold <= 1 << (kDigits - 1)) return with_digits<kN, kDigits - 1>(pair);
    }
    for (int s = 0; s < 2; ++s) {
      const auto [start, height, width] = pair.sides[s];
      for (int32_t y = 0; y + kN <= height; y += kSide - kN + 1) {
        for (int32_t x = 0; x + kN <= width; x += kSide - kN + 1) {
          const Window window{s, start + y * width + x, std::min(kSide, height - y),
                              std::min(kSide, width - x), width};
          draw(pair, window);
          match<kN, kDigits>(pair, window);
        }
      }
    }
  }

  // Draws the window's bitmaps, and notes for each token of the pair where its id's bitmap is.
  void draw(const Pair& pair, Window window) {
    const int32_t* ids = pair.ids.data();
    int32_t* __restrict map_of_id = map_of_id_.data();
    int32_t* __restrict map_at = map_at_.data();
    uint32_t* __restrict maps = maps_.data();
    const auto each_token = [&](auto visit) {
      for (int32_t y = 0; y < window.height; ++y)
        for (int32_t x = 0, row = window.corner + y * window.pitch; x < window.width; ++x)
          visit(row + x, y, x);
    };
    // The first bitmap stays empty, for the ids that the window lacks.
    int32_t end = kSide;
    each_token([&](int32_t place, int32_t, int32_t) {
      const int32_t known = map_of_id[ids[place]], fresh = -(known == 0);
      map_of_id[ids[place]] = known | (end & fresh);
      end += kSide & fresh;
    });
    std::fill(maps + kSide, maps + end, 0);
    for (int32_t place = 0, size = pair.size; place < size; ++place)
      map_at[place] = map_of_id[ids[place]];
    each_token([&](int32_t place, int32_t y, int32_t x) {
      maps[map_at[place] + y] |= 1u << x;
      map_of_id[ids[place]] = 0;
    });
  }

  template <int kN, int kDigits>
  struct Matcher {
    const uint32_t* maps;
    const int32_t* map_at;
    Bitmap inside;
    Words start[kDigits + 1];

    // The blocks of the window that match the block at `place`.
    CIGE_INLINE Bitmap operator()(int32_t place, int32_t pitch) const {
      Bitmap found;
      CIGE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        // A counter for each bit, held as binary digits; it starts `threshold` short of
        // overflowing.
        Words digits[kDigits + 1], overflow{};
        CIGE_UNROLL
        for (int d = 0; d < kDigits; ++d) digits[d] = start[d];
        CIGE_UNROLL
        for (int offset = 0; offset < kN * kN; ++offset) {
          const int dy = offset / kN, dx = offset % kN;
          Words carry =
              load<Words>(maps + map_at[place + dy * pitch + dx] + dy + part * kLanes) >> dx;
          CIGE_UNROLL
          for (int d = 0; d < kDigits; ++d) {
            const Words next = digits[d] & carry;
            digits[d] ^= carry;
            carry = next;
          }
          overflow |= carry;
        }
        found.parts[part] = overflow & inside.parts[part];
      }
      return found;
    }
  };

  template <int kN, int kDigits>
  __attribute__((noinline)) void match(Pair& pair, Window window) {
    Matcher<kN, kDigits> matches{maps_.data(), map_at_.data(), {}, {}};
    for (int d = 0; d < kDigits; ++d)
      matches.start[d] = splat<Words>(0u - (((1 << kDigits) - pair.threshold) >> d & 1));
    for (int part = 0; part < kParts; ++part)
      matches.inside.parts[part] = (Words)(lane_numbers() + part * kLanes <= window.height - kN) &
                                   (~0u >> (kSide - (window.width - kN + 1)));

    int32_t* __restrict hits = pair.hits[window.side].data();
    for (const Pair::Side& side : pair.sides) {
      const int32_t pitch = side.width;
      const int32_t count = choose<kN>(pair, side);
      int32_t* chosen = chosen_.data();
      chosen[count] = chosen[count + 1] = side.start;
      for (int32_t i = 0; i < count; i += 3) {  // three 10-bit totals share one sum over the lanes
        Words totals{};
        CIGE_UNROLL
        for (int j = 2; j >= 0; --j) {
          const Bitmap found = matches(chosen[i + j], pitch);
          totals <<= 10;
          CIGE_UNROLL
          for (int part = 0; part < kParts; ++part) totals += popcount(found.parts[part]);
        }
        const uint32_t sums = lane_sum(totals);
        CIGE_UNROLL
        for (int j = 0; j < 3; ++j)
          if (i + j < count) hits[chosen[i + j]] += sums >> 10 * j & 1023;
      }
    }

    // Common blocks pass their weight on, the commonest first, so each block takes one only once.
    Bitmap reached{}, settled{};
    for (int32_t i = 0; i < pair.common_count; ++i) {
      const Pair::Common block = pair.common[i];
      const Bitmap found = matches(block.place, pair.sides[pair.side_of(block.place)].width);
      CIGE_UNROLL
      for (int part = 0; part < kParts; ++part) reached.parts[part] |= found.parts[part];
      if (i + 1 < pair.common_count && pair.common[i + 1].count == block.count) continue;
      uint32_t fresh[kSide], rows = 0;
      CIGE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Words bits = reached.parts[part] & ~settled.parts[part];
        store(fresh + part * kLanes, bits);
        rows |= at_most((Ints)(bits != 0), splat<Ints>(-1)) << part * kLanes;
      }
      settled = reached;
      for_each_bit(rows, [&](int y) {
        float* row = &pair.idf[window.corner + y * window.pitch];
        for_each_bit(fresh[y], [&](int x) { row[x] = block.idf; });
      });
    }
  }

  // Lists one side's leaders that have enough of their ids in the window to match anything.
  template <int kN>
  CIGE_INLINE int32_t choose(const Pair& pair, Pair::Side side) {
    const int32_t end = side.start + (side.height - kN + 1) * side.width - kN + 1;
    const int32_t *map_at = map_at_.data(), *repeats = pair.repeats.data();
    int32_t *chosen = chosen_.data(), count = 0;
    for (int32_t place = side.start; place < end; place += kLanes) {
      Ints present{};
      CIGE_UNROLL
      for (int offset = 0; offset < kN * kN; ++offset)
        present += least(load<Ints>(map_at + place + offset / kN * side.width + offset % kN),
                         splat<Ints>(1));
      const Ints places = lane_numbers() + place;
      const uint32_t bits = at_most(splat<Ints>(pair.threshold), present) &
                            at_most(splat<Ints>(1), load<Ints>(repeats + place)) &
                            at_most(places, splat<Ints>(end - 1));
      append(chosen + count, bits, places);
      count += __builtin_popcount(bits);
    }
    return count;
  }

  Buffer<int32_t> map_of_id_, map_at_, chosen_;
  Buffer<uint32_t> maps_;
};
