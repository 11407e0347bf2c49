#include "layout.h"

#include <algorithm>
#include <limits>

namespace capsroute::cuda {
namespace {

constexpr int kMaxBlocksPerSm = 16;  // the least of any supported GPU

// Whether the votes suit a fast form: whole quads, and a lane for each quad of a capsule.
bool suits_fast_form(const Request& p) {
  return p.dtype != Dtype::kFloat64 && p.unit >= 4 * size_of(p.dtype) && p.D <= 4 * kWarp && p.near;
}

Kernel kernel_of(const Request& p, const Plan& plan) {
  if (!suits_fast_form(p) || plan.segments > 1 || !plan.state.shared) {
    return {Form::kGeneral, true, max_slice(size_of(p.dtype)) / 4};
  }
  const bool plain = !p.options && p.unit == kChunk && p.D == plan.lanes * 16;
  return {plan.width <= kWarp ? Form::kNarrow : Form::kWide, !plain, plan.quads};
}

void map_threads(Plan& plan, int warps) {
  const int row_warps = ceil_div(plan.width, kWarp);
  plan.segments = ceil_div(row_warps, warps);
  plan.warps_per_row = ceil_div(row_warps, plan.segments);
  plan.segment_width = std::min(plan.width, plan.warps_per_row * kWarp);
  plan.bundles = warps / plan.warps_per_row;
  plan.threads = plan.bundles * plan.warps_per_row * kWarp;
  plan.groups = plan.bundles * plan.rows_per_warp;
  plan.row_lanes = std::min(plan.width, kWarp);
  plan.by_warps_per_row = Divisor::of(plan.warps_per_row);
  plan.by_segment_width = Divisor::of(plan.segment_width);
}

bool share_rows(Plan& plan, int64_t inputs) {
  plan.rows = ceil_div(inputs, plan.blocks);
  const int step_rows = plan.groups * kRows;
  if (plan.rows / step_rows > std::numeric_limits<int>::max() / 2) return false;
  const auto sweep = [&](int64_t rows) { return Sweep{rows, int(ceil_div(rows, step_rows))}; };
  plan.full_blocks = inputs / plan.rows;
  plan.full = sweep(plan.rows);
  plan.rest = sweep(inputs % plan.rows);
  return true;
}

void share_sums(Plan& plan) {
  plan.scatter = plan.team == Team::kGrid && int64_t{plan.blocks} * plan.vector > 16 * plan.threads;
  plan.share = ceil_div(plan.vector, plan.blocks);
  // Two neighbouring quads make a sector of device memory, so a warp takes at least two.
  plan.scatter_lanes_log2 = floor_log2(std::min({plan.threads / plan.share, plan.blocks, 16}));
}

// Shared memory goes to what must be there, then to the state if that leaves room for two stages.
// The pipeline gets the rest.
bool place_buffers(Plan& plan, const Request& p, int64_t free_bytes, int most_stages) {
  const int element = size_of(p.dtype), real = std::max(4, element), quad = 4 * real;
  const int64_t vector = int64_t{plan.vector} * quad;
  const int iterations = p.pass == Pass::kForward ? 1 : p.r;
  const bool alone = plan.team == Team::kBlock, cluster = plan.team == Team::kCluster;
  const int64_t bundle_sums = plan.bundles > 1 ? plan.bundles * vector : 0;
  const int64_t row_exchange = plan.warps_per_row > 1 ? 2 * (plan.threads / kWarp) * quad : 0;
  // A team alternates between two buffers, and a grid may keep its total in a third.
  const int64_t block_sums = (alone ? plan.bundles == 1 : 2 + plan.scatter) * vector;
  plan.state_vectors = p.pass == Pass::kForward ? 2 : 2 * p.r + p.query;
  const int64_t state = plan.state_vectors * vector + (p.over_inputs ? iterations * p.J * quad : 0);
  const int64_t quad_for_a_row = plan.segments > 1 ? plan.rows * quad : 0;
  plan.part_bytes = plan.groups * plan.segment_width * plan.quads * 4 * element;
  plan.side_bytes = kRows * plan.threads * real;
  plan.stage_bytes = kRows * plan.part_bytes + p.sides * plan.side_bytes;

  free_bytes -= bundle_sums + row_exchange + (cluster ? block_sums : 0);
  const int64_t movable = state + (alone ? block_sums : 0);
  plan.state.shared = movable + std::min(plan.full.steps, 2) * plan.stage_bytes <= free_bytes;
  plan.block_sums.shared = cluster || (alone && plan.state.shared);
  if (plan.state.shared) free_bytes -= movable;
  int stages = std::min<int64_t>(plan.full.steps, free_bytes / plan.stage_bytes);
  if (most_stages) stages = std::min(stages, most_stages);
  if (stages < 1) return false;
  plan.full.stages = stages;
  plan.rest.stages = std::min(stages, plan.rest.steps);
  plan.resident = stages == plan.full.steps && plan.segments == 1;

  int64_t shared = stages * plan.stage_bytes, workspace = 0;
  const auto take = [&](bool in_shared, int64_t bytes) {
    int64_t& used = in_shared ? shared : workspace;
    used += bytes;
    return used - bytes;
  };
  plan.bundle_sums = take(true, bundle_sums);
  plan.row_exchange = take(true, row_exchange);
  plan.block_sums.offset = take(plan.block_sums.shared, block_sums);
  plan.state.offset = take(plan.state.shared, state);
  plan.row_statistics = take(false, p.over_inputs ? 0 : iterations * quad_for_a_row);
  plan.gradient_sums = take(false, p.summed ? plan.lanes * plan.quads * quad_for_a_row : 0);
  plan.shared_bytes = shared;
  plan.workspace_per_block = workspace;
  return true;
}

}  // namespace

Plan slice_rows(const Request& p) {
  const int element = size_of(p.dtype);
  const int granule = std::max(4, kChunk / element);  // whole quads and whole chunks
  Plan plan{};
  plan.lanes_log2 = ceil_log2(ceil_div(p.D, max_slice(element)));
  plan.lanes = 1 << plan.lanes_log2;
  plan.quads = ceil_div(ceil_div(p.D, plan.lanes), granule) * granule / 4;
  if (suits_fast_form(p)) plan.quads = plan.quads <= 2 ? 2 : 4;
  plan.width = p.J * plan.lanes;
  plan.vector = plan.quads * plan.width;
  plan.unit = p.unit;
  plan.summed = p.summed;
  plan.rows_per_warp = std::max(1, kWarp / plan.width);
  plan.warp_columns = plan.rows_per_warp * plan.width;
  return plan;
}

std::optional<Plan> lay_out(const Request& p, const Limits& limits, Plan plan, Team team,
                            int blocks, int warps, int stages) {
  plan.team = team;
  plan.blocks = blocks;
  plan.by_blocks = Divisor::of(blocks);
  map_threads(plan, warps);
  share_sums(plan);
  if (!share_rows(plan, p.I) || !place_buffers(plan, p, limits.shared_per_block, stages)) {
    return std::nullopt;
  }

  plan.kernel = kernel_of(p, plan);
  const bool fast = plan.kernel.form != Form::kGeneral;
  const int64_t lanes = fast ? kWarp : std::min<int64_t>(kWarp, plan.threads / p.J);
  plan.capsule_lanes_log2 = std::min(floor_log2(lanes), ceil_log2(plan.lanes * plan.quads));

  plan.blocks_per_sm =
      std::min({max_warps(p.pass, plan.kernel.form) * kWarp / plan.threads, kMaxBlocksPerSm,
                limits.shared_per_sm / (plan.shared_bytes + limits.shared_reserved)});
  plan.teams = std::min<int64_t>(p.B, limits.sms * plan.blocks_per_sm / blocks);
  if (plan.teams < 1) return std::nullopt;
  plan.prefetch = plan.resident && plan.unit == kChunk && p.contiguous;
  return plan;
}

}  // namespace capsroute::cuda
