// A tile is the votes of a few inputs, with a lane for each sample. These are the products on it.
// They are the scalar loops, and need no shuffle. lanes.h describes capsules and routes.
#pragma once

#include "cpu/simd/vectors.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
struct SampleTile {
  using V = Vector<Real>;
  // Its inputs. They share each load of a capsule, and hide the latency of one another's sums.
  static constexpr int kDepth = 4;

  const V* votes;                // [kDepth, J or 1, D]
  int64_t input_stride, stride;  // to the next input, and to the next output's row, which may be 0
  int64_t J, D;

  // routes[n][j] = <vote(n, j), capsules[j]>
  void dot(const V* capsules, V* routes) const {
    if (stride == 0) return dot_in_strips<kTall>(capsules, routes, D);
    with_length(D, [&](auto D) { dot_in_strips<1>(capsules, routes, D); });
  }

  // capsules[j] += the sum over n of routes[n][j] vote(n, j), for the first `wanted` outputs
  void add_weighted(const V* routes, V* capsules, int64_t wanted) const {
    if (stride == 0) return add_weighted_in_strips<kTall>(routes, capsules, wanted, D);
    with_length(D, [&](auto D) { add_weighted_in_strips<1>(routes, capsules, wanted, D); });
  }

  // routes[n][j] = |scales[n][j] vote(n, j)|^2
  __attribute__((noinline)) void sum_squares(const V* scales, V* __restrict routes) const {
    for (int64_t j = 0; j < J; ++j) {
      V sum[kDepth];
      sum_in_runs(sum, D, [&](int n, int64_t d) {
        const V u = vote(n, j, d) * scales[n * J + j];
        return u * u;
      });
      CAPSROUTE_UNROLL
      for (int n = 0; n < kDepth; ++n) routes[n * J + j] = sum[n];
    }
  }

  // to[n][j] = (vote(n, j) first[n][j]) second[n][j], which may be in place
  __attribute__((noinline)) void rescale(const V* first, const V* second, V* to) const {
    for (int n = 0; n < kDepth; ++n) {
      for (int64_t j = 0; j < J; ++j, ++first, ++second) {
        for (int64_t d = 0; d < D; ++d) *to++ = (vote(n, j, d) * *first) * *second;
      }
    }
  }

 private:
  // Outputs that share their votes go in strips of up to kMost, for which a vote is loaded once.
  template <int kMost, typename Length>
  __attribute__((noinline)) void dot_in_strips(const V* capsules, V* __restrict routes,
                                               Length D) const {
    for_strips<kMost>(0, J, [&](auto outputs, int64_t j) __attribute__((always_inline)) {
      constexpr int kOutputs = outputs();
      V sum[kDepth * kOutputs];
      sum_in_runs(sum, D, [&](int k, int64_t d) {
        return vote(k / kOutputs, j, d) * capsules[(j + k % kOutputs) * D + d];
      });
      CAPSROUTE_UNROLL
      for (int k = 0; k < kDepth * kOutputs; ++k)
        routes[k / kOutputs * J + j + k % kOutputs] = sum[k];
    });
  }

  template <int kMost, typename Length>
  __attribute__((noinline)) void add_weighted_in_strips(const V* routes, V* __restrict capsules,
                                                        int64_t wanted, Length D) const {
    for_strips<kMost>(0, wanted, [&](auto outputs, int64_t j) __attribute__((always_inline)) {
      constexpr int kOutputs = outputs();
      V weight[kDepth * kOutputs];
      CAPSROUTE_UNROLL
      for (int k = 0; k < kDepth * kOutputs; ++k)
        weight[k] = routes[k / kOutputs * J + j + k % kOutputs];
      for (int64_t d = 0; d < D; ++d) {
        V sum[kOutputs];
        CAPSROUTE_UNROLL
        for (int m = 0; m < kOutputs; ++m) sum[m] = capsules[(j + m) * D + d];
        CAPSROUTE_UNROLL
        for (int k = 0; k < kDepth * kOutputs; ++k)
          sum[k % kOutputs] += vote(k / kOutputs, j, d) * weight[k];
        CAPSROUTE_UNROLL
        for (int m = 0; m < kOutputs; ++m) capsules[(j + m) * D + d] = sum[m];
      }
    });
  }

  CAPSROUTE_INLINE V vote(int n, int64_t j, int64_t d) const {
    return votes[n * input_stride + j * stride + d];
  }
};

}  // namespace capsroute::CAPSROUTE_SET
