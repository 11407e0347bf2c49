// The layer's three products with one matrix [J·D, E]: the votes, and the gradients of the input
// capsules and of the matrix.
//
// The matrix is "packed" first: cut into panels of a few columns, each transposed so that a
// vector's lanes run along J·D, as the votes' do. Rows and columns past its edge are zeros.
#pragma once

#include "cpu/simd/vectors.h"

namespace capsroute::CAPSROUTE_SET {

// Input capsules, of any samples, that are multiplied by the same matrix.
template <typename Real>
struct Bundle {
  static constexpr int kMost = 32;
  int count = 0;
  int64_t offset[kMost];  // in x and in its gradient
  Real* votes[kMost];     // J·D numbers, padded to a whole vector
};

// The low (or high) halves of a and b, interleaved.
template <int kWidth, int kHigh>
struct Zip {
  static constexpr int source(int lane) {
    return lane % 2 * kWidth + kHigh * kWidth / 2 + lane / 2;
  }
};

// From rows of kCount numbers, end to end in kCount vectors, to a vector for each column; or back.
template <bool kBack, int kCount, typename V>
CAPSROUTE_INLINE void transpose(V (&x)[kCount]) {
  constexpr int kWidth = kLanes<Element<V>>, kHalf = kCount / 2;
  CAPSROUTE_UNROLL
  for (int done = 1; done < kCount; done *= 2) {
    V y[kCount];
    CAPSROUTE_UNROLL
    for (int k = 0; k < kHalf; ++k) {
      if constexpr (kBack) {
        y[2 * k] = shuffle<Zip<kWidth, 0>>(x[k], x[kHalf + k]);
        y[2 * k + 1] = shuffle<Zip<kWidth, 1>>(x[k], x[kHalf + k]);
      } else {
        y[k] = shuffle<Unzip<kWidth, kWidth, 1, 0>>(x[2 * k], x[2 * k + 1]);
        y[kHalf + k] = shuffle<Unzip<kWidth, kWidth, 1, 1>>(x[2 * k], x[2 * k + 1]);
      }
    }
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) x[k] = y[k];
  }
}

// The low halves of a and b, end to end.
template <int kWidth>
struct LowHalves {
  static constexpr int source(int lane) { return lane < kWidth / 2 ? lane : lane + kWidth / 2; }
};

// Copies or adds `rows` rows of fewer than 2 kCount numbers, touching nothing beside them.
template <int kCount, typename Real>
CAPSROUTE_INLINE void move_rows(Real* to, int64_t to_stride, const Real* from, int64_t from_stride,
                                int64_t rows, int columns, bool add) {
  using Piece = Pack<Real, kCount>;
  const int moved = columns & kCount;
  for (int64_t row = 0; moved && row < rows; ++row) {
    const Piece piece = load<Piece>(from + row * from_stride);
    store(to + row * to_stride, add ? piece + load<Piece>(to + row * to_stride) : piece);
  }
  if constexpr (kCount > 1) {
    if (columns == moved) return;
    move_rows<kCount / 2>(to + moved, to_stride, from + moved, from_stride, rows, columns - moved,
                          add);
  }
}

// One thread's products.
template <typename Real>
class Products {
 public:
  explicit Products(const Layer& layer)
      : rows_(layer.routing.J * layer.routing.D),
        E_(layer.E),
        vectors_(ceil_div(rows_, kWidth)),
        panels_(ceil_div(E_, kPanel)),
        input_stride_(layer.routing.votes.stride[1]),
        matrix_stride_(layer.shared ? 0 : rows_ * E_),
        few_(layer.microbatch < 4),
        x_(static_cast<const Real*>(layer.x)),
        weight_(static_cast<const Real*>(layer.weight)),
        weight_end_(weight_ + (layer.routing.I - 1) * matrix_stride_ + rows_ * E_),
        grad_x_(static_cast<Real*>(layer.grad_x)),
        grad_weight_(static_cast<Real*>(layer.grad_weight)),
        packed_{panels_, vectors_, kPanel},
        gradient_{grad_weight_ != nullptr, panels_, vectors_, kPanel},
        inputs_{panels_, kMost, kPanel} {
    if (grad_weight_) fill(gradient_.data(), panels_ * vectors_ * kPanel, V{});
    std::fill_n(inputs_.data(), panels_ * kMost * kPanel, Real(0));
  }

