// The CPU's operators for votes [B, *S, I, J, D]. capsroute/ops/spatial.py has the Python side.
#pragma once

#include "bindings/call.h"
#include "device.h"

namespace capsroute::cpu {

// The sums and the bias's gradient have one axis for all the positions.
class MapCall : public Call {
 public:
  MapCall(Pass pass, const Options& options, const Tensor& votes)
      : Call(kDevice, pass, options, votes, shape_of(votes)), votes_(votes) {
    STD_TORCH_CHECK(!options.outputs && !options.couplings && !options.logits && !options.mask &&
                        !options.query,
                    "a map takes no outputs, couplings, logits, mask or query");
  }

  std::vector<int64_t> output_sizes() const {
    std::vector<int64_t> sizes;
    for (int axis = 0; axis < votes_.dim(); ++axis) sizes.push_back(votes_.size(axis));
    sizes.erase(sizes.end() - 3);
    return sizes;
  }

  void solve(const OptionalTensor& grad_outputs, const OptionalTensor& grad_votes) const {
    MapProblem map{problem, {1, 1, 1, 1}, array_of(votes_)};
    for (int axis = 0; axis < votes_.dim() - 3; ++axis) map.size[axis] = votes_.size(axis);
    if (grad_votes) {
      check_tensor("grad_v", *grad_outputs, votes_, output_sizes(), stored());
      map.grad_outputs = array_of(*grad_outputs), map.grad_votes = array_of(*grad_votes);
    }
    kernels().route_map(map, threads());
  }

 private:
  static std::array<int64_t, 4> shape_of(const Tensor& votes) {
    const int axes = votes.dim() - 3;
    STD_TORCH_CHECK(axes >= 1 && axes <= MapProblem::kAxes, "votes must be [B, *S, I, J, D]");
    STD_TORCH_CHECK(votes.numel() > 0, "votes must not be empty");
    const int64_t I = votes.size(axes), J = votes.size(axes + 1), D = votes.size(axes + 2);
    return {votes.numel() / (I * J * D), I, J, D};
  }

  MapProblem::Array array_of(const Tensor& tensor) const {
    const int axes = votes_.dim() - 3;
    MapProblem::Array array{{address_of(tensor), {}}, {}};
    for (int axis = 0; axis < tensor.dim(); ++axis) {
      int64_t& stride =
          axis < axes ? array.position_stride[axis] : array.stride[axis + 3 - tensor.dim()];
      stride = tensor.stride(axis);
    }
    return array;
  }

  const Tensor& votes_;
};

inline std::tuple<Tensor, Tensor> route_map(const Options& options, Tensor votes, bool keep) {
  MapCall call(Pass::kForward, options, votes);
  Problem& p = call.problem;
  const Tensor v = call.result(p.outputs, true, call.output_sizes(), call.stored());
  const Tensor sums = call.result(p.sums, keep, {p.B, p.r, p.J, p.D}, call.real());
  call.solve({}, {});
  return {v, sums};
}

inline std::tuple<Tensor, Tensor> route_map_backward(const Options& options, Tensor votes,
                                                     Tensor sums, OptionalTensor grad_v,
                                                     bool /* want_votes */, bool want_bias) {
  STD_TORCH_CHECK(grad_v, "grad_v must be given");
  MapCall call(Pass::kBackward, options, votes);
  const Tensor grad_bias = std::get<0>(call.backward(sums, {}, {}, want_bias, false, false));
  const Tensor grad_votes = kDevice.empty_like(votes);
  call.solve(grad_v, grad_votes);
  return {grad_votes, grad_bias};
}

}  // namespace capsroute::cpu
