// AVX2 with FMA: Haswell, Zen and later.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"
#include "target.h"

CIGE_TARGET_BEGIN("avx2,fma,bmi,bmi2,popcnt")
namespace cige::avx2 {

constexpr const char* kName = "avx2";
// With 7-bit unsigned bytes, a sum of two products cannot saturate its 16 bits.
constexpr int kLanes = 8, kRegisters = 16, kByteLevels = 63, kByteCost = 4;
#include "vector.h"

CIGE_INLINE uint32_t at_most(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ));
}
CIGE_INLINE uint32_t at_most(Ints a, Ints b) { return _mm256_movemask_ps((__m256)(a > b)) ^ 0xFF; }

constexpr auto kPacked = [] {
  std::array<std::array<uint8_t, 8>, 256> lanes{};
  for (int bits = 0; bits < 256; ++bits)
    for (int lane = 0, count = 0; lane < 8; ++lane)
      if (bits >> lane & 1) lanes[bits][count++] = lane;
  return lanes;
}();
CIGE_INLINE void append(int32_t* to, uint32_t bits, Ints v) {
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadu_si64(&kPacked[bits]));
  store(to, _mm256_permutevar8x32_epi32((__m256i)v, lanes));
}

CIGE_INLINE Ints add_squares(Ints sum, Shorts v) {
  return sum + (Ints)_mm256_madd_epi16((__m256i)v, (__m256i)v);
}
CIGE_INLINE Ints add_bytes(Ints sum, Ints u, Ints s) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)u, (__m256i)s);
  sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sum));  // stops GCC from regrouping the sums, which spills them
  return sum;
}
CIGE_INLINE Ints from_bytes(const uint8_t* from) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}
CIGE_INLINE Bytes to_bytes(Ints v) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
}

#define CIGE_SHORT_SUMS 1
CIGE_INLINE Shorts add_byte_pairs(Shorts sum, Words u, Words s) {
  sum += (Shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
  asm("" : "+x"(sum));
  return sum;
}
CIGE_INLINE Ints sum_of_halves(Shorts v) {
  return (Ints)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1));
}

CIGE_INLINE Words popcount(Words v) {
  const __m256i table =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
  const Ints bytes = (Ints)_mm256_shuffle_epi8(table, (__m256i)(v & 0x0F0F0F0F)) +
                     (Ints)_mm256_shuffle_epi8(table, (__m256i)(v >> 4 & 0x0F0F0F0F));
  return (Words)add_bytes(Ints{}, bytes, splat<Ints>(0x01010101));
}

#include "variant.h"

}  // namespace cige::avx2
CIGE_TARGET_END
#endif
