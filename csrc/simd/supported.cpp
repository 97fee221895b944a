#include "../ops.h"

namespace cige {

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> variants;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  if (HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2") && HAS("popcnt")) {
    if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") &&
        HAS("avx512vnni") && HAS("avx512vpopcntdq"))
      variants.push_back(&avx512::variant);
    variants.push_back(&avx2::variant);
  }
#endif
  variants.push_back(&portable::variant);
  return variants;
}

}  // namespace cige
