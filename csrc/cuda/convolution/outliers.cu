// The samples that the spectral method would get wrong: finding them, and convolving them directly.
// Both are always launched, so the host never waits to hear whether there are any.
#include "cuda/device/numbers.cuh"
#include "steps.h"

namespace capsroute::cuda::convolution {
namespace {

constexpr int kSearchThreads = 1024, kDirectThreads = 256, kBlocksForASample = 16;

CAPSROUTE_DEVICE int64_t offset(const Maps& maps, int m, int c, int y, int x) {
  return m * maps.stride[0] + c * maps.stride[1] + y * maps.stride[2] + x * maps.stride[3];
}

CAPSROUTE_DEVICE float largest_in_warp(float x) {
  for (int distance = 1; distance < kWarp; distance *= 2)
    x = std::fmax(x, shuffle_xor(x, distance));
  return x;
}

// A block for each sample.
CAPSROUTE_KERNEL(kSearchThreads) void search_kernel(CAPSROUTE_ARGUMENT const Search call) {
  const Maps& maps = call.maps;
  const int sample = block_index(), C = maps.size[1], H = maps.size[2], W = maps.size[3];
  float* const squares = reinterpret_cast<float*>(shared_memory());
  with_narrow_type(maps.dtype, [&](auto type) {
    for (int position = thread_index() / kWarp; position < H * W;
         position += kSearchThreads / kWarp) {
      const int64_t start = offset(maps, sample, 0, position / W, position % W);
      float sum[1] = {};
      CAPSROUTE_UNROLL_BY_4
      for (int c = lane_index(); c < C; c += kWarp) {
        const float number = load<decltype(type)>(maps.data, start + c * maps.stride[1]);
        sum[0] += number * number;
      }
      sum_over_lanes(sum, kWarp);
      if (lane_index() == 0) squares[position] = sum[0];
    }
  });
  block_sync();
  if (thread_index() >= kWarp) return;

  const int k = call.window, rows = (H - k) / call.stride + 1, columns = (W - k) / call.stride + 1;
  float largest = 0, smallest = INFINITY, gain = 0;
  for (int window = lane_index(); window < rows * columns; window += kWarp) {
    const float* const corner = squares + (window / columns * W + window % columns) * call.stride;
    float sum = 0;
    for (int y = 0; y < k; ++y) {
      for (int x = 0; x < k; ++x) sum += corner[y * W + x];
    }
    const float size = sum == sum ? std::sqrt(sum / (float(C) * k * k)) : INFINITY;
    largest = std::fmax(largest, size), smallest = std::fmin(smallest, size);
  }
  for (int n = lane_index(); n < call.gain_count; n += kWarp) gain = std::fmax(gain, call.gains[n]);
  largest = largest_in_warp(largest), smallest = -largest_in_warp(-smallest);
  gain = largest_in_warp(gain);
  // Written so that infinity is never safe.
  const bool safe = largest - call.ratio * smallest <= 0 || gain * largest <= call.limit;
  if (lane_index() == 0) call.flags[sample] = !safe || (call.earlier && call.earlier[sample]);
}

CAPSROUTE_DEVICE float at(const Maps& maps, int m, int c, int y, int x) {
  float number;
  with_narrow_type(maps.dtype, [&](auto type) {
    number = load<decltype(type)>(maps.data, offset(maps, m, c, y, x));
  });
  return number;
}

// Adds term(c, y, x) to every `step`-th element of one map from `first` on, channels innermost.
template <typename Term>
CAPSROUTE_DEVICE void add_to_map(const Maps& maps, int m, int64_t first, int step, Term term) {
  const int C = maps.size[1], W = maps.size[3];
  for (int64_t index = first; index < int64_t{C} * maps.size[2] * W; index += step) {
    const int c = index % C, y = index / C / W, x = index / C % W;
    const float sum = at(maps, m, c, y, x) + term(c, y, x);
    with_narrow_type(maps.dtype, [&](auto type) {
      store<decltype(type)>(maps.data, offset(maps, m, c, y, x), sum);
    });
  }
}

// The sum of term(a, b, c) over the three ranges, the last added up apart to round less.
template <typename Skip, typename Term>
CAPSROUTE_DEVICE float sum_over(int first, int second, int third, Skip skip, Term term) {
  float total = 0;
  for (int a = 0; a < first; ++a) {
    for (int b = 0; b < second; ++b) {
      if (skip(a, b)) continue;
      float sum = 0;
      for (int c = 0; c < third; ++c) sum += term(a, b, c);
      total += sum;
    }
  }
  return total;
}

// For x and y, kBlocksForASample blocks share each sample.
CAPSROUTE_KERNEL(kDirectThreads) void sample_kernel(CAPSROUTE_ARGUMENT const Direct call) {
  const int sample = block_index() / kBlocksForASample, k = call.weight.size[2], s = call.stride;
  if (!call.flags[sample]) return;
  constexpr int kStep = kBlocksForASample * kDirectThreads;
  const int first = grid_index<kDirectThreads>() % kStep;
  if (call.target == Direct::kY) {
    return add_to_map(call.y, sample, first, kStep, [&](int n, int y, int x) {
      return sum_over(
          k, k, call.x.size[1], [](int, int) { return false; },
          [&](int p, int q, int c) {
            return at(call.x, sample, c, y * s + p, x * s + q) * at(call.weight, n, c, p, q);
          });
    });
  }
  add_to_map(call.x, sample, first, kStep, [&](int c, int y, int x) {
    const auto unseen = [&](int i, int j) {
      return y < i * s || y >= i * s + k || x < j * s || x >= j * s + k;
    };
    return sum_over(
        call.y.size[2], call.y.size[3], call.y.size[1], unseen, [&](int i, int j, int n) {
          return at(call.y, sample, n, i, j) * at(call.weight, n, c, y - i * s, x - j * s);
        });
  });
}

// A block for each output channel.
CAPSROUTE_KERNEL(kDirectThreads) void weight_kernel(CAPSROUTE_ARGUMENT const Direct call) {
  const int n = block_index(), B = call.x.size[0], s = call.stride;
  bool flagged = false;
  for (int sample = thread_index(); sample < B; sample += kDirectThreads)
    flagged |= call.flags[sample];
  if (!block_any(flagged)) return;
  add_to_map(call.weight, n, thread_index(), kDirectThreads, [&](int c, int p, int q) {
    const auto unflagged = [&](int sample, int) { return !call.flags[sample]; };
    return sum_over(B, call.y.size[2], call.y.size[3], unflagged, [&](int sample, int i, int j) {
      return at(call.y, sample, n, i, j) * at(call.x, sample, c, i * s + p, j * s + q);
    });
  });
}

}  // namespace

void find_outliers(const Search& call, const Stream& stream) {
  const int* const size = call.maps.size;
  launch_kernel(search_kernel, Grid(size[0], kSearchThreads, size[2] * size[3] * sizeof(float)),
                call, stream);
}

void add_outliers(const Direct& call, const Stream& stream) {
  if (call.target == Direct::kWeight) {
    return launch_kernel(weight_kernel, Grid(call.weight.size[0], kDirectThreads), call, stream);
  }
  launch_kernel(sample_kernel, Grid(int64_t{call.x.size[0]} * kBlocksForASample, kDirectThreads),
                call, stream);
}

}  // namespace capsroute::cuda::convolution
