#include "ops.h"

namespace cige {

Table::Table(const int64_t* keys, const int32_t* counts, int64_t size)
    : keys(keys), counts(counts), size(size) {
  int bits = 1;  // two to four keys a bucket, and as many in each word of the filter
  while (int64_t{4} << bits < size) ++bits;
  shift = 64 - bits;
  directory.assign((size_t{1} << bits) + 1, 0);
  filter.assign(size_t{1} << bits, 0);
  for (int64_t i = 0; i < size; ++i) {
    ++directory[bucket(keys[i]) + 1];
    filter[bucket(keys[i])] |= filter_bits(keys[i]);
  }
  for (size_t i = 1; i < directory.size(); ++i) directory[i] += directory[i - 1];
}

}  // namespace cige
