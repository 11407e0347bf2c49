// One sweep over the inputs, which forms each vote in registers and then drops it.
//
// A thread has one output and kRows samples, so the lanes beside it read the same weights from
// shared memory. It adds up c u in forward and gb u in backward, over its block's range of inputs.
#pragma once

#include "cuda/device/softmax.cuh"
#include "job.cuh"

namespace capsroute::cuda::layer {

// The softmax over inputs takes two sweeps, of which the first only gathers its statistics.
enum class Softmax { kOverOutputs, kStatistics, kOverInputs };

template <int kQuads, Pass kPass, Softmax kSoftmax>
class Sweep {
  static constexpr bool kBackward = kPass == Pass::kBackward;
  // Beside u, gs and the sums, long vectors leave no registers for V, so it comes back from L1.
  static constexpr bool kHoldsQuery = !kBackward || kQuads <= 2;
  static_assert(2 * kRows == 4, "a thread's part of a softmax travels as one quad");
  using Vectors = Floats[kRows][kQuads];

 public:
  CAPSROUTE_DEVICE explicit Sweep(const Job& job)
      : job(job),
        p(job.routing),
        plan(job.plan),
        lanes(1 << plan.lanes_log2),
        lane(thread_index() & (lanes - 1)),
        has_output(thread_index() >> plan.lanes_log2 < plan.J),
        j(has_output ? thread_index() >> plan.lanes_log2 : 0),
        range(block_index() / plan.tiles),
        tile_start(block_index() % plan.tiles * kRows * lanes),
        first_sample(tile_start + lane),
        first_input(range * plan.range_length),
        length(plan.I - first_input < plan.range_length ? plan.I - first_input
                                                        : plan.range_length) {}

  CAPSROUTE_DEVICE void run() {
    for (int step = 0; step < plan.stages; ++step) fetch(step);
    Vectors V, gs, sums = {};
    if constexpr (kHoldsQuery) read_query(V);
    if constexpr (kBackward) read(gs, plan.grad_sums, job.t);
    Floats statistics[kRows];
    start(statistics);
    wait_for_copies<0>();
    block_sync();

    CAPSROUTE_KEEP_LOOP
    for (int step = 0; step < length; ++step) {
      Scores<float> scores = given_scores(first_input + step);
      Vectors u = {};
      form_votes(step, u);
      if constexpr (!kHoldsQuery) read_query(V);
      agree(scores, u, V, gs);
      const bool extreme = publish(step, scores);
      // Past this barrier the step's stage is free, and with two stages the next one is full.
      wait_for_copies<0>();
      const bool any_extreme = block_any(extreme);
      fetch(step + plan.stages);

      if constexpr (kSoftmax == Softmax::kStatistics) {
        CAPSROUTE_UNROLL
        for (int n = 0; n < kRows; ++n) {
          statistics[n] = Merge{}(statistics[n], statistics_of(scores.b[n], scores.a[n]));
        }
      } else {
        const Weights<float> weights = kSoftmax == Softmax::kOverOutputs
                                           ? over_outputs(step, scores, any_extreme)
                                           : over_inputs(scores, statistics);
        take(first_input + step, scores, weights, u, sums);
      }
      if (plan.stages == 1) {
        wait_for_copies<0>();
        block_sync();
      }
    }
    if (has_output) finish(sums, statistics);
  }

 private:
  CAPSROUTE_DEVICE int sample(int n) const { return opaque(first_sample) + n * lanes; }

  // Shared memory holds two exchanges, with a quad for each thread, and then the stages.
  CAPSROUTE_DEVICE Floats* exchange(int step) const {
    return reinterpret_cast<Floats*>(shared_memory()) + (step & 1) * plan.threads;
  }

  // One input's matrices [J, pitch], and then its capsules [e_quads, the tile's samples].
  CAPSROUTE_DEVICE Floats* stage(int step) const {
    return exchange(0) + 2 * plan.threads + (step & (plan.stages - 1)) * plan.stage_quads;
  }

  CAPSROUTE_DEVICE void fetch(int step) const {
    if (step >= length) return;
    const int matrices = plan.J * plan.pitch, tile = kRows * lanes;
    const Floats* const weights = job.matrix(first_input + step, 0);
    Floats* const to = stage(step);
    CAPSROUTE_KEEP_LOOP
    for (int k = opaque(thread_index()); k < matrices; k += plan.threads) {
      copy_async(to + k, weights + k, true);
    }
    CAPSROUTE_KEEP_LOOP
    for (int k = opaque(thread_index()); k < plan.e_quads * tile; k += plan.threads) {
      const int quad = k >> (plan.lanes_log2 + 1), place = k & (tile - 1);
      copy_async(to + matrices + k, &job.input(first_input + step, quad, tile_start + place), true);
    }
    commit_copies();
  }

