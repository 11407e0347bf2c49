// All that a launch plan depends on in a call, so that calls which agree in it can share a plan.
#pragma once

#include <cstdint>
#include <tuple>

#include "common/problem.h"

namespace capsroute::cuda {

struct Request {
  Pass pass;
  Dtype dtype;
  int64_t B, I, J, D;
  int r;
  int unit;   // the widest copy, in bytes, that every vote's address and length allow
  int sides;  // how many of the logits, the mask and the couplings' gradient there are
  bool over_inputs, query;
  bool summed;      // whether the votes' gradient is added up over the outputs
  bool options;     // whether there is any but `bias`, `leaky` and `detach`
  bool near;        // whether 31 bits count the samples, and reach everything in one
  bool contiguous;  // whether a sample's votes are one run of memory

  explicit Request(const Problem& problem);

  auto key() const {
    return std::tuple(pass, dtype, B, I, J, D, r, unit, sides, over_inputs, query, summed, options,
                      near, contiguous);
  }
};

}  // namespace capsroute::cuda
