// Look-up of block keys in the document-frequency table.
#pragma once

// Calls found(i, count) for each key(i) that the table holds. Each pass issues its loads without
// waiting for the ones before, which matters once the table is larger than the caches.
template <class Key, class Found>
CIGE_INLINE void find_counts(const Table& table, int64_t count, Key key, Found found) {
  constexpr int kBatch = 512;
  int32_t likely[kBatch];
  uint32_t starts[kBatch], ends[kBatch];
  for (int64_t begin = 0; begin < count; begin += kBatch) {
    int kept = 0;
    const int size = std::min<int64_t>(kBatch, count - begin);
    if (table.filter.size() > 1 << 17)
      for (int i = 0; i < size; ++i)
        __builtin_prefetch(&table.filter[table.bucket(key(begin + i))]);
    for (int i = 0; i < size; ++i) {
      const int64_t wanted = key(begin + i);
      likely[kept] = i;
      kept += !(Table::filter_bits(wanted) & ~table.filter[table.bucket(wanted)]);
    }
    for (int i = 0; i < kept; ++i) {
      const uint64_t bucket = table.bucket(key(begin + likely[i]));
      starts[i] = table.directory[bucket];
      ends[i] = table.directory[bucket + 1];
      __builtin_prefetch(table.keys + starts[i]);
      __builtin_prefetch(table.counts + starts[i]);
    }
    for (int i = 0; i < kept; ++i) {
      const int64_t wanted = key(begin + likely[i]);
      int64_t place = starts[i], span = ends[i] - starts[i];  // not empty: it passed the filter
      const auto halve = [&] {
        place += -static_cast<int64_t>(table.keys[place + span / 2] <= wanted) & span / 2;
        span -= span / 2;
      };
      halve(), halve(), halve();  // enough for nearly every bucket, with no branch to mispredict
      while (span > 1) halve();
      if (table.keys[place] == wanted) found(begin + likely[i], table.counts[place]);
    }
  }
}
