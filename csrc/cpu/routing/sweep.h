// The sweep: one pass over a sample's inputs, tile by tile, on one thread or several. Where a lane
// is a sample, "a sample" here and in the files that use this one is a group of them.
#pragma once

#include "arrays.h"

namespace capsroute::CAPSROUTE_SET {

// What it costs to start and join the threads, in vectors of votes routed in the same time.
constexpr double kForkCost = 3000;

// Each block of inputs is summed by one thread and the blocks' sums are added in a fixed tree,
// which keeps long sums accurate and their bits the same on any number of threads.
template <typename Lanes>
class Sweep {
 public:
  using Real = typename Lanes::Real;
  using V = Vector<Real>;
  using Inputs = typename Lanes::Inputs;

  const Problem& p;
  const Threads threads;          // those that share each sample
  const int64_t vectors, routes;  // vectors in a capsule, and in a tile's routes
  const int64_t block_size, blocks, tiles;
  int64_t sample = 0;

  // A sweep can reduce up to `sets` sets of capsules.
  Sweep(const Problem& p, Threads threads, int sets = 1)
      : p(p),
        threads(threads),
        vectors(Lanes::vectors(p)),
        routes(Lanes::kDepth * p.J),
        block_size(Lanes::block(p)),
        blocks(ceil_div(p.I, block_size)),
        tiles(ceil_div(p.I, Lanes::kInputs)),
        partials_{sets, blocks, p.J, vectors} {}

  // Calls visit(inputs, partial) for each tile, to combine something into the
  // `size` vectors of `partial`. Gives those of the whole sample, which last until the next sweep.
  template <typename Combine, typename Visit>
  V* reduce(int64_t size, Real identity, Combine combine, const Visit& visit) const {
    V* partials = partials_.data();
    // A group, or a shared sample, may be too large for the cache. Each sweep over it starts where
    // the last ended.
    const bool backwards = (Lanes::kSamples > 1 || threads.count > 1) && (backwards_ = !backwards_);
    // A small sample cannot repay the calls within a visit, so they are flattened, into one copy.
    threads.run(threads.count, [&](int thread) __attribute__((noinline, flatten)) {
      const Range range = share_of(blocks, thread, threads.count);
      for (int64_t turn = range.begin; turn < range.end; ++turn) {
        const int64_t block = backwards ? range.begin + range.end - 1 - turn : turn;
        V* partial = partials + block * size;
        fill(partial, size, splat(identity));
        const Range inputs{block * block_size, std::min((block + 1) * block_size, p.I)};
        Lanes::each_tile(p, sample, inputs, thread,
                         [&](const Inputs& tile) { visit(tile, partial); });
      }
    });
    if (blocks > 1) join_blocks(size, combine);
    return partials;
  }

  // A sum of capsules.
  template <typename Visit>
  V* sum(const Visit& visit) const {
    return reduce(p.J * vectors, 0, Plus(), visit);
  }

  // Completes a sum of capsules of which only the first `distinct` were taken, as the rest are
  // equal.
  void repeat(V* capsules, int64_t distinct) const {
    for (int64_t k = distinct * vectors; k < p.J * vectors; ++k)
      capsules[k] = capsules[k - vectors];
  }

  // J vectors, combined over all inputs. A sample's lanes of result[j] are all the same.
  template <typename Combine, typename Visit>
  void reduce_columns(V* result, Real identity, Combine combine, const Visit& visit) const {
    const V* columns = reduce(p.J, identity, combine, visit);
    for (int64_t j = 0; j < p.J; ++j) result[j] = Lanes::within_sample(columns[j], combine);
  }

  // Calls visit(i) for each masked input, for the form whose sweeps leave those out.
  template <typename Visit>
  void each_masked(const Visit& visit) const {
    if (!p.mask.data) return;
    threads.run(threads.count, [&](int thread) {
      const Range range = share_of(p.I, thread, threads.count);
      for (int64_t i = range.begin; i < range.end; ++i) {
        if (!is_present(p, sample, i)) visit(i);
      }
    });
  }

 private:
  // Combines the blocks' results into the first's.
  template <typename Combine>
  __attribute__((noinline)) void join_blocks(int64_t size, Combine combine) const {
    V* partials = partials_.data();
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
  }

  const Buffer<V> partials_;
  mutable bool backwards_ = true;
};

}  // namespace capsroute::CAPSROUTE_SET