  // Packs the matrix of input i.
  __attribute__((noinline)) void pack(int64_t i) {
    if (std::exchange(matrix_, i * matrix_stride_) == i * matrix_stride_) return;
    V* to = packed_.data();
    for (int64_t panel = 0; panel < panels_; ++panel) {
      for (int64_t row = 0; row < rows_; row += kWidth, to += kPanel) {
        if (few_) fetch_next(weight_, panel, row);
        V w[kPanel];
        read_rows(weight_ + matrix_ + row * E_ + panel * kPanel, rows_ - row, columns(panel), w);
        transpose<false>(w);
        CAPSROUTE_UNROLL
        for (int e = 0; e < kPanel; ++e) to[e] = w[e];
        for (int e = columns(panel); e < kPanel; ++e) to[e] = V{};
      }
    }
  }

  // votes = matrix x
  void form_votes(const Bundle<Real>& bundle) const {
    gather_inputs(bundle);
    add_panel<true>(bundle, 0);
    for (int64_t panel = 1; panel < panels_; ++panel) add_panel<false>(bundle, panel);
  }

  // Takes the gradient of the bundle's votes, in their place.
  void differentiate(const Bundle<Real>& bundle) {
    for (int64_t panel = 0; grad_x_ && panel < panels_; ++panel) write_grad_x(bundle, panel);
    if (grad_weight_) add_outer_products(bundle);
  }

  // Moves this thread's sum to the matrix's gradient: over it if `first`, and else onto it.
  __attribute__((noinline)) void flush_gradient(bool first) {
    V* from = gradient_.data();
    for (int64_t panel = 0; panel < panels_; ++panel) {
      for (int64_t row = 0; row < rows_; row += kWidth, from += kPanel) {
        Real* to = grad_weight_ + matrix_ + row * E_ + panel * kPanel;
        const int64_t rows = std::min<int64_t>(kWidth, rows_ - row);
        V g[kPanel];
        CAPSROUTE_UNROLL
        for (int e = 0; e < kPanel; ++e) g[e] = from[e], from[e] = V{};
        transpose<true>(g);
        if (E_ == kPanel && rows == kWidth) {
          CAPSROUTE_UNROLL
          for (int k = 0; k < kPanel; ++k, to += kWidth) {
            store(to, first ? g[k] : g[k] + load<V>(to));
          }
        } else {
          move_rows<kPanel>(to, E_, elements(g), kPanel, rows, columns(panel), !first);
        }
      }
    }
  }

 private:
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>, kPanel = std::min(kWidth, 8);
  static constexpr int kTogether = kWidth / kPanel;  // rows of a panel in a vector: 1 or 2
  static constexpr int kMost = Bundle<Real>::kMost;

  int columns(int64_t panel) const { return std::min<int64_t>(kPanel, E_ - panel * kPanel); }
  Real* inputs(int64_t panel) const { return inputs_.data() + panel * kMost * kPanel; }

  // kWidth rows of a panel, end to end. Those past `rows` are 0; columns past `columns` are junk.
  CAPSROUTE_INLINE void read_rows(const Real* from, int64_t rows, int columns, V* w) const {
    if (rows >= kWidth && E_ == kPanel) {
      CAPSROUTE_UNROLL
      for (int k = 0; k < kPanel; ++k) w[k] = load<V>(from + k * kWidth);
    } else if (rows >= kWidth && weight_end_ - from >= (kWidth - 1) * E_ + kWidth) {
      CAPSROUTE_UNROLL
      for (int k = 0; k < kPanel; ++k, from += kTogether * E_) {
        w[k] = load<V>(from);
        if constexpr (kTogether == 2) w[k] = shuffle<LowHalves<kWidth>>(w[k], load<V>(from + E_));
      }
    } else {
      V padded[kPanel] = {};
      rows = std::min<int64_t>(rows, kWidth);
      move_rows<kPanel>(elements(padded), kPanel, from, E_, rows, columns, false);
      CAPSROUTE_UNROLL
      for (int k = 0; k < kPanel; ++k) w[k] = padded[k];
    }
  }

  // In x, one input's capsules are a sample apart, and would crowd one set of the cache.
  CAPSROUTE_INLINE void gather_inputs(const Bundle<Real>& bundle) const {
    for (int64_t panel = 0; panel < panels_; ++panel) {
      const Real* const x = x_ + panel * kPanel;
      Real* const to = inputs(panel);
      for (int n = 0, count = columns(panel); n < bundle.count; ++n) {
        __builtin_prefetch(x + bundle.offset[n] + 4 * E_);
        move_rows<kPanel>(to + n * kPanel, 0, x + bundle.offset[n], 0, 1, count, false);
      }
    }
  }

