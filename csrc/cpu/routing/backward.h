// The backward pass, a sample at a time. With gs and gb the gradients of an iteration's sums and
// logits, and c and q its couplings and query, the votes' gradient is the sum over iterations of
// c gs + gb q. The sweeps go from the last iteration to the first and keep these factors, so
// that the final sweep writes each gradient once.
#pragma once

#include "couplings.h"
#include "rule.h"
#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

template <typename T>
class Backward {
 public:
  Backward(const Problem& p, Threads threads)
      : p_(p),
        steps_(p.r - earliest_iteration(p)),
        sweep_(p, threads),
        votes_(p, threads.count),
        rule_(p),
        grad_votes_(p, threads.count),
        couplings_(sweep_),
        routes_(sweep_, steps_ > 1 || p.over_inputs, 2 * steps_),
        spare_(sweep_, false),
        capsules_{2, p.r, p.J, sweep_.vectors},
        sums_{p.r, p.J, sweep_.vectors},
        grad_outputs_{p.J, sweep_.vectors},
        means_{p.over_inputs, p.J},
        size_(p.J * sweep_.vectors) {}

  void solve(int64_t sample) {
    sweep_.sample = sample;
    votes_.start(sample);
    recall_forward(sample);
    V* g = grad_outputs_.data();
    const Strided<3>& given = p_.grad_outputs;
    const T* upstream = given.data ? row_of<T>(given, sample, 0) : nullptr;
    read_capsules(p_, upstream, given.stride[1], given.stride[2], g);
    for (int step = 0; step < steps_; ++step) {
      rule_.differentiate(sums(step), g, grad_sums(step));
      const V* grad_query = sweep(step);
      if (step + 1 < steps_) rule_.take_query_gradient(iteration(step), grad_query, g);
    }
    if (p_.grad_bias) {
      add_steps(grad_sums(0), size_, g);
      write_capsules<Real>(p_, p_.grad_bias, sample, g);
    }
    sweep_.each_masked([&](int64_t i) {
      grad_votes_.clear(sample, i);
      if (p_.grad_logits) std::fill_n(row_of<Real>(grad_logits(), sample, i), p_.J, Real(0));
    });
  }

 private:
  using Real = RealOf<T>;
  using V = Vector<Real>;

  // Step 0 undoes the last iteration. Each step has the routes c, gb and the capsules gs, q.
  int iteration(int step) const { return p_.r - 1 - step; }
  V* couplings(const Inputs& inputs, int step) const { return routes_[inputs] + 2 * step * p_.J; }
  V* grad_sums(int step) const { return capsules_.data() + 2 * step * size_; }
  V* query(int step) const { return step + 1 < p_.r ? grad_sums(step) + size_ : nullptr; }
  V* sums(int step) const { return sums_.data() + step * size_; }
  Strided<3> grad_logits() const { return per_route(p_, p_.grad_logits); }

  void recall_forward(int64_t sample) {
    const Real* saved = static_cast<const Real*>(p_.sums) + sample * p_.r * p_.J * p_.D;
    for (int step = p_.r - 1; step >= 0; --step, saved += p_.J * p_.D) {
      read_capsules(p_, saved, p_.D, 1, sums(step));
      if (step > 0) rule_.apply(iteration(step), sums(step), query(step), query(step - 1));
    }
  }

  // Gives the gradient of the step's query, unless the step is the final one.
  const V* sweep(int step) {
    const int64_t J = p_.J;
    const bool final = step + 1 == steps_;
    const bool wants_gb = !final || p_.grad_logits;
    couplings_.start(votes_, query(step));
    const bool reads_votes = wants_gb || couplings_.reads_votes();
    // Over the inputs, the softmax's gradient needs a sum that only a whole sweep can give.
    const bool in_columns = p_.over_inputs && wants_gb;
    if (in_columns) {
      sweep_.reduce_columns(means_.data(), 0, Plus(), [&](const Inputs& inputs, V* partial) {
        const V* c = differentiate_sums(inputs, votes_.read(inputs), step, true);
        for (int64_t j = 0; j < J; ++j) partial[j] += c[j] * c[J + j];
      });
    }
    return sweep_.reduce(final ? 0 : size_, 0, Plus(), [&](const Inputs& inputs, V* partial) {
      const Tile<Real> tile = reads_votes ? votes_.read(inputs) : Tile<Real>{};
      if (!in_columns) differentiate_sums(inputs, tile, step, wants_gb);
      V *c = couplings(inputs, step), *gb = c + J;
      if (wants_gb) differentiate_softmax(c, gb);
      if (final) return write_gradients(inputs);
      tile.add_weighted(gb, partial);
    });
  }

  // Computes the couplings and, if wanted, their gradient, in the place of gb.
  V* differentiate_sums(const Inputs& inputs, const Tile<Real>& tile, int step, bool wanted) const {
    V *c = couplings(inputs, step), *grad_c = c + p_.J;
    couplings_.compute(inputs, tile, c);
    if (!wanted) return c;
    tile.dot(grad_sums(step), grad_c);
    if (step == 0 && p_.grad_couplings.data) {
      V* given = spare_[inputs];
      gather<T>(p_.grad_couplings, inputs, p_.J, given);
      // A loss such as c log c has an infinite gradient on a closed route, which must not spread.
      for (int64_t j = 0; j < p_.J; ++j) grad_c[j] += c[j] == 0 ? V{} : given[j];
    }
    return c;
  }

  // Turns the gradient of the couplings into that of the logits.
  void differentiate_softmax(const V* c, V* __restrict grad) const {
    const int64_t J = p_.J;
    if (const V* means = means_.data()) {
      for (int64_t j = 0; j < J; ++j) grad[j] = c[j] * (grad[j] - means[j]);
      return;
    }
    V mean{};
    for (int64_t j = 0; j < J; ++j) mean += c[j] * grad[j];
    for (int64_t j = 0; j < J; ++j) grad[j] = c[j] * (grad[j] - mean);
  }

  void write_gradients(const Inputs& inputs) const {
    // The first iteration has no query, and with detach only the last c gs reaches the votes.
    grad_votes_.assign(inputs, routes_[inputs], capsules_.data(), p_.detach ? 1 : 2 * p_.r - 1);
    if (p_.grad_logits) {
      add_steps(routes_[inputs] + p_.J, p_.J, spare_[inputs]);
      scatter<Real>(grad_logits(), inputs, p_.J, spare_[inputs]);
    }
  }

  // Sums one of the two arrays of `size` vectors that each step has.
  void add_steps(const V* first, int64_t size, V* __restrict total) const {
    for (int64_t k = 0; k < size; ++k) {
      total[k] = first[k];
      for (int step = 1; step < steps_; ++step) total[k] += first[2 * step * size + k];
    }
  }

  const Problem& p_;
  const int steps_;
  Sweep<Real> sweep_;
  StoredVotes<T> votes_;
  const Rule<Real> rule_;
  const StoredGradient<T> grad_votes_;
  Couplings<Real> couplings_;
  const RouteStore<Real> routes_, spare_;
  const Buffer<V> capsules_, sums_, grad_outputs_, means_;
  const int64_t size_;  // vectors in J capsules
};

}  // namespace capsroute::CAPSROUTE_SET
