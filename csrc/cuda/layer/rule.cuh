// The rule of common/rule.h between the layer's sweeps, on the sums that their blocks have left.
#pragma once

#include "cuda/device/spread.cuh"
#include "job.cuh"

namespace capsroute::cuda::layer {

// Divides the threads of any microbatch evenly, so every thread has a capsule.
constexpr int kRuleThreads = 128;

// A thread's quad of one output capsule. Four neighbouring lanes hold the capsule, and each of
// 2^slices_log2 such groups adds up a slice of the ranges. The first group alone stores.
class Capsule {
 public:
  CAPSROUTE_DEVICE explicit Capsule(const Job& job) : job(job), p(job.routing), plan(job.plan) {
    const int64_t thread = grid_index<kRuleThreads>(), capsule = thread >> (2 + plan.slices_log2);
    quad_ = thread & 3, slice_ = (thread >> 2) & ((1 << plan.slices_log2) - 1);
    j_ = capsule / plan.samples, sample_ = capsule % plan.samples;
    count_ = job.exists(sample_) ? p.D - 4 * quad_ : 0;
  }

  static int64_t threads(const Job& job) {
    return job.routing.J * job.plan.samples * 4 << job.plan.slices_log2;
  }

  // From the partial sums of s_t to V_(t+1), or to the result.
  CAPSROUTE_DEVICE void forward() const {
    Floats s = total();
    if (p.bias.data)
      s = Add{}(s, given(p.bias.data, offset(p.bias, j_, 4 * quad_), p.bias.stride[1]));
    if (p.sums) give(p.sums, in_sums(job.t), s);
    if (job.t == p.r - 1) return give(p.outputs, in_capsules(), add_output({}, s));
    keep(plan.queries, 0, add_output(job.t > 0 ? kept(plan.queries, 0) : Floats{}, s));
  }

  // From forward's sums to every V_t, and to the last iteration's gs.
  CAPSROUTE_DEVICE void restore() const {
    Floats V{};
    for (int t = 1; t < p.r; ++t) {
      V = add_output(V, given(p.sums, in_sums(t - 1)));
      keep(plan.queries, t, V);
    }
    const Strided<3>& grad = p.grad_outputs;
    const int64_t at = offset(grad, job.first_sample + sample_, j_, 4 * quad_);
    differentiate(p.r - 1, grad.data ? given(grad.data, at, grad.stride[2]) : Floats{});
  }

  // From the partial sums of V_t's gradient to gs_(t-1).
  CAPSROUTE_DEVICE void step_back() const {
    Floats G = total();
    if (job.t < p.r - 1) G = Add{}(kept(plan.grad_queries, 0), G);
    keep(plan.grad_queries, 0, G);
    differentiate(job.t - 1, G);
  }

 private:
  CAPSROUTE_DEVICE static Spread spread() { return {0, 1, 4, 2}; }

  // Always in the same order, so the result repeats its bits.
  CAPSROUTE_DEVICE Floats total() const {
    Floats sum{};
    const int slices = 1 << plan.slices_log2, ranges = quad_ < plan.d_quads ? plan.ranges : 0;
    CAPSROUTE_UNROLL_BY_4
    for (int range = slice_; range < ranges; range += slices) {
      sum = Add{}(sum, Floats(job.vector(plan.partial_sums, range, j_, quad_, sample_)));
    }
    for (int distance = 4; distance < 4 * slices; distance *= 2) {
      CAPSROUTE_UNROLL
      for (float& x : sum.x) x += shuffle_xor(x, distance);
    }
    return sum;
  }

  CAPSROUTE_DEVICE static Floats add_output(Floats V, const Floats& s) {
    add_scaled(V, squash_at(spread(), [&](int k) { return s.x[k]; }).factor, s);
    return V;
  }

  CAPSROUTE_DEVICE void differentiate(int t, const Floats& G) const {
    const Floats s = given(p.sums, in_sums(t));
    Floats gs;
    squash_gradient(
        spread(), [&](int k) { return s.x[k]; }, [&](int k) { return G.x[k]; },
        [&](int k, float x) { gs.x[k] = x; });
    keep(plan.grad_sums, t, gs);
    if (!p.grad_bias) return;
    give(p.grad_bias, in_capsules(),
         t == p.r - 1 ? gs : Add{}(given(p.grad_bias, in_capsules()), gs));
  }

  // In the workspace. Only the thread that stores a quad reads it, and the others get zeros.
  CAPSROUTE_DEVICE bool stores() const { return slice_ == 0 && quad_ < plan.d_quads; }

  CAPSROUTE_DEVICE Floats kept(int array, int k) const {
    return stores() ? job.vector(array, k, j_, quad_, sample_) : Floats{};
  }

  CAPSROUTE_DEVICE void keep(int array, int k, const Floats& x) const {
    if (stores()) job.vector(array, k, j_, quad_, sample_) = x;
  }

  // In the call's own arrays, likewise.
  CAPSROUTE_DEVICE Floats given(const void* array, int64_t at, int64_t stride = 1) const {
    return load_quad<float>(array, at, stride, stores() ? count_ : 0);
  }

  CAPSROUTE_DEVICE void give(void* array, int64_t at, const Floats& x) const {
    store_quad<float>(array, at, stores() ? count_ : 0, x);
  }

  CAPSROUTE_DEVICE int64_t in_capsules() const {
    return ((job.first_sample + sample_) * p.J + j_) * p.D + 4 * quad_;
  }

  CAPSROUTE_DEVICE int64_t in_sums(int t) const {
    return (((job.first_sample + sample_) * p.r + t) * p.J + j_) * p.D + 4 * quad_;
  }

  const Job& job;
  const Problem& p;
  const Plan& plan;
  int quad_, slice_, j_;
  int count_;  // of the quad's elements that the call's arrays have, or less than 1 for none
  int sample_;
};

enum class Step { kForward, kRestore, kBack };

template <Step kStep>
CAPSROUTE_KERNEL(kRuleThreads)
void rule_kernel(CAPSROUTE_ARGUMENT const Job job) {
  const Capsule capsule(job);
  if constexpr (kStep == Step::kForward) capsule.forward();
  if constexpr (kStep == Step::kRestore) capsule.restore();
  if constexpr (kStep == Step::kBack) capsule.step_back();
}

}  // namespace capsroute::cuda::layer
