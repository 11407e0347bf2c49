// What both passes do in a sweep: read a step's votes and work out an iteration's couplings.
//
// The logits follow from the votes and V_t (see common/rule.h), so they are never stored.
#pragma once

#include "reduction.cuh"
#include "softmax.cuh"
#include "votes.cuh"

namespace capsroute::cuda {

template <typename K>
class Router {
 public:
  using T = typename K::T;
  using Real = typename K::Real;
  using Slice = typename K::Slice;

  // The thread's slices of an iteration's V and, in backward, of its gradient gs of s.
  struct Iteration {
    int t;
    bool uniform;  // whether every open route has the same coupling
    Slice V, gs;
  };

  struct Routes : Weights<Real> {
    Real agreement[kRows];  // <k, V>
  };

  const Problem& p;
  ThreadMap<K>& map;
  Pipeline<K> pipeline;
  Reduction<K> reduction;

  CAPSROUTE_DEVICE explicit Router(ThreadMap<K>& map)
      : p(map.job.problem), map(map), pipeline(map), reduction(map), rows_(map) {}

  // Starts loading the team's next sample, if there is one. After the last, call `finish`.
  CAPSROUTE_DEVICE bool next_sample() {
    if (!pipeline.open_next()) return false;
    reduction.begin_sample();
    return true;
  }
  CAPSROUTE_DEVICE void finish() { reduction.finish(pipeline.turn()); }

  // The state. V_0 has a place only beside a query.
  CAPSROUTE_DEVICE Quad<Real>* s(int t) const { return map.state(K::kBackward ? t : 0); }
  CAPSROUTE_DEVICE Quad<Real>* gs(int t) const { return s(t); }
  CAPSROUTE_DEVICE Quad<Real>* G() const { return map.state(p.r); }
  CAPSROUTE_DEVICE Quad<Real>* V(int t) const { return map.state(K::kBackward ? 2 * p.r - t : 1); }
  CAPSROUTE_DEVICE bool has_V(int t) const { return t > 0 || K::given(p.query.data); }

  CAPSROUTE_DEVICE bool over_inputs() const { return K::kOptions && p.over_inputs; }
  CAPSROUTE_DEVICE bool accumulates() const { return !K::kOptions || p.accumulate; }

  CAPSROUTE_DEVICE VoteReader<K> reader() const { return {map, pipeline}; }

  CAPSROUTE_DEVICE Iteration iteration(int t) const {
    Iteration it{t, is_uniform(t), {}, {}};
    if (has_V(t)) it.V = map.slice_of(V(t));
    if constexpr (K::kBackward) it.gs = map.slice_of(gs(t));
    return it;
  }

  // Where the block's rows of this sample start in a contiguous [B, I, J] array.
  template <typename Stored>
  CAPSROUTE_DEVICE Stored* first_route(void* array) const {
    if (!K::kOptions) return nullptr;
    return opaque(static_cast<Stored*>(array) + (pipeline.sample() * p.I + map.first_row()) * p.J);
  }

