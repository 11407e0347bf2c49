// The sweep: one pass over a sample's inputs, tile by tile, on one thread or several.
#pragma once

#include "arrays.h"
#include "tile.h"

namespace capsroute::CAPSROUTE_SET {

// Inputs in a block. Each block is summed by one thread and the blocks' sums are added in a fixed
// tree, which keeps long sums accurate and their bits the same on any number of threads.
constexpr int kBlock = 64;
// What it costs to start and join the threads, in vectors of votes routed in the same time.
constexpr double kForkCost = 3000;

template <typename Real>
class Sweep {
 public:
  using V = Vector<Real>;

  const Problem& p;
  const Threads threads;  // those that share each sample
  const int64_t vectors;  // vectors in a capsule
  const int64_t blocks, tiles;
  int64_t sample = 0;

  // A sweep can reduce up to `depth` sets of capsules.
  Sweep(const Problem& p, Threads threads, int depth = 1)
      : p(p),
        threads(threads),
        vectors(ceil_div(p.D, kWidth)),
        blocks(ceil_div(p.I, kBlock)),
        tiles(ceil_div(p.I, kWidth)),
        partials_{depth, blocks, p.J, vectors} {}

  // Calls visit(inputs, partial) for each tile of unmasked inputs, to combine something into the
  // `size` vectors of `partial`. Gives those of the whole sample, which last until the next sweep.
  // It is flattened, since a small sample cannot repay the calls within a visit.
  template <typename Combine, typename Visit>
  __attribute__((flatten)) V* reduce(int64_t size, Real identity, Combine combine,
                                     const Visit& visit) const {
    V* partials = partials_.data();
    // A shared sample may be too large for the cache, so each sweep starts where the last ended.
    const bool backwards = threads.count > 1 && (backwards_ = !backwards_);
    threads.run(threads.count, [&](int thread) {
      const Range range = share_of(blocks, thread, threads.count);
      for (int64_t turn = range.begin; turn < range.end; ++turn) {
        const int64_t block = backwards ? range.begin + range.end - 1 - turn : turn;
        V* partial = partials + block * size;
        fill(partial, size, splat(identity));
        int64_t index[kBlock];
        const int count = list_inputs(block, true, index);
        for (int first = 0; first < count; first += kWidth) {
          const int64_t tile = (block * kBlock + first) / kWidth;
          visit(Inputs{sample, index + first, std::min(kWidth, count - first), tile, thread},
                partial);
        }
      }
    });
    const int joiners = blocks * size < 4 * kForkCost ? 1 : threads.count;
    threads.run(joiners, [&](int thread) {
      const Range range = share_of(size, thread, joiners);
      for (int64_t gap = 1; gap < blocks; gap *= 2) {
        for (int64_t block = 0; block + gap < blocks; block += 2 * gap) {
          V* partial = partials + block * size;
          for (int64_t k = range.begin; k < range.end; ++k) {
            partial[k] = combine(partial[k], partial[gap * size + k]);
          }
        }
      }
    });
    return partials;
  }

  // A sum of capsules.
  template <typename Visit>
  V* sum(const Visit& visit) const {
    return reduce(p.J * vectors, 0, Plus(), visit);
  }

  // Routes, combined over all inputs: every lane of result[j] is the same.
  template <typename Combine, typename Visit>
  void reduce_columns(V* result, Real identity, Combine combine, const Visit& visit) const {
    const V* columns = reduce(p.J, identity, combine, visit);
    for (int64_t j = 0; j < p.J; ++j) result[j] = across_lanes(columns[j], combine);
  }

  // Calls visit(i) for each masked input, which sweeps leave out.
  template <typename Visit>
  void each_masked(const Visit& visit) const {
    if (!p.mask.data) return;
    threads.run(threads.count, [&](int thread) {
      const Range range = share_of(blocks, thread, threads.count);
      for (int64_t block = range.begin; block < range.end; ++block) {
        int64_t index[kBlock];
        const int count = list_inputs(block, false, index);
        for (int k = 0; k < count; ++k) visit(index[k]);
      }
    });
  }

 private:
  static constexpr int kWidth = kLanes<Real>;

  // Lists the block's inputs whose mask is `present`, and counts them.
  int list_inputs(int64_t block, bool present, int64_t* index) const {
    const int64_t first = block * kBlock;
    const int size = std::min<int64_t>(kBlock, p.I - first);
    if (!p.mask.data) {
      for (int k = 0; k < kBlock; ++k) index[k] = first + k;
      return size;
    }
    const uint8_t* mask = static_cast<const uint8_t*>(p.mask.data) + sample * p.mask.stride[0];
    const int64_t stride = p.mask.stride[1];
    int count = 0;
    for (int64_t i = first; i < first + size; ++i) {
      index[count] = i;
      count += (mask[i * stride] != 0) == present;
    }
    return count;
  }

  const Buffer<V> partials_;
  mutable bool backwards_ = true;
};

}  // namespace capsroute::CAPSROUTE_SET
