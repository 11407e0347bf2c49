// The kernel's entry point, and its variants for each dtype.
#pragma once

#include <tuple>

#include "backward.cuh"
#include "forward.cuh"
#include "kernels.h"

namespace capsroute::cuda {

template <typename T, Pass kPass, Form kForm, bool kOptions, int kQuads>
CAPSROUTE_KERNEL(max_warps(kPass, kForm) * kWarp)
void routing_kernel(CAPSROUTE_ARGUMENT const Job job) {
  using K = Variant<T, kPass, kForm, kOptions, kQuads>;
  if constexpr (K::kBackward) {
    backward<K>(job);
  } else {
    forward<K>(job);
  }
}

using Entry = void (*)(Job);

template <typename T, Pass kPass, Form kForm>
Entry fast_entry(const Kernel& kernel) {
  if (!kernel.options) return routing_kernel<T, kPass, kForm, false, 4>;
  if (kernel.quads == 4) return routing_kernel<T, kPass, kForm, true, 4>;
  return routing_kernel<T, kPass, kForm, true, 2>;
}

template <typename T, Pass kPass>
Entry entry(const Kernel& kernel) {
  // float64 is bound by arithmetic, so the fast forms would gain it little.
  if constexpr (sizeof(T) < 8) {
    if (kernel.form == Form::kNarrow) return fast_entry<T, kPass, Form::kNarrow>(kernel);
    if (kernel.form == Form::kWide) return fast_entry<T, kPass, Form::kWide>(kernel);
  }
  return routing_kernel<T, kPass, Form::kGeneral, true, max_slice(sizeof(T)) / 4>;
}

template <Dtype kDtype>
const void* kernel_for(Pass pass, const Kernel& kernel) {
  using T = std::tuple_element_t<int(kDtype), std::tuple<float, double, Bfloat16, Float16>>;
  return reinterpret_cast<const void*>(pass == Pass::kForward ? entry<T, Pass::kForward>(kernel)
                                                              : entry<T, Pass::kBackward>(kernel));
}

}  // namespace capsroute::cuda
