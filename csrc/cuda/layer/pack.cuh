// Copies x and the weight into the workspace, padded and aligned, so no other kernel has a tail.
#pragma once

#include "job.cuh"

namespace capsroute::cuda::layer {

constexpr int kPackThreads = 256;

CAPSROUTE_INLINE int64_t input_quads(const Job& job) {
  return job.routing.I * job.plan.e_quads * job.plan.samples;
}

// Later microbatches find the weight in place.
CAPSROUTE_INLINE int64_t weight_quads(const Job& job) {
  return job.first_sample ? 0 : (job.shared ? 1 : job.routing.I) * job.routing.J * job.plan.pitch;
}

// A thread writes one quad.
CAPSROUTE_KERNEL(kPackThreads) void pack_kernel(CAPSROUTE_ARGUMENT const Job job) {
  const Problem& p = job.routing;
  const Plan& plan = job.plan;
  const int64_t index = grid_index<kPackThreads>(), in_weight = index - input_quads(job);
  if (in_weight < 0) {
    // Neighbouring lanes read the quads of one capsule.
    const int quad = index & (plan.e_quads - 1);
    const int64_t capsule = index / plan.e_quads;
    const int i = capsule / plan.samples, sample = capsule % plan.samples;
    const int64_t from = ((job.first_sample + sample) * p.I + i) * job.E + 4 * quad;
    const int count = job.is_live(sample, i) ? job.E - 4 * quad : 0;
    job.input(i, quad, sample) = load_quad<float>(job.x, from, 1, count);
  } else if (in_weight < weight_quads(job)) {
    const int64_t matrix = in_weight / plan.pitch;
    const int place = in_weight % plan.pitch, e = place / plan.d_quads,
              d = place % plan.d_quads * 4;
    job.matrix(0, 0)[in_weight] = load_quad<float>(job.weight, (matrix * p.D + d) * job.E + e,
                                                   job.E, e < job.E ? p.D - d : 0);
  }
}

}  // namespace capsroute::cuda::layer
