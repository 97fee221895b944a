// The ops as the bindings see them. Each file in simd/ implements them for one instruction set.
#pragma once

// Every standard header is included here, before a variant switches its instruction set on.
// Otherwise the linker could give all callers the AVX-512 copy of a shared inline function.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "parallel.h"

namespace cige {

template <class T>
struct CacheAligned {
  using value_type = T;
  CacheAligned() = default;
  template <class U>
  CacheAligned(const CacheAligned<U>&) {}
  T* allocate(size_t n) {
    return static_cast<T*>(operator new(n * sizeof(T), std::align_val_t{64}));
  }
  void deallocate(T* p, size_t) { operator delete(p, std::align_val_t{64}); }
  bool operator==(const CacheAligned&) const { return true; }
  bool operator!=(const CacheAligned&) const { return false; }
};
template <class T>
using Buffer = std::vector<T, CacheAligned<T>>;

constexpr int64_t ceil_div(int64_t total, int64_t size) { return (total + size - 1) / size; }
constexpr int64_t round_up(int64_t total, int64_t size) { return ceil_div(total, size) * size; }

struct CodesInput {
  const double* vectors;  // [size, dim]: distinct, in kd-tree order
  const int64_t* ids;     // [size]
  const double* centre;   // [dim]: the codebook's mean, repeated codes included
  const double* axes;     // [dim, axis_count], orthonormal columns
  int64_t size, dim, axis_count;
  bool cosine;
};

constexpr int kMaxNearest = 32;

struct Codes {
  virtual ~Codes() = default;
  // Writes each latent's id, or -1 if the latent is not finite.
  virtual void lookup(const float* latents, int64_t count, int64_t* ids, int threads) const = 0;
  virtual void lookup(const double* latents, int64_t count, int64_t* ids, int threads) const = 0;
  // Writes the ids and squared distances of each latent's k nearest codes, or -1 and NaN.
  virtual void nearest(const float* latents, int64_t count, int k, int64_t* ids, float* distances,
                       int threads) const = 0;
  virtual std::string strategy() const = 0;
  int64_t size = 0, dim = 0;
};

struct Maps {
  const float* values;  // [count, height, width, channels]
  int64_t count, height, width, channels;
};

struct FiltersInput {
  const float* weights;  // [outputs, kernel, kernel, inputs]
  const float* bias;     // [outputs]
  int64_t outputs, kernel, inputs;
  bool bf16;
};

struct Filters {
  virtual ~Filters() = default;
  virtual void conv(const Maps& in, int stride, bool relu, float* out, int threads) const = 0;
  int64_t outputs = 0, inputs = 0, kernel = 0;
};

// The order is that of `Kind` in cige_fast/ops/integer_conv.py, which defines each.
enum class LayerKind { kStem, kPlain, kResidual, kHead, kLastHead };

struct ByteMaps {
  const uint8_t* values;  // [count, height, width, channels]
  int64_t count, height, width;
};

struct IntegerFiltersInput {
  const int8_t* weights;  // [outputs, kernel, kernel, inputs]
  const int32_t* scale;   // [outputs]
  const int32_t* bias;    // [outputs]
  int64_t outputs, kernel, inputs, stride;
  LayerKind kind;
};

struct IntegerFilters {
  virtual ~IntegerFilters() = default;
  // Writes bytes, or for a head floats. A head adds `coarser`, enlarged, unless it is null.
  virtual void conv(const ByteMaps& in, const float* coarser, void* out, int threads) const = 0;
  int64_t outputs = 0, inputs = 0, stride = 0;
  LayerKind kind = LayerKind::kPlain;
};

struct Pixels {
  const void* values;  // [count, 3, height, width]
  bool bytes;          // uint8, or else float
  int64_t count, height, width;
  std::array<int64_t, 4> strides;  // in elements
};

struct Grids {
  const int64_t* ids;  // [count, height, width]
  int64_t count, height, width;
  Grids one(int64_t i) const { return {ids + i * height * width, 1, height, width}; }
};

// The document-frequency table. It borrows the keys and counts, which may be memory-mapped.
struct Table {
  Table(const int64_t* keys, const int32_t* counts, int64_t size);
  const int64_t* keys;  // ascending
  const int32_t* counts;
  int64_t size;
  int shift;
  Buffer<uint32_t> directory;  // where the keys of each bucket start
  Buffer<uint32_t> filter;     // a word a bucket, which rules out most absent keys

  uint64_t bucket(int64_t key) const {
    return (static_cast<uint64_t>(key) ^ uint64_t{1} << 63) >> shift;
  }
  static uint32_t filter_bits(int64_t key) { return 1u << (key & 31) | 1u << (key >> 5 & 31); }
};

struct ScoreSettings {
  int64_t documents, id_limit;
  int n, threshold, form;  // form: 0 count, 1 log, 2 binary
};

struct Variant {
  const char* name;
  std::unique_ptr<Codes> (*codes)(const CodesInput&);
  std::unique_ptr<Filters> (*filters)(const FiltersInput&);
  std::unique_ptr<IntegerFilters> (*integer_filters)(const IntegerFiltersInput&);
  void (*patches)(const Pixels&, int patch, float low, float span, float* out, int threads);
  void (*pixel_bytes)(const Pixels&, float low, float span, uint8_t* out, bool* bad, int threads);
  void (*resize)(const Pixels&, int64_t height, int64_t width, float low, float span, float* out,
                 int threads);
  void (*block_hash)(const Grids&, int n, int64_t* keys, int threads);
  void (*score)(const Grids& generated, const Grids& references, const Table&, const ScoreSettings&,
                float* scores, int threads);
  void (*credit)(const Grids& generated, const Grids& references, const Table&,
                 const ScoreSettings&, float* credits, int threads);
};

namespace avx512 {
extern const Variant variant;
}
namespace avx2 {
extern const Variant variant;
}
namespace portable {
extern const Variant variant;
}

// The variants that this processor runs, fastest first.
std::vector<const Variant*> supported_variants();

}  // namespace cige
