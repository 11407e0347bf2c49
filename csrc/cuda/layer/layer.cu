// The order of the layer's launches. Each waits for the one before, so no block waits for another.
#include "common/rule.h"
#include "gradients.cuh"
#include "pack.cuh"
#include "rule.cuh"
#include "sweep.cuh"

namespace capsroute::cuda::layer {
namespace {

template <Pass kPass>
void sweep(const Job& job, const Stream& stream) {
  const Plan& plan = job.plan;
  const Grid grid(plan.tiles * plan.ranges, plan.threads, plan.shared_bytes(plan.stages));
  with_constant<2, 4>(plan.d_quads, [&](auto quads) {
    constexpr int kQuads = decltype(quads)::value;
    if (job.routing.over_inputs) {
      launch_kernel(sweep_kernel<kQuads, kPass, Softmax::kStatistics>, grid, job, stream);
      launch_kernel(sweep_kernel<kQuads, kPass, Softmax::kOverInputs>, grid, job, stream);
    } else {
      launch_kernel(sweep_kernel<kQuads, kPass, Softmax::kOverOutputs>, grid, job, stream);
    }
  });
}

template <Step kStep>
void apply(const Job& job, const Stream& stream) {
  launch_kernel(rule_kernel<kStep>, Grid::covering(Capsule::threads(job), kRuleThreads), job,
                stream);
}

void forward(Job job, const Stream& stream) {
  for (job.t = 0; job.t < job.routing.r; ++job.t) {
    sweep<Pass::kForward>(job, stream);
    apply<Step::kForward>(job, stream);
  }
}

template <int kQuads, int kInputQuads>
void find_gradients(const Job& job, const Stream& stream) {
  const Plan& plan = job.plan;
  if (job.grad_x) {
    const int64_t threads = ceil_div(job.routing.I, kRows) * plan.samples;
    launch_kernel(grad_x_kernel<kQuads, kInputQuads>, Grid::covering(threads, kGradientThreads),
                  job, stream);
  }
  if (job.grad_weight) {
    const int64_t threads = plan.parts * job.routing.J * plan.groups * kWarp;
    launch_kernel(grad_weight_kernel<kQuads, kInputQuads>,
                  Grid::covering(threads, kGradientThreads), job, stream);
  }
}

void backward(Job job, const Stream& stream) {
  const Problem& p = job.routing;
  // A masked input needs no coupling of its own here, since its x is zero.
  if (!p.logits.data && !p.grad_logits && !(p.over_inputs && p.mask.data)) {
    job.first_coupling = 1.0f / ((p.over_inputs ? p.I : p.J) + p.leaky);
  }
  const int earliest = earliest_iteration(p);
  apply<Step::kRestore>(job, stream);
  for (job.t = p.r - 1; job.t >= earliest; --job.t) {
    if (job.t > 0 || job.first_coupling == 0) sweep<Pass::kBackward>(job, stream);
    if (job.t > earliest) apply<Step::kBack>(job, stream);
  }
  with_constant<2, 4>(job.plan.d_quads, [&](auto d) {
    with_constant<2, 4>(job.plan.e_quads, [&](auto e) {
      find_gradients<decltype(d)::value, decltype(e)::value>(job, stream);
    });
  });
}

}  // namespace

void solve(const Factors& call, const Plan& plan, void* workspace, const Stream& stream) {
  Job job{call, plan, static_cast<Floats*>(workspace)};
  for (; job.first_sample < call.routing.B; job.first_sample += plan.samples) {
    job.count = std::min<int64_t>(plan.samples, call.routing.B - job.first_sample);
    const int64_t quads = input_quads(job) + weight_quads(job);
    launch_kernel(pack_kernel, Grid::covering(quads, kPackThreads), job, stream);
    (call.routing.pass == Pass::kForward ? forward : backward)(job, stream);
  }
}

}  // namespace capsroute::cuda::layer
