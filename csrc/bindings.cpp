// The Python module. Users' mistakes are explained in Python; these checks keep memory safe.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <optional>
#include <stdexcept>

#include "ops.h"

namespace py = pybind11;
using namespace cige;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

const Variant* active = nullptr;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void use_variant(const std::string& name) {
  std::string names;
  for (const Variant* variant : supported_variants()) {
    if (name.empty() || name == variant->name) return void(active = variant);
    names += std::string(" ") + variant->name;
  }
  throw std::invalid_argument("CIGE_SIMD is '" + name + "', but this processor runs only:" + names);
}

// A new array on a cache-line boundary, filled without the GIL.
template <class T, class Fill>
Array<T> filled(std::vector<py::ssize_t> shape, Fill fill) {
  py::ssize_t size = 1;
  for (py::ssize_t side : shape) size *= side;
  Array<uint8_t> memory(size * sizeof(T) + 64);
  T* out = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory.mutable_data()), 64));
  if (size) {
    py::gil_scoped_release release;
    fill(out);
  }
  return Array<T>(shape, out, memory);
}

Grids grids(const Array<int64_t>& tokens, int dims, int n) {
  require(tokens.ndim() == dims && n >= 1 && n <= 4, "wrong number of dimensions, or n");
  const int64_t height = tokens.shape(dims - 2), width = tokens.shape(dims - 1);
  require(height >= n && width >= n && height * width <= 1 << 20, "grid size out of range");
  return {tokens.data(), tokens.size() / (height * width), height, width};
}

template <class T>
Array<int64_t> lookup(const Codes& codes, const Array<T>& latents, int threads) {
  require(latents.ndim() == 2 && latents.shape(1) == codes.dim, "latents do not fit the codes");
  const int64_t count = latents.shape(0);
  return filled<int64_t>({count},
                         [&](int64_t* ids) { codes.lookup(latents.data(), count, ids, threads); });
}

py::tuple nearest(const Codes& codes, const Array<float>& latents, int k, int threads) {
  require(latents.ndim() == 2 && latents.shape(1) == codes.dim, "latents do not fit the codes");
  require(k >= 1 && k <= std::min<int64_t>(kMaxNearest, codes.size), "k is out of range");
  const int64_t count = latents.shape(0);
  Array<float> distances({count, int64_t{k}});
  float* out = distances.mutable_data();
  const auto ids = filled<int64_t>(
      {count, k}, [&](int64_t* to) { codes.nearest(latents.data(), count, k, to, out, threads); });
  return py::make_tuple(ids, distances);
}

// An op on pairs of grids, which gives a value for each pair or else for each generated token.
template <auto kOp, bool kByToken>
Array<float> on_pairs(const Array<int64_t>& generated, const Array<int64_t>& references,
                      const Table& table, int64_t documents, int64_t id_limit, int n, int threshold,
                      int form, int threads) {
  const Grids ours = grids(generated, 3, n), theirs = grids(references, 4, n);
  require(references.shape(0) == ours.count && references.shape(1) > 0,
          "each grid needs references");
  require(threshold >= 1 && threshold <= n * n && id_limit > 0 && id_limit <= int64_t{1} << 31,
          "bad settings");
  std::vector<py::ssize_t> shape{ours.count};
  if (kByToken) shape = {ours.count, ours.height, ours.width};
  return filled<float>(shape, [&](float* out) {
    (active->*kOp)(ours, theirs, table, {documents, id_limit, n, threshold, form}, out, threads);
  });
}

template <class T>
using Strided = py::array_t<T, 0>;

template <class T>
Pixels pixels(const Strided<T>& images) {
  require(images.ndim() == 4 && images.shape(1) == 3 && images.shape(2) && images.shape(3),
          "images must be [B, 3, H, W]");
  Pixels in{images.data(), sizeof(T) == 1, images.shape(0), images.shape(2), images.shape(3), {}};
  for (int d = 0; d < 4; ++d) in.strides[d] = images.strides(d) / images.itemsize();
  return in;
}

template <class T>
Array<float> patches(const Strided<T>& images, int patch, float low, float span, int threads) {
  const Pixels in = pixels(images);
  require((patch == 1 || patch == 4) && in.height % patch == 0 && in.width % patch == 0,
          "bad patch size");
  return filled<float>({in.count, in.height / patch, in.width / patch, 3 * patch * patch},
                       [&](float* out) { active->patches(in, patch, low, span, out, threads); });
}

template <class T>
py::tuple pixel_bytes(const Strided<T>& images, float low, float span, int threads) {
  const Pixels in = pixels(images);
  Array<bool> bad(in.count);
  bool* flags = bad.mutable_data();
  const auto bytes = filled<uint8_t>({in.count, in.height, in.width, 3}, [&](uint8_t* out) {
    active->pixel_bytes(in, low, span, out, flags, threads);
  });
  return py::make_tuple(bytes, bad);
}

template <class T>
Array<float> resize(const Strided<T>& images, int64_t height, int64_t width, float low, float span,
                    int threads) {
  const Pixels in = pixels(images);
  require(height > 0 && width > 0, "bad size");
  return filled<float>({in.count, height, width, 3}, [&](float* out) {
    active->resize(in, height, width, low, span, out, threads);
  });
}

