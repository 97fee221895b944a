// The 64-bit key of each n×n block. The function is part of the index's file format.
#pragma once

// The keys of the blocks that start at ids[0] to ids[count - 1], in a grid `width` wide.
template <int kN = 4>
void hash_run(const int64_t* ids, int64_t width, int n, int64_t count, int64_t* __restrict keys) {
  if constexpr (kN > 1) {
    if (n < kN) return hash_run<kN - 1>(ids, width, n, count, keys);
  }
  for (int64_t i = 0; i < count; ++i) {
    uint64_t key = 0x243F6A8885A308D3;
    CIGE_UNROLL
    for (int offset = 0; offset < kN * kN; ++offset) {
      key = (key ^ ids[i + offset / kN * width + offset % kN]) * 0x5851F42D4C957F2D;
      key ^= key >> 32;
    }
    keys[i] = static_cast<int64_t>(key);
  }
}

void block_hash(const Grids& grids, int n, int64_t* keys, int threads) {
  const int64_t down = grids.height - n + 1, across = grids.width - n + 1;
  parallel_for(grids.count * down, ceil_div(16384, across), threads,
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row)
                   hash_run(grids.one(row / down).ids + row % down * grids.width, grids.width, n,
                            across, keys + row * across);
               });
}
