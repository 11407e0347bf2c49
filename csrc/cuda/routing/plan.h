// The launch plan: how one Problem is spread over a GPU. docs/cuda.md explains the words.
#pragma once

#include <cstdint>
#include <optional>

#include "common/problem.h"
#include "cuda/device/sizes.h"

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

// Which kernel runs. The first two are plain: compiled without padding, segments, narrow copies, or
// the options that reach into a sweep.
enum class Form {
  kNarrow,  // rows within a warp
  kWide,    // rows over several warps
  kGeneral,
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
};

// A buffer that belongs to one block: in shared memory, or in its part of the workspace.
struct Place {
  bool shared;
  int64_t offset;
};

struct Sweep {
  int steps;
  int tail;  // rows in the last step
};

struct Plan {
  // A row, the J votes of one input, is cut into slices: one for each lane.
  int lanes_log2;  // lanes for each vote
  int quads;       // groups of four elements in a slice, padding included
  int width;       // lanes for each row
  int unit;        // bytes in each copy to or from device memory, as alignment allows
  int vector;      // quads in a J x D vector; quad q of column c is number q * width + c
  Form form;

  // A block takes `groups` * kRows rows in a step. A row wider than it goes a segment at a time.
  int threads;
  int rows_per_warp;
  int warps_per_row;
  int groups;
  int segments;
  int segment_width;
  int row_distances;       // the sum of the shuffle distances, powers of two, that add up a row
  int capsule_lanes_log2;  // lanes that squash one capsule together

  Team team;
  int blocks;         // in a team
  int teams;          // each takes every teams-th sample
  int64_t rows;       // for each block; the last ones may get fewer, or none
  int blocks_per_sm;  // that can run at once
  int full_blocks;
  Sweep full, rest;  // of those, and of the one block after them
  bool scatter;      // whether a grid's blocks add up a share each before all read the total

  int part_bytes;  // of `groups` rows; a stage has kRows such parts
  int stages;      // steps of votes that shared memory holds
  bool resident;   // whether that is all of them
  bool prefetch;   // whether a block asks L2 for its part of the next sample, which is one run

  // The votes start shared memory.
  int group_sums;          // [groups][vector], in shared memory
  int row_exchange;        // [2][warps] quads, in shared memory
  Place block_sums;        // [buffers][vector]
  Place state;             // [vectors][vector], then the softmax's statistics by column
  int64_t row_statistics;  // [iterations][rows] quads, in the workspace
  int shared_bytes;
  int64_t workspace_per_block;

  CAPSROUTE_INLINE int lanes() const { return 1 << lanes_log2; }
  CAPSROUTE_INLINE Sweep sweep_of(int rank) const {
    return rank < full_blocks ? full : rank == full_blocks ? rest : Sweep{};
  }
  int64_t workspace_bytes() const { return workspace_per_block * blocks * teams; }
};

// Vectors of state. Forward keeps V and s; backward every iteration's gs and V, and G.
CAPSROUTE_INLINE int state_vectors(Pass pass, int r) { return pass == Pass::kForward ? 2 : 2 * r; }

// A pure function. It reads the Problem's pointers only for presence and alignment, and throws
// std::runtime_error where what is forced is not eligible.
Plan make_plan(const Problem& problem, const Limits& limits, const Forced& forced);

// The kernels' one argument.
struct Job {
  Problem problem;
  Plan plan;
  char* workspace;
};

}  // namespace capsroute::cuda
