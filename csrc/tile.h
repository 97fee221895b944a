// The register tile under every dense product: kRows rows against a panel of kPanel columns.
// Operands are 32-bit words, each one float, two bfloat16 or four bytes.
#pragma once

constexpr int kRows = 6, kColumns = kRegisters / 8, kPanel = kColumns * kLanes;

// Where a column's word sits among panels of `depth` words a column.
constexpr int64_t panel_place(int64_t column, int64_t word, int64_t depth) {
  return (column / kPanel * depth + word) * kPanel + column % kPanel;
}

template <class Sum>
struct Tile {
  Sum sums[kRows][kColumns];

  // Starts every row from the same kPanel values.
  CIGE_INLINE explicit Tile(const void* start) {
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) CIGE_UNROLL
    for (int c = 0; c < kColumns; ++c)
      sums[r][c] = load<Sum>(static_cast<const char*>(start) + c * sizeof(Sum));
  }

  template <class Step>
  CIGE_INLINE void add(const uint32_t* const* rows, const uint32_t* panel, int64_t depth) {
    int64_t word = 0;
    do {
      Words columns[kColumns];
      CIGE_UNROLL
      for (int c = 0; c < kColumns; ++c) columns[c] = load<Words>(panel + c * kLanes);
      CIGE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words row = splat<Words>(load<uint32_t>(rows[r] + word));
        CIGE_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[r][c] = Step::step(sums[r][c], row, columns[c]);
      }
      panel += kPanel;
    } while (++word < depth);
  }
};
