// How a batch is shared among threads. Where a lane is a sample, "a sample" here is a group.
#pragma once

#include "backward.h"
#include "forward.h"

namespace capsroute::CAPSROUTE_SET {

// What a call does beside routing its votes.
struct Burden {
  double cost = 1;         // of a vector of votes, where routing it alone is 1
  bool one_copy = false;   // whether working memory is too large for each thread to have its own
  double serial_cost = 0;  // more for each vector, which threads that share a sample do not divide
};

// A thread normally takes whole samples, which needs no barrier and keeps a sample in one core's
// cache. Threads divide the inputs of one sample in two cases: when it is far too large for that
// cache, and when fewer samples are left than there are threads, if dividing is faster.
// form_of(k) is the Form for the k-th thread alone.
template <typename Kernel, typename Lanes, typename FormOf>
void solve_batch(const Problem& p, const Threads& threads, const FormOf& form_of, Burden burden) {
  const int64_t samples = ceil_div(p.B, Lanes::kSamples), block = Lanes::block(p);
  const double sample_cost = burden.cost * p.I * p.J * Lanes::vectors(p);
  const double serial_cost = sample_cost / burden.cost * burden.serial_cost;
  const double whole_cost = sample_cost + serial_cost;
  const int workers = std::clamp<double>(samples * whole_cost / kForkCost, 1, threads.count);
  const int sharers = std::min<int64_t>(workers, ceil_div(p.I, block));
  const int64_t left_over = samples % workers;
  int64_t whole = samples;
  if (left_over * (sample_cost / sharers + serial_cost + kForkCost) < whole_cost)
    whole -= left_over;
  // With fewer than 8 blocks each, the threads' shares could be too uneven.
  if (sample_cost / workers > 20 * kForkCost + 8 * serial_cost && p.I / block >= 8 * workers)
    whole = 0;
  if (burden.one_copy) whole = 0;
  const auto solve = [&](int part, Threads sharing, Range range) __attribute__((noinline)) {
    auto&& form = form_of(part);
    Kernel kernel(p, sharing, form);
    for (int64_t k = range.begin; k < range.end; ++k) kernel.solve(k * Lanes::kSamples);
  };
  if (whole > 0) {
    const int parts = std::min<int64_t>(workers, whole);
    threads.run(parts, [&](int part) { solve(part, Threads{}, share_of(whole, part, parts)); });
  }
  if (whole < samples) solve(0, Threads{sharers, threads.launch}, {whole, samples});
}

// A Form says what a lane is, in `Lanes`, and makes the `votes` that the sweeps read and the
// `gradient` that they write. If it `kProjects`, the sweeps work in another space than that of the
// output capsules, whose D is in `outputs`; layer/projection.h is such a Form.
template <typename FormOf>
void solve_pass(const Problem& p, const Threads& threads, const FormOf& form_of,
                Burden burden = {}) {
  using Form = std::decay_t<decltype(form_of(0))>;
  using Lanes = typename Form::Lanes;
  if (p.pass == Pass::kForward)
    return solve_batch<Forward<Form>, Lanes>(p, threads, form_of, burden);
  solve_batch<Backward<Form>, Lanes>(p, threads, form_of, burden);
}

}  // namespace capsroute::CAPSROUTE_SET
