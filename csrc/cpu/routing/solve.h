// Routing of stored votes, in each form of the kernel. choice.h says which form a call takes.
#pragma once

#include "batch.h"
#include "inputs/votes.h"
#include "samples/stored.h"

namespace capsroute::CAPSROUTE_SET {

void route_inputs_in_lanes(const Problem& p, const Threads& threads) {
  with_type(p.dtype, [&](auto type) {
    solve_pass(p, threads, [&](int) { return StoredForm<decltype(type)>{p}; });
  });
}

template <typename Real>
void route_source(const Source<Real>& source, const Problem& p, const Threads& threads) {
  solve_pass(p, threads, [&](int) { return SourcedForm<Real>{p, source}; });
}

void route_samples_in_lanes(const Problem& p, const Threads& threads) {
  with_real(p.dtype, [&](auto real) { route_source(StoredSource<decltype(real)>(p), p, threads); });
}

}  // namespace capsroute::CAPSROUTE_SET
