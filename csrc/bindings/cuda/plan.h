// The launch plan as Python sees it, for tests and benchmarks. `slots` is the number of stages.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>
#include <string>

#include "bindings/pybind.h"
#include "cuda/routing/plan.h"

namespace capsroute::cuda {

constexpr std::array<const char*, 3> kTeamNames = {"block", "cluster", "grid"};
constexpr std::array<const char*, 3> kFormNames = {"narrow", "wide", "general"};
constexpr std::array<const char*, 4> kDtypeNames = {"float32", "float64", "bfloat16", "float16"};

template <typename Enum, size_t kCount>
Enum from_name(const std::array<const char*, kCount>& names, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw pybind11::value_error("unknown name: " + name);
  return static_cast<Enum>(found - names.begin());
}

// Process-wide, since autograd runs backward on a thread of its own.
class ForcedPlan {
 public:
  static Forced get() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return forced_;
  }
  static void set(std::optional<std::string> team, int blocks, int threads, int stages) {
    if (std::min({blocks, threads, stages}) < 0) throw pybind11::value_error("a count is negative");
    Forced forced{std::nullopt, blocks, threads, stages};
    if (team) forced.team = from_name<Team>(kTeamNames, *team);
    const std::lock_guard<std::mutex> lock(mutex_);
    forced_ = forced;
  }

 private:
  static inline std::mutex mutex_;
  static inline Forced forced_;
};

inline pybind11::dict describe(const Plan& plan) {
  using namespace pybind11::literals;
  return pybind11::dict(
      "team"_a = kTeamNames[int(plan.team)], "blocks"_a = plan.blocks, "teams"_a = plan.teams,
      "threads"_a = plan.threads, "rows"_a = plan.rows, "steps"_a = plan.full.steps,
      "slots"_a = plan.full.stages, "resident"_a = plan.resident, "segments"_a = plan.segments,
      "scatter"_a = plan.scatter, "form"_a = kFormNames[int(plan.kernel.form)],
      "plain"_a = !plan.kernel.options, "unit"_a = plan.unit,
      "state_in_shared"_a = plan.state.shared, "shared_bytes"_a = plan.shared_bytes,
      "workspace_bytes"_a = plan.workspace_bytes());
}

// Defines TEAMS, MAX_ROW, force_plan, and plan, which asks `planner(problem, device)`.
template <typename Planner>
void bind_plan(pybind11::module_& module, Planner planner) {
  using namespace pybind11::literals;
  module.attr("TEAMS") = kTeamNames;
  module.attr("MAX_ROW") = kMaxRow;
  module.def("force_plan", &ForcedPlan::set, "Override the launch plan; no arguments undo that.",
             "team"_a = pybind11::none(), "blocks"_a = 0, "threads"_a = 0, "slots"_a = 0);
  module.def(
      "plan",
      [planner](std::array<int64_t, 4> shape, const std::string& dtype, int r, bool backward,
                int device) {
        const auto [B, I, J, D] = shape;
        if (std::min({B, I, J, D, int64_t{r}}) < 1)
          throw pybind11::value_error("a size is below 1");
        Problem problem{backward ? Pass::kBackward : Pass::kForward,
                        from_name<Dtype>(kDtypeNames, dtype),
                        B,
                        I,
                        J,
                        D,
                        r};
        problem.votes = {nullptr, {I * J * D, J * D, D}};
        return describe(planner(problem, device));
      },
      "The launch plan for contiguous votes [B, I, J, D] with no options.", "shape"_a,
      "dtype"_a = "float32", "r"_a = 3, "backward"_a = false, "device"_a = 0);
}

}  // namespace capsroute::cuda
