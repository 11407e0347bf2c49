// The kernel's entry point, and its variants for each dtype.
#pragma once

#include <tuple>

#include "backward.cuh"
#include "forward.cuh"
#include "kernels.h"

namespace capsroute::cuda {

template <typename T, Pass kPass, Form kForm>
CAPSROUTE_KERNEL(max_warps(kPass, kForm) * kWarp)
void routing_kernel(CAPSROUTE_ARGUMENT const Job job) {
  if constexpr (kPass == Pass::kForward) {
    forward<Variant<T, kPass, kForm>>(job);
  } else {
    backward<Variant<T, kPass, kForm>>(job);
  }
}

template <typename T, Pass kPass>
auto kernel_of_form(Form form) -> void (*)(Job) {
  // float64 is bound by arithmetic, so plain kernels would gain it little.
  if constexpr (sizeof(T) < 8) {
    if (form == Form::kNarrow) return routing_kernel<T, kPass, Form::kNarrow>;
    if (form == Form::kWide) return routing_kernel<T, kPass, Form::kWide>;
  }
  return routing_kernel<T, kPass, Form::kGeneral>;
}

template <Dtype kDtype>
const void* kernel_for(Pass pass, Form form) {
  using T = std::tuple_element_t<int(kDtype), std::tuple<float, double, Bfloat16, Float16>>;
  return reinterpret_cast<const void*>(pass == Pass::kForward
                                           ? kernel_of_form<T, Pass::kForward>(form)
                                           : kernel_of_form<T, Pass::kBackward>(form));
}

}  // namespace capsroute::cuda