std::unique_ptr<IntegerFilters> integer_filters(const Array<int8_t>& weights,
                                                const Array<int32_t>& scale,
                                                const Array<int32_t>& bias, int stride, int kind) {
  require(weights.ndim() == 4 && weights.size() && weights.shape(1) == weights.shape(2) &&
              kind >= 0 && kind <= static_cast<int>(LayerKind::kLastHead),
          "weights must be [O, k, k, I], and of a known kind");
  const int64_t outputs = weights.shape(0), kernel = weights.shape(1), inputs = weights.shape(3);
  const auto layer = static_cast<LayerKind>(kind);
  require(outputs % 32 == 0 && scale.size() == outputs && bias.size() == outputs,
          "outputs must be a multiple of 32, with a scale and a bias for each");
  require(stride >= 1 && stride <= kernel && (kernel - stride) % 2 == 0, "bad stride");
  require(layer == LayerKind::kStem ? kernel % 4 == 0 && stride % 4 == 0 : inputs % 32 == 0,
          "a kernel's rows must fill whole runs");
  require(layer != LayerKind::kResidual || (stride == 1 && inputs == outputs),
          "a residual layer keeps its shape");
  return active->integer_filters(
      {weights.data(), scale.data(), bias.data(), outputs, kernel, inputs, stride, layer});
}

py::array integer_conv(const IntegerFilters& filters, const Array<uint8_t>& values,
                       const std::optional<Array<float>>& coarser, int threads) {
  require(values.ndim() == 4 && values.shape(3) == filters.inputs, "values do not fit the filters");
  const ByteMaps in{values.data(), values.shape(0), values.shape(1), values.shape(2)};
  const int64_t height = ceil_div(in.height, filters.stride);
  const int64_t width = ceil_div(in.width, filters.stride);
  require(!coarser || coarser->size() ==
                          in.count * ceil_div(height, 2) * ceil_div(width, 2) * filters.outputs,
          "the coarser map must have half the resolution");
  const std::vector<py::ssize_t> shape{in.count, height, width, filters.outputs};
  const float* added = coarser ? coarser->data() : nullptr;
  const auto fill = [&](void* out) { filters.conv(in, added, out, threads); };
  if (filters.kind >= LayerKind::kHead) return filled<float>(shape, fill);
  return filled<uint8_t>(shape, fill);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  const char* chosen = std::getenv("CIGE_SIMD");
  use_variant(chosen ? chosen : "");
  m.def("variant", [] { return active->name; });
  m.def("use_variant", use_variant, "Codes and Filters keep the variant that they were made with.");
  m.def("variants", [] {
    std::vector<std::string> names;
    for (const Variant* variant : supported_variants()) names.push_back(variant->name);
    return names;
  });

  py::class_<Codes>(m, "Codes")
      .def(py::init([](Array<double> vectors, Array<int64_t> ids, Array<double> centre,
                       Array<double> axes, bool cosine) {
        require(vectors.ndim() == 2 && vectors.size() && axes.ndim() == 2, "expected matrices");
        const int64_t size = vectors.shape(0), dim = vectors.shape(1);
        require(ids.size() == size && centre.size() == dim && axes.shape(0) == dim &&
                    axes.shape(1) == std::min<int64_t>(dim, 32),
                "the parts do not fit the codes");
        py::gil_scoped_release release;
        return active->codes({vectors.data(), ids.data(), centre.data(), axes.data(), size, dim,
                              axes.shape(1), cosine});
      }))
      .def("lookup", lookup<float>)
      .def("lookup", lookup<double>)
      .def("nearest", nearest)
      .def_property_readonly("strategy", &Codes::strategy);

  py::class_<Filters>(m, "Filters")
      .def(py::init([](Array<float> weights, Array<float> bias, bool bf16) {
        require(weights.ndim() == 4 && weights.size() && weights.shape(1) == weights.shape(2) &&
                    weights.shape(0) % 64 == 0 && weights.shape(3) % 2 == 0 &&
                    bias.size() == weights.shape(0),
                "weights must be [64 * o, k, k, 2 * i]");
        return active->filters({weights.data(), bias.data(), weights.shape(0), weights.shape(1),
                                weights.shape(3), bf16});
      }));

  m.def("conv",
        [](Array<float> values, const Filters& filters, int stride, bool relu, int threads) {
          require(values.ndim() == 4 && values.shape(3) == filters.inputs,
                  "values do not fit the filters");
          require(stride >= 1 && stride <= filters.kernel && (filters.kernel - stride) % 2 == 0,
                  "bad stride");
          const Maps in{values.data(), values.shape(0), values.shape(1), values.shape(2),
                        values.shape(3)};
          return filled<float>({in.count, in.height / stride, in.width / stride, filters.outputs},
                               [&](float* out) { filters.conv(in, stride, relu, out, threads); });
        });

  py::class_<IntegerFilters>(m, "IntegerFilters")
      .def(py::init(&integer_filters))
      .def("conv", integer_conv);

  m.def("patches", patches<uint8_t>);
  m.def("patches", patches<float>);
  m.def("pixel_bytes", pixel_bytes<uint8_t>);
  m.def("pixel_bytes", pixel_bytes<float>);
  m.def("resize", resize<uint8_t>);
  m.def("resize", resize<float>);

  m.def("block_hash", [](Array<int64_t> tokens, int n, int threads) {
    const Grids in = grids(tokens, 3, n);
    return filled<int64_t>({in.count, in.height - n + 1, in.width - n + 1},
                           [&](int64_t* keys) { active->block_hash(in, n, keys, threads); });
  });

  py::class_<Table>(m, "Table")
      .def(py::init([](Array<int64_t> keys, Array<int32_t> counts) {
             require(keys.size() == counts.size() && keys.size() < INT32_MAX,
                     "one count for each key");
             py::gil_scoped_release release;
             return std::make_unique<Table>(keys.data(), counts.data(), keys.size());
           }),
           py::arg().noconvert(), py::arg().noconvert(), py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>());

  m.def("score", on_pairs<&Variant::score, false>);
  m.def("credit", on_pairs<&Variant::credit, true>);
}
