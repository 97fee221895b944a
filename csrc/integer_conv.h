// One layer of the integer encoder. cige_fast/ops/integer_conv.py defines its arithmetic, and the
// constants below have their names from there.
#pragma once

#include "tile.h"

constexpr int kShift = 14, kTop = 127, kRootOffset = 42, kRootFloor = 6;
constexpr int kRunWords = 8;  // RUN inputs, four to a word
// Layers have multiples of 32 outputs, so no panel is wider.
constexpr int kIntegerVectors = std::min(kColumns, 32 / kLanes);
constexpr int kIntegerPanel = kIntegerVectors * kLanes;
using IntegerTile = Tile<Ints, kIntegerVectors>;

// Adds `words` words of each row, from word `first` on, times the panel's weights.
#ifdef CIGE_SHORT_SUMS
struct BytePairProduct {
  static CIGE_INLINE Shorts step(Shorts sum, Words u, Words s) { return add_byte_pairs(sum, u, s); }
};

// The weights are chosen so that no run overflows 16 bits. Widening once a run, and not once a
// word, nearly halves the multiplications.
template <int kRun>
CIGE_INLINE void add_products(IntegerTile& tile, const uint32_t* const* rows, int64_t first,
                              int64_t words, const uint32_t* panel) {
  for (int64_t word = first; word < first + words; word += kRun) {
    Tile<Shorts, kIntegerVectors> run;
    CIGE_UNROLL
    for (int i = 0; i < kRun; ++i, panel += kIntegerPanel)
      run.add_word<BytePairProduct>(rows, word + i, panel);
    CIGE_UNROLL
    for (int r = 0; r < kRows; ++r) CIGE_UNROLL
    for (int c = 0; c < kIntegerVectors; ++c) tile.sums[r][c] += sum_of_halves(run.sums[r][c]);
    // The registers belong to the short sums, so the wide ones stay in memory.
    if constexpr (kRun > 1) asm("" : "+m"(tile));
  }
}
#else
struct ByteQuadProduct {
  static CIGE_INLINE Ints step(Ints sum, Words u, Words s) {
    return add_bytes(sum, (Ints)u, (Ints)s);
  }
};

template <int>
CIGE_INLINE void add_products(IntegerTile& tile, const uint32_t* const* rows, int64_t first,
                              int64_t words, const uint32_t* panel) {
  for (int64_t word = first; word < first + words; ++word, panel += kIntegerPanel)
    tile.add_word<ByteQuadProduct>(rows, word, panel);
}
#endif

class PackedIntegerFilters final : public IntegerFilters {
 public:
  explicit PackedIntegerFilters(const IntegerFiltersInput& in)
      : scale_(in.scale, in.scale + in.outputs),
        bias_(in.bias, in.bias + in.outputs),
        kernel_(in.kernel),
        depth_(in.kernel * in.kernel * in.inputs / 4) {
    outputs = in.outputs;
    inputs = in.inputs;
    stride = in.stride;
    kind = in.kind;
    weights_.resize(outputs * depth_);
    for (int64_t output = 0; output < outputs; ++output)
      for (int64_t word = 0; word < depth_; ++word)
        weights_[panel_place(output, word, depth_, kIntegerPanel)] =
            load<uint32_t>(in.weights + 4 * (output * depth_ + word));
  }

  void conv(const ByteMaps& in, const float* coarser, void* out, int threads) const override {
    const int64_t height = ceil_div(in.height, stride), width = ceil_div(in.width, stride);
    const int64_t band_rows = ceil_div(kBandPixels, width), bands = ceil_div(height, band_rows);
    // With too few bands for the threads, they share each band's outputs as well.
    const int64_t parts = in.count * bands < 4 * threads ? outputs / 32 : 1;
    parallel_for(in.count * bands * parts, 1, threads, [&](int64_t task, int64_t) {
      Band band{};
      band.image = task / parts / bands;
      band.top = task / parts % bands * band_rows;
      band.rows = std::min(band_rows, height - band.top);
      band.height = height;
      band.width = width;
      band.first_output = task % parts * outputs / parts;
      band.last_output = band.first_output + outputs / parts;
      switch (kind) {
        case LayerKind::kStem:
          return fill<LayerKind::kStem>(in, band, out);
        case LayerKind::kPlain:
          return fill<LayerKind::kPlain>(in, band, out);
        case LayerKind::kResidual:
          return fill<LayerKind::kResidual>(in, band, out);
        case LayerKind::kHead:
        case LayerKind::kLastHead:
          fill<LayerKind::kHead>(in, band, out);
          if (coarser) add_enlarged(coarser, band, static_cast<float*>(out));
          if (kind == LayerKind::kLastHead) apply_checkerboard(band, static_cast<float*>(out));
      }
    });
  }

 private:
  static constexpr int64_t kBandPixels = 16 * kRows;

  // Some rows and outputs of one image's result, which is `height` by `width`.
  struct Band {
    int64_t image, top, rows, height, width, first_output, last_output;
    int64_t first_pixel() const { return (image * height + top) * width; }
  };

