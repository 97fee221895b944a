// Pixels of any layout and type to interleaved bytes, with a flag for each image of bad values.
#pragma once

#include "patches.h"

// The nearest of 256 levels to each value. Sets the lanes of `bad` whose value is far out of range.
CIGE_INLINE Ints to_levels(Floats values, float low, float span, Ints& bad) {
  const Floats v = (values - low) / span;
  bad |= ~((v >= -kOvershoot) & (v <= 1 + kOvershoot));
  // Halves are counted by one multiplication, as a fused multiply-add would round differently.
  const Floats halves = least(greatest(v, Floats{}), splat<Floats>(1.f)) * 510.f;
  return (__builtin_convertvector(halves, Ints) + 1) >> 1;
}

// Returns whether any value of the row is bad.
template <class T>
bool byte_row(const T* from, const Pixels& in, float low, float span, uint8_t* to) {
  const int64_t width = in.width, colour_stride = in.strides[1], x_stride = in.strides[3];
  Ints bad{};
  int64_t done = 0;  // of the row's 3 * width values
  if (colour_stride == 1 && x_stride == 3) {
    for (; done + kLanes <= 3 * width; done += kLanes)
      store(to + done, to_bytes(to_levels(as_floats(from + done), low, span, bad)));
  } else if (x_stride == 1) {
    // Each pixel is stored as a word, whose last byte the next pixel overwrites.
    for (int64_t x = 0; x + kLanes < width; x += kLanes, done += 3 * kLanes) {
      Ints pixels{};
      CIGE_UNROLL
      for (int c = 0; c < 3; ++c)
        pixels |= to_levels(as_floats(from + c * colour_stride + x), low, span, bad) << 8 * c;
      CIGE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) store<int32_t>(to + done + 3 * lane, pixels[lane]);
    }
  }
  for (; done < 3 * width; done += kLanes) {
    Floats values;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t place = std::min(done + lane, 3 * width - 1);
      values[lane] = from[place % 3 * colour_stride + place / 3 * x_stride];
    }
    const Bytes bytes = to_bytes(to_levels(values, low, span, bad));
    std::memcpy(to + done, &bytes, std::min<int64_t>(kLanes, 3 * width - done));
  }
  return lane_min(bad) < 0;
}

void pixel_bytes(const Pixels& in, float low, float span, uint8_t* out, bool* bad, int threads) {
  std::vector<char> bad_rows(in.count * in.height);
  const int64_t grain = ceil_div(16384, in.width);
  parallel_for(in.count * in.height, grain, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = row / in.height * in.strides[0] + row % in.height * in.strides[2];
      uint8_t* to = out + row * in.width * 3;
      bad_rows[row] =
          in.bytes ? byte_row(static_cast<const uint8_t*>(in.values) + start, in, low, span, to)
                   : byte_row(static_cast<const float*>(in.values) + start, in, low, span, to);
    }
  });
  std::fill_n(bad, in.count, false);
  for (int64_t row = 0; row < in.count * in.height; ++row)
    if (bad_rows[row]) bad[row / in.height] = true;
}
