// Antialiased bicubic resizing, straight from the caller's pixels.
//
// Rows are combined first, which reads each source row once and along its length. The few rows
// that result are then transposed, so that combining columns works on whole vectors too.
#pragma once

#include "patches.h"

// For each place along one side of the result, the weights of `span` source places from `first` on.
struct Taps {
  Taps(int64_t from, int64_t to) {
    const double scale = static_cast<double>(from) / to, stretch = std::max(scale, 1.0);
    span = std::min<int64_t>(from, std::ceil(4 * stretch));
    first.resize(to);
    weights.resize(to * span);
    for (int64_t place = 0; place < to; ++place) {
      const double centre = scale * (place + 0.5);
      first[place] = std::clamp<int64_t>(centre - 2 * stretch + 0.5, 0, from - span);
      const float start = (first[place] + 0.5 - centre) / stretch, step = 1 / stretch;
      float* row = &weights[place * span];
      float total = 0;
      for (int64_t tap = 0; tap < span; ++tap) total += row[tap] = cubic(start + tap * step);
      for (int64_t tap = 0; tap < span; ++tap) row[tap] /= total;
    }
  }

  static float cubic(float offset) {
    const float x = std::abs(offset);
    if (x < 1) return (1.5f * x - 2.5f) * x * x + 1;
    return x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0;
  }

  float weight(int64_t place, int64_t source) const {
    const int64_t tap = source - first[place];
    return tap >= 0 && tap < span ? weights[place * span + tap] : 0;
  }

  int64_t span;
  Buffer<int64_t> first;
  Buffer<float> weights;
};

class Resizer {
 public:
  Resizer(const Pixels& in, int64_t height, int64_t width, float low, float span)
      : in_(in),
        height_(height),
        width_(width),
        low_(low),
        span_(span),
        down_(in.height, height),
        across_(in.width, width),
        planes_(in.strides[1] == 1 && in.strides[3] == 3 ? 1 : 3),
        length_(3 * in.width / planes_),
        step_(planes_ == 1 ? 1 : in.strides[3]),
        plane_pitch_(round_up(length_, kWide * kLanes)),
        // The extra cache line keeps rows out of each other's cache sets.
        pitch_(planes_ * plane_pitch_ + 16) {}

  static constexpr int64_t kBand = 32;  // rows of the result that are made together

  // Writes the band that starts at row `top`, or NaN if it reads a value far out of range.
  template <class T>
  void band(int64_t image, int64_t top, float* out) const {
    static thread_local Buffer<float> scratch;
    const int64_t rows = std::min(kBand, height_ - top);
    float* sums = room(scratch, kBand * pitch_);
    std::fill_n(sums, round_up(rows, kLanes) * pitch_, 0.f);
    out += (image * height_ + top) * width_ * 3;
    const T* source = static_cast<const T*>(in_.values) + image * in_.strides[0];
    if (!combine_rows(source, top, rows, sums)) {
      std::fill_n(out, rows * width_ * 3, NAN);
      return;
    }
    for (int64_t row = 0; row < rows; row += kLanes)
      combine_columns(sums + row * pitch_, std::min<int64_t>(kLanes, rows - row),
                      out + row * width_ * 3);
  }

 private:
  static constexpr int kGroup = 4;  // source rows that are added at once
  static constexpr int kWide = 2;   // vectors of each

  // The weights of a group of source rows, for each of `count` rows of sums.
  struct Group {
    float weights[kBand][kGroup];
    int64_t count;
  };
  struct Extremes {
    Floats lowest, highest;
  };

  // Returns whether all the values that it read are within reach of the range.
  template <class T>
  bool combine_rows(const T* source, int64_t top, int64_t rows, float* sums) const {
    Extremes seen{};
    const int64_t end = down_.first[top + rows - 1] + down_.span;
    int64_t begin = 0;  // the first row of sums that still needs source rows
    for (int64_t y = down_.first[top]; y < end; y += kGroup) {
      while (down_.first[top + begin] + down_.span <= y) ++begin;
      Group group;
      group.count = 0;
      for (int64_t row = begin; row < rows && down_.first[top + row] < y + kGroup; ++row) {
        for (int i = 0; i < kGroup; ++i)
          group.weights[group.count][i] = down_.weight(top + row, y + i);
        ++group.count;
      }
      for (int plane = 0; plane < planes_; ++plane) {
        const T* lines[kGroup];
        for (int i = 0; i < kGroup; ++i)
          lines[i] = source + plane * in_.strides[1] + std::min(y + i, end - 1) * in_.strides[2];
        add_lines(lines, group, sums + begin * pitch_ + plane * plane_pitch_, seen);
      }
    }
    return lane_min(seen.lowest) >= -kOvershoot && -lane_min(-seen.highest) <= 1 + kOvershoot;
  }

