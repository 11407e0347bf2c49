// The form of the kernel in which a lane is a sample. It routes a group of samples at a time.
//
// Each number of the scalar algorithm is one vector: "capsules" are [J, D] vectors, and "routes"
// are [kDepth, J] vectors, for the kDepth inputs of a tile. Lanes past the end of the batch hold
// zeros. inputs/lanes.h has the other form, and says what each member is for.
#pragma once

#include "cpu/routing/arrays.h"
#include "tile.h"

namespace capsroute::CAPSROUTE_SET {

// The inputs of one tile. Those past the last are absent in every lane, as if masked.
template <typename Real>
struct AdjacentInputs {
  using V = Vector<Real>;
  static constexpr int kDepth = SampleTile<Real>::kDepth;

  int64_t sample;  // the group's first
  int64_t first;   // along I
  int count;       // at least 1
  int64_t tile;
  int thread;
  bool masked;  // whether the mask leaves out any of them, in any lane
  Mask<V> present[kDepth];

  CAPSROUTE_INLINE V only_present(int n, V x, Real rest = 0) const {
    return present[n] ? x : splat(rest);
  }

  // Writes 0 wherever an input is absent, in kDepth rows of `size` vectors.
  void clear_absent(V* rows, int64_t size) const {
    for (int n = 0; masked && n < count; ++n) {
      for (int64_t k = n * size; k < (n + 1) * size; ++k) rows[k] = only_present(n, rows[k]);
    }
    fill(rows + count * size, (kDepth - count) * size, V{});
  }
};

// A part of one of the caller's arrays: for each sample, numbers along up to three axes.
struct Box {
  void* data;
  Dtype dtype;
  int64_t offset;  // of the first sample's first number
  int64_t sample_stride;
  int64_t size[3], stride[3];
  // How far on the box lies that will be wanted next, which is fetched: by default the next
  // group's.
  int64_t ahead = 0;
};

template <typename Number>
struct SampleLanes {
  using Real = Number;
  using V = Vector<Real>;
  using Inputs = AdjacentInputs<Real>;
  using Tile = SampleTile<Real>;

  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kSamples = kWidth, kInputs = Tile::kDepth, kDepth = Tile::kDepth;

  static int64_t vectors(const Problem& p) { return p.D; }

  // About 64 blocks for threads to divide, unless each would be too little work or too long a sum.
  static int64_t block(const Problem& p) {
    return kDepth * std::clamp<int64_t>(ceil_div(p.I, 64 * kDepth), p.J * p.D < 1024 ? 8 : 2, 32);
  }

  // The lanes that hold a sample, in the group that starts at `sample`.
  static int samples(const Problem& p, int64_t sample) {
    return std::min<int64_t>(kWidth, p.B - sample);
  }

  template <typename Combine>
  static CAPSROUTE_INLINE V within_sample(V x, Combine) {
    return x;
  }

  template <typename Visit>
  static void each_tile(const Problem& p, int64_t sample, Range block, int thread,
                        const Visit& visit) {
    const Mask<V> in_batch = first_lanes(splat(Real(1)), samples(p, sample)) > 0;
    for (int64_t first = block.begin; first < block.end; first += kDepth) {
      const int count = std::min<int64_t>(kDepth, block.end - first);
      Inputs inputs{sample, first, count, first / kDepth, thread};
      CAPSROUTE_UNROLL
      for (int n = 0; n < kDepth; ++n) inputs.present[n] = n < count ? in_batch : Mask<V>{};
      if (p.mask.data) apply_mask(p, inputs);
      visit(inputs);
    }
  }

  // From a box to contiguous vectors.
  __attribute__((noinline)) static void read(const Problem& p, const Box& box, int64_t sample,
                                             V* to) {
    const int count = samples(p, sample);
    if (count < kWidth) fill(to, box.size[0] * box.size[1] * box.size[2], V{});
    each_run(box, [&](auto stored, int64_t at, int64_t length) {
      convert_matrix(Matrix<Real>{elements(to + at), 1, kWidth}, stored, count, length);
    });
  }

