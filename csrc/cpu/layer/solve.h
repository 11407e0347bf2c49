// The capsule layer, in each of the forms that choice.h chooses among.
#pragma once

#include "cpu/routing/batch.h"
#include "cpu/routing/samples/stored.h"
#include "products.h"
#include "projection.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
Burden burden_of(const Factors& call) {
  // Past this, backward's working memory is held once, and not by each thread.
  constexpr double kBytesForAThread = 16 << 20;
  const Problem& p = call.routing;
  const double routes = 2.0 * p.r * p.I * p.J * sizeof(Vector<Real>);
  const double weight = double(call.shared ? 1 : p.I) * p.J * p.D * call.E * sizeof(Real);
  const double bytes = routes + (call.grad_weight ? weight : 0);
  return {1 + call.E / 4.0, p.pass == Pass::kBackward && bytes > kBytesForAThread};
}

// Only threads that take whole samples divide the products with W.
inline Burden burden_of_projecting(const Factors& call) {
  const double products = double(call.routing.D) / call.routing.I;
  return {1, false, products};
}

template <typename Real>
void solve_with_votes(const Factors& call, const Threads& threads) {
  WeightGradient<Real> grad_weight(call, threads.count);
  std::vector<Products<Real>> sources;
  for (int part = 0; part < threads.count; ++part) sources.emplace_back(call, grad_weight, part);
  const auto form_of = [&](int part) { return SourcedForm<Real>{call.routing, sources[part]}; };
  solve_pass(call.routing, threads, form_of, burden_of<Real>(call));
  grad_weight.finish(threads);
}

// The routing of x itself, as votes that all outputs share.
inline Problem routing_of_x(const Factors& call) {
  Problem p = call.routing;
  p.D = call.E;
  p.votes = {const_cast<void*>(call.x), {p.I * call.E, call.E, 0}};
  p.grad_votes = {call.grad_x, {p.I * call.E, call.E, 0}};
  return p;
}

template <typename Real>
void solve_projecting_samples(const Factors& call, const Threads& threads) {
  std::vector<std::unique_ptr<Projection<Real>>> projections(threads.count);
  const auto form_of = [&](int part) -> Projection<Real>& {
    if (!projections[part]) projections[part] = std::make_unique<Projection<Real>>(call);
    return *projections[part];
  };
  solve_pass(routing_of_x(call), threads, form_of, burden_of_projecting(call));
  if (!call.grad_weight) return;
  for (int part = 1; part < threads.count && projections[part]; ++part) {
    projections[0]->take_gradient_of(*projections[part]);
  }
  projections[0]->write_gradient(static_cast<Real*>(call.grad_weight));
}

template <typename Real>
void solve_projecting_groups(const Factors& call, const Threads& threads) {
  const Problem p = routing_of_x(call);
  const StoredSource<Real> x(p);
  WeightGradient<Real> grad_weight(call, threads.count);
  const auto form_of = [&](int part) {
    return GroupProjection<Real>(call, x, call.grad_weight ? grad_weight.of(part) : nullptr);
  };
  solve_pass(p, threads, form_of, burden_of_projecting(call));
  grad_weight.finish(threads);
}

inline void solve_layer(const Factors& call, const Threads& threads) {
  with_real(call.routing.dtype, [&](auto real) {
    using Real = decltype(real);
    switch (choose_layer_form(call, CAPSROUTE_VECTOR_BYTES).form) {
      case LayerForm::kVotes:
        return solve_with_votes<Real>(call, threads);
      case LayerForm::kProjectedSamples:
        return solve_projecting_samples<Real>(call, threads);
      case LayerForm::kProjectedGroups:
        return solve_projecting_groups<Real>(call, threads);
    }
  });
}

}  // namespace capsroute::CAPSROUTE_SET