  template <class T>
  void add_lines(const T* const* lines, const Group& group, float* sums, Extremes& seen) const {
    constexpr int kValues = kWide * kLanes;
    const int64_t whole = step_ == 1 ? length_ / kValues * kValues : 0;
    add_values(lines, whole, group, sums, seen);
    // The end of a line, and all of one with gaps, goes through a copy.
    for (int64_t x = whole; x < length_; x += kValues) {
      T copies[kGroup][kValues];
      const T* copied[kGroup];
      for (int i = 0; i < kGroup; ++i) {
        for (int j = 0; j < kValues; ++j)
          copies[i][j] = lines[i][std::min(x + j, length_ - 1) * step_];
        copied[i] = copies[i];
      }
      add_values(copied, kValues, group, sums + x, seen);
    }
  }

  template <class T>
  __attribute__((noinline)) void add_values(const T* const* lines, int64_t length,
                                            const Group& group, float* __restrict sums,
                                            Extremes& seen) const {
    const float low = low_, span = span_;
    const int64_t count = group.count, pitch = pitch_;
    Floats lowest = seen.lowest, highest = seen.highest;
    for (int64_t x = 0; x < length; x += kWide * kLanes) {
      Floats values[kGroup][kWide];
      CIGE_UNROLL
      for (int i = 0; i < kGroup; ++i) CIGE_UNROLL
      for (int w = 0; w < kWide; ++w) {
        // A true division gives bytes, and floats made from them, the very same result.
        Floats v = (as_floats(lines[i] + x + w * kLanes) - low) / span;
        if constexpr (std::is_same_v<T, float>) {
          lowest = least(v, lowest);
          highest = greatest(v, highest);
          v = clamped(v);
        }
        values[i][w] = v;
      }
      for (int64_t row = 0; row < count; ++row) CIGE_UNROLL
      for (int w = 0; w < kWide; ++w) {
        float* to = sums + row * pitch + x + w * kLanes;
        Floats sum = load<Floats>(to);
        CIGE_UNROLL
        for (int i = 0; i < kGroup; ++i) sum += group.weights[row][i] * values[i][w];
        store(to, sum);
      }
    }
    seen = {lowest, highest};
  }

  // Resizes kLanes rows of sums along their length, and writes the first `rows` of them.
  void combine_columns(const float* sums, int64_t rows, float* out) const {
    static thread_local Buffer<float> scratch;
    const int64_t values = 3 * width_, sources = planes_ * plane_pitch_;
    float* columns = room(scratch, (sources + values + kLanes) * kLanes);
    float* results = columns + sources * kLanes;
    for (int64_t x = 0; x < sources; x += kLanes)
      copy_transposed(sums + x, pitch_, columns + x * kLanes, kLanes);
    const int64_t colour_step = (planes_ == 1 ? 1 : plane_pitch_) * kLanes;
    const int64_t x_step = 3 / planes_ * kLanes, taps = across_.span;
    for (int64_t x = 0; x < width_; ++x) {
      const float* from = columns + across_.first[x] * x_step;
      const float* weights = &across_.weights[x * taps];
      Floats colours[3] = {};
      for (int64_t tap = 0; tap < taps; ++tap, from += x_step) CIGE_UNROLL
      for (int c = 0; c < 3; ++c) colours[c] += weights[tap] * load<Floats>(from + c * colour_step);
      CIGE_UNROLL
      for (int c = 0; c < 3; ++c) store(results + (3 * x + c) * kLanes, clamped(colours[c]));
    }
    const int64_t whole = rows == kLanes ? values / kLanes * kLanes : 0;
    for (int64_t x = 0; x < whole; x += kLanes)
      copy_transposed(results + x * kLanes, kLanes, out + x, values);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t x = whole; x < values; ++x) out[row * values + x] = results[x * kLanes + row];
  }

  // least() and greatest() give their second argument if either is NaN, so NaN passes through.
  static CIGE_INLINE Floats clamped(Floats v) {
    return least(splat<Floats>(1.f), greatest(Floats{}, v));
  }

  static CIGE_INLINE void copy_transposed(const float* from, int64_t from_pitch, float* to,
                                          int64_t to_pitch) {
    Floats square[kLanes];
    CIGE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(from + i * from_pitch);
    transpose(square);
    CIGE_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + i * to_pitch, square[i]);
  }

  const Pixels& in_;
  int64_t height_, width_;
  float low_, span_;
  Taps down_, across_;
  int planes_;                   // 1 if the colours are interleaved, or else 3
  int64_t length_, step_;        // the values in a line of one plane, and the distance between them
  int64_t plane_pitch_, pitch_;  // in the sums, between planes and between rows
};

// Bytes must come with the range 0 to 255, as they are not clamped.
void resize(const Pixels& in, int64_t height, int64_t width, float low, float span, float* out,
            int threads) {
  const Resizer resizer(in, height, width, low, span);
  const int64_t bands = ceil_div(height, Resizer::kBand);
  parallel_for(in.count * bands, 1, threads, [&](int64_t task, int64_t) {
    const int64_t image = task / bands, top = task % bands * Resizer::kBand;
    in.bytes ? resizer.band<uint8_t>(image, top, out) : resizer.band<float>(image, top, out);
  });
}
