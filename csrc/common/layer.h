// One call of the capsule layer as the kernels see it: routing, and what its votes are made from.
#pragma once

#include "problem.h"

namespace capsroute {

// Every array is contiguous and has the routing's dtype, which is float32 or float64.
struct Factors {
  Problem routing;
  int64_t E;
  bool shared;         // whether one matrix serves every input
  const void* x;       // [B, I, E]
  const void* weight;  // [I or 1, J, D, E]
  void* grad_x;        // optional
  void* grad_weight;   // optional
};

}  // namespace capsroute
