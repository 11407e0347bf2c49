// A thread's place in the plan: its block's rows, and its own column of them.
#pragma once

#include "cuda/device/numbers.cuh"
#include "job.h"

namespace capsroute::cuda {

// One of the compiled kernels; see Kernel.
template <typename Stored, Pass kPass, Form kForm, bool kWithOptions, int kSliceQuads>
struct Variant {
  static constexpr bool kBackward = kPass == Pass::kBackward;
  static constexpr bool kFast = kForm != Form::kGeneral;
  static constexpr bool kNarrow = kForm == Form::kNarrow;
  static constexpr bool kWide = kForm == Form::kWide;
  static constexpr bool kOptions = kWithOptions;
  static constexpr int kQuads = kSliceQuads;

  using T = Stored;
  using Real = RealOf<T>;
  using Slice = cuda::Slice<Real, kQuads>;
  // A sample or a row among a sample's, and an offset in a sample.
  using Index = std::conditional_t<kFast, int32_t, int64_t>;
  using Offset = std::make_unsigned_t<Index>;

  // Whether an optional array is there. For a plain kernel the compiler knows that it is not.
  CAPSROUTE_DEVICE static bool given(const void* array) { return kOptions && array; }
};

template <typename K>
struct ThreadMap {
  using Real = typename K::Real;
  using Index = typename K::Index;

  const Job& job;
  int shared = opaque(first_shared_address());
  int team;
  int rank;  // of the block in its team
  Sweep sweep;
  int warp;
  int bundle;
  int first_number;  // of the warp's slices, among those of `groups` rows
  int first_column;
  int group;   // the thread takes rows `group`, `group + groups`... of each step
  int column;  // in the row: capsule * lanes + slice. Past the width for an idle lane.

  CAPSROUTE_DEVICE explicit ThreadMap(const Job& job) : job(job) {
    const Plan& plan = job.plan;
    team = plan.by_blocks.into(block_index());
    rank = block_index() - team * plan.blocks;
    const Sweep own = plan.sweep_of(rank);
    sweep = {opaque(Index(own.rows)), opaque(own.steps), opaque(own.stages)};
    warp = uniform(thread_index() / kWarp);
    if (wide()) {
      group = bundle = plan.by_warps_per_row.into(warp);
      first_column = (warp - bundle * plan.warps_per_row) * kWarp;
      first_number = group * plan.segment_width + first_column;
      column = first_column + lane_index();
    } else {
      const int row = plan.by_segment_width.into(lane_index());
      bundle = warp;
      group = warp * plan.rows_per_warp + row;
      first_column = 0;
      first_number = warp * plan.rows_per_warp * plan.segment_width;
      column = row < plan.rows_per_warp ? lane_index() - row * plan.segment_width : plan.width;
    }
    group = opaque(group);
    column = opaque(column);
  }

  // Whether a row spans several warps.
  CAPSROUTE_DEVICE bool wide() const { return K::kFast ? K::kWide : job.plan.warps_per_row > 1; }
  CAPSROUTE_DEVICE int segments() const { return K::kFast ? 1 : job.plan.segments; }
  CAPSROUTE_DEVICE int quads() const { return K::kFast ? K::kQuads : job.plan.quads; }

  CAPSROUTE_DEVICE bool active() const { return column < job.plan.width; }
  CAPSROUTE_DEVICE int capsule() const { return column >> job.plan.lanes_log2; }
  CAPSROUTE_DEVICE int slice() const { return column & (job.plan.lanes - 1); }
  CAPSROUTE_DEVICE Index first_row() const { return rank * Index(job.plan.rows); }

  // How many of the four elements from d on are not padding. It may be more than 4, or below 0.
  CAPSROUTE_DEVICE int real_elements(int d) const {
    const int D = job.problem.D;
    return !K::kOptions ? 4 : K::kFast ? (d < D ? 4 : 0) : D - d;
  }

  // The warp's active lanes, which are its first.
  CAPSROUTE_DEVICE int active_lanes() const {
    if (K::kNarrow) return job.plan.warp_columns;
    const int columns = job.plan.warp_columns - first_column;
    return columns < kWarp ? columns : kWarp;
  }

  // Among the block's rows: the first of a step's n-th part, and the thread's own in that part.
  CAPSROUTE_DEVICE Index part_row(int step, int n) const {
    return (Index{step} * kRows + n) * job.plan.groups;
  }
  CAPSROUTE_DEVICE Index row(int step, int n) const { return part_row(step, n) + group; }
  CAPSROUTE_DEVICE bool has_row(int step, int n) const {
    return active() & (row(step, n) < Index(sweep.rows));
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
    return at_shared<Quad<Real>>(shared + offset);
  }
  CAPSROUTE_DEVICE Quad<Real>* in_workspace(int64_t offset, unsigned block = block_index()) const {
    return reinterpret_cast<Quad<Real>*>(job.workspace + offset +
                                         block * job.plan.workspace_per_block);
  }

  // One of the block's J x D vectors of state.
  CAPSROUTE_DEVICE Quad<Real>* state(int index) const {
    const Plan& plan = job.plan;
    if (K::kFast || plan.state.shared) return in_shared(plan.state.offset) + index * plan.vector;
    return in_workspace(plan.state.offset) + int64_t{index} * plan.vector;
  }

  CAPSROUTE_DEVICE typename K::Slice slice_of(const Quad<Real>* vector) const {
    // An idle lane reads its neighbour's, which costs less than zeroing its own.
    vector += active() ? column : job.plan.width - 1;
    typename K::Slice slice{};
    CAPSROUTE_UNROLL
    for (int q = 0; q < K::kQuads; ++q) {
      if (q < quads()) slice.quad[q] = vector[q * job.plan.width];
    }
    return slice;
  }
};

}  // namespace capsroute::cuda
