// AVX-512 with VNNI and VPOPCNTDQ: Ice Lake, Zen 4 and later.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"
#include "target.h"

// clang-format off
CIGE_TARGET_BEGIN("avx2,fma,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vpopcntdq,avx512bf16")
// clang-format on
namespace cige::avx512 {

constexpr const char* kName = "avx512";
constexpr int kLanes = 16, kRegisters = 32, kByteLevels = 127, kByteCost = 2;
#include "vector.h"

CIGE_INLINE uint32_t at_most(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
CIGE_INLINE uint32_t at_most(Ints a, Ints b) {
  return _mm512_cmple_epi32_mask((__m512i)a, (__m512i)b);
}
CIGE_INLINE void append(int32_t* to, uint32_t bits, Ints v) {
  store(to, _mm512_maskz_compress_epi32(bits, (__m512i)v));
}
CIGE_INLINE Words popcount(Words v) { return (Words)_mm512_popcnt_epi32((__m512i)v); }
CIGE_INLINE Ints from_bytes(const uint8_t* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
}
CIGE_INLINE Bytes to_bytes(Ints v) { return __builtin_convertvector(v, Bytes); }

// In assembly, because GCC copies the sum before and after each of these intrinsics.
CIGE_INLINE Ints add_squares(Ints sum, Shorts v) {
  asm("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(v));
  return sum;
}
CIGE_INLINE Ints add_bytes(Ints sum, Ints u, Ints s) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
  return sum;
}

// Compilers emit this instruction only where asked, and it is asked for only if has_bf16().
#define CIGE_BF16 1
CIGE_INLINE Floats add_bf16(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
inline bool has_bf16() { return __builtin_cpu_supports("avx512bf16"); }

#include "variant.h"

}  // namespace cige::avx512
CIGE_TARGET_END
#endif
