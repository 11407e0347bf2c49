// The routing options, as in capsroute/ops/options.py. Every operator's schema starts with them.
#pragma once

#include <utility>

#include "tensors.h"

namespace capsroute {

struct Options {
  int64_t r;
  std::optional<int64_t> outputs;
  bool over_inputs, leaky, detach, couplings;
  int64_t agreement;
  double scale;
  bool accumulate, squash;
  OptionalTensor bias, logits, mask, query;
};

// A schema cannot hold a record, so this gathers the fields for an operator that takes one.
template <auto kOperator>
struct Flat;

template <typename Results, typename... Others, Results (*kOperator)(const Options&, Others...)>
struct Flat<kOperator> {
  static Results call(int64_t r, std::optional<int64_t> outputs, bool over_inputs, bool leaky,
                      bool detach, bool couplings, int64_t agreement, double scale, bool accumulate,
                      bool squash, OptionalTensor bias, OptionalTensor logits, OptionalTensor mask,
                      OptionalTensor query, Others... others) {
    return kOperator({r, outputs, over_inputs, leaky, detach, couplings, agreement, scale,
                      accumulate, squash, bias, logits, mask, query},
                     std::move(others)...);
  }
};

template <auto kOperator, typename Library>
void implement(Library& library, const char* name) {
  library.impl(name, TORCH_BOX(&Flat<kOperator>::call));
}

}  // namespace capsroute
