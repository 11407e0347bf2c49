// The layer, a microbatch (a few samples) at a time: form the microbatch's votes, route them, and
// in backward multiply out their gradient, which routing has written over them.
#pragma once

#include "cpu/routing/sweep.h"
#include "products.h"
#include "projection.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Microbatches {
 public:
  Microbatches(const Layer& layer, const Threads& threads)
      : layer_(layer), p_(layer.routing), threads_(threads) {
    const double cost =
        double(layer.microbatch) * p_.I * ceil_div(p_.J * p_.D * layer.E, 8 * kLanes<Real>);
    const int workers = std::clamp<double>(cost / kForkCost, 1, threads.count);
    products_.reserve(workers);
    for (int k = 0; k < workers; ++k) products_.emplace_back(layer);
  }

  void solve(Solve* route) {
    Range routed{0, 0};
    for (int64_t first = 0; first < p_.B; first += layer_.microbatch) {
      const Range microbatch{first, std::min(first + layer_.microbatch, p_.B)};
      multiply(routed, microbatch);
      route(part(microbatch), threads_);
      if (layer_.grad_x || layer_.grad_weight) routed = microbatch;
    }
    if (routed.end > 0) multiply(routed, {0, 0});
    for (size_t k = 0; layer_.shared && layer_.grad_weight && k < products_.size(); ++k) {
      products_[k].flush_gradient(k == 0);
    }
  }

 private:
  // The routing of a microbatch alone.
  Problem part(Range microbatch) const {
    Problem p = p_;
    p.B = microbatch.end - microbatch.begin;
    const auto skip = [&](void*& data, int64_t stride, int64_t bytes = sizeof(Real)) {
      if (data) data = static_cast<char*>(data) + microbatch.begin * stride * bytes;
    };
    for (Strided<3>* array : {&p.logits, &p.query, &p.grad_outputs, &p.grad_couplings}) {
      skip(array->data, array->stride[0]);
    }
    skip(p.mask.data, p.mask.stride[0], 1);
    skip(p.sums, p.r * p.J * p.D);
    skip(p.outputs, p.J * p.D), skip(p.grad_bias, p.J * p.D), skip(p.grad_query, p.J * p.D);
    skip(p.couplings, p.I * p.J), skip(p.grad_logits, p.I * p.J);
    // A tile's gradient is written after the last reading of its votes.
    if (p.pass == Pass::kBackward) p.grad_votes = p.votes;
    return p;
  }

  // Multiplies out the gradient of the microbatch `routed`, and forms the votes of `next` in its
  // place while both the place and the matrix are in the cache. Either microbatch may be empty.
  // Threads divide the inputs, so each matrix's gradient is summed in order, and by one thread.
  void multiply(Range routed, Range next) {
    const int workers = products_.size();
    threads_.run(workers, [&](int worker) {
      Products<Real>& products = products_[worker];
      if (layer_.shared) {
        // Whole samples if there is one for each thread, as in routing, so that the votes stay with
        // a core.
        const bool by_sample = layer_.microbatch >= workers;
        const Range places =
            share_of(layer_.microbatch, by_sample * worker, by_sample ? workers : 1);
        const Range inputs = share_of(p_.I, !by_sample * worker, by_sample ? 1 : workers);
        products.pack(0);
        return multiply(products, routed, next, places, inputs);
      }
      const Range inputs = share_of(p_.I, worker, workers);
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        products.pack(i);
        multiply(products, routed, next, {0, layer_.microbatch}, {i, i + 1});
        if (layer_.grad_weight && routed.end > 0) products.flush_gradient(routed.begin == 0);
      }
    });
  }

  void multiply(Products<Real>& products, Range routed, Range next, Range places, Range inputs) {
    Real* grad_x = static_cast<Real*>(layer_.grad_x);
    bundle_up(routed, places, inputs, grad_x,
              [&](auto& bundle) { products.differentiate(bundle); });
    bundle_up(next, places, inputs, nullptr, [&](auto& bundle) { products.form_votes(bundle); });
  }

  // Visits the unmasked `inputs` of the samples at these `places` of the microbatch. The masked
  // ones become 0 in `cleared`, an optional array like x.
  template <typename Visit>
  void bundle_up(Range microbatch, Range places, Range inputs, Real* cleared,
                 const Visit& visit) const {
    const uint8_t* mask = static_cast<const uint8_t*>(p_.mask.data);
    const int64_t end = std::min(places.end, microbatch.end - microbatch.begin);
    Bundle<Real> bundle;
    for (int64_t place = places.begin; place < end; ++place) {
      const int64_t sample = microbatch.begin + place;
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        const int64_t offset = (sample * p_.I + i) * layer_.E;
        if (mask && !mask[sample * p_.mask.stride[0] + i * p_.mask.stride[1]]) {
          if (cleared) std::fill_n(cleared + offset, layer_.E, Real(0));
          continue;
        }
        bundle.offset[bundle.count] = offset;
        bundle.votes[bundle.count] = row_of<Real>(p_.votes, place, i);
        if (++bundle.count == bundle.kMost) visit(bundle), bundle.count = 0;
      }
    }
    if (bundle.count > 0) visit(bundle);
  }

  const Layer& layer_;
  const Problem& p_;
  const Threads threads_;
  std::vector<Products<Real>> products_;  // one for each worker
};

template <typename Real>
void solve_layer_as(const Layer& layer, Solve* route, const Threads& threads) {
  if (is_faster_without_votes<Real>(layer)) return solve_without_votes<Real>(layer, threads);
  Microbatches<Real>(layer, threads).solve(route);
}

void solve_layer(const Layer& layer, Solve* route, const Threads& threads) {
  const bool wide = layer.routing.dtype == Dtype::kFloat64;
  (wide ? solve_layer_as<double> : solve_layer_as<float>)(layer, route, threads);
}

}  // namespace capsroute::CAPSROUTE_SET
