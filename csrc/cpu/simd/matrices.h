// Copies of small matrices between any two layouts and number formats.
#pragma once

#include "formats.h"

namespace capsroute::CAPSROUTE_SET {

template <typename T>
struct Matrix {
  T* data;
  int64_t row, column = 1;  // strides

  Matrix from(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// Rows become columns. The first steps stay within 16 bytes, where shuffles are cheapest.
template <int kDone = 1, int kCount, typename V>
CAPSROUTE_INLINE void transpose(V (&x)[kCount]) {
  if constexpr (kDone < kCount) {
    constexpr int kNear = std::min<int>(kCount, 16 / sizeof(Element<V>));
    constexpr int kSpan = kDone < kNear ? kNear : kCount, kUnit = kDone < kNear ? 1 : kNear;
    V y[kCount];
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount / 2; ++k) {
      y[k] = shuffle<Unzip<kCount, kSpan, kUnit, 0>>(x[2 * k], x[2 * k + 1]);
      y[kCount / 2 + k] = shuffle<Unzip<kCount, kSpan, kUnit, 1>>(x[2 * k], x[2 * k + 1]);
    }
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) x[k] = y[k];
    transpose<2 * kDone>(x);
  }
}

// It is out of line because a loop around it would keep, and spill, an address for each row.
template <int kCount, typename To, typename From>
__attribute__((noinline)) void convert_square(To* to, int64_t to_stride, const From* from,
                                              int64_t from_stride) {
  Pack<RealOf<To>, kCount> square[kCount];
  CAPSROUTE_UNROLL
  for (int k = 0; k < kCount; ++k) convert<kCount>(elements(square + k), from + k * from_stride);
  transpose(square);
  CAPSROUTE_UNROLL
  for (int k = 0; k < kCount; ++k) convert<kCount>(to + k * to_stride, elements(square + k));
}

// Turns `rows` rows of `length` numbers into `length` rows, in the largest squares that fit. The
// last square along each side overlaps the one before, so nothing past the edges is touched.
template <typename To, typename From, int kCount = kLanes<RealOf<To>>>
__attribute__((noinline)) void convert_transposed(To* to, int64_t to_stride, const From* from,
                                                  int64_t from_stride, int64_t rows,
                                                  int64_t length) {
  if constexpr (kCount > 1) {
    if (rows < kCount || length < kCount) {
      return convert_transposed<To, From, kCount / 2>(to, to_stride, from, from_stride, rows,
                                                      length);
    }
  }
  for (int64_t row = 0; row < rows; row += kCount) {
    for (int64_t column = 0; column < length; column += kCount) {
      const int64_t i = std::min(row, rows - kCount), j = std::min(column, length - kCount);
      convert_square<kCount>(to + j * to_stride + i, to_stride, from + i * from_stride + j,
                             from_stride);
    }
  }
}

// Converts a matrix of `rows` by `columns` numbers, with vectors wherever the strides allow.
template <typename To, typename From>
__attribute__((noinline)) void convert_matrix(Matrix<To> to, Matrix<From> from, int64_t rows,
                                              int64_t columns) {
  if (from.column != 1 && from.row == 1) {
    to = to.transposed(), from = from.transposed(), std::swap(rows, columns);
  }
  if (from.column == 1 && to.column == 1) {
    return convert_rows(to.data, to.row, from.data, from.row, rows, columns);
  }
  if (from.column == 1 && to.row == 1) {
    return convert_transposed(to.data, to.column, from.data, from.row, rows, columns);
  }
  for (int64_t i = 0; i < rows; ++i) {
    convert_strided(to.from(i, 0).data, to.column, from.from(i, 0).data, from.column, columns);
  }
}

}  // namespace capsroute::CAPSROUTE_SET
