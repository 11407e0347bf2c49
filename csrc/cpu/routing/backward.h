// The backward pass, a sample at a time. With gs and gb the gradients of an iteration's sums and
// logits, and c and q its couplings and query, the votes' gradient is the sum over iterations of
// c gs + gb q. The sweeps go from the last iteration to the first and keep these factors, so
// that the final sweep writes each gradient once.
#pragma once

#include "couplings.h"
#include "rule.h"

namespace capsroute::CAPSROUTE_SET {

// batch.h says what a Form is.
template <typename Form>
class Backward {
 public:
  Backward(const Problem& p, Threads threads, Form& form)
      : p_(p),
        form_(form),
        steps_(p.r - earliest_iteration(p)),
        sweep_(p, threads, 1 + Form::kProjects),
        size_(p.J * sweep_.vectors),
        output_size_(p.J * Lanes::vectors(form.outputs)),
        votes_(form.votes(p, threads.count)),
        rule_(form.outputs),
        grad_votes_(form.gradient(p, threads.count)),
        keys_(sweep_),
        couplings_(sweep_, keys_),
        routes_(sweep_, steps_ > 1 || p.over_inputs, 2 * steps_),
        spare_(sweep_, false),
        capsules_{2, p.r, output_size_},
        projected_{Form::kProjects, 2, p.r, size_},
        partners_{Form::kProjects, 2, p.r, size_},
        sums_{p.r, output_size_},
        grad_outputs_{output_size_},
        means_{p.over_inputs, p.J} {}

  void solve(int64_t sample) {
    sweep_.sample = sample;
    votes_.start(sample);
    recall_forward(sample);
    V* g = grad_outputs_.data();
    Lanes::read_capsules(form_.outputs, {p_.grad_outputs, p_.dtype}, sample, g);
    for (int step = 0; step < steps_; ++step) {
      rule_.differentiate(iteration(step), sums(step), g, grad_sums(step));
      const V* grad_query =
          Form::kProjects ? sweep_projected(step) : sweep(step, passes_back(step));
      if (passes_back(step)) rule_.take_query_gradient(iteration(step), grad_query, g);
    }
    if (p_.grad_query) write_capsules(p_.grad_query, sample, g);
    if constexpr (Form::kProjects) form_.add_gradient(capsules_.data(), partners_.data(), terms());
    if (p_.grad_bias) {
      add_steps(grad_sums(0), output_size_, g);
      write_capsules(p_.grad_bias, sample, g);
    }
    if constexpr (Lanes::kSamples == 1) {
      sweep_.each_masked([&](int64_t i) {
        if (grad_votes_.is_wanted()) grad_votes_.clear(sample, i);
        if (p_.grad_logits) clear_row(grad_logits(), sample, i, p_.J);
      });
    }
  }

 private:
  using Lanes = typename Form::Lanes;
  using Real = typename Lanes::Real;
  using V = Vector<Real>;
  using Inputs = typename Lanes::Inputs;
  using Tile = typename Lanes::Tile;

  // Step 0 undoes the last iteration. Each step has the routes c, gb and the capsules gs, q.
  int iteration(int step) const { return p_.r - 1 - step; }
  V* couplings(const Inputs& inputs, int step) const {
    return routes_[inputs] + 2 * step * sweep_.routes;
  }
  V* grad_sums(int step) const { return capsules_.data() + 2 * step * output_size_; }
  V* query(int step) const {
    return step + 1 < p_.r || p_.query.data ? grad_sums(step) + output_size_ : nullptr;
  }
  V* sums(int step) const { return sums_.data() + step * output_size_; }
  // The step's gs and then its q, in the sweeps' space.
  V* swept(int step) const {
    return Form::kProjects ? projected_.data() + 2 * step * size_ : grad_sums(step);
  }
  // The first iteration may have no query, and with detach only the last c gs reaches the votes.
  int terms() const { return p_.detach ? 1 : 2 * p_.r - !p_.query.data; }
  bool has_query_term(int step) const { return 2 * step + 1 < terms(); }
  // Whether the gradient of the step's query goes on, to an earlier iteration or to the caller.
  bool passes_back(int step) const { return step + 1 < steps_ || p_.grad_query; }
  Array grad_logits() const { return per_route(p_, p_.grad_logits, kDtypeOf<Real>); }

  void write_capsules(void* array, int64_t sample, const V* from) const {
    const Problem& outputs = form_.outputs;
    Lanes::write_capsules(outputs, per_output(outputs, array, kDtypeOf<Real>), sample, from);
  }

  void recall_forward(int64_t sample) {
    const Problem& outputs = form_.outputs;
    rule_.start(sample, query(p_.r - 1));
    for (int step = p_.r - 1; step >= 0; --step) {
      Lanes::read_capsules(outputs, saved_sums<Real>(outputs, iteration(step)), sample, sums(step));
      if (step > 0) rule_.apply(iteration(step), sums(step), query(step), query(step - 1));
    }
  }

