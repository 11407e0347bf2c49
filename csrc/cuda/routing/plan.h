// The launch plan: how one Problem is spread over a GPU. docs/cuda.md explains the words.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/device/sizes.h"
#include "request.h"

namespace capsroute::cuda {

constexpr int kMaxCluster = 8;  // the largest portable size
// J * D. Past D = 512 a vote's time grows with the square of D, and this keeps that in bounds.
constexpr int64_t kMaxRow = 1 << 17;

// How the blocks that share a sample add up their sums.
enum class Team {
  kBlock,    // there is one block
  kCluster,  // through distributed shared memory
  kGrid,     // through the workspace, under a cooperative launch
};

// The first two are the fast forms: compiled for one size of slice, with no segments or narrow
// copies, with 32-bit offsets in a sample, and with the state in shared memory.
enum class Form {
  kNarrow,  // rows within a warp
  kWide,    // rows over several warps
  kGeneral,
};

// Which of the compiled kernels runs.
struct Kernel {
  Form form;
  bool options;  // false for a plain kernel, which is fast in form and has full slices
  int quads;     // that a slice has room for: 4, or 2 for short votes in a fast form
};

// The warps in a block. It leaves a thread the 128, 168 or 255 registers that its kernel needs,
// so it bounds the warps on an SM too.
CAPSROUTE_INLINE constexpr int max_warps(Pass pass, Form form) {
  return form == Form::kGeneral ? 8 : pass == Pass::kBackward ? 12 : 16;
}

struct Limits {
  int sms;
  int shared_per_block;
  int shared_per_sm;
  int shared_reserved;  // by the system, for each block
  bool clusters;
  bool cooperative;
};

// Overrides for tests and benchmarks. What is left at its default is chosen as usual.
struct Forced {
  std::optional<Team> team;
  int blocks = 0;
  int threads = 0;
  int stages = 0;

  auto key() const { return std::tuple(team, blocks, threads, stages); }
};

// Division as a multiplication, which is exact where both numbers are below 2^15.
struct Divisor {
  uint32_t inverse;

  static Divisor of(int divisor) { return {(1u << 31) / divisor + 1}; }
  CAPSROUTE_INLINE int into(int x) const { return uint64_t(2u * x) * inverse >> 32; }
};

// A buffer that belongs to one block: in shared memory, or in its part of the workspace.
struct Place {
  bool shared;
  int64_t offset;
};

struct Sweep {
  int64_t rows;
  int steps;
  int stages;  // steps of votes that shared memory holds
};

struct Plan {
  // A row, the J votes of one input, is cut into slices: one for each lane.
  int lanes;  // for each vote
  int lanes_log2;
  int quads;   // groups of four elements in a slice, padding included
  int width;   // lanes for each row
  int unit;    // bytes in each copy to or from device memory, as alignment allows
  int vector;  // quads in a J x D vector; quad q of column c is number q * width + c
  Kernel kernel;

  // A block takes `groups` * kRows rows in a step. A row wider than it goes a segment at a time.
  int threads;
  int rows_per_warp;
  int warp_columns;  // of those rows together
  int warps_per_row;
  int bundles;  // of warps: each has one group's rows, or a warp's worth of groups
  int groups;
  int segments;
  int segment_width;
  int row_lanes;           // that a row has in one warp
  int capsule_lanes_log2;  // lanes that squash one capsule together

  Team team;
  int blocks;         // in a team
  int teams;          // each takes every teams-th sample
  int64_t rows;       // for each block; the last ones may get fewer, or none
  int blocks_per_sm;  // that can run at once
  int full_blocks;
  Sweep full, rest;  // of those, and of the one block after them
  bool scatter;      // whether a grid's blocks add up a share each before all read the total

  int share;               // its quads
  int scatter_lanes_log2;  // lanes that add up one quad of that share together
  Divisor by_blocks, by_warps_per_row, by_segment_width;

  int part_bytes;  // of `groups` rows; a stage has kRows such parts,
  int side_bytes;  // and then this for each of the Sides
  int stage_bytes;
  bool resident;  // whether there is a stage for every step
  bool summed;    // whether the votes' gradient is added up over the outputs
  bool prefetch;  // whether a block asks L2 for its part of the next sample, which is one run

  // The votes start shared memory.
  int state_vectors;       // forward keeps s and V; backward each gs, G, and each V
  int bundle_sums;         // [bundles][vector], in shared memory
  int row_exchange;        // [warps][2] quads, in shared memory
  Place block_sums;        // [buffers][vector]
  Place state;             // [state_vectors][vector], then the softmax's statistics by column
  int64_t row_statistics;  // [iterations][rows] quads, in the workspace
  int64_t gradient_sums;   // [rows][quads of a vote], in the workspace: over the segments so far
  int shared_bytes;
  int64_t workspace_per_block;

  CAPSROUTE_INLINE Sweep sweep_of(int rank) const {
    return rank < full_blocks ? full : rank == full_blocks ? rest : Sweep{};
  }
  int64_t workspace_bytes() const { return workspace_per_block * blocks * teams; }
};

// A pure function. It throws std::runtime_error where what is forced is not eligible.
Plan make_plan(const Request& request, const Limits& limits, const Forced& forced);

}  // namespace capsroute::cuda
