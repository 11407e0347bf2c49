#include "request.h"

#include <limits>

#include "common/rule.h"
#include "job.h"

namespace capsroute::cuda {
namespace {

int copy_unit(const Problem& p) {
  // The rows past the last are addressed too, so the stride of I counts even where I is 1.
  const bool counts[] = {p.B > 1, true, p.J > 1};
  uint64_t bits = kChunk | p.D * size_of(p.dtype);
  for (const Strided<3>& array : {p.votes, p.grad_votes}) {
    bits |= reinterpret_cast<uintptr_t>(array.data);
    for (int axis = 0; axis < 3; ++axis) {
      if (counts[axis]) bits |= array.stride[axis] * size_of(p.dtype);
    }
  }
  return static_cast<int>(bits & -bits);
}

}  // namespace

Request::Request(const Problem& p)
    : pass(p.pass), dtype(p.dtype), B(p.B), I(p.I), J(p.J), D(p.D), r(p.r), unit(copy_unit(p)) {
  const Sides given(p, 0);
  sides = given.count;
  over_inputs = p.over_inputs;
  query = p.query.data;
  summed = p.grad_votes.data && p.grad_votes.stride[2] == 0 && J > 1;
  options = sides || over_inputs || summed || p.couplings || p.grad_logits || !has_plain_rule(p);
  contiguous = p.votes.stride[2] == D && p.votes.stride[1] == J * D;

  // Half of the range is left for the samples and the rows past the last.
  constexpr int kFar = std::numeric_limits<int32_t>::max() / 2;
  const auto reaches = [&](const int64_t (&stride)[3]) {
    return I * stride[1] + J * stride[2] + D < kFar;
  };
  // The last counts a sample's words in a stage, where votes that share memory are apart.
  near =
      B < kFar && reaches(p.votes.stride) && reaches(p.grad_votes.stride) && reaches({0, J * D, D});
  for (int k = 0; k < sides; ++k) near &= reaches(given.arrays[k].bytes.stride);
}

}  // namespace capsroute::cuda
