// How the threads' sums become a sample's: over a block's groups, then over its team's blocks.
// The order is fixed by the plan, so every block and every run gets the same bits.
#pragma once

#include "thread_map.cuh"

namespace capsroute::cuda {

template <int kBatch, typename Real, typename Load, typename Combine>
CAPSROUTE_DEVICE void fold_batch(Quad<Real>& total, int first, Load load, Combine combine) {
  Quad<Real> batch[kBatch];
  CAPSROUTE_UNROLL
  for (int k = 0; k < kBatch; ++k) batch[k] = load(first + k);
  CAPSROUTE_UNROLL
  for (int k = 0; k < kBatch; ++k) total = combine(total, batch[k]);
}

// Combines load(0) to load(count - 1). Loads go out in batches, each of which costs one latency.
template <typename Real, typename Load, typename Combine>
CAPSROUTE_DEVICE Quad<Real> fold(int count, Load load, Combine combine) {
  Quad<Real> total = Combine::template nothing<Real>();
  CAPSROUTE_KEEP_LOOP
  for (int first = 0; first + 8 <= count; first += 8) fold_batch<8>(total, first, load, combine);
  if (count & 4) fold_batch<4>(total, count & ~7, load, combine);
  if (count & 2) fold_batch<2>(total, count & ~3, load, combine);
  if (count & 1) fold_batch<1>(total, count & ~1, load, combine);
  return total;
}

template <typename K>
class Reduction {
  using Real = typename K::Real;

 public:
  CAPSROUTE_DEVICE explicit Reduction(const ThreadMap<K>& map) : map_(map) {}

  // Contributes one of the thread's quads. Unless it is the `first`, it is combined with the rest.
  template <typename Combine>
  CAPSROUTE_DEVICE void contribute(int index, Quad<Real> quad, bool first, Combine combine) const {
    with_own_sums([&](Quad<Real>* own) { own[index] = first ? quad : combine(own[index], quad); });
  }

  CAPSROUTE_DEVICE void contribute(Slice<Real>& sums, bool first) const {
    if (map_.active()) {
      with_own_sums([&](Quad<Real>* own) {
        if (!first) sums.add(1, map_.slice_of(own));
        CAPSROUTE_UNROLL
        for (int q = 0; q < Slice<Real>::kQuads; ++q) {
          if (q < map_.quads()) own[q * plan().width + map_.column] = sums.quad[q];
        }
      });
    }
    sums = {};
  }

  // Waits for the team to contribute `size` quads. The caller then reads each `total`, and must
  // pass a block barrier before it contributes again.
  template <typename Combine>
  CAPSROUTE_DEVICE void reduce(int size, Combine combine) {
    if (plan().groups > 1 || plan().team == Team::kBlock) block_sync();
    if (plan().team == Team::kBlock) return;
    if (plan().groups > 1) {
      CAPSROUTE_KEEP_LOOP
      for (int n = thread_index(); n < size; n += plan().threads) {
        block_sums(turn_)[n] = over_groups(n, combine);
      }
    }
    // A fast block may refill its buffer while a slow one still reads it, so there are two. The
    // barrier of the reduction in between protects each.
    turn_ ^= 1;
    if (plan().team == Team::kCluster) return cluster_sync();
    sync_grid();
    if (!plan().scatter) return;
    const int share = (size + plan().blocks - 1) / plan().blocks;
    const int end = (map_.rank + 1) * share < size ? (map_.rank + 1) * share : size;
    CAPSROUTE_KEEP_LOOP
    for (int n = map_.rank * share + thread_index(); n < end; n += plan().threads) {
      in_grid(0, kTotal)[n] = over_grid(n, combine);
    }
    sync_grid();
  }

  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> total(int index, Combine combine) const {
    if (plan().team == Team::kBlock) {
      return plan().groups > 1 ? over_groups(index, combine) : block_sums(0)[index];
    }
    if (plan().team == Team::kGrid) {
      return plan().scatter ? in_grid(0, kTotal)[index] : over_grid(index, combine);
    }
    const Quad<Real>* const own =
        map_.in_shared(plan().block_sums.offset) + (turn_ ^ 1) * plan().vector + index;
    return fold<Real>(plan().blocks, [&](int rank) { return *in_peer(own, rank); }, combine);
  }

  CAPSROUTE_DEVICE void begin_sample() { grid_syncs_ = 0; }

  // Called with the sample that the team would have taken next.
  CAPSROUTE_DEVICE void finish(int64_t sample) {
    // A block's shared memory ends with it, so it stays until its peers have read their last.
    if (plan().team == Team::kCluster) cluster_sync();
    // A grid's barriers are for all its teams, so one with no sample in the last round must arrive.
    const int64_t first_of_round = sample - block_index() / plan().blocks;
    if (first_of_round >= map_.job.problem.B) return;
    CAPSROUTE_KEEP_LOOP
    for (int left = grid_syncs_; left > 0; --left) sync_grid();
  }

 private:
  static constexpr int kTotal = 2;  // the buffer after the two that take turns

  CAPSROUTE_DEVICE const Plan& plan() const { return map_.job.plan; }

  CAPSROUTE_DEVICE void sync_grid() {
    grid_sync();
    ++grid_syncs_;
  }

  CAPSROUTE_DEVICE Quad<Real>* block_sums(int buffer) const {
    const Place& place = plan().block_sums;
    return (place.shared ? map_.in_shared(place.offset) : map_.in_workspace(place.offset)) +
           buffer * plan().vector;
  }
  CAPSROUTE_DEVICE Quad<Real>* in_grid(int rank, int buffer) const {
    const int64_t apart = (rank - map_.rank) * plan().workspace_per_block;
    return map_.in_workspace(plan().block_sums.offset + apart) + buffer * plan().vector;
  }

  // Two calls, so that the usual one is known to be to shared memory.
  template <typename Use>
  CAPSROUTE_DEVICE void with_own_sums(Use use) const {
    if (plan().groups > 1) {
      use(map_.in_shared(plan().group_sums) + map_.group * plan().vector);
    } else {
      use(block_sums(turn_));
    }
  }

  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> over_groups(int index, Combine combine) const {
    const Quad<Real>* const first = map_.in_shared(plan().group_sums) + index;
    return fold<Real>(plan().groups, [&](int g) { return first[g * plan().vector]; }, combine);
  }

  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> over_grid(int index, Combine combine) const {
    const Quad<Real>* const first = in_grid(0, turn_ ^ 1) + index;
    const int64_t stride = plan().workspace_per_block / sizeof(Quad<Real>);
    return fold<Real>(plan().blocks, [&](int rank) { return first[rank * stride]; }, combine);
  }

  const ThreadMap<K>& map_;
  int turn_ = 0;
  int grid_syncs_ = 0;  // for the latest sample
};

}  // namespace capsroute::cuda