  // The arithmetic on one packed vector hides the wait for as much of the next input's matrix.
  CAPSROUTE_INLINE void fetch_next(const Real* matrices, int64_t panel, int64_t at) const {
    if (matrix_stride_ == 0) return;
    const Real* next = matrices + matrix_ + matrix_stride_ + panel * kPanel * rows_;
    next += at * columns(panel);
    CAPSROUTE_UNROLL
    for (int k = 0; k < kPanel * kWidth; k += kCacheLine / sizeof(Real)) {
      __builtin_prefetch(next + k);
    }
  }

  template <bool kFirst>
  __attribute__((noinline)) void add_panel(const Bundle<Real>& bundle, int64_t panel) const {
    const V* packed = packed_.data() + panel * vectors_ * kPanel;
    const Real* const first = inputs(panel);
    const int64_t length = rows_, ahead = input_stride_, count = bundle.count;
    for (int64_t at = 0; at < length; at += kWidth, packed += kPanel) {
      if (!few_) fetch_next(weight_, panel, at);
      V w[kPanel];
      CAPSROUTE_UNROLL
      for (int e = 0; e < kPanel; ++e) w[e] = packed[e];
      const Real* x = first;
      for (int n = 0; n < count; ++n, x += kPanel) {
        Real* votes = bundle.votes[n] + at;
        if (kFirst) __builtin_prefetch(votes + ahead, 1);
        V sum = kFirst ? w[0] * x[0] : w[0] * x[0] + load<V>(votes);
        CAPSROUTE_UNROLL
        for (int e = 1; e < kPanel; ++e) sum += w[e] * x[e];
        store(votes, sum);
      }
    }
  }

  __attribute__((noinline)) void write_grad_x(const Bundle<Real>& bundle, int64_t panel) const {
    for (int first = 0; first < bundle.count; first += kTogether) {
      const auto member = [&](int k) { return std::min(first + k, bundle.count - 1); };
      const V* w = packed_.data() + panel * vectors_ * kPanel;
      V sum[kWidth] = {};
      for (int64_t at = 0; at < rows_; at += kWidth, w += kPanel) {
        CAPSROUTE_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          const Real* grad = bundle.votes[member(k)] + at;
          const V g = load<V>(grad);
          __builtin_prefetch(grad + input_stride_);
          CAPSROUTE_UNROLL
          for (int e = 0; e < kPanel; ++e) sum[k * kPanel + e] += g * w[e];
        }
      }
      const V total = lane_sums<kWidth>(sum);
      for (int k = 0; k < kTogether; ++k) {
        Real* to = grad_x_ + bundle.offset[member(k)] + panel * kPanel;
        __builtin_prefetch(to + 4 * E_, 1);
        move_rows<kPanel>(to, 0, elements(&total) + k * kPanel, 0, 1, columns(panel), false);
      }
    }
  }

  __attribute__((noinline)) void add_outer_products(const Bundle<Real>& bundle) {
    gather_inputs(bundle);
    V* to = gradient_.data();
    for (int64_t panel = 0; panel < panels_; ++panel) {
      for (int64_t at = 0; at < rows_; at += kWidth, to += kPanel) {
        fetch_next(grad_weight_, panel, at);
        V sum[kPanel] = {};
        const Real* x = inputs(panel);
        for (int n = 0; n < bundle.count; ++n, x += kPanel) {
          const V g = load<V>(bundle.votes[n] + at);
          CAPSROUTE_UNROLL
          for (int e = 0; e < kPanel; ++e) sum[e] += g * x[e];
        }
        CAPSROUTE_UNROLL
        for (int e = 0; e < kPanel; ++e) to[e] += sum[e];
      }
    }
  }

  const int64_t rows_, E_, vectors_, panels_, input_stride_, matrix_stride_;
  const bool few_;  // so few samples that packing takes longer than the products
  const Real *const x_, *const weight_, *const weight_end_;
  Real *const grad_x_, *const grad_weight_;
  int64_t matrix_ = -1;  // where the packed matrix lies in the weight
  Buffer<V> packed_, gradient_;
  Buffer<Real> inputs_;
};

}  // namespace capsroute::CAPSROUTE_SET