  // Writes one number there for each of the thread's routes.
  template <typename Stored>
  CAPSROUTE_DEVICE void store_routes(Stored* first, const Real (&values)[kRows]) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      using Offset = typename K::Offset;
      const Offset route = map.row(pipeline.step(), n) * Offset(p.J) + map.capsule();
      Stored* const to = in_device_memory(opaque(first + route));
      if (map.has_row(pipeline.step(), n) & (map.slice() == 0)) store<Stored>(to, 0, values[n]);
    }
  }

  // Where a softmax reaches beyond one step, a sweep of its own must gather its statistics
  // before `routes` is asked for that iteration.
  CAPSROUTE_DEVICE void prepare(int t) {
    if (!gathers() || is_uniform(t)) return;
    map.for_segments([&](int segment) {
      const Iteration it = iteration(t);
      const Quad<Real> nothing = Merge::nothing<Real>();
      Quad<Real> column = nothing;
      pipeline.sweep(
          false,
          [&] {
            Real unused[kRows];
            const Scores<Real> step = scores(reader().read(), it, unused);
            if (K::kFast || over_inputs()) {
              CAPSROUTE_UNROLL
              for (int n = 0; n < kRows; ++n)
                column = Merge{}(column, statistics_of(step.b[n], step.a[n]));
            } else {
              gather_rows(step, t, segment);
            }
          },
          [&](bool first) {
            if (over_inputs()) reduction.contribute_for_capsule(column, first, Merge{});
            column = nothing;
          });
    });
    if (over_inputs()) {
      reduction.reduce(p.J, Merge{});
      CAPSROUTE_KEEP_LOOP
      for (int j = thread_index(); j < int(p.J); j += map.job.plan.threads) {
        const Quad<Real> total = reduction.total(j, Merge{});
        column_statistics(t)[j] = p.leaky ? Merge{}(total, statistics_of<Real>(0, 0)) : total;
      }
    }
    block_sync();
  }

  CAPSROUTE_DEVICE Routes routes(const Votes<K>& votes, const Iteration& it) {
    Routes routes{};
    if (it.uniform) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        routes.c[n] = !K::kOptions || votes.open(n) ? uniform_coupling_ : 0;
      }
      return routes;
    }
    const Scores<Real> step = scores(votes, it, routes.agreement);
    RowSoftmax<Real> row;
    if (gathers()) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        // A closed route may have no statistics: it may be past the last row, or compete with none.
        Quad<Real> all{};
        if (K::kFast || over_inputs()) {
          all = column_statistics(it.t)[map.active() ? map.capsule() : 0];
        } else if (votes.open(n)) {
          all = row_statistics(it.t, n);
        }
        all = each(all, [&](Real x, int e) { return votes.open(n) ? x : Real(e == 1); });
        row.statistics[n] = all;
        row.e[n] = fast_exp(step.b[n] - all.x[0]);
        row.leak[n] = 0;
      }
    } else {
      // Given logits can be far from 0 whatever the size of `a`, which without the maximum would
      // take products with it out of range.
      const bool careful = K::kBackward && K::given(p.logits.data);
      row = rows_.softmax(step, careful ? kModerateGivenLogit : kModerateLogit);
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Quad<Real>& all = row.statistics[n];
      routes.set(n, row.e[n], step.a[n], all.x[1] + row.leak[n], all.x[2]);
    }
    return routes;
  }

 private:
  static constexpr int kModerateGivenLogit = 8;

  CAPSROUTE_DEVICE bool gathers() const { return over_inputs() || map.segments() > 1; }
  CAPSROUTE_DEVICE bool is_uniform(int t) const {
    return !has_V(t) && !K::given(p.logits.data) && !(over_inputs() && p.mask.data);
  }

  CAPSROUTE_DEVICE Quad<Real>* column_statistics(int t) const {
    return map.state(map.job.plan.state_vectors) + (K::kBackward ? t * int(p.J) : 0);
  }
  CAPSROUTE_DEVICE Quad<Real>& row_statistics(int t, int n) const {
    const Plan& plan = map.job.plan;
    return map.in_workspace(
        plan.row_statistics)[(K::kBackward ? t * plan.rows : 0) + map.row(pipeline.step(), n)];
  }

  // Adds a segment to the statistics of the step's rows. The first segment brings the leak.
  CAPSROUTE_DEVICE void gather_rows(const Scores<Real>& step, int t, int segment) {
    const RowSoftmax<Real> row = rows_.softmax(step, 0);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (thread_index() != 0 || !map.has_row(pipeline.step(), n)) continue;
      Quad<Real>& all = row_statistics(t, n);
      all = Merge{}(segment > 0 ? all : statistics_of<Real>(p.leaky ? 0 : kClosed<Real>, 0),
                    row.statistics[n]);
    }
  }

  CAPSROUTE_DEVICE Scores<Real> scores(const Votes<K>& votes, const Iteration& it,
                                       Real (&agreement)[kRows]) const {
    // <u, V> for each row, then in backward <u, gs>.
    Real dots[K::kBackward ? 2 * kRows : kRows];
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      dots[n] = K::kFast || has_V(it.t) ? reader().dot(votes, n, it.V, V(it.t)) : 0;
      if constexpr (K::kBackward) dots[kRows + n] = reader().dot(votes, n, it.gs, gs(it.t));
    }
    reader().add_lanes(dots);

    Scores<Real> step{};
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      agreement[n] = step.b[n] = dots[n];
      if constexpr (K::kOptions) {
        agreement[n] = rounded_product(dots[n], votes.inverse_length[n]);
        step.b[n] = agreement[n] + (accumulates() || it.t == 0 ? votes.prior[n] : 0);
      }
      if constexpr (K::kBackward) {
        step.a[n] = dots[kRows + n];
        if (K::given(p.grad_couplings.data) && it.t == p.r - 1) {
          step.a[n] += load<T>(
              pipeline.template find<T>(map.job.sides.grad_couplings, p.grad_couplings, n), 0);
        }
      }
      // A loss such as c log c has an infinite gradient on a closed route, which must not spread.
      if (!votes.open(n)) step.b[n] = kClosed<Real>, step.a[n] = 0;
    }
    return step;
  }

  Rows<K> rows_;
  const Real uniform_coupling_ = fast_reciprocal(Real(over_inputs() ? p.I : int(p.J)) + p.leaky);
};

}  // namespace capsroute::cuda
