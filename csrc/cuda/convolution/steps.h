// The steps of the spectral convolution on CUDA. capsroute/layers/convolution/ joins them.
#pragma once

#include "cuda/device/grid.h"

namespace capsroute::cuda::convolution {

constexpr int kLongestPeriod = 16;
// The most positions of a map that `find_outliers` takes.
constexpr int kMostPositions = 1024;

// [M, C, H, W] with any strides, in float32 or a half type.
struct Maps {
  void* data;
  Dtype dtype;
  int size[4];
  int64_t stride[4];
};

// A linear map in two stages, from each of the stride^2 phases of a map to its spectrum:
//
//   spectrum[f] = sum of across[f, (p, x)] down[2 (f / per_pair) + p, y] phase[y, x],  p = 0 or 1.
//
// The spectra are contiguous [F / forms, M, phases, forms, C]. The tables are contiguous too.
struct Transform {
  Maps maps;
  void* spectra;
  Dtype dtype;          // of the spectra
  const float* down;    // [period, period]
  const float* across;  // [F, 2 width], on a multiple of 16 bytes
  int period, width;    // both even, and at least the sides of a phase
  int per_pair, forms, stride;
  int reach[2];  // rows and columns from here on count as zeros

  // Forward only, optional: [M], true for maps that count as zeros.
  const bool* left_out;
  // `back` applies the transpose instead, so it writes the maps, and adds any bias [C] to them.
  bool back;
  const float* bias;
};

void transform(const Transform& call, const Stream& stream);

// Flags each sample whose windows differ in size by more than `ratio`, unless the largest size
// times the largest of the gains is within `limit`. outliers.py has the reason.
struct Search {
  Maps maps;
  int window, stride;
  const float* gains;
  int gain_count;
  float ratio, limit;
  const bool* earlier;  // optional flags, which stay set
  bool* flags;
};

void find_outliers(const Search& call, const Stream& stream);

// Adds to `target` the flagged samples' part of a convolution, or of one of its gradients, from
// the other two arrays. Unless it is the target, `y` is the gradient of the convolution.
struct Direct {
  enum Target { kX, kWeight, kY };
  Maps x, weight, y;
  Target target;
  int stride;
  const bool* flags;
};

void add_outliers(const Direct& call, const Stream& stream);

}  // namespace capsroute::cuda::convolution
