// One small matrix product, and the convolutions' steps made of it.
#pragma once

#include "cpu/simd/matrices.h"

namespace capsroute::CAPSROUTE_SET::convolution {
namespace {

using V = Vector<float>;
constexpr int kWidth = kLanes<float>;
// A strip is the part of a product that is summed in registers. It fills three quarters of the
// registers: 24 of AVX-512's, 12 of AVX2's.
constexpr int kStripRows = 6, kStripVectors = kWidth / 4, kPanel = kStripVectors * kWidth;

using Matrix = CAPSROUTE_SET::Matrix<float>;

// Memory that the next product will want, handed out so that this one fetches it a line at a time.
struct Upcoming {
  static constexpr int kLine = kCacheLine / sizeof(float);
  struct {
    const float* data;
    int64_t count;
  } spans[3] = {};

  const float* take(int64_t lines) {
    for (auto& span : spans) {
      if (span.count <= 0) continue;
      const float* start = span.data;
      span.data += std::min(span.count, lines * kLine), span.count -= lines * kLine;
      return start;
    }
    return nullptr;
  }
};

template <int kRows, int kVectors>
CAPSROUTE_INLINE void multiply_strip(int rows, int64_t K, Matrix a, Matrix b, Matrix c,
                                     bool accumulate, const float* upcoming) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_strip<kRows - 1, kVectors>(rows, K, a, b, c, accumulate, upcoming);
    }
  }
  V sums[kRows][kVectors] = {};
  uintptr_t line = reinterpret_cast<uintptr_t>(upcoming ? upcoming : b.data);
  const int step = upcoming ? kCacheLine : 0;
  for (int64_t k = 0; k < K; ++k, line += step) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    V right[kVectors];
    CAPSROUTE_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load<V>(b.data + k * b.row + v * kWidth);
    CAPSROUTE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const V left = splat(a.data[i * a.row + k * a.column]);
      CAPSROUTE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] += left * right[v];
    }
  }
  CAPSROUTE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    CAPSROUTE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = c.data + i * c.row + v * kWidth;
      store(to, accumulate ? sums[i][v] + load<V>(to) : sums[i][v]);
    }
  }
}

// c [M, N] becomes, or gains, a [M, K] times b [K, N]. Rows of b and c are whole vectors.
template <int kVectors = kStripVectors>
void multiply(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c,
              bool accumulate = false, Upcoming upcoming = {}) {
  int64_t j = 0;
  for (; j + kVectors * kWidth <= N; j += kVectors * kWidth) {
    for (int64_t i = 0; i < M; i += kStripRows) {
      multiply_strip<kStripRows, kVectors>(std::min<int64_t>(M - i, kStripRows), K, a.from(i, 0),
                                           b.from(0, j), c.from(i, j), accumulate,
                                           upcoming.take(K));
    }
  }
  if constexpr (kVectors > 1) {
    if (j < N) multiply<kVectors - 1>(M, N - j, K, a, b.from(0, j), c.from(0, j), accumulate);
  }
}

Matrix matrix(const Array<3>& x, int64_t g) {
  return {x.data + g * x.stride[0], x.stride[1], x.stride[2]};
}

// Copies `count` channels of a map to or from a panel [h, w, kPanel], whose channels are adjacent.
template <bool kToMap>
void copy_panel(const Array<4>& maps, float* map, int count, float* panel) {
  const int64_t h = maps.size[2], w = maps.size[3], step = maps.stride[1];
  constexpr int kAtOnce = std::min(kPanel, kRowMultiple);
  for (int first = 0; first < count; first += kAtOnce) {
    for (int64_t y = 0; y < h; ++y) {
      for (int64_t x = 0; x < w; ++x) {
        float* far = map + first * step + y * maps.stride[2] + x * maps.stride[3];
        float* near = panel + (y * w + x) * kPanel + first;
        CAPSROUTE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) {
          kToMap ? far[n * step] = near[n] : near[n] = far[n * step];
        }
      }
    }
  }
}

// `count` channels of one map, between the stages in a panel [rows of down, w, kPanel].
void transform_panel(const Transform& t, float* map, Matrix spectra, int count) {
  alignas(kCacheLine) float panel[kLongestSide * kLongestSide * kPanel];
  alignas(kCacheLine) float halfway[kLongestSide * kLongestSide * kPanel];
  const int64_t h = t.maps.size[2], w = t.maps.size[3], F = t.across.size[0], n = t.down.size[0];
  const Matrix down{t.down.data, t.down.stride[0], t.down.stride[1]};
  const Matrix across{t.across.data, t.across.stride[0], t.across.stride[1]};
  const bool in_place = t.maps.stride[1] == 1;
  const auto column = [&](int64_t x) {
    return in_place ? Matrix{map + x * t.maps.stride[3], t.maps.stride[2]}
                    : Matrix{panel + x * kPanel, w * kPanel};
  };
  const auto half_column = [&](int64_t x) { return Matrix{halfway + x * kPanel, w * kPanel}; };
  const auto pair = [&](int64_t f) {
    return Matrix{halfway + f / t.per_pair * 2 * w * kPanel, kPanel};
  };
  if (t.back) {
    for (int64_t f = 0; f < F; f += t.per_pair) {
      multiply(2 * w, count, std::min(t.per_pair, F - f), across.from(f, 0).transposed(),
               spectra.from(f, 0), pair(f));
    }
    for (int64_t x = 0; x < w; ++x) {
      multiply(h, count, n, down.transposed(), half_column(x), column(x));
    }
    if (!in_place) copy_panel<true>(t.maps, map, count, panel);
  } else {
    if (!in_place) copy_panel<false>(t.maps, map, count, panel);
    for (int64_t x = 0; x < w; ++x) multiply(n, count, h, down, column(x), half_column(x));
    for (int64_t f = 0; f < F; f += t.per_pair) {
      multiply(std::min(t.per_pair, F - f), count, 2 * w, across.from(f, 0), pair(f),
               spectra.from(f, 0));
    }
  }
}

}  // namespace

void multiply_batch(const Product& p, const Threads& threads) {
  threads.run(threads.count, [&](int thread) {
    const Range range = share_of(p.out.size[0], thread, threads.count);
    for (int64_t g = range.begin; g < range.end; ++g) {
      Upcoming upcoming;
      int span = 0;
      for (const Array<3>* x : {&p.b, &p.a, &p.out}) {
        if (g + 1 < range.end) upcoming.spans[span++] = {matrix(*x, g + 1).data, x->stride[0]};
      }
      multiply(p.out.size[1], p.out.size[2], p.a.size[2], matrix(p.a, g), matrix(p.b, g),
               matrix(p.out, g), p.accumulate, upcoming);
    }
  });
}

void transform(const Transform& t, const Threads& threads) {
  threads.run(threads.count, [&](int thread) {
    const Range range = share_of(t.maps.size[0], thread, threads.count);
    const int64_t N = t.maps.size[1];
    for (int64_t m = range.begin; m < range.end; ++m) {
      for (int64_t n = 0; n < N; n += kPanel) {
        transform_panel(t, t.maps.data + m * t.maps.stride[0] + n * t.maps.stride[1],
                        {t.spectra.data + m * t.spectra.stride[1] + n, t.spectra.stride[0]},
                        std::min<int64_t>(kPanel, N - n));
      }
    }
  });
}

}  // namespace capsroute::CAPSROUTE_SET::convolution
