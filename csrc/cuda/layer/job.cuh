// What each of the layer's kernels is given, and its way into the workspace.
#pragma once

#include "cuda/device/numbers.cuh"
#include "plan.h"

namespace capsroute::cuda::layer {

using Floats = Quad<float>;

// A route's share of its vote's gradient in one iteration: c gs + gb V.
struct alignas(8) Coefficients {
  float c, gb;
};

// A `sample` is counted within the microbatch. Those past the batch's end are all zeros.
struct Job : Factors {
  Plan plan;
  Floats* workspace;
  int64_t first_sample;
  int count;  // of the samples that the batch has
  int t;      // the iteration
  // Backward only: every c_0 where that is one number, and then no sweep stores them. Else 0.
  float first_coupling;

  CAPSROUTE_DEVICE bool exists(int sample) const { return sample < count; }

  CAPSROUTE_DEVICE bool is_live(int sample, int i) const {
    const Strided<2>& mask = routing.mask;
    if (!exists(sample)) return false;
    return !mask.data ||
           static_cast<const bool*>(mask.data)[offset(mask, first_sample + sample, i)];
  }

  CAPSROUTE_DEVICE Floats* matrix(int i, int j) const {
    return &workspace[plan.weights + ((shared ? 0 : i) * plan.J + j) * plan.pitch];
  }

  CAPSROUTE_DEVICE Floats& input(int i, int quad, int sample) const {
    return workspace[plan.inputs + (i * plan.e_quads + quad) * plan.samples + sample];
  }

  // In any of the arrays [k, J, d_quads, samples].
  CAPSROUTE_DEVICE Floats& vector(int array, int k, int j, int quad, int sample) const {
    return workspace[array + ((k * plan.J + j) * plan.d_quads + quad) * plan.samples + sample];
  }

  CAPSROUTE_DEVICE Floats& statistics(int range, int j, int sample) const {
    return workspace[plan.statistics + (range * plan.J + j) * plan.samples + sample];
  }

  CAPSROUTE_DEVICE Coefficients& coefficients(int iteration, int i, int j, int sample) const {
    const int route = (iteration * plan.I + i) * plan.J + j;
    return reinterpret_cast<Coefficients*>(workspace +
                                           plan.coefficients)[route * plan.samples + sample];
  }
};

CAPSROUTE_DEVICE void add_scaled(Floats& sum, float weight, const Floats& x) {
  CAPSROUTE_UNROLL
  for (int k = 0; k < 4; ++k) sum.x[k] = std::fma(weight, x.x[k], sum.x[k]);
}

// Spelled with fma, so that every kernel gets the same bits for the same logit.
CAPSROUTE_DEVICE void add_dot(float& sum, const Floats& a, const Floats& b) {
  CAPSROUTE_UNROLL
  for (int k = 0; k < 4; ++k) sum = std::fma(a.x[k], b.x[k], sum);
}

}  // namespace capsroute::cuda::layer
