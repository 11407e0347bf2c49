#include "layout.h"

#include <algorithm>
#include <limits>

namespace capsroute::cuda {
namespace {

constexpr int kMaxBlocksPerSm = 16;  // the least of any supported GPU

// The widest copy that every vote's address and length allow.
int copy_unit(const Problem& p) {
  // The rows past the last are addressed too, so the stride of I counts even where I is 1.
  const bool counts[] = {p.B > 1, true, p.J > 1};
  uint64_t bits = kChunk | p.D * size_of(p.dtype);
  for (const Strided<3>& array : {p.votes, p.grad_votes}) {
    bits |= reinterpret_cast<uintptr_t>(array.data);
    for (int axis = 0; axis < 3; ++axis) {
      if (counts[axis]) bits |= array.stride[axis] * size_of(p.dtype);
    }
  }
  return static_cast<int>(bits & -bits);
}

// Whether a plain kernel serves: no options in the sweep, no padding, 32-bit offsets in a step,
// and a lane for each quad of a capsule.
bool is_plain(const Problem& p, const Plan& plan) {
  for (const Strided<3>& array : {p.votes, p.grad_votes}) {
    const int64_t reach = plan.groups * array.stride[1] + p.J * array.stride[2] + p.D;
    if (reach * size_of(p.dtype) > std::numeric_limits<int32_t>::max()) return false;
  }
  const bool options = p.over_inputs || p.logits.data || p.mask.data || p.couplings ||
                       p.grad_couplings.data || p.grad_logits;
  return !options && p.dtype != Dtype::kFloat64 && plan.unit == kChunk &&
         p.D == plan.lanes() * max_slice(size_of(p.dtype)) && p.D <= 4 * kWarp &&
         plan.segments == 1 && plan.state.shared;
}

void map_threads(Plan& plan, int warps) {
  const int row_warps = ceil_div(plan.width, kWarp);
  plan.segments = ceil_div(row_warps, warps);
  plan.warps_per_row = ceil_div(row_warps, plan.segments);
  plan.segment_width = std::min(plan.width, plan.warps_per_row * kWarp);
  const int bundles = warps / plan.warps_per_row;
  plan.threads = bundles * plan.warps_per_row * kWarp;
  plan.groups = bundles * plan.rows_per_warp;
}

bool share_rows(Plan& plan, int64_t inputs) {
  plan.rows = ceil_div(inputs, plan.blocks);
  const int step_rows = plan.groups * kRows;
  if (plan.rows / step_rows > std::numeric_limits<int>::max() / 2) return false;
  const auto sweep = [&](int64_t rows) {
    const int steps = ceil_div(rows, step_rows);
    return Sweep{steps, int(rows - int64_t{steps - 1} * step_rows)};
  };
  plan.full_blocks = inputs / plan.rows;
  plan.full = sweep(plan.rows);
  plan.rest = sweep(inputs % plan.rows);
  return true;
}

// Shared memory goes to what must be there, then to the state if that leaves room for two stages.
// The pipeline gets the rest.
bool place_buffers(Plan& plan, const Problem& p, int64_t free_bytes, int most_stages) {
  const int element = size_of(p.dtype), quad = 4 * std::max(4, element);
  const int64_t vector = int64_t{plan.vector} * quad;
  const int iterations = p.pass == Pass::kForward ? 1 : p.r;
  const bool alone = plan.team == Team::kBlock, cluster = plan.team == Team::kCluster;
  const int64_t group_sums = plan.groups > 1 ? plan.groups * vector : 0;
  const int64_t row_exchange = plan.warps_per_row > 1 ? 2 * (plan.threads / kWarp) * quad : 0;
  // A team alternates between two buffers, and a grid may keep its total in a third.
  const int64_t block_sums = (alone ? plan.groups == 1 : 2 + plan.scatter) * vector;
  const int64_t state =
      state_vectors(p.pass, p.r) * vector + (p.over_inputs ? iterations * p.J * quad : 0);
  const int64_t row_statistics =
      plan.segments > 1 && !p.over_inputs ? iterations * plan.rows * quad : 0;
  plan.part_bytes = plan.groups * plan.segment_width * plan.quads * 4 * element;
  const int64_t stage = kRows * plan.part_bytes;

  free_bytes -= group_sums + row_exchange + (cluster ? block_sums : 0);
  const int64_t movable = state + (alone ? block_sums : 0);
  plan.state.shared = movable + std::min(plan.full.steps, 2) * stage <= free_bytes;
  plan.block_sums.shared = cluster || (alone && plan.state.shared);
  if (plan.state.shared) free_bytes -= movable;
  plan.stages = std::min<int64_t>(plan.full.steps, free_bytes / stage);
  if (most_stages) plan.stages = std::min(plan.stages, most_stages);
  if (plan.stages < 1) return false;
  plan.resident = plan.stages == plan.full.steps && plan.segments == 1;

  int64_t shared = plan.stages * stage, workspace = 0;
  const auto take = [&](bool in_shared, int64_t bytes) {
    int64_t& used = in_shared ? shared : workspace;
    used += bytes;
    return used - bytes;
  };
  plan.group_sums = take(true, group_sums);
  plan.row_exchange = take(true, row_exchange);
  plan.block_sums.offset = take(plan.block_sums.shared, block_sums);
  plan.state.offset = take(plan.state.shared, state);
  plan.row_statistics = take(false, row_statistics);
  plan.shared_bytes = shared;
  plan.workspace_per_block = workspace;
  return true;
}

}  // namespace

Plan slice_rows(const Problem& p) {
  const int element = size_of(p.dtype);
  const int granule = std::max(4, kChunk / element);  // whole quads and whole chunks
  Plan plan{};
  plan.lanes_log2 = ceil_log2(ceil_div(p.D, max_slice(element)));
  plan.quads = ceil_div(ceil_div(p.D, plan.lanes()), granule) * granule / 4;
  plan.width = p.J * plan.lanes();
  plan.vector = plan.quads * plan.width;
  plan.unit = copy_unit(p);
  plan.rows_per_warp = std::max(1, kWarp / plan.width);
  for (int distance = plan.lanes(); distance < std::min(plan.width, kWarp); distance *= 2) {
    plan.row_distances += distance;
  }
  return plan;
}

std::optional<Plan> lay_out(const Problem& p, const Limits& limits, Plan plan, Team team,
                            int blocks, int warps, int stages) {
  plan.team = team;
  plan.blocks = blocks;
  map_threads(plan, warps);
  plan.scatter = team == Team::kGrid && int64_t{blocks} * plan.vector > 16 * plan.threads;
  if (!share_rows(plan, p.I) || !place_buffers(plan, p, limits.shared_per_block, stages)) {
    return std::nullopt;
  }

  const bool plain = is_plain(p, plan);
  plan.form = !plain ? Form::kGeneral : plan.width <= kWarp ? Form::kNarrow : Form::kWide;
  const int64_t lanes = plain ? kWarp : std::min<int64_t>(kWarp, plan.threads / p.J);
  plan.capsule_lanes_log2 = std::min(floor_log2(lanes), ceil_log2(plan.lanes() * plan.quads));

  plan.blocks_per_sm =
      std::min({max_warps(p.pass, plan.form) * kWarp / plan.threads, kMaxBlocksPerSm,
                limits.shared_per_sm / (plan.shared_bytes + limits.shared_reserved)});
  plan.teams = std::min<int64_t>(p.B, limits.sms * plan.blocks_per_sm / blocks);
  if (plan.teams < 1) return std::nullopt;
  plan.prefetch = plan.resident && plan.unit == kChunk && p.votes.stride[2] == p.D &&
                  p.votes.stride[1] == p.J * p.D;
  return plan;
}

}  // namespace capsroute::cuda
