// Which form of the layer's kernels takes a call. The threads play no part.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

// Votes, with a lane for each sample; or for a shared weight no votes, a sample or a group at a
// time.
enum class LayerForm { kVotes, kProjectedSamples, kProjectedGroups };

struct LayerChoice {
  LayerForm form;
  double cost;
};

// The cheapest form for vectors of `vector_bytes`. The weights of the terms are fitted to some 270
// shapes under AVX2 and AVX-512, and only have to rank the forms and those two widths.
inline LayerChoice choose_layer_form(const Factors& call, int vector_bytes) {
  const Problem& p = call.routing;
  const int lanes = vector_bytes / size_of(p.dtype);
  const double B = p.B, I = p.I, J = p.J, D = p.D, E = call.E, W = J * D * E;
  const double groups = ceil_div(p.B, lanes), vectors = ceil_div(call.E, lanes);
  // A group that is partly empty moves as much through the cache as a full one. Threads cannot
  // divide all the work of a lone one.
  const double moved = groups * vector_bytes / 4, lone = groups == 1;
  const double sweeps = (2 * p.r - !p.query.data) / 5.0;  // against the default rule's

  const double votes = (0.55 * groups + 0.41 * lone) * I * W + 0.77 * B * I * E + 2.6 * W +
                       sweeps * moved * J * D * (1.2 * I + 3.8);
  // The cosine agreement needs each vote's length.
  if (!call.shared || p.agreement == Agreement::kCosine) return {LayerForm::kVotes, votes};

  // A weight that is too large to keep a padded copy of is padded again for each product.
  const bool pads = call.E % lanes != 0 && W * size_of(p.dtype) > (512 << 10);
  const double row = 4 * (vectors + 3) + pads * 0.84 * vectors * lanes;
  const double by_sample =
      sweeps * B * J * (2.3 * I * (vectors + 4) + D * row + 120) + 1.2 * B * I * E + 2.4 * W;
  const double by_group =
      sweeps * (moved * J * (0.68 * I * E + 4.3 * D) + (2.6 * groups + 3.8 * lone) * W) +
      0.37 * B * I * E + 1.2 * W;
  return std::min<LayerChoice>({{LayerForm::kVotes, votes},
                                {LayerForm::kProjectedSamples, by_sample},
                                {LayerForm::kProjectedGroups, by_group}},
                               [](LayerChoice a, LayerChoice b) { return a.cost < b.cost; });
}

}  // namespace capsroute