  // `sweep` on the input capsules. The weight's gradient pairs gs with the sum of c x, and q with
  // its own gradient.
  const V* sweep_projected(int step) {
    if constexpr (Form::kProjects) {
      form_.to_inputs(grad_sums(step), swept(step));
      if (query(step)) form_.to_inputs(query(step), swept(step) + size_);
      const bool mixes = form_.wants_gradient() && 2 * step < terms();
      const bool pairs = form_.wants_gradient() && has_query_term(step);
      const V* found = sweep(step, pairs || passes_back(step), mixes);
      V* const partners = partners_.data() + 2 * step * size_;
      if (mixes) std::copy_n(found + size_, size_, partners);
      if (pairs) std::copy_n(found, size_, partners + size_);
      // The step's sums are not needed again.
      if (passes_back(step)) return form_.to_outputs(found, sums(step));
    }
    return nullptr;
  }

  // Gives the gradient of the step's query, if it `wants_gq`. If it `mixes`, the sum of c u follows
  // that.
  const V* sweep(int step, bool wants_gq, bool mixes = false) {
    const int64_t routes = sweep_.routes;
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
        each_route<Lanes>(
            p_.J, [&](int, int64_t j, int64_t at) { partial[j] += c[at] * c[routes + at]; });
      });
    }
    const int64_t size = (mixes ? 2 : wants_gq) * size_;
    const int64_t distinct = couplings_.distinct_sums(votes_.are_shared());
    V* const found = sweep_.reduce(size, 0, Plus(), [&](const Inputs& inputs, V* partial) {
      const Tile tile = reads_votes ? votes_.read(inputs) : Tile{};
      if (!in_columns) differentiate_sums(inputs, tile, step, wants_gb);
      V *c = couplings(inputs, step), *gb = c + routes;
      if (wants_gb) differentiate_softmax(c, gb);
      if (reaches_keys) keys_.take_gradient(inputs, gb);
      if (mixes) tile.add_weighted(c, partial + size_, distinct);
      if (wants_gq) keys_.add_weighted(inputs, tile, gb, partial);
      // This comes last, since the gradient may take the place of the votes.
      if (final) write_gradients(inputs, tile);
    });
    if (mixes) sweep_.repeat(found + size_, distinct);
    return found;
  }

  // Computes the couplings and, if wanted, their gradient, in the place of gb.
  V* differentiate_sums(const Inputs& inputs, const Tile& tile, int step, bool wanted) const {
    V *c = couplings(inputs, step), *grad_c = c + sweep_.routes;
    couplings_.compute(inputs, tile, c);
    if (!wanted) return c;
    tile.dot(swept(step), grad_c);
    if (step == 0 && p_.grad_couplings.data) {
      V* given = spare_[inputs];
      Lanes::gather(p_, {p_.grad_couplings, p_.dtype}, inputs, given);
      // A loss such as c log c has an infinite gradient on a closed route, which must not spread.
      for (int64_t k = 0; k < sweep_.routes; ++k) grad_c[k] += c[k] == 0 ? V{} : given[k];
    }
    return c;
  }

  // Turns the gradient of the couplings into that of the logits.
  void differentiate_softmax(const V* c, V* __restrict grad) const {
    const int64_t J = p_.J;
    if (const V* means = means_.data()) {
      each_route<Lanes>(
          J, [&](int, int64_t j, int64_t at) { grad[at] = c[at] * (grad[at] - means[j]); });
      return;
    }
    V mean[Lanes::kDepth] = {};
    each_route<Lanes>(J, [&](int n, int64_t, int64_t at) { mean[n] += c[at] * grad[at]; });
    each_route<Lanes>(J,
                      [&](int n, int64_t, int64_t at) { grad[at] = c[at] * (grad[at] - mean[n]); });
  }

  void write_gradients(const Inputs& inputs, const Tile& tile) const {
    if (p_.grad_logits) {
      V* gb = couplings(inputs, steps_ - 1) + sweep_.routes;
      if (p_.accumulate)
        add_steps(routes_[inputs] + sweep_.routes, sweep_.routes, gb = spare_[inputs]);
      Lanes::scatter(p_, grad_logits(), inputs, gb);
    }
    if (!grad_votes_.is_wanted()) return;
    V* const routes = routes_[inputs];
    if (!keys_.has_own_term(terms())) return grad_votes_.assign(inputs, routes, swept(0), terms());
    const OwnTerm<Lanes> own = keys_.to_votes(inputs, tile, routes, terms());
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
  Form& form_;
  const int steps_;
  Sweep<Lanes> sweep_;
  const int64_t size_, output_size_;  // vectors in J capsules of the sweeps, and of the outputs
  decltype(form_.votes(p_, 1)) votes_;
  const Rule<Lanes> rule_;
  const decltype(form_.gradient(p_, 1)) grad_votes_;
  const Keys<Lanes> keys_;
  Couplings<Lanes> couplings_;
  const RouteStore<Lanes> routes_, spare_;
  const Buffer<V> capsules_, projected_, partners_, sums_, grad_outputs_, means_;
};

}  // namespace capsroute::CAPSROUTE_SET