  CAPSROUTE_DEVICE void read(Vectors& to, int array, int k, bool wanted = true) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const int own = sample(n);
      CAPSROUTE_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        to[n][q] = Floats{};
        if (wanted) to[n][q] = job.vector(array, k, j, q, own);
      }
    }
  }

  CAPSROUTE_DEVICE void read_query(Vectors& V) const {
    read(V, plan.queries, kBackward ? job.t : 0, job.t > 0);
  }

  CAPSROUTE_DEVICE void start(Floats (&statistics)[kRows]) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      statistics[n] = Merge::nothing<float>();
      if constexpr (kSoftmax == Softmax::kOverInputs) {
        if (p.leaky) statistics[n] = statistics_of(0.0f, 0.0f);
        CAPSROUTE_KEEP_LOOP
        for (int other = 0; other < plan.ranges; ++other) {
          statistics[n] = Merge{}(statistics[n], job.statistics(other, j, sample(n)));
        }
      }
    }
  }

  // The initial logits, and the gradient of the couplings that were returned.
  CAPSROUTE_DEVICE Scores<float> given_scores(int i) const {
    Scores<float> scores{};
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const int own = sample(n);
      const auto at = [&](const Strided<3>& array) {
        return load<float>(array.data, offset(array, job.first_sample + own, i, opaque(j)));
      };
      if (!job.is_live(own, i)) {
        scores.b[n] = kClosed<float>;
        continue;
      }
      if (p.logits.data) scores.b[n] = at(p.logits);
      if (kBackward && p.grad_couplings.data && job.t == p.r - 1)
        scores.a[n] = at(p.grad_couplings);
    }
    return scores;
  }

  CAPSROUTE_DEVICE void form_votes(int step, Vectors& u) const {
    const Floats* weights = stage(step) + j * plan.pitch;
    const Floats* inputs = stage(step) + plan.J * plan.pitch + lane;
    CAPSROUTE_KEEP_LOOP
    for (int first = 0; first < int(job.E);
         first += 4, weights += 4 * kQuads, inputs += kRows * lanes) {
      const Floats x[kRows] = {inputs[0], inputs[lanes]};
      CAPSROUTE_UNROLL
      for (int k = 0; k < 4 * kQuads; ++k) {
        const Floats w = weights[k];
        CAPSROUTE_UNROLL
        for (int n = 0; n < kRows; ++n) add_scaled(u[n][k % kQuads], x[n].x[k / kQuads], w);
      }
    }
  }

  CAPSROUTE_DEVICE void agree(Scores<float>& scores, const Vectors& u, const Vectors& V,
                              const Vectors& gs) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      float b = 0, a = 0;
      CAPSROUTE_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        add_dot(b, u[n][q], V[n][q]);
        if constexpr (kBackward) add_dot(a, u[n][q], gs[n][q]);
      }
      const bool closed = scores.b[n] == kClosed<float>;
      scores.b[n] = closed ? kClosed<float> : scores.b[n] + b;
      scores.a[n] = closed ? 0 : scores.a[n] + a;
    }
  }

  CAPSROUTE_DEVICE static bool is_extreme(const Scores<float>& scores, int n) {
    const bool moderate = std::fabs(scores.b[n]) < kModerateLogit &&
                          std::fabs(scores.a[n]) < float(kModerateGradient);
    return !moderate && scores.b[n] != kClosed<float>;
  }

  // Each sample's e = exp(b - top), and then each sample's e a.
  CAPSROUTE_DEVICE static Floats terms(const Scores<float>& scores, const float (&top)[kRows]) {
    Floats quad;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      quad.x[n] = fast_exp(scores.b[n] - top[n]);
      quad.x[kRows + n] = rounded_product(quad.x[n], scores.a[n]);
    }
    return quad;
  }

  // Offers the terms for a top of 0, and says whether that will not do. An exchange is written
  // again two steps later, after a barrier that its readers have passed.
  CAPSROUTE_DEVICE bool publish(int step, const Scores<float>& scores) const {
    if constexpr (kSoftmax != Softmax::kOverOutputs) return false;
    exchange(step)[thread_index()] = terms(scores, {});
    return is_extreme(scores, 0) || is_extreme(scores, 1);
  }

  // Only a sample with an extreme route gets a new top, so no sample changes another's bits.
  CAPSROUTE_DEVICE void publish_again(int step, const Scores<float>& scores,
                                      float (&top)[kRows]) const {
    Floats* const quads = exchange(step);
    quads[thread_index()] = {
        {scores.b[0], scores.b[1], float(is_extreme(scores, 0)), float(is_extreme(scores, 1))}};
    block_sync();
    const float lowest = p.leaky ? 0 : kClosed<float>;
    Floats most{{lowest, lowest, 0, 0}};
    CAPSROUTE_KEEP_LOOP
    for (int other = 0; other < plan.J; ++other) {
      const Floats quad = quads[other * lanes + lane];
      CAPSROUTE_UNROLL
      for (int k = 0; k < 4; ++k) most.x[k] = std::fmax(most.x[k], quad.x[k]);
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) top[n] = most.x[kRows + n] != 0 ? most.x[n] : 0;
    block_sync();  // all have read the logits
    quads[thread_index()] = terms(scores, top);
    block_sync();
  }

  CAPSROUTE_DEVICE Weights<float> over_outputs(int step, const Scores<float>& scores,
                                               bool any_extreme) const {
    float top[kRows] = {};
    if (any_extreme) publish_again(step, scores, top);
    const Floats* const quads = exchange(step) + lane;
    Floats total{};
    CAPSROUTE_UNROLL_BY_4
    for (int other = 0; other < plan.J; ++other) total = Add{}(total, quads[other * lanes]);
    const Floats own = quads[j * lanes];
    Weights<float> weights;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const float leak = p.leaky ? fast_exp(-top[n]) : 0;
      weights.set(n, own.x[n], scores.a[n], total.x[n] + leak, total.x[kRows + n]);
    }
    return weights;
  }

  CAPSROUTE_DEVICE static Weights<float> over_inputs(const Scores<float>& scores,
                                                     const Floats (&statistics)[kRows]) {
    Weights<float> weights;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const auto& [top, total, weighted, unused] = statistics[n].x;
      weights.set(n, fast_exp(scores.b[n] - top), scores.a[n], total, weighted);
    }
    return weights;
  }

  // Adds an input's votes to the sums, and stores what is wanted of its routes.
  CAPSROUTE_DEVICE void take(int i, const Scores<float>& scores, const Weights<float>& weights,
                             const Vectors& u, Vectors& sums) const {
    const bool last = job.t == p.r - 1;
    float* const routes = static_cast<float*>(kBackward ? p.grad_logits
                                              : last    ? p.couplings
                                                        : nullptr);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      // A softmax with every route closed has divided 0 by 0.
      const bool closed = scores.b[n] == kClosed<float>;
      const float c = closed ? 0 : weights.c[n], gb = closed ? 0 : weights.gb[n];
      CAPSROUTE_UNROLL
      for (int q = 0; q < kQuads; ++q) add_scaled(sums[n][q], kBackward ? gb : c, u[n][q]);
      if (!has_output) continue;
      if constexpr (kBackward) job.coefficients(job.t, i, opaque(j), sample(n)) = {c, gb};
      if (routes && job.exists(sample(n))) {
        float& route = routes[((job.first_sample + sample(n)) * p.I + i) * p.J + j];
        route = !kBackward ? c : last ? gb : route + gb;
      }
    }
  }

  CAPSROUTE_DEVICE void finish(const Vectors& sums, const Floats (&statistics)[kRows]) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if constexpr (kSoftmax == Softmax::kStatistics) {
        job.statistics(range, j, sample(n)) = statistics[n];
      } else {
        CAPSROUTE_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          job.vector(plan.partial_sums, range, j, q, sample(n)) = sums[n][q];
        }
      }
    }
  }

  const Job& job;
  const Problem& p;
  const Plan& plan;
  const int lanes, lane;
  const bool has_output;  // false for the threads that fill the last warp, which repeat output 0
  const int j, range;
  const int tile_start, first_sample, first_input;
  const int length;
};

template <int kQuads, Pass kPass, Softmax kSoftmax>
CAPSROUTE_KERNEL(kSweepThreadsPerSm)
void sweep_kernel(CAPSROUTE_ARGUMENT const Job job) {
  Sweep<kQuads, kPass, kSoftmax>(job).run();
}

}  // namespace capsroute::cuda::layer
