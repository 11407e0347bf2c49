// The backward pass, a sample at a time. With gs and gb the gradients of an iteration's sums and
// logits, and c and q its couplings and query, the votes' gradient is the sum over iterations of
// c gs + gb q. The sweeps go from the last iteration to the first and keep these factors, so
// that the final sweep writes each gradient once.
#pragma once

#include "couplings.h"
#include "rule.h"
#include "space.h"
#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

template <typename T, typename Space = VoteSpace>
class Backward {
 public:
  Backward(const Problem& p, Threads threads, Space& space)
      : p_(p),
        space_(space),
        steps_(p.r - earliest_iteration(p)),
        sweep_(p, threads, 1 + Space::kProjects),
        size_(p.J * sweep_.vectors),
        output_size_(p.J * ceil_div(space.outputs.D, kLanes<Real>)),
        votes_(p, threads.count),
        rule_(space.outputs),
        grad_votes_(p, threads.count),
        keys_(sweep_),
        couplings_(sweep_, keys_),
        routes_(sweep_, steps_ > 1 || p.over_inputs, 2 * steps_),
        spare_(sweep_, false),
        capsules_{2, p.r, output_size_},
        projected_{Space::kProjects, 2, p.r, size_},
        partners_{Space::kProjects, 2, p.r, size_},
        sums_{p.r, output_size_},
        grad_outputs_{output_size_},
        means_{p.over_inputs, p.J} {}

  void solve(int64_t sample) {
    sweep_.sample = sample;
    votes_.start(sample);
    recall_forward(sample);
    V* g = grad_outputs_.data();
    const Strided<3>& given = p_.grad_outputs;
    const T* upstream = given.data ? row_of<T>(given, sample, 0) : nullptr;
    read_capsules(space_.outputs, upstream, given.stride[1], given.stride[2], g);
    for (int step = 0; step < steps_; ++step) {
      rule_.differentiate(iteration(step), sums(step), g, grad_sums(step));
      const V* grad_query =
          Space::kProjects ? sweep_projected(step) : sweep(step, passes_back(step));
      if (passes_back(step)) rule_.take_query_gradient(iteration(step), grad_query, g);
    }
    if (p_.grad_query) write_capsules<Real>(space_.outputs, p_.grad_query, sample, g);
    if constexpr (Space::kProjects)
      space_.add_gradient(capsules_.data(), partners_.data(), terms());
    if (p_.grad_bias) {
      add_steps(grad_sums(0), output_size_, g);
      write_capsules<Real>(space_.outputs, p_.grad_bias, sample, g);
    }
    sweep_.each_masked([&](int64_t i) {
      if (p_.grad_votes.data) grad_votes_.clear(sample, i);
      if (p_.grad_logits) std::fill_n(row_of<Real>(grad_logits(), sample, i), p_.J, Real(0));
    });
  }

 private:
  using Real = RealOf<T>;
  using V = Vector<Real>;

  // Step 0 undoes the last iteration. Each step has the routes c, gb and the capsules gs, q.
  int iteration(int step) const { return p_.r - 1 - step; }
  V* couplings(const Inputs& inputs, int step) const { return routes_[inputs] + 2 * step * p_.J; }
  V* grad_sums(int step) const { return capsules_.data() + 2 * step * output_size_; }
  V* query(int step) const {
    return step + 1 < p_.r || p_.query.data ? grad_sums(step) + output_size_ : nullptr;
  }
  V* sums(int step) const { return sums_.data() + step * output_size_; }
  // The step's gs and then its q, in the sweeps' space.
  V* swept(int step) const {
    return Space::kProjects ? projected_.data() + 2 * step * size_ : grad_sums(step);
  }
  // The first iteration may have no query, and with detach only the last c gs reaches the votes.
  int terms() const { return p_.detach ? 1 : 2 * p_.r - !p_.query.data; }
  bool has_query_term(int step) const { return 2 * step + 1 < terms(); }
  // Whether the gradient of the step's query goes on, to an earlier iteration or to the caller.
  bool passes_back(int step) const { return step + 1 < steps_ || p_.grad_query; }
  Strided<3> grad_logits() const { return per_route(p_, p_.grad_logits); }

  void recall_forward(int64_t sample) {
    const int64_t D = space_.outputs.D;
    const Real* saved = static_cast<const Real*>(p_.sums) + sample * p_.r * p_.J * D;
    rule_.start(sample, query(p_.r - 1));
    for (int step = p_.r - 1; step >= 0; --step, saved += p_.J * D) {
      read_capsules(space_.outputs, saved, D, 1, sums(step));
      if (step > 0) rule_.apply(iteration(step), sums(step), query(step), query(step - 1));
    }
  }

