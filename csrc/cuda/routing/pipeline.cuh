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
  using Index = typename K::Index;

 public:
  CAPSROUTE_DEVICE explicit Pipeline(const ThreadMap<K>& map)
      : map_(map),
        layout_(map),
        votes_(map, layout_, map.job.problem.votes),
        sides_(map),
        turn_(map.team - map.job.plan.teams) {}

  // Starts loading the next sample, unless the last sweep over the one before has done so.
  CAPSROUTE_DEVICE bool open_next() {
    const bool first = turn_ < 0;
    turn_ += plan().teams;
    if (turn_ >= samples()) return false;
    if (map_.segments() == 1 && (first || !plan().resident)) fill();
    return true;
  }

  // The sample's place in the order in which the teams take them.
  CAPSROUTE_DEVICE Index turn() const { return turn_; }
  CAPSROUTE_DEVICE Index sample() const { return sample_at(turn_); }
  CAPSROUTE_DEVICE int step() const { return step_; }
  CAPSROUTE_DEVICE int stage() const { return stage_; }
  CAPSROUTE_DEVICE const StageLayout<K>& layout() const { return layout_; }

  // Calls visit() for each step, with its votes in its stage, and flush(first) after every kRun
  // steps and at the end, so that long sums are added in blocks. `last` frees the stages.
  template <typename Visit, typename Flush>
  CAPSROUTE_DEVICE void sweep(bool last, Visit visit, Flush flush) {
    constexpr int kRun = 128;
    if (map_.segments() > 1) fill();
    const int steps = map_.sweep.steps, stages = map_.sweep.stages;
    const bool has_next = plan().resident && turn_ + plan().teams < samples();
    const bool load_next = last && has_next;
    const Index wanted = sample_at(turn_ + (load_next ? plan().teams : 0));
    T* const start = votes_.start_of(wanted);
    const int lead = load_next ? 0 : stages;
    const int fetches = opaque(steps - lead), ahead = opaque(direction_ * lead);
    const int present = opaque(arriving_ ? 0 : stages);
    int done = 0;
    do {
      const bool first = done == 0;
      const int end = opaque(done + kRun < steps ? done + kRun : steps);
      CAPSROUTE_KEEP_LOOP
      for (; done < end; ++done) {
        if (done >= present) await();
        visit();
        if (done < fetches) fetch(wanted, start, step_ + ahead);
        commit_copies();
        advance();
      }
      flush(first);
    } while (done < steps);

    if (arriving_ && !last && has_next && plan().prefetch) prefetch();
    arriving_ = last;
    if (plan().resident) {
      step_ = 0;
    } else {
      direction_ = -direction_;
      advance();
    }
  }

  // The thread's slice of its n-th row in this step: zero if not `wanted`, or past the last row.
  CAPSROUTE_DEVICE typename K::Slice read(int n, bool wanted) const {
    return layout_.read(stage_, n, wanted);
  }

  // Where that row's element of one of the Sides is.
  template <typename Element>
  CAPSROUTE_DEVICE const Element* find(int place, const Strided<3>& array, int n) const {
    return sides_.template find<Element>(stage_ + place, array, sample(), step_, n);
  }

 private:
  CAPSROUTE_DEVICE const Plan& plan() const { return map_.job.plan; }
  CAPSROUTE_DEVICE Index samples() const { return map_.job.problem.B; }

  // Backward starts with the last samples, which forward may have left in L2.
  CAPSROUTE_DEVICE Index sample_at(Index turn) const {
    return K::kBackward ? samples() - 1 - turn : turn;
  }

  CAPSROUTE_DEVICE void advance() {
    step_ += direction_;
    stage_ += direction_ * plan().stage_bytes;
    if (unsigned(stage_) >= unsigned(bytes_)) stage_ -= direction_ * bytes_;
  }

  CAPSROUTE_DEVICE void fill() {
    direction_ = 1;
    arriving_ = true;
    T* const start = votes_.start_of(sample());
    CAPSROUTE_KEEP_LOOP
    for (step_ = stage_ = 0; step_ < map_.sweep.stages; advance()) {
      fetch(sample(), start, step_);
      commit_copies();
    }
    step_ = 0;
  }

  // Starts copying a step into the current stage.
  CAPSROUTE_DEVICE void fetch(Index sample, T* start, int step) const {
    warp_sync();  // every lane is done with the stage
    votes_.for_words(stage_, start, step, [](auto* in_stage, auto* from, bool own, bool exists) {
      copy_async(in_stage, from, exists, own);
    });
    if constexpr (K::kOptions) sides_.fetch(stage_, sample, step);
  }

  // Waits for the current step. Every step closes a group of copies, even an empty one, so there
  // is always one later group for each of the other stages.
  CAPSROUTE_DEVICE void await() const {
    const int later = map_.sweep.stages - 1;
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
  CAPSROUTE_DEVICE void prefetch() const {
    const Problem& p = map_.job.problem;
    if (thread_index() != 0 || map_.sweep.steps == 0) return;
    prefetch_to_l2(votes_.start_of(sample_at(turn_ + plan().teams)),
                   int(map_.sweep.rows) * int(p.J * p.D * sizeof(T)));
  }

  const ThreadMap<K>& map_;
  const StageLayout<K> layout_;
  const Transfer<K> votes_;
  const SideLayout<K> sides_;
  const int bytes_ = opaque(map_.sweep.stages * map_.job.plan.stage_bytes);
  Index turn_;
  int step_ = 0;
  int stage_ = 0;  // in bytes
  int direction_ = 1;
  bool arriving_ = false;  // whether the pipeline's first steps may still be in flight
};

}  // namespace capsroute::cuda
