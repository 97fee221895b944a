// Vector types and helpers over kLanes, which the including variant defines.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));  // one for each lane

#define CIGE_INLINE inline __attribute__((always_inline))
#define CIGE_UNROLL _Pragma("GCC unroll 16")

template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
CIGE_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
CIGE_INLINE void store(void* to, V v) {
  static_cast<Unaligned<V>*>(to)->value = v;
}

template <class V, class T>
CIGE_INLINE V splat(T value) {
  return value - V{};
}

template <class V>
CIGE_INLINE V least(V a, V b) {
  return a < b ? a : b;
}

template <class V>
CIGE_INLINE V greatest(V a, V b) {
  return a > b ? a : b;
}

// Combines the lanes of a vector of T by halving it.
template <class T, bool kSum, class V>
CIGE_INLINE T fold(V v) {
  if constexpr (sizeof v == 2 * sizeof(T)) {
    return kSum ? v[0] + v[1] : least<T>(v[0], v[1]);
  } else {
    typedef T Half __attribute__((vector_size(sizeof v / 2)));
    const union {
      V whole;
      Half halves[2];
    } parts{v};
    const Half a = parts.halves[0], b = parts.halves[1];
    return fold<T, kSum>(kSum ? a + b : least(a, b));
  }
}

CIGE_INLINE float lane_min(Floats v) { return fold<float, false>(v); }
CIGE_INLINE int32_t lane_min(Ints v) { return fold<int32_t, false>(v); }
CIGE_INLINE uint32_t lane_sum(Words v) { return fold<uint32_t, true>(v); }
CIGE_INLINE double lane_sum(Doubles v) { return fold<double, true>(v); }

CIGE_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

CIGE_INLINE Floats square_root(Floats v) {
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
}

// Lane i of the result is lane kPick(i) of a and b laid end to end.
template <int (*kPick)(int), int... kLane>
CIGE_INLINE Floats shuffled(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
}

template <int kSide, int kOffset>
constexpr int swapped_lane(int lane) {
  return kOffset + (lane & kSide ? lane - kSide + kLanes : lane);
}

// Transposes a square of vectors, by swapping the off-diagonal blocks of every size.
template <int kSide = kLanes / 2>
CIGE_INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  CIGE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & kSide) continue;
    const Floats upper = rows[row], lower = rows[row + kSide];
    rows[row] = shuffled<swapped_lane<kSide, 0>>(upper, lower, lanes);
    rows[row + kSide] = shuffled<swapped_lane<kSide, kSide>>(upper, lower, lanes);
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows);
}

template <class Bits, class Visit>
CIGE_INLINE void for_each_bit(Bits bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// Grows a scratch buffer, which keeps its memory from one use to the next.
template <class T>
T* room(Buffer<T>& buffer, int64_t size) {
  if (static_cast<int64_t>(buffer.size()) < size) buffer.resize(size);
  return buffer.data();
}
