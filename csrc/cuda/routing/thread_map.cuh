// A thread's place in the plan: its block's rows, and its own column of them.
#pragma once

#include "cuda/device/numbers.cuh"
#include "plan.h"

namespace capsroute::cuda {

// One of the compiled kernels.
template <typename Stored, Pass kPass, Form kForm>
struct Variant {
  using T = Stored;
  using Real = RealOf<T>;
  static constexpr bool kBackward = kPass == Pass::kBackward;
  static constexpr bool kPlain = kForm != Form::kGeneral;
  static constexpr bool kNarrow = kForm == Form::kNarrow;
  static constexpr bool kWide = kForm == Form::kWide;
};

template <typename K>
struct ThreadMap {
  using Real = typename K::Real;

  const Job& job;
  int rank;  // of the block in its team
  Sweep sweep;
  int warp;
  int first_number;  // of the warp's slices, among those of `groups` rows
  int first_column;
  int group;   // the thread takes rows `group`, `group + groups`... of each step
  int column;  // in the row: capsule * lanes + slice. Past the width for an idle lane.

  CAPSROUTE_DEVICE explicit ThreadMap(const Job& job) : job(job) {
    const Plan& plan = job.plan;
    rank = block_index() % plan.blocks;
    sweep = plan.sweep_of(rank);
    // The shuffle tells the compiler that the lanes agree, so it needs no code for divergence.
    warp = shuffle(thread_index() / kWarp, 0);
    if (wide()) {
      group = warp / plan.warps_per_row;
      first_column = warp % plan.warps_per_row * kWarp;
      first_number = group * plan.segment_width + first_column;
      column = first_column + lane_index();
    } else {
      const int row = lane_index() / plan.segment_width;
      group = warp * plan.rows_per_warp + row;
      first_column = 0;
      first_number = warp * plan.rows_per_warp * plan.segment_width;
      column = row < plan.rows_per_warp ? lane_index() - row * plan.segment_width : plan.width;
    }
  }

  // Whether a row spans several warps.
  CAPSROUTE_DEVICE bool wide() const { return K::kPlain ? K::kWide : job.plan.warps_per_row > 1; }
  CAPSROUTE_DEVICE int segments() const { return K::kPlain ? 1 : job.plan.segments; }
  CAPSROUTE_DEVICE int quads() const { return K::kPlain ? Slice<Real>::kQuads : job.plan.quads; }

  CAPSROUTE_DEVICE bool active() const { return column < job.plan.width; }
  CAPSROUTE_DEVICE int capsule() const { return column >> job.plan.lanes_log2; }
  CAPSROUTE_DEVICE int slice() const { return column & (job.plan.lanes() - 1); }
  CAPSROUTE_DEVICE int64_t first_row() const { return rank * job.plan.rows; }

  // The warp's active lanes, which are its first.
  CAPSROUTE_DEVICE int active_lanes() const {
    const int columns = job.plan.rows_per_warp * job.plan.width - first_column;
    return columns < kWarp ? columns : kWarp;
  }

  // The rows in a step.
  CAPSROUTE_DEVICE int rows(int step) const {
    return step == sweep.steps - 1 ? sweep.tail : job.plan.groups * kRows;
  }
  // Where the thread's n-th row of a step is among the block's rows, and whether there is one.
  CAPSROUTE_DEVICE int64_t row(int step, int n) const {
    return (int64_t{step} * kRows + n) * job.plan.groups + group;
  }
  CAPSROUTE_DEVICE bool has_row(int step, int n) const {
    return active() && n * job.plan.groups + group < rows(step);
  }

  // Calls visit(segment) with the columns moved to each segment in turn.
  template <typename Visit>
  CAPSROUTE_DEVICE void for_segments(Visit visit) {
    for (int segment = 0; segment < segments(); ++segment) {
      visit(segment);
      const int shift = (segment < segments() - 1 ? 1 : -segment) * job.plan.segment_width;
      column += shift;
      first_column += shift;
    }
  }

  CAPSROUTE_DEVICE Quad<Real>* in_shared(int offset) const {
    return reinterpret_cast<Quad<Real>*>(shared_memory() + offset);
  }
  CAPSROUTE_DEVICE Quad<Real>* in_workspace(int64_t offset) const {
    return reinterpret_cast<Quad<Real>*>(job.workspace + offset +
                                         block_index() * job.plan.workspace_per_block);
  }

  // One of the block's J x D vectors of state.
  CAPSROUTE_DEVICE Quad<Real>* state(int index) const {
    const Plan& plan = job.plan;
    if (K::kPlain || plan.state.shared) return in_shared(plan.state.offset) + index * plan.vector;
    return in_workspace(plan.state.offset) + int64_t{index} * plan.vector;
  }

  CAPSROUTE_DEVICE Slice<Real> slice_of(const Quad<Real>* vector) const {
    // An idle lane reads its neighbour's, which costs less than zeroing its own.
    vector += active() ? column : job.plan.width - 1;
    Slice<Real> slice{};
    CAPSROUTE_UNROLL
    for (int q = 0; q < Slice<Real>::kQuads; ++q) {
      if (q < quads()) slice.quad[q] = vector[q * job.plan.width];
    }
    return slice;
  }
};

}  // namespace capsroute::cuda
