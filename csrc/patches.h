// Pixels of any layout to float patches in [0, 1]; NaN for a value far outside the range.
#pragma once

constexpr float kOvershoot = 0.25f;  // OVERSHOOT of cige_fast/ops/patches.py

CIGE_INLINE Floats as_floats(const float* from) { return load<Floats>(from); }
CIGE_INLINE Floats as_floats(const uint8_t* from) {
  return __builtin_convertvector(from_bytes(from), Floats);
}

// One image row as interleaved colours. Constant strides let the compiler vectorise the loads.
template <class T>
CIGE_INLINE void unit_row(const T* from, int64_t width, int64_t colour_stride, int64_t x_stride,
                          float low, float span, float* __restrict to) {
  if (colour_stride == 1 && x_stride == 3) {
    for (int64_t i = 0; i < 3 * width; ++i) to[i] = from[i];
  } else if (x_stride == 1) {
    for (int64_t x = 0; x < width; ++x)
      for (int c = 0; c < 3; ++c) to[3 * x + c] = from[c * colour_stride + x];
  } else {
    for (int64_t x = 0; x < width; ++x)
      for (int c = 0; c < 3; ++c) to[3 * x + c] = from[c * colour_stride + x * x_stride];
  }
  for (int64_t i = 0; i < 3 * width; i += kLanes) {
    const Floats v = (load<Floats>(to + i) - low) / span;
    const Floats clamped = least(greatest(v, Floats{}), splat<Floats>(1.f));
    const Floats excess = greatest(v - clamped, clamped - v);
    store(to + i, excess <= kOvershoot ? clamped : splat<Floats>(NAN));
  }
}

template <class T>
void patch_rows(const Pixels& in, int patch, float low, float span, float* out, int64_t begin,
                int64_t end) {
  static thread_local Buffer<float> scratch;
  float* line = room(scratch, 3 * in.width + kLanes);
  const int64_t rows = in.height / patch, run = 3 * patch;
  for (int64_t row = begin; row < end; ++row) {
    for (int dy = 0; dy < patch; ++dy) {
      const T* from = static_cast<const T*>(in.values) + row / rows * in.strides[0] +
                      (row % rows * patch + dy) * in.strides[2];
      unit_row(from, in.width, in.strides[1], in.strides[3], low, span, line);
      float* to = out + row * in.width * run + dy * run;
      if (patch == 1) {
        std::memcpy(to, line, 12 * in.width);
      } else {
        for (int64_t x = 0; x < in.width; x += 4) std::memcpy(to + x * 12, line + 3 * x, 48);
      }
    }
  }
}

// `patch` is 1 or 4, and divides the height and width.
void patches(const Pixels& in, int patch, float low, float span, float* out, int threads) {
  const int64_t grain = ceil_div(16384, patch * in.width);
  parallel_for(in.count * (in.height / patch), grain, threads, [&](int64_t begin, int64_t end) {
    in.bytes ? patch_rows<uint8_t>(in, patch, low, span, out, begin, end)
             : patch_rows<float>(in, patch, low, span, out, begin, end);
  });
}
