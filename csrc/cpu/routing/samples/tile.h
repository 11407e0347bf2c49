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
  __attribute__((noinline)) void dot(const V* capsules, V* __restrict routes) const {
    for (int64_t j = 0; j < J; ++j, capsules += D) {
      V sum[kDepth];
      sum_in_runs(sum, D, [&](int n, int64_t d) { return vote(n, j, d) * capsules[d]; });
      CAPSROUTE_UNROLL
      for (int n = 0; n < kDepth; ++n) routes[n * J + j] = sum[n];
    }
  }

  // capsules[j] += the sum over n of routes[n][j] vote(n, j)
  __attribute__((noinline)) void add_weighted(const V* routes, V* __restrict capsules) const {
    for (int64_t j = 0; j < J; ++j, capsules += D) {
      V weight[kDepth];
      CAPSROUTE_UNROLL
      for (int n = 0; n < kDepth; ++n) weight[n] = routes[n * J + j];
      for (int64_t d = 0; d < D; ++d) {
        V sum = capsules[d];
        CAPSROUTE_UNROLL
        for (int n = 0; n < kDepth; ++n) sum += vote(n, j, d) * weight[n];
        capsules[d] = sum;
      }
    }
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

  // to[n][j] = (vote(n, j) first[n][j]) second[n][j]
  __attribute__((noinline)) void rescale(const V* first, const V* second, V* __restrict to) const {
    for (int n = 0; n < kDepth; ++n) {
      for (int64_t j = 0; j < J; ++j, ++first, ++second) {
        for (int64_t d = 0; d < D; ++d) *to++ = (vote(n, j, d) * *first) * *second;
      }
    }
  }

 private:
  CAPSROUTE_INLINE V vote(int n, int64_t j, int64_t d) const {
    return votes[n * input_stride + j * stride + d];
  }
};

}  // namespace capsroute::CAPSROUTE_SET
