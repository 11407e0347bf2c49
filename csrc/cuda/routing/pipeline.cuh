// Which votes are in shared memory when.
//
// Step s is kept in stage s % stages. Where there is a stage for every step, the votes are read
// once, and the last sweep over a sample prefetches the next sample into the stages that it frees.
// Otherwise sweeps alternate in direction, so that each starts on what the one before left in the
// stages and in L2.
#pragma once

#include "stage.cuh"

namespace capsroute::cuda {

template <typename K>
class Pipeline {
  using T = typename K::T;
  using Real = typename K::Real;

 public:
  CAPSROUTE_DEVICE explicit Pipeline(const ThreadMap<K>& map)
      : map_(map),
        votes_(map, map.job.problem.votes),
        gradient_(map, K::kBackward ? map.job.problem.grad_votes : map.job.problem.votes) {}

  // Starts loading the next sample, unless the last sweep over the one before has done so.
  CAPSROUTE_DEVICE bool open_next() {
    const bool first = sample_ < 0;
    sample_ = first ? block_index() / plan().blocks : sample_ + plan().teams;
    if (sample_ >= map_.job.problem.B) return false;
    if (map_.segments() == 1 && (first || !plan().resident)) fill();
    return true;
  }

  CAPSROUTE_DEVICE int64_t sample() const { return sample_; }
  CAPSROUTE_DEVICE int step() const { return step_; }

  // Calls visit() for each step, with its votes in its stage, and flush(first) after every kRun
  // steps and at the end, so that long sums are added in blocks. `last` frees the stages.
  template <typename Visit, typename Flush>
  CAPSROUTE_DEVICE void sweep(bool last, Visit visit, Flush flush) {
    constexpr int kRun = 128;
    if (map_.segments() > 1) fill();
    const int steps = map_.sweep.steps, stages = plan().stages;
    const bool has_next = plan().resident && sample_ + plan().teams < map_.job.problem.B;
    const bool load_next = last && has_next;
    const int64_t wanted_sample = sample_ + (load_next ? plan().teams : 0);
    const int lead = load_next ? 0 : stages;
    const int present = arriving_ ? 0 : stages;
    int done = 0;
    do {
      const bool first = done == 0;
      const int end = done + kRun < steps ? done + kRun : steps;
      CAPSROUTE_KEEP_LOOP
      for (; done < end; ++done) {
        if (done >= present) await(steps - done < stages ? steps - done - 1 : stages - 1);
        visit();
        if (done + lead < steps) fetch(wanted_sample, step_ + direction_ * lead);
        advance();
      }
      flush(first);
    } while (done < steps);

    if (arriving_ && !last && has_next && plan().prefetch) prefetch(sample_ + plan().teams);
    arriving_ = last;
    if (plan().resident) {
      step_ = stage_ = 0;
    } else {
      direction_ = -direction_;
      advance();
    }
  }

  // The thread's slice of its n-th row in this step. A row past the last is zero.
  CAPSROUTE_DEVICE Slice<Real> read(int n) const { return StageLayout<K>{map_}.read(stage_, n); }

  // Stores this step's gradient. It passes through the votes' stage so that stores coalesce.
  CAPSROUTE_DEVICE void write_gradient(const Slice<Real> (&slices)[kRows]) const {
    warp_sync();  // idle lanes read their neighbour's slice
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) StageLayout<K>{map_}.write(stage_, n, slices[n]);
    warp_sync();
    gradient_.for_words(stage_, sample_, step_, [](auto* in_stage, auto* to, bool exists) {
      const auto word = *in_stage;
      if (exists) store_to_device(to, word);
    });
  }

 private:
  CAPSROUTE_DEVICE const Plan& plan() const { return map_.job.plan; }

  CAPSROUTE_DEVICE void advance() {
    const int size = kRows * plan().part_bytes, end = plan().stages * size;
    step_ += direction_;
    stage_ += direction_ * size;
    stage_ = stage_ < 0 ? end - size : stage_ == end ? 0 : stage_;
  }

  CAPSROUTE_DEVICE void fill() {
    direction_ = 1;
    arriving_ = true;
    CAPSROUTE_KEEP_LOOP
    for (step_ = stage_ = 0; step_ < plan().stages && step_ < map_.sweep.steps; advance()) {
      fetch(sample_, step_);
    }
    step_ = stage_ = 0;
  }

  // Starts copying a step into the current stage, as one group of copies.
  CAPSROUTE_DEVICE void fetch(int64_t sample, int step) const {
    warp_sync();  // every lane is done with the stage
    votes_.for_words(stage_, sample, step, [](auto* in_stage, auto* from, bool exists) {
      copy_async(in_stage, from, exists);
    });
    commit_copies();
  }

  // Waits for the current step, behind which `later` more have been fetched.
  CAPSROUTE_DEVICE void await(int later) const {
    if (later >= 3) {
      wait_for_copies<3>();
    } else if (later == 2) {
      wait_for_copies<2>();
    } else if (later == 1) {
      wait_for_copies<1>();
    } else {
      wait_for_copies<0>();
    }
    warp_sync();  // a lane's wait covers only its own copies
  }

  // Keeps device memory busy with the next sample while this one is routed.
  CAPSROUTE_DEVICE void prefetch(int64_t sample) const {
    const Problem& p = map_.job.problem;
    if (thread_index() != 0 || map_.sweep.steps == 0) return;
    const int rows = (map_.sweep.steps - 1) * plan().groups * kRows + map_.sweep.tail;
    prefetch_to_l2(static_cast<const T*>(p.votes.data) + offset(p.votes, sample, map_.first_row()),
                   rows * int(p.J * p.D * sizeof(T)));
  }

  const ThreadMap<K>& map_;
  const Transfer<K> votes_, gradient_;
  int64_t sample_ = -1;
  int step_ = 0;
  int stage_ = 0;  // in bytes
  int direction_ = 1;
  bool arriving_ = false;  // whether the pipeline's first steps may still be in flight
};

}  // namespace capsroute::cuda