  // The inputs that a band reads, with the edges repeated, in rows of `columns` pixels.
  const uint32_t* padded(const ByteMaps& in, const Band& band, int64_t columns) const {
    static thread_local Buffer<uint32_t> scratch;
    const int64_t padding = (kernel_ - stride) / 2, rows = (band.rows - 1) * stride + kernel_;
    uint8_t* to = reinterpret_cast<uint8_t*>(room(scratch, rows * columns * inputs / 4));
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t y = std::clamp<int64_t>(band.top * stride - padding + row, 0, in.height - 1);
      const uint8_t* from = in.values + (band.image * in.height + y) * in.width * inputs;
      for (int64_t x = 0; x < padding; ++x) to = std::copy_n(from, inputs, to);
      to = std::copy_n(from, in.width * inputs, to);
      for (int64_t x = padding + in.width; x < columns; ++x)
        to = std::copy_n(from + (in.width - 1) * inputs, inputs, to);
    }
    return scratch.data();
  }

  template <LayerKind kKind>
  void fill(const ByteMaps& in, const Band& band, void* out) const {
    const int64_t columns = (band.width - 1) * stride + kernel_, pitch = columns * inputs / 4;
    const int64_t pixels = band.rows * band.width;
    const uint32_t* values = padded(in, band, columns);
    static thread_local Buffer<const uint32_t*> scratch;
    const uint32_t** corners = room(scratch, pixels + kRows);
    for (int64_t y = 0; y < band.rows; ++y)
      for (int64_t x = 0; x < band.width; ++x)
        corners[y * band.width + x] = values + y * stride * pitch + x * stride * inputs / 4;
    std::fill_n(corners + pixels, kRows, values);  // their sums are not stored
    for (int64_t output = band.first_output; output < band.last_output; output += kIntegerPanel)
      for (int64_t pixel = 0; pixel < pixels; pixel += kRows)
        tile<kKind>(corners + pixel, pitch, std::min<int64_t>(kRows, pixels - pixel), output,
                    (band.first_pixel() + pixel) * outputs + output, in.values, out);
  }

  // One panel of outputs for `count` pixels, the first of which goes to out[place].
  template <LayerKind kKind>
  __attribute__((noinline)) void tile(const uint32_t* const* corners, int64_t pitch, int count,
                                      int64_t output, int64_t place, const uint8_t* in,
                                      void* out) const {
    const int64_t words = depth_ / kernel_, kernel = kernel_, step = outputs;
    const uint32_t* panel = &weights_[output * depth_];
    const uint32_t* rows[kRows];
    std::copy_n(corners, kRows, rows);
    IntegerTile sums;
    for (int64_t dy = 0; dy < kernel; ++dy, panel += words * kIntegerPanel)
      add_products<(kKind == LayerKind::kStem ? 1 : kRunWords)>(sums, rows, dy * pitch, words,
                                                                panel);
    CIGE_UNROLL
    for (int c = 0; c < kIntegerVectors; ++c) {
      const Words scale = load<Words>(&scale_[output + c * kLanes]);
      const Words bias = load<Words>(&bias_[output + c * kLanes]);
      CIGE_UNROLL
      for (int r = 0; r < kRows; ++r)
        if (r < count)
          activate<kKind>((Ints)((Words)sums.sums[r][c] * scale + bias) >> kShift,
                          place + r * step + c * kLanes, in, out);
    }
  }

  template <LayerKind kKind>
  static CIGE_INLINE void activate(Ints v, int64_t place, const uint8_t* in, void* out) {
    if constexpr (kKind == LayerKind::kHead)
      return store(static_cast<float*>(out) + place, __builtin_convertvector(v, Floats));
    if constexpr (kKind == LayerKind::kResidual) v += from_bytes(in + place);
    v = greatest(v, Ints{});
    if constexpr (kKind == LayerKind::kStem) {
      const Floats root = square_root(__builtin_convertvector(v + kRootOffset, Floats));
      v = __builtin_convertvector(root, Ints) - kRootFloor;
    }
    store(static_cast<uint8_t*>(out) + place, to_bytes(least(v, splat<Ints>(kTop))));
  }

  // Adds the bilinear enlargement of a map of half the resolution, rounded down.
  void add_enlarged(const float* coarser, const Band& band, float* out) const {
    const int64_t height = ceil_div(band.height, 2), width = ceil_div(band.width, 2);
    const auto second_nearest = [](int64_t fine, int64_t size) {
      return std::clamp<int64_t>(fine / 2 + (fine % 2 ? 1 : -1), 0, size - 1);
    };
    coarser += band.image * height * width * outputs;
    out += band.first_pixel() * outputs;
    for (int64_t y = band.top; y < band.top + band.rows; ++y) {
      const float* near = coarser + y / 2 * width * outputs;
      const float* far = coarser + second_nearest(y, height) * width * outputs;
      for (int64_t x = 0; x < band.width; ++x, out += outputs) {
        const int64_t here = x / 2 * outputs, beside = second_nearest(x, width) * outputs;
        for (int64_t o = band.first_output; o < band.last_output; o += kLanes) {
          const Floats sum = 9.f * load<Floats>(near + here + o) + load<Floats>(far + beside + o) +
                             3.f * (load<Floats>(near + beside + o) + load<Floats>(far + here + o));
          const Ints enlarged = __builtin_convertvector(sum, Ints) >> 4;
          store(out + o, load<Floats>(out + o) + __builtin_convertvector(enlarged, Floats));
        }
      }
    }
  }

  // Clears the second half of an even cell's outputs, and the first half of an odd one's.
  void apply_checkerboard(const Band& band, float* out) const {
    out += band.first_pixel() * outputs;
    for (int64_t y = band.top; y < band.top + band.rows; ++y)
      for (int64_t x = 0; x < band.width; ++x, out += outputs)
        for (int64_t o = band.first_output; o < band.last_output; o += kLanes)
          if ((o >= outputs / 2) != (x + y) % 2) store(out + o, Floats{});
  }

  Buffer<uint32_t> weights_;
  Buffer<int32_t> scale_, bias_;
  int64_t kernel_;
  int64_t depth_;  // words of each filter
};

std::unique_ptr<IntegerFilters> make_integer_filters(const IntegerFiltersInput& in) {
  return std::make_unique<PackedIntegerFilters>(in);
}
