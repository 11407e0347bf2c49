// The form of the kernel in which a lane is an input. It routes one sample at a time.
//
// "Capsules" are J rows of whole vectors, with lanes along D and zeros past D. "Routes" are J
// vectors with a lane for each input of a tile, so that a softmax over the outputs needs no
// shuffle. samples/lanes.h has the other form, with the same members.
#pragma once

#include "cpu/routing/arrays.h"
#include "tile.h"

namespace capsroute::CAPSROUTE_SET {

// The inputs of one tile. Masked inputs never enter a tile.
struct ListedInputs {
  int64_t sample;
  const int64_t* index;  // along I
  int count;             // at least 1
  int64_t tile;          // a number that no other tile of the sample has
  int thread;            // whose working memory to use

  // The routes x, with `rest` in the lanes that hold no input.
  template <typename V>
  CAPSROUTE_INLINE V only_present(int /* layer */, V x, Element<V> rest = 0) const {
    return first_lanes(x, count, rest);
  }
};

template <typename Number>
struct InputLanes {
  using Real = Number;
  using V = Vector<Real>;
  using Inputs = ListedInputs;
  using Tile = InputTile<Real>;

  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kSamples = 1;      // that are routed together
  static constexpr int kInputs = kWidth;  // in a tile
  static constexpr int kDepth = 1;        // a tile's routes are kDepth layers of J vectors
  static constexpr int kBlock = 64;

  // The vectors in one capsule, and the inputs in one of the sweep's blocks.
  static int64_t vectors(const Problem& p) { return ceil_div(p.D, kWidth); }
  static int64_t block(const Problem&) { return kBlock; }

  // Every lane becomes `combine` over the lanes of its own sample.
  template <typename Combine>
  static CAPSROUTE_INLINE V within_sample(V x, Combine combine) {
    return across_lanes(x, combine);
  }

  // Calls visit(inputs) for each tile of a block's inputs.
  template <typename Visit>
  static void each_tile(const Problem& p, int64_t sample, Range block, int thread,
                        const Visit& visit) {
    int64_t index[kBlock];
    const int count = list_inputs(p, sample, block, index);
    for (int first = 0; first < count; first += kWidth) {
      const int64_t tile = (block.begin + first) / kWidth;
      visit(Inputs{sample, index + first, std::min(kWidth, count - first), tile, thread});
    }
  }

  // From an array [B, I, J] to routes. Lanes that hold no input become 0.
  __attribute__((noinline)) static void gather(const Problem& p, const Array& array,
                                               const Inputs& inputs, V* routes) {
    if (inputs.count < kWidth) fill(routes, p.J, V{});
    with_stored_type<Real>(array.dtype, [&](auto type) {
      for (int l = 0; l < inputs.count; ++l) {
        const auto* row = row_of<decltype(type)>(array, inputs.sample, inputs.index[l]);
        convert_strided(elements(routes) + l, kWidth, row, array.stride[2], p.J);
      }
    });
  }

  // From routes to an array [B, I, J].
  __attribute__((noinline)) static void scatter(const Problem& p, const Array& array,
                                                const Inputs& inputs, const V* routes) {
    with_stored_type<Real>(array.dtype, [&](auto type) {
      for (int l = 0; l < inputs.count; ++l) {
        auto* row = row_of<decltype(type)>(array, inputs.sample, inputs.index[l]);
        convert_strided(row, array.stride[2], elements(routes) + l, kWidth, p.J);
      }
    });
  }

  // From an array [B, J, D] to capsules. An absent array gives zeros.
  static void read_capsules(const Problem& p, const Array& array, int64_t sample, V* to) {
    const int64_t row = vectors(p) * kWidth;
    if (!array.data || row != p.D) fill(to, p.J * vectors(p), V{});
    if (!array.data) return;
    with_stored_type<Real>(array.dtype, [&](auto type) {
      convert_matrix(Matrix<Real>{elements(to), row, 1}, capsules_of<decltype(type)>(array, sample),
                     p.J, p.D);
    });
  }

  // From capsules to an array [B, J, D].
  static void write_capsules(const Problem& p, const Array& array, int64_t sample, const V* from) {
    with_stored_type<Real>(array.dtype, [&](auto type) {
      convert_matrix(capsules_of<decltype(type)>(array, sample),
                     Matrix<const Real>{elements(from), vectors(p) * kWidth, 1}, p.J, p.D);
    });
  }

 private:
  template <typename T>
  static Matrix<T> capsules_of(const Array& array, int64_t sample) {
    return {row_of<T>(array, sample, 0), array.stride[1], array.stride[2]};
  }

  // Lists the block's unmasked inputs, and counts them.
  static int list_inputs(const Problem& p, int64_t sample, Range block, int64_t* index) {
    if (!p.mask.data) {
      for (int k = 0; k < kBlock; ++k) index[k] = block.begin + k;
      return block.end - block.begin;
    }
    int count = 0;
    for (int64_t i = block.begin; i < block.end; ++i) {
      index[count] = i;
      count += is_present(p, sample, i);
    }
    return count;
  }
};

}  // namespace capsroute::CAPSROUTE_SET
