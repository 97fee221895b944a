#include <sys/mman.h>

#include "ops.h"

namespace cige {

// Zeros, on huge pages where the system has them: random reads of a large table miss the TLB.
static Buffer<uint32_t> zeros(size_t count) {
  Buffer<uint32_t> values;
  values.reserve(count);
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  const intptr_t start = reinterpret_cast<intptr_t>(values.data()), first = round_up(start, kPage);
  if (const int64_t bytes = (start + 4 * static_cast<int64_t>(count) - first) / kPage * kPage;
      bytes > 0)
    madvise(reinterpret_cast<void*>(first), bytes, MADV_HUGEPAGE);
#endif
  values.resize(count);
  return values;
}

Table::Table(const int64_t* keys, const int32_t* counts, int64_t size)
    : keys(keys), counts(counts), size(size) {
  int bits = 1;  // two to four keys a bucket, and as many in each word of the filter
  while (int64_t{4} << bits < size) ++bits;
  shift = 64 - bits;
  directory = zeros((size_t{1} << bits) + 1);
  filter = zeros(size_t{1} << bits);
  for (int64_t i = 0; i < size; ++i) {
    ++directory[bucket(keys[i]) + 1];
    filter[bucket(keys[i])] |= filter_bits(keys[i]);
  }
  for (size_t i = 1; i < directory.size(); ++i) directory[i] += directory[i - 1];
}

}  // namespace cige
