// Copies between a range of a map's positions and working memory, where lanes are positions.
#pragma once

#include "cpu/simd/matrices.h"
#include "map_problem.h"

namespace capsroute::CAPSROUTE_SET {

// A plane is one of the I J D numbers, at every position. In working memory, the vectors of two
// planes are `plane_stride` numbers apart, and those of two groups of positions `group_stride`.
template <typename T>
class Planes {
  using Real = RealOf<T>;

 public:
  Planes(const MapProblem& call, Range positions, Real* data, int64_t plane_stride,
         int64_t group_stride)
      : call_(call),
        positions_(positions),
        data_(data),
        plane_stride_(plane_stride),
        group_stride_(group_stride) {}

  void read(const MapProblem::Array& array, int64_t inputs) const { copy<false>(array, inputs); }
  void write(const MapProblem::Array& array, int64_t inputs) const { copy<true>(array, inputs); }

 private:
  static constexpr int kWidth = kLanes<Real>;
  // A run is too short for the processor to fetch by itself, so that of a later plane is fetched.
  static constexpr int kPlanesAhead = 4;

  // Takes each run of positions that are evenly spaced, a vote at a time.
  template <bool kWrites>
  __attribute__((noinline)) void copy(const MapProblem::Array& array, int64_t inputs) const {
    const int64_t J = call_.routing.J, D = call_.routing.D;
    int64_t line = 1, step = 1;
    for (int axis = MapProblem::kAxes - 1; axis >= 0; --axis) {
      if (call_.size[axis] == 1) continue;
      if (line == 1) step = array.position_stride[axis];
      if (array.position_stride[axis] != line * step) break;
      line *= call_.size[axis];
    }
    for (int64_t position = positions_.begin; position < positions_.end;) {
      const int64_t count = std::min(positions_.end - position, line - position % line);
      T* start = static_cast<T*>(array.data);
      for (int64_t axis = MapProblem::kAxes - 1, left = position; axis >= 0; --axis) {
        start += left % call_.size[axis] * array.position_stride[axis];
        left /= call_.size[axis];
      }
      const int64_t first = position - positions_.begin;
      for (int64_t i = 0; i < inputs; ++i) {
        for (int64_t j = 0; j < J; ++j) {
          T* const vote = start + i * array.stride[0] + j * array.stride[1];
          copy_vote<kWrites>({vote, array.stride[2], step}, array.stride[1],
                             data_ + (i * J + j) * D * plane_stride_, {first, first + count});
        }
      }
      position += count;
    }
  }

  // `map` is [D, the run], and the next vote's is `next` numbers after it.
  template <bool kWrites>
  CAPSROUTE_INLINE void copy_vote(Matrix<T> map, int64_t next, Real* vote, Range run) const {
    const int64_t D = call_.routing.D, group_stride = group_stride_;
    for (int64_t at = run.begin, count; at < run.end; at += count, map = map.from(0, count)) {
      const int64_t lane = at % kWidth, left = run.end - at;
      const Matrix<Real> own{vote + at / kWidth * group_stride + lane, plane_stride_};
      if (map.column != 1 || lane > 0 || left < kWidth) {
        count = std::min(left, kWidth - lane);
        kWrites ? convert_matrix(map, own, D, count) : convert_matrix(own, map, D, count);
        continue;
      }
      count = left - left % kWidth;
      for (int64_t d = 0; d < D; ++d) {
        const int64_t ahead =
            kPlanesAhead * map.row + (d + kPlanesAhead < D ? 0 : next - D * map.row);
        T* const plane = map.from(d, 0).data;
        Real* lanes = own.from(d, 0).data;
        for (int64_t k = 0; k < count; k += kWidth, lanes += group_stride) {
          fetch<2>(plane + k, ahead * int64_t(sizeof(T)));
          kWrites ? convert<kWidth>(plane + k, lanes) : convert<kWidth>(lanes, plane + k);
        }
      }
    }
  }

  const MapProblem& call_;
  const Range positions_;
  Real* const data_;
  const int64_t plane_stride_, group_stride_;
};

}  // namespace capsroute::CAPSROUTE_SET