  // `sweep` on the input capsules. The weight's gradient pairs gs with the sum of c x, and q with
  // its own gradient.
  const V* sweep_projected(int step) {
    if constexpr (Space::kProjects) {
      space_.to_inputs(grad_sums(step), swept(step));
      if (query(step)) space_.to_inputs(query(step), swept(step) + size_);
      const bool mixes = space_.wants_gradient() && 2 * step < terms();
      const bool pairs = space_.wants_gradient() && has_query_term(step);
      const V* found = sweep(step, pairs || passes_back(step), mixes);
      V* const partners = partners_.data() + 2 * step * size_;
      if (mixes) std::copy_n(found + size_, size_, partners);
      if (pairs) std::copy_n(found, size_, partners + size_);
      // The step's sums are not needed again.
      if (passes_back(step)) return space_.to_outputs(found, sums(step));
    }
    return nullptr;
  }

  // Gives the gradient of the step's query, if it `wants_gq`. If it `mixes`, the sum of c u follows
  // that.
  const V* sweep(int step, bool wants_gq, bool mixes = false) {
    const int64_t J = p_.J;
    const bool final = step + 1 == steps_;
    const bool reaches_keys = has_query_term(step);
    const bool wants_gb = wants_gq || reaches_keys || p_.grad_logits;
    couplings_.start(iteration(step), votes_, query(step) ? swept(step) + size_ : nullptr);
    const bool reads_votes =
        wants_gb || mixes || couplings_.reads_votes() || keys_.has_own_term(terms());
    // Over the inputs, the softmax's gradient needs a sum that only a whole sweep can give.
    const bool in_columns = p_.over_inputs && wants_gb;
    if (in_columns) {
      sweep_.reduce_columns(means_.data(), 0, Plus(), [&](const Inputs& inputs, V* partial) {
        const V* c = differentiate_sums(inputs, votes_.read(inputs), step, true);
        for (int64_t j = 0; j < J; ++j) partial[j] += c[j] * c[J + j];
      });
    }
    const int64_t size = (mixes ? 2 : wants_gq) * size_;
    return sweep_.reduce(size, 0, Plus(), [&](const Inputs& inputs, V* partial) {
      const Tile<Real> tile = reads_votes ? votes_.read(inputs) : Tile<Real>{};
      if (!in_columns) differentiate_sums(inputs, tile, step, wants_gb);
      V *c = couplings(inputs, step), *gb = c + J;
      if (wants_gb) differentiate_softmax(c, gb);
      if (reaches_keys) keys_.take_gradient(inputs, gb);
      if (mixes) tile.add_weighted(c, partial + size_);
      if (wants_gq) keys_.add_weighted(inputs, tile, gb, partial);
      // This comes last, since the gradient may take the place of the votes.
      if (final) write_gradients(inputs, tile);
    });
  }

  // Computes the couplings and, if wanted, their gradient, in the place of gb.
  V* differentiate_sums(const Inputs& inputs, const Tile<Real>& tile, int step, bool wanted) const {
    V *c = couplings(inputs, step), *grad_c = c + p_.J;
    couplings_.compute(inputs, tile, c);
    if (!wanted) return c;
    tile.dot(swept(step), grad_c);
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

  void write_gradients(const Inputs& inputs, const Tile<Real>& tile) const {
    if (p_.grad_logits) {
      V* gb = couplings(inputs, steps_ - 1) + p_.J;
      if (p_.accumulate) add_steps(routes_[inputs] + p_.J, p_.J, gb = spare_[inputs]);
      scatter<Real>(grad_logits(), inputs, p_.J, gb);
    }
    if (!p_.grad_votes.data) return;
    V* const routes = routes_[inputs];
    if (!keys_.has_own_term(terms())) return grad_votes_.assign(inputs, routes, swept(0), terms());
    const OwnTerm<Real> own = keys_.to_votes(inputs, tile, routes, terms());
    grad_votes_.assign(inputs, routes, swept(0), terms(), &own);
  }

  // Sums one of the two arrays of `size` vectors that each step has.
  void add_steps(const V* first, int64_t size, V* __restrict total) const {
    for (int64_t k = 0; k < size; ++k) {
      total[k] = first[k];
      for (int step = 1; step < steps_; ++step) total[k] += first[2 * step * size + k];
    }
  }

  const Problem& p_;
  Space& space_;
  const int steps_;
  Sweep<Real> sweep_;
  const int64_t size_, output_size_;  // vectors in J capsules of the sweeps, and of the outputs
  StoredVotes<T> votes_;
  const Rule<Real> rule_;
  const StoredGradient<T> grad_votes_;
  const Keys<Real> keys_;
  Couplings<Real> couplings_;
  const RouteStore<Real> routes_, spare_;
  const Buffer<V> capsules_, projected_, partners_, sums_, grad_outputs_, means_;
};

}  // namespace capsroute::CAPSROUTE_SET
