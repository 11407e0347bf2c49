// Squash and its gradient along any axis, a run of vectors at a time.
#pragma once

#include "simd/formats.h"

namespace capsroute::CAPSROUTE_SET {

// What a pack holds: adjacent elements of one vector, one element each of adjacent vectors, or the
// same where some array has a gap between those.
enum class Packing { kRows, kColumns, kScattered };

// Up to kLongest vectors, neighbours along the last outer axis. No result depends on the others.
template <typename T, Packing kPacking>
class SquashRun {
  static constexpr bool kRows = kPacking == Packing::kRows;
  using Real = RealOf<T>;

 public:
  // Across vectors, a run is several cache lines of each element, so that memory is read in order.
  static constexpr int kLongest = 256, kMultiple = kRows ? 1 : 128;

  SquashRun(const Squashing& call, const Squashing::Offsets& at, const Squashing::Offsets& next,
            int count)
      : s_(call.s, at.s, next.s),
        g_(call.grad, at.grad, next.grad),
        result_(call.result, at.result, next.result),
        count_(count),
        D_(call.D) {}

  void solve() const {
    Real squares[kLongest], length[kLongest], factor[kLongest];
    const Rows s = s_, g = g_, result = result_;
    sum(squares, [=](auto at) { return at.read(s) * at.read(s); });
    int extremes = 0;
    for (int k = 0; k < count_; ++k) {
      const Squash<Real> squash(squares[k], 1);
      length[k] = squash.length, factor[k] = squash.factor;
      extremes += needs_scaling(squares[k]);
    }
    // The passes that come last find their numbers in the cache, so they fetch the next run's.
    if (!g.data) {
      each([=, &factor](auto at) {
        at.fetch_next(s), at.fetch_next(result);
        at.write(result, at.of(factor) * at.read(s));
      });
    } else {
      Real along[kLongest], slope[kLongest];
      for (int k = 0; k < count_; ++k) slope[k] = Squash<Real>::slope(factor[k], length[k]);
      const auto direction = [=, &length](auto at) { return at.read(s) / at.of(length); };
      sum(along, [=](auto at) { return at.fetch_next(s), direction(at) * at.read(g); });
      each([=, &along, &factor, &slope](auto at) {
        at.fetch_next(g), at.fetch_next(result);
        const auto p = direction(at) * at.of(along);
        at.write(result, at.of(factor) * (at.read(g) - p) + at.of(slope) * p);
      });
    }
    for (int k = 0; extremes && k < count_; ++k) {
      if (needs_scaling(squares[k])) solve_with_scaling(k);
    }
  }

 private:
  struct Rows {
    T* data;
    int64_t between, along;  // the strides from one vector to the next, and within one
    int64_t next;            // bytes to the next run

    Rows(const Squashing::Array& array, int64_t offset, int64_t next_offset)
        : data(array.data ? static_cast<T*>(array.data) + offset : nullptr),
          between(array.stride[Squashing::kOuter - 1]),
          along(array.stride[Squashing::kOuter]),
          next((next_offset - offset) * int64_t(sizeof(T))) {}
  };

  // The pack that starts at element d of vector k.
  template <int kWidth>
  struct Place {
    using V = Pack<Real, kWidth>;
    int64_t k, d;

    CAPSROUTE_INLINE V read(const Rows& x) const {
      const T* const from = x.data + k * x.between + d * x.along;
      const int64_t step = kPacking == Packing::kScattered ? x.between : 1;
      Real numbers[kWidth];
      if (step == 1) {
        convert<kWidth>(numbers, from);
        return load<V>(numbers);
      }
      V pack{};
      CAPSROUTE_UNROLL
      for (int l = 0; l < kWidth; ++l) convert<1>(numbers, from + l * step), pack[l] = numbers[0];
      return pack;
    }

    CAPSROUTE_INLINE void write(const Rows& x, V pack) const {
      T* const to = x.data + k * x.between + d * x.along;
      const int64_t step = kPacking == Packing::kScattered ? x.between : 1;
      if (step == 1) return convert<kWidth>(to, elements(&pack));
      CAPSROUTE_UNROLL
      for (int l = 0; l < kWidth; ++l) {
        const Real number = pack[l];
        convert<1>(to + l * step, &number);
      }
    }

    // Fetches the same place in the next run. Rows need no help, since they are read in order.
    CAPSROUTE_INLINE void fetch_next(const Rows& x) const {
      if constexpr (!kRows) fetch(x.data + k * x.between + d * x.along, x.next);
    }

    // This takes an array with a number for each vector.
    CAPSROUTE_INLINE V of(const Real* numbers) const {
      return kRows ? numbers[k] - V{} : load<V>(numbers + k);
    }
  };

  // Across vectors, the elements that go through one pack before the next pack is taken.
  static constexpr int64_t kRunOfElements = 8;

  // Calls use(width, D) with the widest pack that fits in a vector. Where one pack is the whole
  // vector, D is a constant, and the loops along it vanish.
  template <int kWidth = kLanes<Real>, typename Use>
  CAPSROUTE_INLINE void with_widest(const Use& use) const {
    if constexpr (kWidth > 2) {
      if (D_ < kWidth) return with_widest<kWidth / 2>(use);
    }
    constexpr std::integral_constant<int, kWidth> width;
    D_ == kWidth ? use(width, width) : use(width, int64_t{D_});
  }

  // Calls visit(width, k, first, end) for packs across the vectors, and runs of their elements.
  template <typename Visit>
  CAPSROUTE_INLINE void each_across(const Visit visit) const {
    const int64_t count = count_, D = D_;
    for (int64_t first = 0; first < D; first += kRunOfElements) {
      const int64_t end = std::min(first + kRunOfElements, D);
      for_packs<kLanes<Real>>(0, count,
                              [=](auto width, int64_t k) { visit(width, k, first, end); });
    }
  }

