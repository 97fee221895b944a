// Exact nearest-code lookup. A latent goes through up to three screens, cheapest first, and moves
// on when one cannot finish it within its budget. Its way depends on nothing but the latent and
// the codebook, so neither does its token. docs/reference/exactness.md derives the bounds.
#pragma once

#include "lookup/dense.h"
#include "lookup/halves.h"
#include "lookup/tree.h"

class ScreenedCodes final : public Codes {
 public:
  explicit ScreenedCodes(const CodesInput& in) : exact_(in), floats_(in, exact_) {
    size = in.size;
    dim = in.dim;
    const std::vector<double> trials = trial_latents(in);
    int64_t dense_cost = floats_.cost();
    bytes_ = std::make_unique<ByteScreen>(in, exact_);
    most_offers_ = 8 + floats_.cost() / 10 / exact_.offer_cost();
    Batch<Query> batch(exact_, trials.data(), kTrials);
    sweep(*bytes_, exact_, batch.open, most_offers_);
    if (bytes_->cost() < dense_cost && batch.open.size() < kTrials / 2) {
      dense_cost = bytes_->cost() + 8 * exact_.offer_cost();
    } else {
      bytes_.reset();
    }
    budget_ = std::min(dense_cost, floats_.cost() / 2);
    plant_tree(in, trials);
  }

  void lookup(const float* latents, int64_t count, int64_t* ids, int threads) const override {
    lookup_any(latents, count, ids, threads);
  }
  void lookup(const double* latents, int64_t count, int64_t* ids, int threads) const override {
    lookup_any(latents, count, ids, threads);
  }
  void nearest(const float* latents, int64_t count, int k, int64_t* ids, float* distances,
               int threads) const override {
    run<Shortlist>(latents, count, k, threads, [&](int64_t i, const Shortlist& list) {
      for (int j = 0; j < k; ++j) {
        ids[i * k + j] = list.count ? list.ids[j] : -1;
        distances[i * k + j] = list.count ? list.distances[j] : NAN;
      }
    });
  }
  std::string strategy() const override { return tree_ ? "tree" : bytes_ ? "bytes" : "floats"; }

 private:
  static constexpr int kBatch = 16 * kRows, kTrials = kBatch;

  template <class Q>
  struct Batch {
    template <class T>
    Batch(const ExactCodes& exact, const T* latents, int64_t count, int wanted = 1) {
      static thread_local Buffer<double> scratch;
      double* memory = room(scratch, 2 * count * exact.padded);
      open.reserve(count);
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (std::is_same_v<Q, Shortlist>) queries[i].wanted = wanted;
        if (exact.start(latents + i * exact.dim, memory + 2 * i * exact.padded, queries[i]))
          open.push_back(&queries[i]);
      }
    }
    Q queries[kBatch];
    std::vector<Q*> open;
  };

  template <class T>
  void lookup_any(const T* latents, int64_t count, int64_t* ids, int threads) const {
    run<Query>(latents, count, 1, threads,
               [&](int64_t i, const Query& query) { ids[i] = query.id; });
  }

  template <class Q, class T, class Report>
  void run(const T* latents, int64_t count, int wanted, int threads, Report report) const {
    const int64_t budget = wanted > 1 ? floats_.cost() : budget_;
    parallel_for(count, kBatch, threads, [&](int64_t begin, int64_t end) {
      Batch<Q> batch(exact_, latents + begin * dim, end - begin, wanted);
      if (tree_) tree_->search(exact_, batch.open, budget);
      if (bytes_ && !batch.open.empty())
        sweep(*bytes_, exact_, batch.open, most_offers_ + 16 * (wanted - 1));
      if (!batch.open.empty()) sweep(floats_, exact_, batch.open, INT64_MAX);
      for (int64_t i = begin; i < end; ++i) report(i, batch.queries[i - begin]);
    });
  }

  // Stand-ins for real latents: codes, each moved by the difference between two of its neighbours.
  static std::vector<double> trial_latents(const CodesInput& in) {
    std::vector<double> trials(kTrials * in.dim);
    for (int64_t i = 0; i < kTrials; ++i) {
      const auto code = [&](int64_t step) {
        return in.vectors + (i * in.size / kTrials + step) % in.size * in.dim;
      };
      for (int64_t d = 0; d < in.dim; ++d)
        trials[i * in.dim + d] = code(0)[d] + 0.8 * (code(1)[d] - code(2)[d]);
    }
    return trials;
  }

  // Keeps the tree that serves the trials most cheaply, if any clearly beats a dense screen.
  void plant_tree(const CodesInput& in, const std::vector<double>& trials) {
    std::vector<double> projected(in.size * (in.axis_count + 1)), code(in.dim);
    for (int64_t k = 0; k < in.size; ++k) {
      exact_.centred(in, k, code.data());
      double* __restrict to = &projected[k * (in.axis_count + 1)];
      for (int64_t d = 0; d < in.dim; ++d) {
        for (int64_t a = 0; a < in.axis_count; ++a)
          to[a] += code[d] * in.axes[d * in.axis_count + a];
        to[in.axis_count] += code[d] * code[d];
      }
    }
    int64_t best = kTrials * budget_ * 3 / 4;
    for (int pairs : {2, 4, 6, 8, 12, 16}) {
      auto tree = std::make_unique<Tree>(in, projected, pairs);
      Batch<Query> batch(exact_, trials.data(), kTrials);
      int64_t cost = tree->search(exact_, batch.open, budget_);
      cost += batch.open.size() * floats_.cost();  // what a tree gives up on is rarely easy
      if (cost < best) {
        best = cost;
        tree_ = std::move(tree);
      }
      if (2 * pairs >= in.dim) break;
    }
  }

  ExactCodes exact_;
  FloatScreen floats_;
  std::unique_ptr<ByteScreen> bytes_;
  std::unique_ptr<Tree> tree_;
  int64_t budget_, most_offers_;
};

std::unique_ptr<Codes> make_screened_codes(const CodesInput& in) {
  return std::make_unique<ScreenedCodes>(in);
}

std::unique_ptr<Codes> make_codes(const CodesInput& in) {
  if (HalvedCodes::suits(in)) return std::make_unique<HalvedCodes>(in, make_screened_codes);
  return make_screened_codes(in);
}
