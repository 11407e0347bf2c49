// The weight's gradient, summed by several threads in a fixed order.
#pragma once

#include "cpu/routing/sweep.h"

namespace capsroute::CAPSROUTE_SET {

// Where the threads sum the weight's gradient: the first in the result, and any other that would
// meet it there in a copy of its own.
template <typename Real>
class WeightGradient {
 public:
  WeightGradient(const Factors& call, int threads)
      : result_(static_cast<Real*>(call.grad_weight)),
        size_((call.shared ? 1 : call.routing.I) * call.routing.J * call.routing.D * call.E),
        copies_(threads) {
    if (result_ && call.shared) std::fill_n(result_, size_, Real(0));
  }

  Real* of(int thread) {
    if (thread == 0) return result_;
    if (!copies_[thread]) {
      copies_[thread].reset(new Buffer<Real>{size_});
      std::fill_n(copies_[thread]->data(), size_, Real(0));
    }
    return copies_[thread]->data();
  }

  // Adds the copies to the result, in a fixed order.
  void finish(const Threads& threads) {
    copies_.erase(std::remove(copies_.begin(), copies_.end(), nullptr), copies_.end());
    const double cost = double(size_) * copies_.size() / kLanes<Real>;
    const int parts = std::clamp<double>(cost / kForkCost, 1, threads.count);
    threads.run(parts, [&](int part) {
      const Range range = share_of(size_, part, parts);
      for (const auto& copy : copies_) {
        for (int64_t k = range.begin; k < range.end; ++k) result_[k] += copy->data()[k];
      }
    });
  }

 private:
  Real* const result_;
  const int64_t size_;
  std::vector<std::unique_ptr<Buffer<Real>>> copies_;
};

}  // namespace capsroute::CAPSROUTE_SET
