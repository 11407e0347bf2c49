// One call of the capsule layer as the kernels see it: routing, and what its votes are made from.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

using Solve = void(const Problem& problem, const Threads& threads);

// Every array is contiguous and has the routing's dtype, which is float32 or float64.
struct Layer {
  Problem routing;  // its votes are in a VotesBuffer, which holds their gradient too
  int64_t E;
  bool shared;         // whether one matrix serves every input
  int64_t microbatch;  // the samples that the buffer holds
  const void* x;       // [B, I, E]
  const void* weight;  // [I or 1, J, D, E]
  void* grad_x;        // optional
  void* grad_weight;   // optional
};

// `route` solves a Problem.
using SolveLayer = void(const Layer& layer, Solve* route, const Threads& threads);

// Where the votes of a microbatch are formed. It must start on a cache line.
struct VotesBuffer {
  int64_t microbatch;
  int64_t input_stride, sample_stride;  // in numbers

  VotesBuffer(int64_t B, int64_t I, int64_t row, int64_t number_bytes, bool shared, int threads) {
    const int64_t line = kCacheLine / number_bytes, lines = ceil_div(row, line);
    input_stride = lines * line;
    // An odd number of lines, so that one input's votes do not all fall in one set of the cache.
    sample_stride = (I * lines | 1) * line;
    const int64_t bytes = sample_stride * number_bytes;
    microbatch = std::max(threads * kCoreBytes / bytes, int64_t(threads));
    // Each microbatch reads the whole weight, which takes many samples to repay unless it is
    // shared.
    if (!shared) microbatch = std::max(microbatch, kSamplesPerRead);
    microbatch = std::clamp<int64_t>(kMostBytes / bytes, 1, microbatch);
    if (microbatch > threads) microbatch -= microbatch % threads;
    microbatch = std::min(microbatch, B);
  }

 private:
  // A microbatch fits the cores' own caches if it can. Only a single sample may pass the limit.
  static constexpr int64_t kCoreBytes = 512 << 10, kSamplesPerRead = 16, kMostBytes = 256 << 20;
};

}  // namespace capsroute
