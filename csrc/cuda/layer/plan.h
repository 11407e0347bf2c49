// The layer on CUDA: how a call is divided among blocks, and where its working arrays lie.
#pragma once

#include "common/layer.h"
#include "cuda/device/grid.h"

namespace capsroute::cuda::layer {

constexpr int kMostOutputs = 32, kLongestCapsule = 16;
// The most threads in a block of a sweep, and those that an SM holds at 168 registers each.
constexpr int kSweepThreads = 256, kSweepThreadsPerSm = 384;

// Sizes ending in `_quads` count groups of four floats, and so do the offsets into the workspace.
// Every index into it fits an int, which saves the kernels many registers.
struct Plan {
  int I, J;
  int d_quads, e_quads;  // D and E, each padded with zeros to 8 or 16
  int pitch;             // the quads of one matrix, and one more so that matrices use other banks

  // A sweep's block has `lanes` threads for each output. They take kRows samples each, a tile.
  int lanes_log2, threads;
  int stages;  // inputs that shared memory holds at once
  int stage_quads;

  int samples;  // in a microbatch, padded to whole tiles and warps
  int tiles;
  int ranges, range_length;  // a block sweeps one range of inputs for one tile
  int slices_log2;           // the threads that share the adding up of the ranges' sums

  // A warp finds the weight's gradient for one output, one part of the samples, and every
  // `groups`-th pair of inputs. Its results are a term of the sum that gives that gradient.
  int parts, groups;
  int matrices;  // in the results of one part

  // The samples are the last axis of each array but `weights`, so that lanes read neighbours.
  int weights;       // [I or 1, J, pitch]: each matrix as [E, d_quads]
  int inputs;        // [I, e_quads, samples], zero where masked
  int queries;       // V_t as [r, J, d_quads, samples]; forward keeps only the latest
  int grad_sums;     // gs_t, likewise
  int grad_queries;  // G as [J, d_quads, samples]
  int partial_sums;  // [ranges, J, d_quads, samples]
  int statistics;    // [ranges, J, samples], for the softmax over inputs
  int coefficients;  // pairs (c_t, gb_t) as [r, I, J, samples]
  int total_quads;

  int shared_bytes(int stage_count) const {
    return (2 * threads + stage_count * stage_quads) * kChunk;
  }
};

// Backward holds the coefficients of about `most_bytes` at a time.
Plan make_plan(const Factors& call, int sms, int64_t most_bytes);

// `call` is float32, and its grad_weight is [parts, matrices, J, D, E].
void solve(const Factors& call, const Plan& plan, void* workspace, const Stream& stream);

}  // namespace capsroute::cuda::layer
