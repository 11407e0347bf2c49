// Which form of the layer's kernels takes a call. The threads play no part.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

// Votes, with a lane for each sample; or for a shared weight no votes, a sample or a group at a
// time.
enum class LayerForm { kVotes, kProjectedSamples, kProjectedGroups };

// By a count of multiply-adds of vectors of `lanes` numbers, for each output. The weights of its
// terms were measured. A group that is partly empty costs as much as a full one.
inline LayerForm choose_layer_form(const Factors& call, int lanes) {
  const Problem& p = call.routing;
  // The cosine agreement needs each vote's length.
  if (!call.shared || p.agreement == Agreement::kCosine) return LayerForm::kVotes;
  const double products = 2 * p.r - !p.query.data, groups = ceil_div(p.B, lanes);
  const double I = p.I, D = p.D, E = call.E, vectors = ceil_div(call.E, lanes);
  const double votes = groups * I * D * (E + 2 * products);
  // What is read again and again costs more once it has left L2: here W, and there a group's x.
  constexpr double kCachedBytes = 512 << 10;
  const double bytes = size_of(p.dtype), padded = call.E % lanes == 0 ? 1 : 2;
  const double weight_cost = p.J * D * E * bytes > kCachedBytes ? 4 * padded : 2;
  const double x_cost = I * E * lanes * bytes > kCachedBytes ? 3 : 1.25;
  const double by_sample = p.B * products * (vectors + 1) * (I + weight_cost * D);
  const double by_group = groups * products * E * (x_cost * I + D);
  if (votes < std::min(by_sample, by_group)) return LayerForm::kVotes;
  return by_sample < by_group ? LayerForm::kProjectedSamples : LayerForm::kProjectedGroups;
}

}  // namespace capsroute
