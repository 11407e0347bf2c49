// How a step's gradient of the votes reaches device memory. It passes through the votes' own
// stage, so that stores coalesce and can be added up over the outputs.
#pragma once

#include "pipeline.cuh"

namespace capsroute::cuda {

template <typename K>
class GradientWriter {
  using T = typename K::T;
  using Real = typename K::Real;
  static constexpr int kRounds = StageLayout<K>::kRounds;

 public:
  CAPSROUTE_DEVICE GradientWriter(const ThreadMap<K>& map, const Pipeline<K>& pipeline, int segment)
      : map_(map),
        pipeline_(pipeline),
        transfer_(map, pipeline.layout(), map.job.problem.grad_votes),
        start_(transfer_.start_of(pipeline.sample())),
        segment_(segment) {}

  CAPSROUTE_DEVICE void write(const typename K::Slice (&slices)[kRows]) const {
    warp_sync();  // idle lanes read their neighbour's slice
    if (K::kOptions && map_.job.plan.summed) {
      CAPSROUTE_KEEP_LOOP
      for (int round = 0; round < kRounds; ++round) write_sums(slices, round);
      return;
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) pipeline_.layout().write(pipeline_.stage(), n, slices[n]);
    warp_sync();
    transfer_.for_words(pipeline_.stage(), start_, pipeline_.step(),
                        [](auto* in_stage, auto* to, bool own, bool exists) {
                          if (own & exists) *in_device_memory(to) = *in_stage;
                        });
  }

 private:
  // A bundle's threads share the quads of its rows, and add each up over the segment's outputs.
  CAPSROUTE_DEVICE void write_sums(const typename K::Slice (&slices)[kRows], int round) const {
    const Plan& plan = map_.job.plan;
    const auto sync = [&] { map_.wide() ? block_sync() : warp_sync(); };
    const int threads = map_.wide() ? plan.warps_per_row * kWarp : kWarp;
    const int quads = map_.quads() / kRounds;
    const int tasks = (kRows * quads * plan.rows_per_warp) << plan.lanes_log2;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      pipeline_.layout().write_unrounded(pipeline_.stage(), n, slices[n], round);
    }
    sync();
    CAPSROUTE_KEEP_LOOP
    for (unsigned task = thread_index() - map_.bundle * threads; task < tasks; task += threads) {
      const unsigned number = task / quads, row = number >> plan.lanes_log2;
      write_sum(row % kRows, map_.bundle * plan.rows_per_warp + row / kRows,
                number & (plan.lanes - 1), task % quads * kRounds + round);
    }
    sync();  // before any warp writes to the stage again
  }

  // Quad q of one slice of a group's n-th row.
  CAPSROUTE_DEVICE void write_sum(int n, int group, int slice, int q) const {
    const Plan& plan = map_.job.plan;
    const typename K::Index row = map_.part_row(pipeline_.step(), n) + group;
    if (row >= typename K::Index(map_.sweep.rows)) return;
    const int first = segment_ * plan.segment_width, left = plan.width - first;
    const int columns = K::kFast || left > plan.segment_width ? plan.segment_width : left;
    const int quad = slice * map_.quads() + q;
    Quad<Real>* const so_far =
        map_.in_workspace(plan.gradient_sums) + ((row * map_.quads() << plan.lanes_log2) + quad);
    Quad<Real> sum = segment_ > 0 ? *so_far : Quad<Real>{};
    CAPSROUTE_KEEP_LOOP
    for (int c = (slice - first) & (plan.lanes - 1); c < columns; c += plan.lanes) {
      const int number = group * plan.segment_width + c;
      sum = Add{}(sum, pipeline_.layout().read_unrounded(pipeline_.stage(), n, number, q));
    }
    if (segment_ < map_.segments() - 1) {
      *so_far = sum;
    } else {
      const auto stride = typename K::Offset(map_.job.problem.grad_votes.stride[1]);
      store_quad<T>(start_ + (row * stride + 4 * quad), 0, map_.real_elements(4 * quad), sum);
    }
  }

  const ThreadMap<K>& map_;
  const Pipeline<K>& pipeline_;
  const Transfer<K> transfer_;
  T* const start_;
  const int segment_;
};

}  // namespace capsroute::cuda
