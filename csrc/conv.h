// One encoder layer: channels-last convolution with repeated edges, bias and ReLU.
#pragma once

#include "tile.h"

struct FloatProduct {
  static CIGE_INLINE Floats step(Floats sum, Words a, Words b) {
    return sum + (Floats)a * (Floats)b;
  }
};

#ifdef CIGE_BF16
struct Bf16Product {
  static CIGE_INLINE Floats step(Floats sum, Words a, Words b) { return add_bf16(sum, a, b); }
};
#else
using Bf16Product = FloatProduct;
inline bool has_bf16() { return false; }
#endif

// Rounds floats to bfloat16, and packs them two to a word or leaves them as floats.
inline void round_to_bf16(const float* from, int64_t count, bool packed, uint32_t* to) {
  const auto rounded = [from](int64_t i) {
    const uint32_t bits = load<uint32_t>(from + i);
    return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  };
  if (packed) {
    for (int64_t i = 0; i < count / 2; ++i) to[i] = rounded(2 * i) >> 16 | rounded(2 * i + 1);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = rounded(i);
  }
}

class PackedFilters final : public Filters {
 public:
  explicit PackedFilters(const FiltersInput& in)
      : bias_(in.bias, in.bias + in.outputs),
        bf16_(in.bf16),
        packed_(in.bf16 && has_bf16()),
        words_(in.inputs >> packed_) {
    outputs = in.outputs;
    inputs = in.inputs;
    kernel = in.kernel;
    const int64_t taps = kernel * kernel, depth = taps * words_;
    weights_.resize(outputs * depth);
    std::vector<uint32_t> filter(depth);
    for (int64_t output = 0; output < outputs; ++output) {
      const float* given = in.weights + output * taps * inputs;
      if (bf16_) {
        round_to_bf16(given, taps * inputs, packed_, filter.data());
      } else {
        std::memcpy(filter.data(), given, 4 * depth);
      }
      for (int64_t word = 0; word < depth; ++word)
        weights_[panel_place(output, word, depth)] = filter[word];
    }
  }

  void conv(const Maps& in, int stride, bool relu, float* out, int threads) const override {
    const int64_t height = in.height / stride, width = in.width / stride;
    const int64_t band = ceil_div(2 * kRows * 8, width), bands = ceil_div(height, band);
    parallel_for(in.count * bands, 1, threads, [&](int64_t task, int64_t) {
      const int64_t image = task / bands, top = task % bands * band;
      const Maps one{in.values + image * in.height * in.width * inputs, 1, in.height, in.width,
                     inputs};
      float* to = out + (image * height + top) * width * outputs;
      const int64_t count = std::min(band, height - top);
      packed_ ? rows<Bf16Product>(one, top, count, stride, relu, to)
              : rows<FloatProduct>(one, top, count, stride, relu, to);
    });
  }

 private:
  // `count` output rows of one image, from row `top` on.
  template <class Product>
  void rows(const Maps& in, int64_t top, int64_t count, int stride, bool relu, float* out) const {
    const int64_t padding = (kernel - stride) / 2, width = in.width / stride,
                  pixels = count * width;
    const int64_t first = std::max<int64_t>(0, top * stride - padding);
    const int64_t last = std::min(in.height, (top + count) * stride + padding) - 1;
    const float* given = in.values + first * in.width * inputs;
    const uint32_t* values = reinterpret_cast<const uint32_t*>(given);
    if (bf16_) {
      static thread_local Buffer<uint32_t> rounded;
      const int64_t size = (last - first + 1) * in.width * inputs;
      round_to_bf16(given, size, packed_, room(rounded, size));
      values = rounded.data();
    }
    const int64_t taps = kernel * kernel;
    static thread_local Buffer<const uint32_t*> scratch;
    const uint32_t** sources = room(scratch, taps * kRows);
    // Past the last pixel, y runs on and is clamped; those sums are not stored.
    int64_t y = top * stride - padding, x = 0;
    const int64_t side = kernel, words = words_, in_width = in.width;
    for (int64_t pixel = 0; pixel < pixels; pixel += kRows) {
      for (int r = 0; r < kRows; ++r) {
        for (int64_t dx = 0; dx < side; ++dx) {
          const int64_t column = std::clamp<int64_t>(x * stride - padding + dx, 0, in_width - 1);
          for (int64_t dy = 0; dy < side; ++dy)
            sources[(dy * side + dx) * kRows + r] =
                values + ((std::clamp(y + dy, first, last) - first) * in_width + column) * words;
        }
        if (++x == width) x = 0, y += stride;
      }
      for (int64_t output = 0; output < outputs; output += kPanel)
        tile<Product>(sources, output, std::min<int64_t>(kRows, pixels - pixel), relu,
                      out + pixel * outputs + output);
    }
  }

  template <class Product>
  __attribute__((noinline)) void tile(const uint32_t* const* sources, int64_t output, int count,
                                      bool relu, float* out) const {
    const int64_t taps = kernel * kernel, words = words_, pitch = outputs;
    const uint32_t* panel = &weights_[output * taps * words];
    Tile<Floats> sums(&bias_[output]);
    int64_t tap = 0;
    do {
      sums.template add<Product>(sources + tap * kRows, panel + tap * words * kPanel, words);
    } while (++tap < taps);
    // greatest() gives its second argument if either is NaN, so NaN passes through.
    const Floats floor = splat<Floats>(relu ? 0 : -std::numeric_limits<float>::infinity());
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) CIGE_UNROLL
    for (int c = 0; c < kColumns; ++c)
      if (r < count) store(out + r * pitch + c * kLanes, greatest(floor, sums.sums[r][c]));
  }

  Buffer<uint32_t> weights_;
  Buffer<float> bias_;
  bool bf16_, packed_;
  int64_t words_;  // of each input pixel
};

std::unique_ptr<Filters> make_filters(const FiltersInput& in) {
  return std::make_unique<PackedFilters>(in);
}
