// One call of the capsule layer on the CPU, and the buffer in which its votes are formed.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

using Solve = void(const Problem& problem, const Threads& threads);

// The routing's votes are in a VotesBuffer, which holds their gradient too.
struct Layer : Factors {
  int64_t microbatch;  // the samples that the buffer holds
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
