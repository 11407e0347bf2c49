// The rule between sweeps: how an iteration's sums s become the next iteration's query.
//
// The logits are linear in the outputs, so iteration t has b_t = logits + <u, V_t>, where
//
//   V_0 = 0     V_(t+1) = V_t + squash(s_t)     and the result is squash(s_(r-1)).
//
// Backward goes from the last iteration to the first, with gs_t = squash'(s_t) G_t. The last G is
// the result's gradient. Each earlier one is the sum of the gradients of all later queries.
//
// cpu/routing/rule.h and cuda/routing/rule.cuh apply this to their own layouts, for both passes.
#pragma once

#include "problem.h"

namespace capsroute {

// The first iteration that backward must visit. With `detach`, all but the last matter only to the
// bias and the logits.
CAPSROUTE_INLINE int earliest_iteration(const Problem& p) {
  return p.detach && !p.grad_bias && !p.grad_logits ? p.r - 1 : 0;
}

}  // namespace capsroute
