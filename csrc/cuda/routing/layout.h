// Fills in a plan once its team and the size of its blocks are chosen.
#pragma once

#include "common/integers.h"
#include "plan.h"

namespace capsroute::cuda {

// The part of a plan that says how a row is cut into slices, which no choice affects.
Plan slice_rows(const Request& request);

// The rest, for blocks of at most `warps`, and at most `stages` unless that is 0. Nothing, if the
// device has too little shared memory.
std::optional<Plan> lay_out(const Request& request, const Limits& limits, Plan plan, Team team,
                            int blocks, int warps, int stages);

}  // namespace capsroute::cuda
