// Between maps and their spectra, in float32 whatever is stored.
//
// A block has one map's 32 channels, a lane for each, and takes its phases in turn. A warp holds
// two rows in registers, and the rows meet in a tile in shared memory.
#include "cuda/device/numbers.cuh"
#include "steps.h"

namespace capsroute::cuda::convolution {
namespace {

// A tile is [period, width, kPitch], so that lanes along either axis use different banks.
constexpr int kPitch = kWarp + 1;

template <int kWidth>
class Block {
  using Rows = float[2 * kWidth];

 public:
  CAPSROUTE_DEVICE explicit Block(const Transform& call)
      : call(call),
        maps(call.maps),
        tile(reinterpret_cast<float*>(shared_memory())),
        warp(thread_index() / kWarp),
        lane(lane_index()),
        map(block_index() / (maps.size[1] / kWarp)),
        first_channel(block_index() % (maps.size[1] / kWarp) * kWarp) {}

  CAPSROUTE_DEVICE void forward(int phase) const {
    const bool left_out = call.left_out && call.left_out[map];
    const int height = count(phase / call.stride, left_out ? 0 : call.reach[0]);
    const int width = count(phase % call.stride, call.reach[1]);
    with_narrow_type(maps.dtype, [&](auto type) {
      each_element(phase, height, [&](float& number, int, int x, int, int64_t at) {
        number = x < width ? load<decltype(type)>(maps.data, at) : 0;
      });
    });
    block_sync();
    Rows rows;
    mix_rows(rows, height, call.period, 1);
    with_narrow_type(call.dtype, [&](auto type) {
      CAPSROUTE_KEEP_LOOP
      for (int f = warp * call.per_pair; f < (warp + 1) * call.per_pair; ++f) {
        float sums[4] = {};
        CAPSROUTE_UNROLL
        for (int q = 0; q < kWidth / 2; ++q) {
          const Quad<float> factors = across(f)[q];
          CAPSROUTE_UNROLL
          for (int k = 0; k < 4; ++k) sums[k] += factors.x[k] * rows[4 * q + k];
        }
        store<decltype(type)>(call.spectra, in_spectra(phase, f),
                              (sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    });
  }

  CAPSROUTE_DEVICE void back(int phase) const {
    Rows pair = {}, rows;
    const int end = (warp + 1) * call.per_pair;
    CAPSROUTE_KEEP_LOOP
    for (int first = warp * call.per_pair; first < end; first += 2 * kWidth) {
      // Many loads at once hide their latency. They wait in the thread's own part of the tile.
      with_narrow_type(call.dtype, [&](auto type) {
        CAPSROUTE_UNROLL
        for (int k = 0; k < 2 * kWidth; ++k) {
          const int f = first + k < end ? first + k : first;
          rows[k] = load<decltype(type)>(call.spectra, in_spectra(phase, f));
        }
      });
      CAPSROUTE_UNROLL
      for (int k = 0; k < 2 * kWidth; ++k) own(k) = rows[k];
      CAPSROUTE_KEEP_LOOP
      for (int f = first; f < end && f < first + 2 * kWidth; ++f) {
        const float number = own(f - first);
        CAPSROUTE_UNROLL
        for (int q = 0; q < kWidth / 2; ++q) {
          const Quad<float> factors = across(f)[q];
          CAPSROUTE_UNROLL
          for (int k = 0; k < 4; ++k) pair[4 * q + k] += factors.x[k] * number;
        }
      }
    }
    share(pair);
    mix_rows(rows, call.period, 1, call.period);
    block_sync();  // all have read the pairs
    share(rows);
    const int row = phase / call.stride, column = phase % call.stride;
    const int height = count(row, call.reach[0]), width = count(column, call.reach[1]);
    const int columns = count(column, maps.size[3]);
    with_narrow_type(maps.dtype, [&](auto type) {
      each_element(phase, count(row, maps.size[2]),
                   [&](float& number, int y, int x, int channel, int64_t at) {
                     if (x >= columns) return;
                     const float bias = call.bias ? call.bias[channel] : 0;
                     store<decltype(type)>(maps.data, at,
                                           y < height && x < width ? number + bias : 0);
                   });
    });
  }

 private:
  // How many of first, first + stride, ... are below `end`.
  CAPSROUTE_DEVICE int count(int first, int end) const {
    return (end - first + call.stride - 1) / call.stride;
  }

  // Visits the tile's first `height` rows, each number with its offset in the maps. Lanes go along
  // the channels or along the positions, whichever are closer in memory.
  template <typename Visit>
  CAPSROUTE_DEVICE void each_element(int phase, int height, Visit visit) const {
    const int64_t* const stride = maps.stride;
    const int64_t start = map * stride[0] + first_channel * stride[1] +
                          phase / call.stride * stride[2] + phase % call.stride * stride[3];
    const int64_t down = call.stride * stride[2];
    const auto element = [&](int y, int x, int c) {
      visit(tile[(y * kWidth + x) * kPitch + c], y, x, first_channel + c,
            start + c * stride[1] + y * down + x * call.stride * stride[3]);
    };
    const int warps = call.period / 2;
    if (stride[1] < stride[3]) {
      CAPSROUTE_KEEP_LOOP
      for (int y = warp; y < height; y += warps) {
        CAPSROUTE_UNROLL
        for (int x = 0; x < kWidth; ++x) element(y, opaque(x), lane);
      }
    } else {
      CAPSROUTE_KEEP_LOOP
      for (int position = lane; position < height * kWidth; position += kWarp) {
        CAPSROUTE_UNROLL_BY_4
        for (int c = warp; c < kWarp; c += warps) element(position / kWidth, position % kWidth, c);
      }
    }
  }

  CAPSROUTE_DEVICE const Quad<float>* across(int f) const {
    return reinterpret_cast<const Quad<float>*>(call.across) + f * (kWidth / 2);
  }

  CAPSROUTE_DEVICE int64_t in_spectra(int phase, int f) const {
    const int C = maps.size[1], row = call.stride * call.stride * call.forms * C;
    const int shift = call.forms - 1;  // there are 1 or 2
    const int column = (phase * call.forms + (f & shift)) * C + first_channel + lane;
    return (int64_t{f >> shift} * maps.size[0] + map) * row + column;
  }

  // The thread's numbers in the warp's two rows of the tile.
  CAPSROUTE_DEVICE float& own(int k) const { return tile[(2 * warp * kWidth + k) * kPitch + lane]; }

  // The warp's two rows of `down` times the tile, where the strides say if `down` is transposed.
  CAPSROUTE_DEVICE void mix_rows(Rows& rows, int height, int row_stride, int column_stride) const {
    CAPSROUTE_UNROLL
    for (float& number : rows) number = 0;
    CAPSROUTE_KEEP_LOOP
    for (int y = 0; y < height; ++y) {
      const float* const factors = call.down + 2 * warp * row_stride + y * column_stride;
      const float first = factors[0], second = factors[row_stride];
      CAPSROUTE_UNROLL
      for (int x = 0; x < kWidth; ++x) {
        const float number = tile[(y * kWidth + x) * kPitch + lane];
        rows[x] += first * number, rows[kWidth + x] += second * number;
      }
    }
  }

  CAPSROUTE_DEVICE void share(const Rows& rows) const {
    CAPSROUTE_UNROLL
    for (int k = 0; k < 2 * kWidth; ++k) own(k) = rows[k];
    block_sync();
  }

  const Transform& call;
  const Maps& maps;
  float* const tile;
  const int warp, lane, map, first_channel;
};

template <int kWidth, bool kBack>
CAPSROUTE_KERNEL_FOR(kLongestPeriod / 2 * kWarp, kWidth <= 10 ? 3 : 2)
void transform_kernel(CAPSROUTE_ARGUMENT const Transform call) {
  const Block<kWidth> block(call);
  CAPSROUTE_KEEP_LOOP
  for (int phase = 0; phase < call.stride * call.stride; ++phase) {
    if (phase > 0) block_sync();  // all are done with the last phase's tile
    kBack ? block.back(phase) : block.forward(phase);
  }
}

}  // namespace

void transform(const Transform& call, const Stream& stream) {
  const Grid grid(int64_t{call.maps.size[0]} * (call.maps.size[1] / kWarp), call.period / 2 * kWarp,
                  call.period * call.width * kPitch * sizeof(float));
  with_constant<2, 4, 6, 8, 10, 12, 14, 16>(call.width, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch_kernel(call.back ? transform_kernel<kWidth, true> : transform_kernel<kWidth, false>,
                  grid, call, stream);
  });
}

}  // namespace capsroute::cuda::convolution
