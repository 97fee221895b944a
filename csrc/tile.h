// The register tile under every dense product: kRows rows against a panel of kPanel columns.
// Operands are 32-bit words, each one float, two bfloat16 or four bytes.
#pragma once

constexpr int kRows = 6, kColumns = kRegisters / 8, kPanel = kColumns * kLanes;

// Where a column's word sits among panels of `depth` words a column.
constexpr int64_t panel_place(int64_t column, int64_t word, int64_t depth, int panel = kPanel) {
  return (column / panel * depth + word) * panel + column % panel;
}

template <class Sum, int kVectors = kColumns>
struct Tile {
  Sum sums[kRows][kVectors];

  CIGE_INLINE Tile() : sums{} {}

  // Starts every row from the same panel's worth of values.
  CIGE_INLINE explicit Tile(const void* start) {
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) CIGE_UNROLL
    for (int c = 0; c < kVectors; ++c)
      sums[r][c] = load<Sum>(static_cast<const char*>(start) + c * sizeof(Sum));
  }

  // Adds the products of one word of each row with the panel's words at `panel`.
  template <class Step>
  CIGE_INLINE void add_word(const uint32_t* const* rows, int64_t word, const uint32_t* panel) {
    Words columns[kVectors];
    CIGE_UNROLL
    for (int c = 0; c < kVectors; ++c) columns[c] = load<Words>(panel + c * kLanes);
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words row = splat<Words>(load<uint32_t>(rows[r] + word));
      CIGE_UNROLL
      for (int c = 0; c < kVectors; ++c) sums[r][c] = Step::step(sums[r][c], row, columns[c]);
    }
  }

  template <class Step>
  CIGE_INLINE void add(const uint32_t* const* rows, const uint32_t* panel, int64_t depth) {
    int64_t word = 0;
    do {
      add_word<Step>(rows, word, panel);
      panel += kVectors * kLanes;
    } while (++word < depth);
  }
};
