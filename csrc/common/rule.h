// The rule between sweeps: how an iteration's sums s become the next iteration's query.
//
// The logits are linear in the outputs, so iteration t has b_t = prior_t + <k, V_t>, where
//
//   k       = unit(u) under the cosine agreement, and otherwise the vote u itself
//   prior_t = the given logits, if they accumulate or t = 0; otherwise 0 on the open routes.
//             A route whose given logit is -inf, or whose input is masked, stays closed
//   V_0     = scale query, or 0
//   V_(t+1) = (accumulate ? V_t : 0) + scale q(s_t), with q = squash or unit as the agreement says
//
// and the result is squash(s_(r-1)), or that sum itself.
//
// Backward goes from the last iteration to the first. With gs and gb the gradients of an
// iteration's sums and logits, the last gs comes from the result's gradient, and
//
//   H_t         = (the sum over i of gb_t k) + (accumulate ? H_(t+1) : 0), the gradient of V_t
//   gs_(t-1)    = q'(s_(t-1)) scale H_t
//   grad_query  = scale H_0
//   grad_logits = accumulate ? the sum over t of gb_t : gb_0
//
// A vote's gradient is the sum over t of c_t gs_t, and what comes through k. That is w, the sum
// over t of gb_t V_t, or under the cosine agreement (w - k <k, w>) / |u|. With `detach` the
// gradient is only the last c gs.
//
// cpu/routing/rule.h and cuda/routing/rule.cuh apply this to their own layouts, for both passes.
#pragma once

#include "problem.h"

namespace capsroute {

// Whether the rule is that of Sabour, Frosst and Hinton.
CAPSROUTE_INLINE bool has_plain_rule(const Problem& p) {
  return p.agreement == Agreement::kSquash && p.scale == 1 && p.accumulate && p.squash &&
         !p.query.data;
}

// The first iteration that backward must visit. With `detach`, all but the last matter only to the
// bias, the logits and the query.
CAPSROUTE_INLINE int earliest_iteration(const Problem& p) {
  return p.detach && !p.grad_bias && !p.grad_logits && !p.grad_query ? p.r - 1 : 0;
}

}  // namespace capsroute