  // Along a vector, the last pack overlaps the one before.
  template <typename Visit>
  CAPSROUTE_INLINE void each(const Visit visit) const {
    if constexpr (kRows) {
      with_widest([=, count = count_](auto width, auto D) {
        for (int64_t k = 0; k < count; ++k) {
          for (int64_t d = 0; d < D - width; d += width) visit(Place<width()>{k, d});
          visit(Place<width()>{k, D - width});
        }
      });
    } else {
      each_across([=](auto width, int64_t k, int64_t first, int64_t end) {
        CAPSROUTE_PRAGMA(GCC unroll 1)
        for (int64_t d = first; d < end; ++d) visit(Place<width()>{k, d});
      });
    }
  }

  template <typename Term>
  CAPSROUTE_INLINE void sum(Real* sums, const Term term) const {
    if constexpr (kRows) {
      with_widest([=, count = count_](auto width, auto D) {
        using V = Pack<Real, width()>;
        V lane{};
        for (int l = 0; l < width; ++l) lane[l] = l;
        const auto is_new = lane >= Real(-D & (width - 1));
        // The vectors' totals are folded into one pack together. `sums` has room for a whole one.
        for (int64_t first = 0; first < count; first += width) {
          V totals[width()] = {};
          const int rows = std::min<int64_t>(width, count - first);
          CAPSROUTE_PRAGMA(GCC unroll 4)
          for (int l = 0; l < rows; ++l) {
            const int64_t k = first + l;
            V total = is_new ? term(Place<width()>{k, D - width}) : V{};
            for (int64_t d = 0; d < D - width; d += width) total += term(Place<width()>{k, d});
            totals[l] = total;
          }
          store(sums + first, lane_sums<width()>(totals));
        }
      });
    } else {
      std::fill_n(sums, count_, Real(0));
      each_across([=](auto width, int64_t k, int64_t first, int64_t end) {
        Pack<Real, width()> total{};
        CAPSROUTE_PRAGMA(GCC unroll 1)
        for (int64_t d = first; d < end; ++d) total += term(Place<width()>{k, d});
        store(sums + k, total + Place<width()>{k, 0}.of(sums));
      });
    }
  }

  // One vector's elements, as common/squash.h takes them.
  struct Elements {
    int count;

    template <typename Visit>
    void each(Visit visit) const {
      for (int d = 0; d < count; ++d) visit(d);
    }

    template <typename Term>
    Real sum(Term term) const {
      Real total = 0;
      each([&](int d) { total += term(d); });
      return total;
    }

    bool any(bool condition) const { return condition; }
  };

  // For a vector whose squares overflow or underflow, or which is zero.
  __attribute__((noinline)) void solve_with_scaling(int k) const {
    const auto s = [&](int d) { return Place<1>{k, d}.read(s_)[0]; };
    const auto g = [&](int d) { return Place<1>{k, d}.read(g_)[0]; };
    const auto write = [&](int d, Real x) { Place<1>{k, d}.write(result_, Pack<Real, 1>{x}); };
    const Elements vector{D_};
    if (g_.data) return squash_gradient(vector, s, g, write);
    const Real factor = squash_at(vector, s).factor;
    vector.each([&](int d) { write(d, factor * s(d)); });
  }

  Rows s_, g_, result_;
  int count_, D_;
};

template <typename Run>
void squash_in_runs(const Squashing& call, const Threads& threads) {
  // A run stays in L1 between its passes, unless its vectors are long.
  constexpr int64_t kRunNumbers = 2048, kNumbersForAThread = 16384;
  const int64_t line = call.size[Squashing::kOuter - 1];
  const int64_t fitting = kRunNumbers / call.D / Run::kMultiple * Run::kMultiple;
  const int64_t longest = std::clamp<int64_t>(fitting, Run::kMultiple, Run::kLongest);
  const int64_t per_line = ceil_div(line, longest), runs = call.count() / line * per_line;
  const int parts =
      std::clamp<int64_t>(call.count() * call.D / kNumbersForAThread, 1, threads.count);
  threads.run(parts, [&](int part) {
    const Range range = share_of(runs, part, parts);
    const auto first_of = [&](int64_t run) { return run % per_line * longest; };
    const auto offsets_of = [&](int64_t run) {
      return call.offsets(run / per_line * line + first_of(run));
    };
    Squashing::Offsets next = offsets_of(range.begin);
    for (int64_t run = range.begin; run < range.end; ++run) {
      const Squashing::Offsets at = std::exchange(next, offsets_of(run + 1));
      Run(call, at, next, std::min(longest, line - first_of(run))).solve();
    }
  });
}

void squash(const Squashing& call, const Threads& threads) {
  const auto is_adjacent = [&](int axis) {
    return call.s.stride[axis] == 1 && (!call.grad.data || call.grad.stride[axis] == 1) &&
           call.result.stride[axis] == 1;
  };
  with_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    if (call.D > 1 && is_adjacent(Squashing::kOuter)) {
      squash_in_runs<SquashRun<T, Packing::kRows>>(call, threads);
    } else if (is_adjacent(Squashing::kOuter - 1)) {
      squash_in_runs<SquashRun<T, Packing::kColumns>>(call, threads);
    } else {
      squash_in_runs<SquashRun<T, Packing::kScattered>>(call, threads);
    }
  });
}

}  // namespace capsroute::CAPSROUTE_SET
