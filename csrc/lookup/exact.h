// The part of the lookup that decides: float64 distances to the codes that a screen offers.
#pragma once

constexpr int kDoubles = kLanes / 2;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// One latent's search.
struct Query {
  const double* latent;   // of unit length for the cosine metric; padded with zeros
  const double* centred;  // less the centre, in units of the codebook's radius; padded
  double length;          // of `centred`
  double best = kInfinity;
  double reach = kInfinity;  // in the same units: no code farther away can matter
  int64_t id = -1;
  int64_t offers = 0;
};

// A search for the `wanted` nearest codes. Its reach is that of the last of them.
struct Shortlist : Query {
  int wanted = 1, count = 0;
  double distances[kMaxNearest];  // ascending
  int64_t ids[kMaxNearest];
};

class ExactCodes {
 public:
  explicit ExactCodes(const CodesInput& in)
      : size(in.size),
        dim(in.dim),
        padded(round_up(in.dim, kDoubles)),
        cosine_(in.cosine),
        ids_(in.ids, in.ids + in.size),
        centre_(in.centre, in.centre + in.dim) {
    centre_.resize(padded);
    double radius = 0;
    bool narrow = true;
    for (int64_t code = 0; code < size; ++code) {
      double squared = 0;
      for (int64_t d = 0; d < dim; ++d) {
        const double value = in.vectors[code * dim + d];
        squared += (value - centre_[d]) * (value - centre_[d]);
        narrow &= std::abs(value) < 1e38 && static_cast<float>(value) == value;
      }
      radius = std::max(radius, std::sqrt(squared));
    }
    scale_ = radius > 0 ? 1 / radius : 1;
    narrow ? floats_.resize(size * padded) : doubles_.resize(size * padded);
    for (int64_t code = 0; code < size; ++code) {
      const double* from = in.vectors + code * dim;
      narrow ? void(std::copy_n(from, dim, &floats_[code * padded]))
             : void(std::copy_n(from, dim, &doubles_[code * padded]));
    }
  }

  // A code's coordinates as the screens see them: within the unit ball.
  void centred(const CodesInput& in, int64_t code, double* to) const {
    for (int64_t d = 0; d < dim; ++d) to[d] = (in.vectors[code * dim + d] - centre_[d]) * scale_;
  }

  // Starts a search, in 2 * padded doubles of scratch. False if nothing is left to search for.
  template <class T, class Q>
  bool start(const T* given, double* scratch, Q& query) const {
    double *latent = scratch, *centred = scratch + padded;
    static_cast<Query&>(query) = {latent, centred, 0};
    store(latent + padded - kDoubles, Doubles{});
    int64_t broken = 0;
    for (int64_t d = 0; d < dim; ++d) {
      latent[d] = given[d];
      broken |= !(std::abs(latent[d]) < 1e100);
    }
    if (broken) return false;
    if (const double length = cosine_ ? norm(latent) : 0; length > 0)
      for (int64_t d = 0; d < dim; ++d) latent[d] /= length;
    for (int64_t d = 0; d < padded; d += kDoubles)
      store(centred + d, (load<Doubles>(latent + d) - load<Doubles>(&centre_[d])) * scale_);
    query.length = norm(centred);
    if (query.length < 1e15) return true;
    query.id = *std::min_element(ids_.begin(), ids_.end());  // all are equally far in float64
    if constexpr (std::is_same_v<Q, Shortlist>)
      for (int code = 0; code < query.wanted; ++code) offer(query, code);
    return false;
  }

  CIGE_INLINE void offer(Query& query, int64_t code) const {
    const double distance = measure(query, code);
    const bool better =
        (distance < query.best) | ((distance == query.best) & (ids_[code] < query.id));
    query.id = better ? ids_[code] : query.id;
    query.best = std::min(query.best, distance);
    double squared = query.best * scale_ * scale_;
    // Codes that no screen can tell apart: stop at half of what the definition allows.
    if (++query.offers > kPatience)
      squared = squared * (1 - 5e-5) - 5e-11 * query.length * query.length;
    query.reach = squared < 0 ? -1 : std::sqrt(squared);
  }

  // A code may be offered twice.
  CIGE_INLINE void offer(Shortlist& list, int64_t code) const {
    const double distance = measure(list, code);
    ++list.offers;
    if (distance > list.best) return;
    const int64_t id = ids_[code];
    int place = list.count;
    while (place && (list.distances[place - 1] > distance ||
                     (list.distances[place - 1] == distance && list.ids[place - 1] > id)))
      --place;
    if (place == list.wanted || (place && list.ids[place - 1] == id)) return;
    list.count += list.count < list.wanted;
    double moved_distance = distance;
    for (int64_t moved = id; place < list.count; ++place) {
      std::swap(moved, list.ids[place]);
      std::swap(moved_distance, list.distances[place]);
    }
    if (list.count < list.wanted) return;
    list.best = list.distances[list.count - 1];
    list.reach = std::sqrt(list.best) * scale_;
  }

  // Costs are rough counts of vector operations; they only choose between exact methods.
  int64_t offer_cost() const { return 100 + 3 * padded / kDoubles; }

  const int64_t size, dim, padded;

 private:
  static constexpr int kPatience = 32;

  CIGE_INLINE double measure(const Query& query, int64_t code) const {
    return floats_.empty() ? squared_distance(query.latent, &doubles_[code * padded])
                           : squared_distance(query.latent, &floats_[code * padded]);
  }

  double norm(const double* values) const {
    Doubles sum{};
    for (int64_t d = 0; d < padded; d += kDoubles)
      sum += load<Doubles>(values + d) * load<Doubles>(values + d);
    return std::sqrt(lane_sum(sum));
  }

  template <class T>
  CIGE_INLINE double squared_distance(const double* latent, const T* code) const {
    Doubles sum{};
    for (int64_t d = 0; d < padded; d += kDoubles) {
      Doubles difference = load<Doubles>(latent + d);
      CIGE_UNROLL
      for (int lane = 0; lane < kDoubles; ++lane) difference[lane] -= code[d + lane];
      sum += difference * difference;
    }
    return lane_sum(sum);
  }

  bool cosine_;
  double scale_;
  std::vector<int64_t> ids_;
  Buffer<double> centre_, doubles_;
  Buffer<float> floats_;  // holds the codes instead of `doubles_` if that loses nothing
};
