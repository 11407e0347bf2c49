// Votes and their gradient as the caller stores them, seen a tile at a time.
#pragma once

#include "cpu/routing/keys.h"
#include "lanes.h"

namespace capsroute::CAPSROUTE_SET {

// An array [B, I, J, D] of T. Its tiles are in place where its rows are whole vectors and T is
// `usable`, and otherwise copied, converted and padded, into a buffer of `places` tiles.
template <typename T>
class TiledArray {
 protected:
  using Real = RealOf<T>;
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  TiledArray(const Problem& p, const Strided<3>& array, bool usable, int64_t places)
      : p_(p),
        array_(array),
        rows_(distinct_rows(p, array)),
        vectors_(ceil_div(p.D, kWidth)),
        copied_(!usable || p.D % kWidth != 0),
        copy_{copied_, places, kWidth, rows_, vectors_} {
    if (p.D % kWidth != 0) fill(copy_.data(), places * kWidth * rows_ * vectors_, V{});
  }

  static int64_t distinct_rows(const Problem& p, const Strided<3>& array) {
    return array.stride[2] == 0 ? 1 : p.J;
  }

  T* stored(const ListedInputs& inputs, int lane) const {
    return row_of<T>(array_, inputs.sample, inputs.index[lane]);
  }

  CAPSROUTE_INLINE InputTile<Real> locate(const ListedInputs& inputs, int64_t place) const {
    InputTile<Real> tile;
    tile.count = inputs.count, tile.J = p_.J, tile.vectors = vectors_, tile.lookahead = nullptr;
    tile.dtype = copied_ && sizeof(T) == 2 ? Dtype::kFloat32 : p_.dtype;
    tile.stride = !copied_ || array_.stride[2] == 0 ? array_.stride[2] : vectors_ * kWidth;
    CAPSROUTE_UNROLL
    for (int l = 0; l < kWidth; ++l) {
      const int lane = l < inputs.count ? l : 0;
      tile.input[l] =
          copied_ ? static_cast<void*>(copy_.data() + (place * kWidth + lane) * rows_ * vectors_)
                  : stored(inputs, lane);
    }
    return tile;
  }

  const Problem& p_;
  const Strided<3> array_;
  const int64_t rows_, vectors_;  // of one input, and of one row
  const bool copied_;

 private:
  const Buffer<V> copy_;
};

template <typename T>
class StoredVotes : TiledArray<T> {
 public:
  StoredVotes(const Problem& p, int threads)
      : Base(p, p.votes, sizeof(T) > 2 || kWidensOnLoad,
             fits(p, threads, kKeptBytes) ? ceil_div(p.I, kWidth) : threads),
        keeps_copy_(fits(p, threads, kKeptBytes)),
        looks_ahead_(fits(p, threads, kLookaheadBytes)) {}

  bool are_shared() const { return this->rows_ == 1; }

  // Comes before a sample's sweeps. On one thread, each reads its tiles in rising order.
  void start(int64_t sample) {
    tiles_kept_ = 0;
    if (looks_ahead_) look_at(sample + 1);
  }

  InputTile<RealOf<T>> read(const ListedInputs& inputs) {
    auto tile = this->locate(inputs, keeps_copy_ ? inputs.tile : inputs.thread);
    if (looks_ahead_) tile.lookahead = &lookahead_;
    if (!this->copied_ || inputs.tile < tiles_kept_) return tile;
    for (int l = 0; l < inputs.count; ++l) {
      convert_rows(static_cast<RealOf<T>*>(tile.input[l]), tile.stride, this->stored(inputs, l),
                   this->array_.stride[2], this->rows_, this->p_.D);
    }
    if (keeps_copy_) tiles_kept_ = inputs.tile + 1;
    return tile;
  }

 private:
  using Base = TiledArray<T>;
  using Base::kWidth;
  // A sample up to the first size is copied once for all its sweeps. Past the second, fetching
  // the next one would only push this one out of the cache.
  static constexpr double kKeptBytes = 1 << 20, kLookaheadBytes = 2 << 20;

  // Whether one thread has the sample to itself, and its tiles take at most `bytes`.
  static bool fits(const Problem& p, int threads, double bytes) {
    const double rows = double(p.I) * Base::distinct_rows(p, p.votes);
    return threads == 1 && rows * ceil_div(p.D, kWidth) * CAPSROUTE_VECTOR_BYTES <= bytes;
  }

  // A sample is runs along whichever of I and J has the shorter stride.
  void look_at(int64_t sample) {
    const Problem& p = this->p_;
    int64_t runs = p.I, run_stride = p.votes.stride[1];
    int64_t rows = this->rows_, row_stride = p.votes.stride[2];
    if (run_stride < row_stride) std::swap(runs, rows), std::swap(run_stride, row_stride);
    int64_t length = (rows - 1) * row_stride + p.D;
    const bool mostly_gaps = length > 2 * rows * p.D;
    if (sample == p.B || p.votes.stride[0] == 0 || mostly_gaps) return void(lookahead_ = {});
    if (run_stride <= length + p.D) length += (std::exchange(runs, 1) - 1) * run_stride;
    lookahead_.aim(row_of<T>(p.votes, sample, 0), runs, length * sizeof(T), run_stride * sizeof(T));
  }

  const bool keeps_copy_, looks_ahead_;
  int64_t tiles_kept_ = 0;
  Lookahead lookahead_;
};

template <typename T>
class StoredGradient : TiledArray<T> {
 public:
  using V = Vector<RealOf<T>>;

  StoredGradient(const Problem& p, int threads)
      : TiledArray<T>(p, p.grad_votes, sizeof(T) > 2, threads) {}

  bool is_wanted() const { return this->array_.data != nullptr; }

  // InputTile::assign, on the array. Where the outputs share a row, they are only more terms of its
  // sum.
  void assign(const ListedInputs& inputs, const V* routes, const V* capsules, int terms,
              const OwnTerm<InputLanes<RealOf<T>>>* own = nullptr) const {
    auto tile = this->locate(inputs, inputs.thread);
    tile.J = this->rows_;
    if (own) {
      for (int64_t j = tile.J; j < this->p_.J; ++j) own->weights[0] += own->weights[j];
      own->votes.rescale(own->inverses, own->weights, tile);
    }
    tile.assign(routes, capsules, terms * (this->p_.J / this->rows_), own != nullptr);
    for (int l = 0; this->copied_ && l < inputs.count; ++l) {
      convert_rows(this->stored(inputs, l), this->array_.stride[2],
                   static_cast<const RealOf<T>*>(tile.input[l]), tile.stride, tile.J, this->p_.D);
    }
  }

  void clear(int64_t sample, int64_t input) const {
    const int64_t J = this->rows_, D = this->p_.D, stride = this->array_.stride[2];
    T* rows = row_of<T>(this->array_, sample, input);
    if (stride == D) return void(std::memset(rows, 0, J * D * sizeof(T)));
    for (int64_t j = 0; j < J; ++j) std::memset(rows + j * stride, 0, D * sizeof(T));
  }
};

// What Forward and Backward take, to route votes that are stored as T.
template <typename T>
struct StoredForm {
  using Lanes = InputLanes<RealOf<T>>;
  static constexpr bool kProjects = false;
  const Problem& outputs;

  StoredVotes<T> votes(const Problem& p, int threads) const { return {p, threads}; }
  StoredGradient<T> gradient(const Problem& p, int threads) const { return {p, threads}; }
};

}  // namespace capsroute::CAPSROUTE_SET
