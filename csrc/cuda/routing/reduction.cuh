// How the threads' sums become a sample's: over a warp's rows, over a block's bundles, then over
// its team's blocks. The order is fixed by the plan, so every block and every run gets the same
// bits.
#pragma once

#include "thread_map.cuh"

namespace capsroute::cuda {

constexpr int kBatch = kMaxCluster;  // loads that go out together, and so cost one latency

// Combines `total` with next() `count` times, or kBatch times if that is fewer.
template <typename Real, typename Next, typename Combine>
CAPSROUTE_DEVICE Quad<Real> fold_batch(Quad<Real> total, int count, Next next, Combine combine) {
  Quad<Real> batch[kBatch];
  CAPSROUTE_UNROLL
  for (int k = 0; k < kBatch; ++k) {
    const Quad<Real>* const address = next();
    batch[k] = Combine::template nothing<Real>();
    if (k < count) batch[k] = *address;
  }
  CAPSROUTE_UNROLL
  for (int k = 0; k < kBatch; ++k) total = combine(total, batch[k]);
  return total;
}

// Combines `count` quads that are `stride` apart.
template <typename Real, typename Stride, typename Combine>
CAPSROUTE_DEVICE Quad<Real> fold(const Quad<Real>* first, Stride stride, int count,
                                 Combine combine) {
  Quad<Real> total = Combine::template nothing<Real>();
  stride = opaque(stride);
  first -= stride;
  CAPSROUTE_KEEP_LOOP
  for (; count > 0; count -= kBatch) {
    total = fold_batch(total, count, [&] { return first += stride; }, combine);
  }
  return total;
}

template <typename K>
class Reduction {
  using Real = typename K::Real;

 public:
  CAPSROUTE_DEVICE explicit Reduction(const ThreadMap<K>& map) : map_(map) {}

  // Contributes the thread's slice of a vector, and clears it. Unless it is the `first`, it is
  // added to the earlier ones.
  CAPSROUTE_DEVICE void contribute(typename K::Slice& sums, bool first) const {
    over_rows(sums.quad, Add{});
    if (leads()) {
      Quad<Real>* const own = own_sums();
      if (CAPSROUTE_RARELY(!first)) sums.add(1, map_.slice_of(own));
      CAPSROUTE_UNROLL
      for (int q = 0; q < K::kQuads; ++q) {
        if (q < map_.quads()) own[unsigned(q * plan().width + map_.column)] = sums.quad[q];
      }
    }
    sums = {};
  }

  // The same for one quad that all the lanes of a vote hold, of J such quads in all.
  template <typename Combine>
  CAPSROUTE_DEVICE void contribute_for_capsule(Quad<Real> quad, bool first, Combine combine) const {
    Quad<Real> quads[] = {quad};
    over_rows(quads, combine);
    if (!leads() || map_.slice() != 0) return;
    Quad<Real>& own = own_sums()[map_.capsule()];
    own = first ? quads[0] : combine(own, quads[0]);
  }

  // Waits for the team to contribute `size` quads. The caller then reads each `total`, and must
  // pass a block barrier before it contributes again.
  template <typename Combine>
  CAPSROUTE_DEVICE void reduce(int size, Combine combine) {
    if (plan().bundles > 1 || plan().team == Team::kBlock) block_sync();
    if (plan().team == Team::kBlock) return;
    if (plan().bundles > 1) {
      Quad<Real>* const sums = block_sums();
      CAPSROUTE_KEEP_LOOP
      for (int n = thread_index(); n < size; n += plan().threads)
        sums[n] = over_bundles(n, combine);
    }
    // A fast block may refill its buffer while a slow one still reads it, so there are two. The
    // barrier of the reduction in between protects each.
    turn_ = opaque(plan().vector - turn_);
    if (plan().team == Team::kCluster) return cluster_sync();
    sync_grid();
    if (plan().scatter) add_share(size, combine);
  }

  // A cluster's barrier does not wait for reads from a peer, so the caller must use the result
  // before its next barrier.
  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> total(int index, Combine combine) const {
    if (plan().team == Team::kCluster) {
      const Quad<Real>* const own = map_.in_shared(plan().block_sums.offset) + last_turn() + index;
      int rank = 0;
      const auto next = [&] { return in_peer(own, rank < plan().blocks ? rank++ : 0); };
      return fold_batch(Combine::template nothing<Real>(), plan().blocks, next, combine);
    }
    if (plan().team == Team::kGrid) {
      return plan().scatter ? in_grid(0)[grid_total() + index] : over_grid(index, 0, 0, combine);
    }
    return plan().bundles > 1 ? over_bundles(index, combine) : block_sums()[index];
  }

