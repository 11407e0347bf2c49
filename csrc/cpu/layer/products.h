// The Source that forms the layer's votes from x and the weight, and that multiplies their gradient
// out to those of x and the weight.
#pragma once

#include "cpu/routing/samples/votes.h"
#include "multiply.h"
#include "weight_gradient.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Products final : public Source<Real> {
 public:
  using V = Vector<Real>;
  using Lanes = SampleLanes<Real>;
  using Inputs = AdjacentInputs<Real>;

  // `part` numbers the threads that take whole groups. It is 0 for those that share one.
  Products(const Factors& call, WeightGradient<Real>& grad_weight, int part)
      : Source<Real>({call.routing.J, call.routing.J, (Lanes::kDepth + 1) * call.E,
                      kept_bytes(call), call.grad_x || call.grad_weight}),
        call_(call),
        p_(call.routing),
        rows_(p_.J * p_.D),
        E_(call.E),
        grad_weight_(grad_weight),
        part_(part) {}

  // votes = W x
  void make(const Inputs& inputs, V* votes, V* x) const override {
    read_x(inputs, x);
    for (int n = 0; n < inputs.count; ++n) {
      apply_matrix(rows_, E_, matrix(inputs.first + n), x + n * E_, votes + n * rows_);
    }
  }

  // Both gradients an input at a time, so that the second product finds its factor in L1.
  void take(const Inputs& inputs, const V* gradient, V* scratch) const override {
    V *const x = scratch, *const spare = x + Lanes::kDepth * E_;
    Real* sums = nullptr;
    if (call_.grad_weight) {
      read_x(inputs, x);
      sums = grad_weight_.of(part_ + (call_.shared ? inputs.thread : 0));
    }
    for (int n = 0; n < inputs.count; ++n, gradient += rows_) {
      if (sums) {
        add_outer_products(rows_, E_, Lanes::samples(p_, inputs.sample), gradient, x + n * E_,
                           sums + offset_of(inputs.first + n), call_.shared || inputs.sample > 0,
                           spare);
      }
      // The gradient of x takes its place.
      if (call_.grad_x) apply_transposed(rows_, E_, matrix(inputs.first + n), gradient, x + n * E_);
    }
    if (!call_.grad_x) return;
    inputs.clear_absent(x, E_);
    Lanes::write(p_, box_of(call_.grad_x, inputs), inputs.sample, x);
  }

 private:
  // Forming a vote again takes E multiply-adds. Keeping it beyond L2 takes a write or a read in
  // each sweep, which is about as long as five multiply-adds for each cache line.
  static int64_t kept_bytes(const Factors& call) {
    const Problem& p = call.routing;
    // Backward's last sweep reads no votes, unless there is a query.
    const int64_t sweeps =
        (p.r - (p.pass == Pass::kBackward && !p.query.data)) * (1 + p.over_inputs);
    const bool repays = (sweeps - 1) * call.E * kCacheLine >= 5 * sweeps * int64_t(sizeof(V));
    return sweeps <= 1 ? 0 : repays ? 16 << 20 : 512 << 10;
  }

  int64_t offset_of(int64_t input) const { return call_.shared ? 0 : input * rows_ * E_; }

  const Real* matrix(int64_t input) const {
    return static_cast<const Real*>(call_.weight) + offset_of(input);
  }

  Box box_of(const void* like_x, const Inputs& inputs) const {
    const Array array{{const_cast<void*>(like_x), {p_.I * E_, E_, 1}}, p_.dtype};
    Box box = Lanes::box_of(array, inputs, E_);
    box.ahead = Lanes::kDepth * E_;
    return box;
  }

  void read_x(const Inputs& inputs, V* x) const {
    Lanes::read(p_, box_of(call_.x, inputs), inputs.sample, x);
    inputs.clear_absent(x, E_);
  }

  const Factors& call_;
  const Problem& p_;
  const int64_t rows_, E_;  // of one matrix
  WeightGradient<Real>& grad_weight_;
  const int part_;
};

}  // namespace capsroute::CAPSROUTE_SET
