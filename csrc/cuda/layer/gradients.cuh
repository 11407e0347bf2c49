// The gradients of x and the weight. Each kernel forms the votes' gradient in registers, as the sum
// over t of c_t gs_t + gb_t V_t, for kRows inputs at once since those share gs and V.
#pragma once

#include "job.cuh"

namespace capsroute::cuda::layer {

constexpr int kGradientThreads = 128;

// Inputs kRows * pair onwards. One past the last repeats the last, and must not count.
struct InputPair {
  int i[kRows];
  bool exists[kRows];

  CAPSROUTE_DEVICE InputPair(int pair, int I) {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      exists[n] = kRows * pair + n < I;
      i[n] = exists[n] ? kRows * pair + n : I - 1;
    }
  }
};

// Adds to `grad` one quad of the gradient of each of two votes.
CAPSROUTE_DEVICE void add_vote_gradients(const Job& job, const InputPair& inputs, int j, int quad,
                                         int sample, Floats (&grad)[kRows]) {
  const Problem& p = job.routing;
  // In batches, so that a batch's coefficients cost one trip to device memory.
  constexpr int kBatch = 3;
  CAPSROUTE_KEEP_LOOP
  for (int first = p.detach ? p.r - 1 : 0; first < p.r; first += kBatch) {
    Coefficients routes[kBatch][kRows];
    CAPSROUTE_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const int t = first + k;
      const bool stored = t < p.r && (t > 0 || job.first_coupling == 0);
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        routes[k][n] = {job.first_coupling, 0};
        if (stored) routes[k][n] = job.coefficients(t, inputs.i[n], j, sample);
      }
    }
    CAPSROUTE_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const int t = first + k;
      if (t >= p.r) break;
      const Floats gs = job.vector(job.plan.grad_sums, t, j, quad, sample);
      Floats V{};
      if (t > 0 && !p.detach) V = job.vector(job.plan.queries, t, j, quad, sample);
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        add_scaled(grad[n], routes[k][n].c, gs);
        add_scaled(grad[n], routes[k][n].gb, V);
      }
    }
  }
}

// A thread has one sample and one pair of inputs, and goes over the outputs.
template <int kQuads, int kInputQuads>
CAPSROUTE_KERNEL_FOR(kGradientThreads, kInputQuads == 2 ? 4 : 1)
void grad_x_kernel(CAPSROUTE_ARGUMENT const Job job) {
  const Problem& p = job.routing;
  const int thread = grid_index<kGradientThreads>(), sample = thread % job.plan.samples;
  const InputPair inputs(thread / job.plan.samples, job.plan.I);
  if (!inputs.exists[0] || !job.exists(sample)) return;

  Floats grad_x[kRows][kInputQuads] = {};
  CAPSROUTE_KEEP_LOOP
  for (int column = 0; column < job.plan.J * kQuads; ++column) {
    const int j = column / kQuads, quad = column % kQuads;
    Floats grad_u[kRows] = {};
    add_vote_gradients(job, inputs, j, quad, sample, grad_u);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Floats* const weights = job.matrix(inputs.i[n], j) + quad;
      CAPSROUTE_UNROLL
      for (int e = 0; e < 4 * kInputQuads; ++e) {
        const Floats w = weights[e * kQuads];
        add_dot(grad_x[n][e / 4].x[e % 4], w, grad_u[n]);
      }
    }
  }
  CAPSROUTE_UNROLL
  for (int n = 0; n < kRows; ++n) {
    if (!inputs.exists[n]) continue;
    const bool live = job.is_live(sample, inputs.i[n]);
    const int64_t at = ((job.first_sample + sample) * p.I + inputs.i[n]) * job.E;
    CAPSROUTE_UNROLL
    for (int q = 0; q < kInputQuads; ++q) {
      const Floats quad = live ? grad_x[n][q] : Floats{};
      if (job.E % 4 != 0) {
        store_quad<float>(job.grad_x, at + 4 * q, job.E - 4 * q, quad);
      } else if (4 * q < job.E) {
        static_cast<Floats*>(job.grad_x)[at / 4 + q] = quad;
      }
    }
  }
}

// A warp has one output and one pair of inputs at a time, and goes over its part of the samples.
// Its lanes are kQuads runs, one for each quad of the vote, and the lanes of a run take turns
// at the samples.
template <int kQuads, int kInputQuads>
CAPSROUTE_KERNEL_FOR(kGradientThreads, kInputQuads == 2 ? 3 : 2)
void grad_weight_kernel(CAPSROUTE_ARGUMENT const Job job) {
  constexpr int kRun = kWarp / kQuads, kRunLog2 = kQuads == 4 ? 3 : 4;
  const Problem& p = job.routing;
  const Plan& plan = job.plan;
  const int warp = grid_index<kGradientThreads>() / kWarp;
  const int group = warp % plan.groups, part = warp / plan.groups / plan.J;
  const int j = warp / plan.groups % plan.J, quad = lane_index() / kRun, turn = lane_index() % kRun;
  if (part >= plan.parts) return;

  Floats sums[kRows][4][kInputQuads] = {};
  for (int pair = group; kRows * pair < plan.I; pair += plan.groups) {
    const InputPair inputs(pair, plan.I);
    CAPSROUTE_KEEP_LOOP
    for (int sample = part * kRun + turn; sample < plan.samples; sample += plan.parts * kRun) {
      Floats x[kRows][kInputQuads], grad_u[kRows] = {};
      CAPSROUTE_UNROLL
      for (int k = 0; k < kRows * kInputQuads; ++k) {
        const int n = k / kInputQuads, q = k % kInputQuads;
        x[n][q] = Floats{};
        if (inputs.exists[n]) x[n][q] = job.input(inputs.i[n], q, sample);
      }
      add_vote_gradients(job, inputs, j, quad, sample, grad_u);
      CAPSROUTE_UNROLL
      for (int k = 0; k < kRows * kInputQuads * 4; ++k) {
        const int n = k / 4 / kInputQuads, q = k / 4 % kInputQuads, d = k % 4;
        add_scaled(sums[n][d][q], grad_u[n].x[d], x[n][q]);
      }
    }
  }

  // Each lane of a run stores every kRun-th element of a row, so the run's stores are adjacent.
  CAPSROUTE_UNROLL
  for (int row = 0; row < kRows * 4; ++row) {
    const int matrix = kRows * group + row / 4;
    const int d = 4 * quad + row % 4;
    float own[(4 * kInputQuads + kRun - 1) / kRun] = {};
    CAPSROUTE_UNROLL
    for (int q = 0; q < kInputQuads; ++q) {
      Floats& sum = sums[row / 4][row % 4][q];
      sum_over_lanes(sum.x, 1 << kRunLog2);
      CAPSROUTE_UNROLL
      for (int e = 4 * q; e < 4 * q + 4; ++e) {
        if (e % kRun == turn) own[e / kRun] = sum.x[e % 4];
      }
    }
    if (matrix >= plan.matrices || d >= p.D) continue;
    float* const to = static_cast<float*>(job.grad_weight) +
                      (((int64_t{part} * plan.matrices + matrix) * p.J + j) * p.D + d) * job.E;
    CAPSROUTE_UNROLL
    for (int first = 0; first < 4 * kInputQuads; first += kRun) {
      const int e = first + turn;
      if (e < job.E) to[e] = own[first / kRun] + (job.first_sample > 0 ? to[e] : 0);
    }
  }
}

}  // namespace capsroute::cuda::layer