  // From contiguous vectors to a box.
  __attribute__((noinline)) static void write(const Problem& p, const Box& box, int64_t sample,
                                              const V* from) {
    each_run(box, [&](auto stored, int64_t at, int64_t length) {
      convert_matrix(stored, Matrix<const Real>{elements(from + at), 1, kWidth}, samples(p, sample),
                     length);
    });
  }

  // A tile's part of an array [B, I, N].
  static Box box_of(const Array& array, const Inputs& inputs, int64_t N) {
    return box_at(array, inputs.sample, inputs.first, inputs.count, N);
  }

  static void gather(const Problem& p, const Array& array, const Inputs& inputs, V* routes) {
    read(p, box_of(array, inputs, p.J), inputs.sample, routes);
    inputs.clear_absent(routes, p.J);
  }

  // It clears absent inputs first, since a NaN in their sample would have reached them.
  static void scatter(const Problem& p, const Array& array, const Inputs& inputs, V* routes) {
    inputs.clear_absent(routes, p.J);
    write(p, box_of(array, inputs, p.J), inputs.sample, routes);
  }

  static void read_capsules(const Problem& p, const Array& array, int64_t sample, V* to) {
    if (!array.data) return fill(to, p.J * p.D, V{});
    read(p, box_at(array, sample, 0, p.J, p.D), sample, to);
  }

  static void write_capsules(const Problem& p, const Array& array, int64_t sample, const V* from) {
    write(p, box_at(array, sample, 0, p.J, p.D), sample, from);
  }

 private:
  static Box box_at(const Array& array, int64_t sample, int64_t first, int64_t rows,
                    int64_t length) {
    const int64_t* stride = array.stride;
    return {array.data, array.dtype,       sample * stride[0] + first * stride[1],
            stride[0],  {1, rows, length}, {0, stride[1], stride[2]}};
  }

  // Calls visit(stored, at, length) for the longest runs of numbers that lie evenly spaced.
  // `stored` has a row for each sample, and `at` numbers of the box come before it.
  template <typename Visit>
  static CAPSROUTE_INLINE void each_run(const Box& box, const Visit& visit) {
    int64_t size[] = {box.size[0], box.size[1]}, length = box.size[2], step = box.stride[2];
    for (int axis = 1; axis >= 0; --axis) {
      if (length == 1) step = box.stride[axis];
      if (size[axis] > 1 && box.stride[axis] != length * step) break;
      length *= std::exchange(size[axis], 1);
    }
    with_stored_type<Real>(box.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t a = 0, at = 0; a < size[0]; ++a) {
        for (int64_t b = 0; b < size[1]; ++b, at += length) {
          T* start = static_cast<T*>(box.data) + box.offset + a * box.stride[0] + b * box.stride[1];
          const Matrix<T> stored{start, box.sample_stride, step};
          visit(stored, at, length);
          fetch_ahead(stored, box.ahead ? box.ahead : kWidth * box.sample_stride, length);
        }
      }
    });
  }

  // Short runs far apart are more than the processor fetches by itself.
  template <typename T>
  static CAPSROUTE_INLINE void fetch_ahead(Matrix<T> stored, int64_t ahead, int64_t length) {
    int64_t rows = kWidth;
    if (stored.column != 1) stored = stored.transposed(), std::swap(rows, length);
    if (ahead == 0 || stored.column != 1) return;
    if (stored.row == length) length *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < length; k += kCacheLine / sizeof(T)) {
        fetch(stored.data, (ahead + row * stored.row + k) * int64_t(sizeof(T)));
      }
    }
  }

  __attribute__((noinline)) static void apply_mask(const Problem& p, Inputs& inputs) {
    Element<Mask<V>> present[kDepth][kWidth] = {};
    const int count = samples(p, inputs.sample);
    int found = 0;
    for (int l = 0; l < count; ++l) {
      for (int n = 0; n < inputs.count; ++n) {
        found += present[n][l] = is_present(p, inputs.sample + l, inputs.first + n);
      }
    }
    for (int n = 0; n < kDepth; ++n) inputs.present[n] = -load<Mask<V>>(present[n]);
    inputs.masked = found < count * inputs.count;
  }
};

}  // namespace capsroute::CAPSROUTE_SET
