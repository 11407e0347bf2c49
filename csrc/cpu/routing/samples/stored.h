// The Source for votes that the caller has stored, with any strides. Where adjacent samples are
// adjacent in memory, as the positions of a map are, a vector is one load. Otherwise squares of
// samples and numbers are transposed.
#pragma once

#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class StoredSource final : public Source<Real> {
 public:
  using V = Vector<Real>;
  using Lanes = SampleLanes<Real>;
  using Inputs = AdjacentInputs<Real>;

  explicit StoredSource(const Problem& p)
      : Source<Real>({rows_of(p, p.votes), rows_of(p, p.grad_votes), 0, kKeptBytes,
                      p.grad_votes.data != nullptr}),
        p_(p) {}

  void make(const Inputs& inputs, V* votes, V*) const override {
    Lanes::read(p_, box_of(p_.votes, p_.vote_step, inputs), inputs.sample, votes);
  }

  void take(const Inputs& inputs, const V* gradient, V*) const override {
    Lanes::write(p_, box_of(p_.grad_votes, p_.grad_vote_step, inputs), inputs.sample, gradient);
  }

 private:
  static constexpr int64_t kKeptBytes = 4 << 20;

  static int64_t rows_of(const Problem& p, const Strided<3>& array) {
    return array.stride[2] == 0 ? 1 : p.J;
  }

  Box box_of(const Strided<3>& array, int64_t step, const Inputs& inputs) const {
    const int64_t* stride = array.stride;
    return {array.data,
            p_.dtype,
            inputs.sample * stride[0] + inputs.first * stride[1],
            stride[0],
            {inputs.count, rows_of(p_, array), p_.D},
            {stride[1], stride[2], step}};
  }

  const Problem& p_;
};

}  // namespace capsroute::CAPSROUTE_SET
