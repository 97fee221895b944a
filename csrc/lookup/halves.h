// A cosine codebook in which every code is zero in one half of the dimensions, as the default
// tokenizer's is. A latent that is zero in one half is at right angles to that half's codes. So if
// a code of its own half is at a smaller angle, a search of a quarter of the size has found the
// nearest.
#pragma once

class HalvedCodes final : public Codes {
 public:
  using Maker = std::unique_ptr<Codes> (*)(const CodesInput&);

  // Whether the codes are of that form, with enough in each half for any shortlist.
  static bool suits(const CodesInput& in) {
    if (!in.cosine || in.dim % 2 || in.dim > 64) return false;
    int64_t counts[3] = {};
    for (int64_t code = 0; code < in.size; ++code)
      ++counts[half_of(in.vectors + code * in.dim, in.dim)];
    return !counts[kNeither] && std::min(counts[0], counts[1]) >= kMaxNearest;
  }

  HalvedCodes(const CodesInput& in, Maker make) : whole_(make(in)), half_dim_(in.dim / 2) {
    size = in.size;
    dim = in.dim;
    std::vector<double> axes(half_dim_ * half_dim_);
    for (int64_t d = 0; d < half_dim_; ++d) axes[d * half_dim_ + d] = 1;
    vectors_.resize((*std::max_element(in.ids, in.ids + size) + 1) * half_dim_);
    for (int half = 0; half < 2; ++half) {
      std::vector<double> vectors;
      std::vector<int64_t> ids;
      for (int64_t code = 0; code < size; ++code) {
        const double* values = in.vectors + code * dim;
        if (half_of(values, dim) != half) continue;
        values += half * half_dim_;
        vectors.insert(vectors.end(), values, values + half_dim_);
        std::copy_n(values, half_dim_, &vectors_[in.ids[code] * half_dim_]);
        ids.push_back(in.ids[code]);
      }
      halves_[half] = make({vectors.data(), ids.data(), in.centre + half * half_dim_, axes.data(),
                            static_cast<int64_t>(ids.size()), half_dim_, half_dim_, true});
    }
  }

  void lookup(const float* latents, int64_t count, int64_t* ids, int threads) const override {
    search(latents, count, 1, ids, nullptr, threads);
  }
  void lookup(const double* latents, int64_t count, int64_t* ids, int threads) const override {
    whole_->lookup(latents, count, ids, threads);
  }
  void nearest(const float* latents, int64_t count, int k, int64_t* ids, float* distances,
               int threads) const override {
    search(latents, count, k, ids, distances, threads);
  }
  std::string strategy() const override { return "halves"; }

 private:
  static constexpr int kNeither = 2;
  static constexpr int64_t kRun = 192;

  // The half outside of which a vector is zero, unless there is none or it is all zero.
  template <class T>
  static int half_of(const T* values, int64_t dim) {
    int used[2] = {};
    for (int half = 0; half < 2; ++half)
      for (int64_t d = 0; d < dim / 2; ++d) used[half] |= values[half * (dim / 2) + d] != 0;
    return used[0] == used[1] ? kNeither : used[1];
  }

  // Without `distances`, it is a lookup and k is 1.
  void search(const float* latents, int64_t count, int k, int64_t* ids, float* distances,
              int threads) const {
    parallel_for(count, kRun, threads, [&](int64_t begin, int64_t end) {
      std::vector<int64_t> rows[3];
      for (auto& some : rows) some.reserve(kRun);
      for (int64_t row = begin; row < end; ++row)
        rows[half_of(latents + row * dim, dim)].push_back(row);
      for (int half = 0; half < 2; ++half) {
        const float* parts = latents + half * half_dim_;
        search_rows(*halves_[half], parts, rows[half], k, ids, distances);
        for (const int64_t row : rows[half])
          if (!is_acute(parts + row * dim, ids[row * k + k - 1])) rows[kNeither].push_back(row);
      }
      search_rows(*whole_, latents, rows[kNeither], k, ids, distances);
    });
  }

  void search_rows(const Codes& codes, const float* latents, const std::vector<int64_t>& rows,
                   int k, int64_t* ids, float* distances) const {
    const int64_t count = rows.size();
    std::vector<float> gathered(count * codes.dim), found_distances(distances ? count * k : 0);
    std::vector<int64_t> found(count * k);
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(latents + rows[i] * dim, codes.dim, &gathered[i * codes.dim]);
    distances ? codes.nearest(gathered.data(), count, k, found.data(), found_distances.data(), 1)
              : codes.lookup(gathered.data(), count, found.data(), 1);
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(&found[i * k], k, ids + rows[i] * k);
      if (distances) std::copy_n(&found_distances[i * k], k, distances + rows[i] * k);
    }
  }

  // Whether a half of a latent is clearly at less than a right angle to the code with that id.
  bool is_acute(const float* part, int64_t id) const {
    if (id < 0) return false;
    double product = 0, magnitude = 0;
    for (int64_t d = 0; d < half_dim_; ++d) {
      product += part[d] * vectors_[id * half_dim_ + d];
      magnitude += std::abs(part[d]);
    }
    return product > 1e-9 * magnitude;
  }

  std::unique_ptr<Codes> whole_, halves_[2];
  int64_t half_dim_;
  std::vector<double> vectors_;  // by id, the half of each code that is not zero
};
