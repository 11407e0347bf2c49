// capsroute._cpu: the operators for CPU tensors, and the choice of instruction set.
#include "cpu/convolution.h"
#include "cpu/maps.h"
#include "layer.h"
#include "routing.h"
#include "squash.h"

namespace capsroute::cpu {
namespace {

std::vector<std::string> names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kSets) names.push_back(set.name);
  return names;
}

void choose(const std::string& name) {
  std::string known;
  for (const InstructionSet& set : kSets) {
    if (name == set.name) return chosen_set.store(&set);
    known += (known.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("no instruction set '" + name + "'; this processor has " + known);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(capsroute, CPU, library) {
  implement_routing<kDevice>(library);
  implement_layer<kDevice, solve_layer>(library);
  implement<route_map>(library, "route_map");
  implement<route_map_backward>(library, "route_map_backward");
  implement_squash<kDevice>(library);
  library.impl("multiply_batch", TORCH_BOX(&multiply_batch));
  library.impl("transform", TORCH_BOX(&transform));
}

}  // namespace capsroute::cpu

PYBIND11_MODULE(_cpu, module) {
  using namespace capsroute::cpu;
  module.def("instruction_sets", names, "Those that this processor can run, the best last.");
  module.def("instruction_set", [] { return chosen_set.load()->name; }, "The one in use.");
  module.def("set_instruction_set", choose, "Use another, in the whole process.");
  module.def(
      "force_samples_in_lanes", [](bool forced) { forces_samples_in_lanes = forced; },
      "Route every call with a lane for each sample, in the whole process.");
}
