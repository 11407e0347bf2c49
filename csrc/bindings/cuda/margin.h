// The margin loss's operators on CUDA. capsroute/ops/margin.py has the Python side.
#pragma once

#include "cuda/vectors/vectors.h"
#include "device.h"

namespace capsroute::cuda {

inline Margin margin_call(double m_plus, double m_minus, double lambda, const Tensor& capsules,
                          const Tensor& present) {
  STD_TORCH_CHECK(capsules.dim() == 3 && capsules.is_contiguous() && capsules.size(2) <= 1 << 30,
                  "capsules must be contiguous [B, J, D]");
  const int64_t B = capsules.size(0), J = capsules.size(1);
  return {narrow_dtype_of(capsules),
          B * J,
          int(capsules.size(2)),
          float(m_plus),
          float(m_minus),
          float(lambda),
          1.0f / B,
          address_of(capsules),
          contiguous<float>("present", present, capsules, {B, J}, ScalarType::Float)};
}

inline Tensor margin_forward(double m_plus, double m_minus, double lambda, Tensor capsules,
                             Tensor present, bool /* keep */) {
  Margin call = margin_call(m_plus, m_minus, lambda, capsules, present);
  const Tensor terms = kDevice.empty(capsules, {call.count}, ScalarType::Float);
  call.result = terms.data_ptr();
  on_device_of(capsules, [&](const Stream& stream) { margin(call, stream); });
  Tensor loss = kDevice.empty(capsules, {}, ScalarType::Float);
  const int64_t all[] = {0};
  return torch::stable::sum_out(loss, terms, all);
}

inline Tensor margin_backward(double m_plus, double m_minus, double lambda, Tensor capsules,
                              Tensor present, OptionalTensor grad_loss, bool /* want_capsules */) {
  Margin call = margin_call(m_plus, m_minus, lambda, capsules, present);
  call.grad = contiguous<float>("grad_loss", grad_loss, capsules, {}, ScalarType::Float);
  STD_TORCH_CHECK(call.grad != nullptr, "grad_loss must be given");
  const Tensor grad = kDevice.empty(capsules, capsules.sizes(), capsules.scalar_type());
  call.result = grad.data_ptr();
  on_device_of(capsules, [&](const Stream& stream) { margin(call, stream); });
  return grad;
}

}  // namespace capsroute::cuda