  CAPSROUTE_DEVICE void begin_sample() { grid_syncs_ = 0; }

  // Called with the turn that the team would have taken next.
  CAPSROUTE_DEVICE void finish(typename K::Index turn) {
    // A block's shared memory ends with it, so it stays until its peers have read their last.
    if (plan().team == Team::kCluster) cluster_sync();
    // A grid's barriers are for all its teams, so one with no sample in the last round must arrive.
    if (turn - map_.team >= typename K::Index(map_.job.problem.B)) return;
    CAPSROUTE_KEEP_LOOP
    for (int left = uniform(grid_syncs_); left > 0; --left) sync_grid();
  }

 private:
  CAPSROUTE_DEVICE const Plan& plan() const { return map_.job.plan; }

  CAPSROUTE_DEVICE void sync_grid() {
    grid_sync();
    grid_syncs_ = opaque(grid_syncs_ + 1);
  }

  // Where two buffers start among the block's sums: the one that was last filled, and a third.
  CAPSROUTE_DEVICE int last_turn() const { return plan().vector - turn_; }
  CAPSROUTE_DEVICE int grid_total() const { return 2 * plan().vector; }

  CAPSROUTE_DEVICE Quad<Real>* block_sums() const {
    const Place& place = plan().block_sums;
    return (place.shared ? map_.in_shared(place.offset) : map_.in_workspace(place.offset)) + turn_;
  }
  CAPSROUTE_DEVICE Quad<Real>* own_sums() const {
    if (plan().bundles == 1) return block_sums();
    return map_.in_shared(plan().bundle_sums) + map_.bundle * plan().vector;
  }
  CAPSROUTE_DEVICE Quad<Real>* in_grid(int rank) const {
    return map_.in_workspace(plan().block_sums.offset, block_index() - map_.rank + rank);
  }

  // Whether the thread is in its warp's first row, in which `over_rows` combines them all.
  CAPSROUTE_DEVICE bool leads() const {
    return map_.wide() ? map_.active() : lane_index() < plan().segment_width && map_.active();
  }

  template <int kCount, typename Combine>
  CAPSROUTE_DEVICE void over_rows(Quad<Real> (&quads)[kCount], Combine combine) const {
    if (map_.wide()) return;
    const int lanes = map_.active_lanes();
    for_distances<0>(plan().width, lanes, [&](int distance) {
      const bool there = lane_index() + distance < lanes;
      CAPSROUTE_UNROLL
      for (Quad<Real>& quad : quads) {
        const Quad<Real> both =
            combine(quad, each(quad, [&](Real x, int) { return shuffle_down(x, distance); }));
        quad = each(quad, [&](Real x, int e) { return there ? both.x[e] : x; });
      }
    });
  }

  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> over_bundles(int index, Combine combine) const {
    return fold(map_.in_shared(plan().bundle_sums) + index, plan().vector, plan().bundles, combine);
  }

  // Over every 2^apart_log2-th block of the team, from block `rank` on.
  template <typename Combine>
  CAPSROUTE_DEVICE Quad<Real> over_grid(int index, int rank, int apart_log2,
                                        Combine combine) const {
    const int64_t stride = plan().workspace_per_block / sizeof(Quad<Real>) << apart_log2;
    const int count = ((plan().blocks - 1 - rank) >> apart_log2) + 1;
    return fold(in_grid(rank) + (last_turn() + index), stride, count, combine);
  }

  // Each block adds up its share of the quads for the whole team, with a few lanes to each.
  template <typename Combine>
  CAPSROUTE_DEVICE void add_share(int size, Combine combine) {
    const int lanes_log2 = plan().scatter_lanes_log2, lanes = 1 << lanes_log2;
    const int first = map_.rank * plan().share, lane = thread_index() & (lanes - 1);
    const int end = first + plan().share < size ? first + plan().share : size;
    CAPSROUTE_KEEP_LOOP
    for (int start = first + (map_.warp * kWarp >> lanes_log2); start < end;
         start += plan().threads >> lanes_log2) {
      const int n = start + (lane_index() >> lanes_log2);
      Quad<Real> sum = over_grid(n < end ? n : start, lane, lanes_log2, combine);
      for_distances<0>(1, lanes, [&](int distance) {
        sum = combine(sum, each(sum, [&](Real x, int) { return shuffle_xor(x, distance); }));
      });
      if (n < end && lane == 0) in_grid(0)[grid_total() + n] = sum;
    }
    sync_grid();
  }

  const ThreadMap<K>& map_;
  int turn_ = 0;        // where the buffer that is being filled starts
  int grid_syncs_ = 0;  // for the latest sample
};

}  // namespace capsroute::cuda
