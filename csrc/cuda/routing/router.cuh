// What both passes do in a sweep: read a step's votes and work out an iteration's couplings.
//
// The logits follow from the votes and V_t (see common/rule.h), so they are never stored.
#pragma once

#include "capsules.cuh"
#include "pipeline.cuh"
#include "reduction.cuh"
#include "softmax.cuh"

namespace capsroute::cuda {

template <typename K>
class Router {
 public:
  using T = typename K::T;
  using Real = typename K::Real;

  // The thread's votes in one step. Those that are not live take no part in the softmax. A
  // plain kernel lets the rows past the last take part, since they are zero and add nothing.
  struct Votes {
    Slice<Real> u[kRows];
    bool live[kRows];
    Real prior[kRows];
  };

  // The thread's slices of an iteration's V and, in backward, of its gradient gs of s.
  struct Iteration {
    int t;
    Slice<Real> V;
    Slice<Real> gs;
  };

  const Problem& p;
  ThreadMap<K>& map;
  Pipeline<K> pipeline;
  Reduction<K> reduction;

  CAPSROUTE_DEVICE explicit Router(ThreadMap<K>& map)
      : p(map.job.problem), map(map), pipeline(map), reduction(map) {}

  // Moves to the team's next sample, if there is one, and starts loading its votes.
  CAPSROUTE_DEVICE bool next_sample() {
    const bool found = pipeline.open_next();
    found ? reduction.begin_sample() : reduction.finish(pipeline.sample());
    return found;
  }

  // The state; see state_vectors. V_0 is zero and has no place.
  CAPSROUTE_DEVICE Quad<Real>* V(int t) const { return map.state(K::kBackward ? p.r + t : 1); }
  CAPSROUTE_DEVICE Quad<Real>* s(int t) const { return map.state(K::kBackward ? t : 0); }
  CAPSROUTE_DEVICE Quad<Real>* gs(int t) const { return s(t); }
  CAPSROUTE_DEVICE Quad<Real>* G() const { return V(0); }

  CAPSROUTE_DEVICE bool over_inputs() const { return !K::kPlain && p.over_inputs; }
  CAPSROUTE_DEVICE static bool given(const void* array) { return !K::kPlain && array; }

  // Whether every live route of iteration t has the coupling `uniform_coupling`.
  CAPSROUTE_DEVICE bool uniform(int t) const {
    return t == 0 && !given(p.logits.data) && !(over_inputs() && p.mask.data);
  }
  CAPSROUTE_DEVICE Real uniform_coupling() const {
    return fast_reciprocal(Real(over_inputs() ? p.I : p.J) + p.leaky);
  }

  CAPSROUTE_DEVICE int64_t input(int n) const {
    return map.first_row() + map.row(pipeline.step(), n);
  }

  CAPSROUTE_DEVICE Votes read_votes() const {
    Votes votes;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      bool live = K::kNarrow || (K::kWide ? map.active() : map.has_row(pipeline.step(), n));
      votes.prior[n] = 0;
      if (given(p.logits.data) && live) {
        votes.prior[n] =
            load<Real>(p.logits.data, offset(p.logits, pipeline.sample(), input(n), map.capsule()));
      }
      if (given(p.mask.data) && live) {
        live =
            static_cast<const uint8_t*>(p.mask.data)[offset(p.mask, pipeline.sample(), input(n))];
      }
      votes.live[n] = live;
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      votes.u[n] = pipeline.read(n);
      if (given(p.mask.data) && !votes.live[n]) votes.u[n] = {};
    }
    return votes;
  }

  CAPSROUTE_DEVICE Iteration iteration(int t) const {
    Iteration it{t, {}, {}};
    if (t > 0) it.V = map.slice_of(V(t));
    if constexpr (K::kBackward) it.gs = map.slice_of(gs(t));
    return it;
  }

