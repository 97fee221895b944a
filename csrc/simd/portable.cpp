// 128-bit vectors through the compiler's own vector types: NEON on aarch64, SSE2 on x86-64.
#include "../ops.h"

namespace cige::portable {

constexpr const char* kName = "portable";
constexpr int kLanes = 4, kByteLevels = 127, kByteCost = 24;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
#include "vector.h"

template <class V>
CIGE_INLINE uint32_t at_most(V a, V b) {
  return lane_sum((Words)(a <= b) & Words{1, 2, 4, 8});
}
CIGE_INLINE void append(int32_t* to, uint32_t bits, Ints v) {
  for (int lane = 0; lane < kLanes; ++lane) {
    *to = v[lane];
    to += bits >> lane & 1;
  }
}
CIGE_INLINE Ints add_squares(Ints sum, Shorts v) {
  const Ints low = (Ints)((Words)v << 16) >> 16, high = (Ints)v >> 16;
  return sum + low * low + high * high;
}
CIGE_INLINE Ints add_bytes(Ints sum, Ints u, Ints s) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (u >> shift & 0xFF) * ((Ints)((Words)s << (24 - shift)) >> 24);
  return sum;
}
CIGE_INLINE Ints from_bytes(const uint8_t* from) {
  return __builtin_convertvector(load<Bytes>(from), Ints);
}
CIGE_INLINE Bytes to_bytes(Ints v) { return __builtin_convertvector(v, Bytes); }

#define CIGE_SHORT_SUMS 1
CIGE_INLINE Shorts add_byte_pairs(Shorts sum, Words u, Words s) {
  typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  const Shorts low = (Shorts)((Halves)u & 0xFF) * ((Shorts)((Halves)s << 8) >> 8);
  const Shorts high = (Shorts)((Halves)u >> 8) * ((Shorts)s >> 8);
  return sum + low + high;
}
CIGE_INLINE Ints sum_of_halves(Shorts v) {
  return ((Ints)((Words)v << 16) >> 16) + ((Ints)v >> 16);
}

CIGE_INLINE Words popcount(Words v) {
  v -= v >> 1 & 0x55555555;
  v = (v & 0x33333333) + (v >> 2 & 0x33333333);
  v = (v + (v >> 4)) & 0x0F0F0F0F;
  v += v >> 8;
  return (v + (v >> 16)) & 0xFF;
}

#include "variant.h"

}  // namespace cige::portable
