// How a batch is shared among threads.
#pragma once

#include "backward.h"
#include "forward.h"

namespace capsroute::CAPSROUTE_SET {

// A thread normally takes whole samples, which needs no barrier and keeps a sample in one core's
// cache. Threads divide the inputs of one sample in two cases: when it is far too large for that
// cache, and when fewer samples are left than there are threads, if dividing is faster.
// space_of(k) is the Space for the k-th thread alone.
template <typename Kernel, typename Real, typename SpaceOf>
void solve_batch(const Problem& p, const Threads& threads, const SpaceOf& space_of) {
  const double sample_cost = double(p.I) * p.J * ceil_div(p.D, kLanes<Real>);
  const int workers = std::clamp<double>(p.B * sample_cost / kForkCost, 1, threads.count);
  const int sharers = std::min<int64_t>(workers, ceil_div(p.I, kBlock));
  const int64_t left_over = p.B % workers;
  int64_t whole = p.B;
  if (left_over * (sample_cost / sharers + kForkCost) < sample_cost) whole -= left_over;
  // With fewer than 8 blocks each, the threads' shares could be too uneven.
  if (sample_cost / workers > 20 * kForkCost && p.I / kBlock >= 8 * workers) whole = 0;
  if (whole > 0) {
    const int parts = std::min<int64_t>(workers, whole);
    threads.run(parts, [&](int part) {
      Kernel kernel(p, Threads{}, space_of(part));
      const Range range = share_of(whole, part, parts);
      for (int64_t sample = range.begin; sample < range.end; ++sample) kernel.solve(sample);
    });
  }
  if (whole < p.B) {
    Kernel kernel(p, Threads{sharers, threads.launch}, space_of(0));
    for (int64_t sample = whole; sample < p.B; ++sample) kernel.solve(sample);
  }
}

template <typename T, typename SpaceOf>
void solve_pass(const Problem& p, const Threads& threads, const SpaceOf& space_of) {
  using Space = std::decay_t<decltype(space_of(0))>;
  if (p.pass == Pass::kForward)
    return solve_batch<Forward<T, Space>, RealOf<T>>(p, threads, space_of);
  solve_batch<Backward<T, Space>, RealOf<T>>(p, threads, space_of);
}

void solve(const Problem& p, const Threads& threads) {
  VoteSpace space{p};
  with_type(p.dtype, [&](auto type) {
    solve_pass<decltype(type)>(p, threads, [&](int) -> VoteSpace& { return space; });
  });
}

}  // namespace capsroute::CAPSROUTE_SET
