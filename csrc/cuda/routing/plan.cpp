// Chooses a plan: of a few dozen that fit, the one that a rough model says is the fastest.
#include "plan.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "layout.h"

namespace capsroute::cuda {
namespace {

// In cycles of an SM, fitted to an H100's times for some 3,900 plans of 19 calls. The model only
// has to rank plans, and no one constant is a measurement.
constexpr double kSharedBandwidth = 28;  // bytes a cycle for each SM, when all draw on memory
constexpr double kOwnBandwidth = 70;     // the most that one block draws
constexpr double kRereading = 1.9;       // a byte read again, against one read for the first time
constexpr double kStepLatency = 520;     // of a narrow forward step
constexpr double kStepIssue = 18;        // what each warp on the SM adds to that step
constexpr double kRowBarriers = 190;     // in a step over wide rows
constexpr double kReduction[] = {10, 330, 2430};  // by team
constexpr double kSquash = 1900;                  // for each quad that falls to a thread,
constexpr double kGroup = 12, kPeer = 40;         // and for each part that it adds up
constexpr double kCrowding = 0.018;               // the share that each warp adds to a reduction
constexpr double kBackwardStep = 2.35, kBackwardSquash = 1.55, kGeneral = 3.3;
// The share of the shorter of loading and routing that the longer does not hide, and what is
// added to that in a resident plan's first round.
constexpr double kExposed = 0.58, kFirstLoad = 0.39;

double estimate(const Request& p, const Limits& limits, const Plan& plan) {
  const bool backward = p.pass == Pass::kBackward;
  // A cluster cannot straddle two groups of SMs, so larger ones leave some SMs idle.
  const bool straddles = plan.team == Team::kCluster && plan.blocks > 2;
  const int sms = limits.sms - (straddles ? limits.sms / 11 : 0);
  const int teams = std::clamp(sms * plan.blocks_per_sm / plan.blocks, 1, plan.teams);
  const int blocks = teams * plan.blocks;
  const double rounds = ceil_div(p.B, teams);
  // Statistics that reach beyond a step take a sweep of their own.
  const double sweeps = p.r * (p.over_inputs || plan.segments > 1 ? 2 : 1);
  const double warps = ceil_div(blocks, sms) * plan.threads / kWarp;
  const double form = plan.kernel.form == Form::kGeneral ? kGeneral : 1;

  const double latency = kStepLatency + (plan.warps_per_row > 1 ? kRowBarriers : 0);
  const double step = form * (backward ? kBackwardStep : 1) * (latency + warps * kStepIssue);

  const double quads = ceil_div(plan.vector, plan.threads);
  const double squash =
      form * (backward ? kBackwardSquash : 1) * kSquash * (plan.state.shared ? 1 : 3);
  const double reduction = kReduction[int(plan.team)] * (1 + plan.scatter) +
                           quads * (squash + kGroup * plan.groups) +
                           kPeer * (plan.blocks - 1) * (plan.scatter ? 1 : quads);
  const double sweep = step * plan.segments * plan.full.steps + reduction * (1 + kCrowding * warps);
  const double routing = rounds * sweeps * sweep;

  const double kept = plan.segments > 1 ? 0 : double(plan.full.stages) / plan.full.steps;
  const double votes = double(p.B) * p.I * p.J * p.D * size_of(p.dtype);
  const double moving = votes * (1 + backward + (sweeps - 1) * (1 - kept) * kRereading) /
                        std::min(kSharedBandwidth * limits.sms, kOwnBandwidth * blocks);

  const double exposed = kExposed + kFirstLoad * kept / rounds;
  return std::max(moving, routing) + exposed * std::min(moving, routing);
}

class Search {
 public:
  std::optional<Plan> best;

  Search(const Request& request, const Limits& limits, const Forced& forced)
      : p_(request), limits_(limits), forced_(forced), row_(slice_rows(request)) {
    try_team(Team::kBlock, 1);
    const int64_t sample = p_.I * row_.vector * 4 * size_of(p_.dtype);
    if (sample <= kSmallSample && !forced.team) return;
    if (limits.clusters) {
      for (int blocks = 2; blocks <= kMaxCluster; blocks *= 2) try_team(Team::kCluster, blocks);
    }
    if (limits.cooperative) {
      // One round, with one or two blocks on each SM, or as many as are of use.
      const int64_t useful = std::max<int64_t>(2, sample / kSmallSample);
      for (const int on_an_sm : {1, 2}) {
        try_team(Team::kGrid, std::clamp<int64_t>(on_an_sm * limits.sms / p_.B, 2, useful));
      }
    }
  }

 private:
  static constexpr int kSmallSample = 16 << 10;

  void try_team(Team team, int blocks) {
    if (forced_.team.value_or(team) != team) return;
    if (forced_.blocks) blocks = forced_.blocks;
    if (team != Team::kGrid && blocks > (team == Team::kCluster ? kMaxCluster : 1)) return;
    if (forced_.threads) {
      try_warps(team, blocks, std::max(1, forced_.threads / kWarp));
      return;
    }
    // Whole rows if a block can take them, and otherwise the widest segments that fit.
    const int row_warps = ceil_div(row_.width, kWarp);
    const int most = max_warps(p_.pass, Form::kNarrow);
    const int64_t in_one_step = ceil_div(ceil_div(p_.I, blocks), kRows * row_.rows_per_warp);
    bool found = false;
    for (const int bundles : {1, 2, 3, 4, 5, 6, 8, 12, 16}) {
      if (bundles * row_warps > most) break;
      found |= try_warps(team, blocks, bundles * row_warps);
      if (bundles >= in_one_step) break;
    }
    for (int warps = std::min(row_warps, most); !found && warps > 0; --warps) {
      found = try_warps(team, blocks, warps);
    }
  }

  bool try_warps(Team team, int blocks, int warps) {
    const std::optional<Plan> plan =
        lay_out(p_, limits_, row_, team, blocks, warps, forced_.stages);
    if (!plan) return false;
    // Each block of a team has a copy of the state, which must not add up to the votes' size.
    const double votes = double(p_.B) * p_.I * p_.J * p_.D * size_of(p_.dtype);
    const bool wasteful = plan->workspace_bytes() > std::max(votes / 4, 1e6);
    if (team != Team::kBlock && wasteful && !forced_.team) return true;
    // The bandwidth is an H100's. Most GPUs have less, so a close call goes to reading once.
    const double time = estimate(p_, limits_, *plan) * (plan->resident ? 1 : 1.1);
    if (time < best_time_) best = plan, best_time_ = time;
    return true;
  }

  const Request& p_;
  const Limits& limits_;
  const Forced& forced_;
  const Plan row_;
  double best_time_ = std::numeric_limits<double>::infinity();
};

}  // namespace

Plan make_plan(const Request& request, const Limits& limits, const Forced& forced) {
  if (request.J > kMaxRow / request.D) throw std::runtime_error("J * D is past the CUDA limit");
  const std::optional<Plan> plan = Search(request, limits, forced).best;
  if (!plan) throw std::runtime_error("the launch plan is not eligible for this shape and device");
  return *plan;
}

}  // namespace capsroute::cuda
