// One routing call as the kernels see it: sizes, options, pointers and strides.
#pragma once

#include <cstdint>

// The second is for a template whose arguments run only on the device, where there is one.
#ifdef __CUDACC__
#define CAPSROUTE_INLINE __host__ __device__ __forceinline__
#define CAPSROUTE_WHERE_CALLED __device__ __forceinline__
#else
#define CAPSROUTE_INLINE inline __attribute__((always_inline))
#define CAPSROUTE_WHERE_CALLED CAPSROUTE_INLINE
#endif

namespace capsroute {

enum class Dtype { kFloat32, kFloat64, kBfloat16, kFloat16 };
enum class Pass { kForward, kBackward };
enum class Agreement { kSquash, kUnit, kCosine };

constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

// An array with strides in elements, any of which may be 0. Absent when `data` is null.
template <int kRank>
struct Strided {
  void* data;
  int64_t stride[kRank];
};

// Arrays marked T have the votes' dtype. Those marked Real have the type that the arithmetic is
// done in: double for float64 votes, float for the rest. Bare pointers are contiguous.
struct Problem {
  Pass pass;
  Dtype dtype;
  int64_t B, I, J, D;  // each at least 1
  int r;
  bool over_inputs;
  bool leaky;
  bool detach;
  // The rule, which rule.h explains.
  Agreement agreement;
  double scale = 1;
  bool accumulate = true;
  bool squash = true;

  Strided<3> votes;   // T [B, I, J, D]; the stride of D is vote_step
  Strided<3> logits;  // Real [B, I, J], optional
  Strided<2> mask;    // bool [B, I], optional
  Strided<3> query;   // Real [B, J, D], optional, both passes
  // Real [B, r, J, D]: each iteration's s, bias included. Forward writes it unless it is null,
  // and it is all that backward needs of forward.
  void* sums;

  // Forward only.
  Strided<2> bias;  // Real [J, D], optional
  void* outputs;    // T [B, J, D]
  void* couplings;  // T [B, I, J], optional

  // Backward only.
  Strided<3> grad_outputs;    // T [B, J, D]; absent means zero
  Strided<3> grad_couplings;  // T [B, I, J]; absent means zero
  // T [B, I, J, D]; the stride of D is grad_vote_step. That of J may be 0, which sums over J.
  Strided<3> grad_votes;
  void* grad_bias;    // Real [B, J, D], optional
  void* grad_logits;  // Real [B, I, J], optional
  void* grad_query;   // Real [B, J, D], optional, and only beside a query

  // Only the CPU takes other steps than 1.
  int64_t vote_step = 1, grad_vote_step = 1;
};

}  // namespace capsroute