  // Writes one number for each of the thread's routes into a contiguous [B, I, J] array.
  template <typename Stored>
  CAPSROUTE_DEVICE void store_routes(void* array, const Real (&values)[kRows]) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (map.has_row(pipeline.step(), n) && map.slice() == 0) {
        store<Stored>(array, (pipeline.sample() * p.I + input(n)) * p.J + map.capsule(), values[n]);
      }
    }
  }

  // Where a softmax reaches beyond one step, a sweep of its own must gather its statistics
  // before `weights` is asked for that iteration.
  CAPSROUTE_DEVICE void prepare(int t) {
    if (uniform(t) || !(over_inputs() || map.segments() > 1)) return;
    map.for_segments([&](int segment) {
      const Iteration it = iteration(t);
      const Quad<Real> nothing = Merge::nothing<Real>();
      Quad<Real> column = nothing;
      pipeline.sweep(
          false,
          [&] {
            const Scores<Real> step = scores(read_votes(), it);
            if (over_inputs()) {
              CAPSROUTE_UNROLL
              for (int n = 0; n < kRows; ++n)
                column = Merge{}(column, statistics_of(step.b[n], step.a[n]));
            } else {
              gather_rows(step, t, segment);
            }
          },
          [&](bool first) {
            if (over_inputs() && map.active() && map.slice() == 0) {
              reduction.contribute(map.capsule(), column, first, Merge{});
            }
            column = nothing;
          });
    });
    if (over_inputs()) {
      reduction.reduce(p.J, Merge{});
      CAPSROUTE_KEEP_LOOP
      for (int j = thread_index(); j < p.J; j += map.job.plan.threads) {
        const Quad<Real> total = reduction.total(j, Merge{});
        column_statistics(t)[j] = p.leaky ? Merge{}(total, statistics_of<Real>(0, 0)) : total;
      }
    }
    block_sync();
  }

  CAPSROUTE_DEVICE Weights<Real> weights(const Votes& votes, const Iteration& it) const {
    Weights<Real> weights;
    if (uniform(it.t)) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        weights.c[n] = K::kPlain || votes.live[n] ? uniform_coupling() : 0;
        weights.gb[n] = 0;
      }
      return weights;
    }
    const Scores<Real> step = scores(votes, it);
    if (over_inputs() || map.segments() > 1) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        weights.c[n] = weights.gb[n] = 0;
        if (step.b[n] == kClosed<Real>) continue;
        const Quad<Real> all =
            over_inputs() ? column_statistics(it.t)[map.capsule()] : row_statistics(it.t, n);
        weights.set(n, fast_exp(step.b[n] - all.x[0]), step.a[n], all.x[1], all.x[2]);
      }
      return weights;
    }
    // Given logits can be far from 0 whatever the size of `a`, which without the maximum would
    // take products with it out of range.
    const RowSoftmax<K> row(map, step, K::kBackward && given(p.logits.data));
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Quad<Real> all = row.statistics(n);
      weights.set(n, row.e[n], step.a[n], all.x[1] + leak(all.x[0]), all.x[2]);
    }
    return weights;
  }

 private:
  // With no leak, a number that rounds away beside any open route (at least e^-30), and that
  // gives a row with none couplings of 0 in place of 0 / 0.
  CAPSROUTE_DEVICE Real leak(Real top) const {
    return p.leaky ? fast_exp(-top) : Real(sizeof(Real) == 4 ? 1e-30 : 1e-100);
  }

  CAPSROUTE_DEVICE Quad<Real>* column_statistics(int t) const {
    const Pass pass = K::kBackward ? Pass::kBackward : Pass::kForward;
    return map.state(state_vectors(pass, p.r)) + (K::kBackward ? t * p.J : 0);
  }
  CAPSROUTE_DEVICE Quad<Real>& row_statistics(int t, int n) const {
    const Plan& plan = map.job.plan;
    return map.in_workspace(
        plan.row_statistics)[(K::kBackward ? t * plan.rows : 0) + map.row(pipeline.step(), n)];
  }

  // Adds a segment to the statistics of the step's rows. The first segment brings the leak.
  CAPSROUTE_DEVICE void gather_rows(const Scores<Real>& step, int t, int segment) const {
    const RowSoftmax<K> row(map, step, true);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (thread_index() != 0 || !map.has_row(pipeline.step(), n)) continue;
      Quad<Real>& all = row_statistics(t, n);
      all = Merge{}(segment > 0 ? all : statistics_of<Real>(p.leaky ? 0 : kClosed<Real>, 0),
                    row.statistics(n));
    }
  }

  CAPSROUTE_DEVICE Scores<Real> scores(const Votes& votes, const Iteration& it) const {
    // <u, V> for each row, then in backward <u, gs>.
    Real dots[K::kBackward ? 2 * kRows : kRows];
    const int lanes_log2 = map.job.plan.lanes_log2;
    const bool long_votes = !K::kPlain && lanes_log2 > 5;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (long_votes) {
        dots[n] = votes.live[n] && it.t > 0 ? long_dot(n, V(it.t)) : 0;
        if constexpr (K::kBackward) dots[kRows + n] = votes.live[n] ? long_dot(n, gs(it.t)) : 0;
      } else {
        dots[n] = votes.u[n].dot(it.V);
        if constexpr (K::kBackward) dots[kRows + n] = votes.u[n].dot(it.gs);
      }
    }
    sum_over_lanes(dots, long_votes ? 5 : lanes_log2);

    Scores<Real> step{};
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      step.b[n] = !votes.live[n] ? kClosed<Real> : K::kPlain ? dots[n] : dots[n] + votes.prior[n];
      if constexpr (K::kBackward) {
        // A loss such as c log c has an infinite gradient on a closed route, which must not spread.
        const bool open = K::kPlain || step.b[n] != kClosed<Real>;
        step.a[n] = open ? dots[kRows + n] : 0;
        if (given(p.grad_couplings.data) && it.t == p.r - 1 && open) {
          step.a[n] += load<T>(p.grad_couplings.data, offset(p.grad_couplings, pipeline.sample(),
                                                             input(n), map.capsule()));
        }
      }
    }
    return step;
  }

  // A vote that spans several warps is read whole by each of them; this is one lane's share.
  CAPSROUTE_DEVICE Real long_dot(int n, const Quad<Real>* vector) const {
    const Plan& plan = map.job.plan;
    const int64_t vote = offset(p.votes, pipeline.sample(), input(n), map.capsule());
    Real sum = 0;
    CAPSROUTE_KEEP_LOOP
    for (int k = lane_index(); k < plan.quads << plan.lanes_log2; k += kWarp) {
      const QuadPlace place(plan, map.capsule(), k);
      const Quad<Real> u = load_quad<T>(p.votes.data, vote + place.d, 1, int(p.D) - place.d);
      const Quad<Real> other = vector[place.index];
      CAPSROUTE_UNROLL
      for (int e = 0; e < 4; ++e) sum = std::fma(u.x[e], other.x[e], sum);
    }
    return sum;
  }
};

}  // namespace capsroute::cuda
