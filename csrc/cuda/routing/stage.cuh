// One step's votes in shared memory: how they are laid out, copied in, read and copied out.
//
// A warp copies just the slices that its own lanes read, so a stage needs no block barrier.
#pragma once

#include <climits>

#include "thread_map.cuh"

namespace capsroute::cuda {

// Slices lie end to end, each with its 16-byte chunks permuted so that eight neighbouring lanes
// read eight different groups of banks. An odd number of chunks does that by itself.
template <typename K>
class StageLayout {
  using T = typename K::T;
  using Real = typename K::Real;
  using Slice = typename K::Slice;
  static constexpr int kMaxChunks = Slice::kSize / Chunk<T>::kSize;

 public:
  CAPSROUTE_DEVICE explicit StageLayout(const ThreadMap<K>& map)
      : map_(map), own_(K::kFast ? opaque(map.shared + place(own_number(), 0)) : 0) {}

  CAPSROUTE_DEVICE int slice_bytes() const { return map_.quads() * 4 * sizeof(T); }
  CAPSROUTE_DEVICE int swizzle(int number) const {
    return (chunks() == 4 ? number >> 1 & 3 : chunks() == 2 ? number >> 2 & 1 : 0) * kChunk;
  }

  // The part of the stage at byte `stage` that holds the threads' n-th rows.
  CAPSROUTE_DEVICE int part(int stage, int n) const { return stage + n * map_.job.plan.part_bytes; }

  // Zeros, unless it is `wanted`.
  CAPSROUTE_DEVICE Slice read(int stage, int n, bool wanted) const {
    Slice slice;
    CAPSROUTE_UNROLL
    for (int c = 0; c < kMaxChunks; ++c) {
      const int address = opaque(own(stage, n, c * kChunk));
      Chunk<T> chunk{};
      if (wanted && c < chunks()) chunk = *at_shared<Chunk<T>>(address);
      chunk.widen(slice, c);
    }
    return slice;
  }

  CAPSROUTE_DEVICE void write(int stage, int n, const Slice& slice) const {
    CAPSROUTE_UNROLL
    for (int c = 0; c < kMaxChunks; ++c) {
      Chunk<T> chunk;
      chunk.narrow(slice, c);
      if (map_.active() && c < chunks()) *at_shared<Chunk<T>>(own(stage, n, c * kChunk)) = chunk;
    }
  }

  CAPSROUTE_DEVICE Quad<Real> read_own_quad(int stage, int n, int q) const {
    return read_quad(q, [&](int byte) { return own(stage, n, byte); });
  }

  // A slice that must not be rounded to a half type needs twice its place. It then goes through in
  // two rounds, of which each takes every second quad.
  static constexpr int kRounds = sizeof(Real) / sizeof(T);
  CAPSROUTE_DEVICE void write_unrounded(int stage, int n, const Slice& slice, int round) const {
    if constexpr (kRounds == 1) {
      write(stage, n, slice);
    } else {
      CAPSROUTE_UNROLL
      for (int c = 0; c < kMaxChunks; ++c) {
        const Quad<Real> quad = each(slice.quad[2 * c], [&](Real x, int e) {
          return round ? slice.quad[2 * c + 1].x[e] : x;
        });
        if (map_.active() && c < chunks()) *at_shared<Quad<Real>>(own(stage, n, c * kChunk)) = quad;
      }
    }
  }
  // Quad q of any slice, in that quad's round.
  CAPSROUTE_DEVICE Quad<Real> read_unrounded(int stage, int n, int number, int q) const {
    const auto at = [&](int byte) { return address(stage, n, number, byte); };
    return kRounds == 1 ? read_quad(q, at) : *at_shared<Quad<Real>>(at(q / 2 * kChunk));
  }

 private:
  CAPSROUTE_DEVICE int chunks() const { return slice_bytes() / kChunk; }

  // Where a byte of a slice is in its part, and in shared memory.
  CAPSROUTE_DEVICE int place(int number, int byte) const {
    return number * slice_bytes() + (byte ^ swizzle(number));
  }
  CAPSROUTE_DEVICE int address(int stage, int n, int number, int byte) const {
    return map_.shared + part(stage, n) + place(number, byte);
  }

  // An idle lane gets its neighbour's.
  CAPSROUTE_DEVICE int own_number() const {
    const int last = map_.active_lanes() > 0 ? map_.active_lanes() - 1 : 0;
    return map_.first_number + (lane_index() < last ? lane_index() : last);
  }
  // A fast form's slices are aligned to their size, which is a power of two.
  CAPSROUTE_DEVICE int own(int stage, int n, int byte) const {
    return K::kFast ? (own_ + part(stage, n)) ^ byte : address(stage, n, own_number(), byte);
  }

  template <typename Address>
  CAPSROUTE_DEVICE static Quad<Real> read_quad(int q, Address address) {
    const auto at = [&](int e) { return address((4 * q + e) * sizeof(T)); };
    if constexpr (sizeof(T) == 2) {
      const Word<8> halves = *at_shared<Word<8>>(at(0));
      Quad<Real> quad;
      unpack(T{}, halves.part[0], quad.x[0], quad.x[1]);
      unpack(T{}, halves.part[1], quad.x[2], quad.x[3]);
      return quad;
    } else if constexpr (sizeof(T) == 4) {
      return *at_shared<Quad<Real>>(at(0));
    } else {
      return each(Quad<Real>{}, [&](Real, int e) { return *at_shared<T>(at(e)); });
    }
  }

  const ThreadMap<K>& map_;
  const int own_;
};

// Pairs the words of a stage with those of a [B, I, J, D] array, with neighbouring lanes on
// neighbouring words so that accesses coalesce.
template <typename K>
class Transfer {
  using T = typename K::T;
  using Index = typename K::Index;
  using Offset = typename K::Offset;
  // A fast form copies whole quads, and a plain kernel whole chunks.
  static constexpr int kFastUnit = K::kOptions ? 4 * sizeof(T) : kChunk;
  static constexpr int kFastWords = K::Slice::kSize * sizeof(T) / kFastUnit;

 public:
  CAPSROUTE_DEVICE Transfer(const ThreadMap<K>& map, const StageLayout<K>& layout,
                            const Strided<3>& array)
      : map_(map), layout_(layout), array_(array) {
    if constexpr (K::kFast) {
      lane_ = lane_for(kFastUnit);
      CAPSROUTE_UNROLL
      for (int k = 0; k < kFastWords; ++k) {
        const int index = k * kWarp + opaque(lane_index());
        const Location at = locate(index / kFastWords, index % kFastWords * kFastUnit);
        offsets_[k] = opaque(at.offset);
        // Words that are a warp apart are at the same place in their votes.
        if (k == 0 && at.padding) lane_.first_word = INT_MAX / 2;
      }
      lane_ = {opaque(lane_.address), opaque(lane_.first_word), opaque(lane_.own_words)};
    }
  }

  // The block's first row of a sample.
  CAPSROUTE_DEVICE T* start_of(int64_t sample) const {
    return opaque(static_cast<T*>(array_.data) + offset(array_, sample, map_.first_row()));
  }

  // Calls move(word in the stage, word in the array, whether the former is the warp's own, whether
  // the latter exists) for a step. Padding and the rows past the last do not exist.
  template <typename Move>
  CAPSROUTE_DEVICE void for_words(int stage, T* start, int step, Move move) const {
    const int unit = map_.job.plan.unit;
    if constexpr (K::kFast) {
      for_words_of<kFastUnit>(stage, start, step, move);
    } else if (unit == kChunk) {
      for_words_of<kChunk>(stage, start, step, move);
    } else if (unit == 8 || sizeof(T) == 8) {
      for_words_of<8>(stage, start, step, move);
    } else if (unit == 4 || sizeof(T) == 4) {
      for_words_of<4>(stage, start, step, move);
    } else {
      for_words_of<2>(stage, start, step, move);
    }
  }

 private:
  struct Location {
    Offset offset;  // in bytes, from the first row of a part
    bool padding;
  };

  // The first of this lane's words, which are a warp apart.
  struct Lane {
    int address;     // in the first part of the first stage
    int first_word;  // its number in a part
    int own_words;   // from it to the end of the warp's slices
  };

  CAPSROUTE_DEVICE Lane lane_for(int unit) const {
    const int words = layout_.slice_bytes() / unit;
    const int first = map_.first_number * words + lane_index();
    return {map_.shared + first * unit, first, map_.active_lanes() * words - lane_index()};
  }

  // Where a byte of lane `owner`'s place in the stage comes from.
  CAPSROUTE_DEVICE Location locate(int owner, int byte) const {
    const Offset vote =
        map_.group * Offset(array_.stride[1]) + map_.capsule() * Offset(array_.stride[2]);
    const int slice = (map_.first_column + owner) & (map_.job.plan.lanes - 1);
    byte = slice * layout_.slice_bytes() + (byte ^ layout_.swizzle(map_.first_number + owner));
    return {shuffle(vote, owner) * Offset(sizeof(T)) + byte,
            map_.real_elements(unsigned(byte) / sizeof(T)) <= 0};
  }

  template <int kUnit, typename Move>
  CAPSROUTE_DEVICE void for_words_of(int stage, T* start, int step, Move move) const {
    const Plan& plan = map_.job.plan;
    const int words = layout_.slice_bytes() / kUnit;
    const Lane lane = K::kFast ? lane_ : lane_for(kUnit);
    char* origins[kRows];
    Index existing[kRows];  // the words from this lane's first to the end of the block's rows
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Index row = map_.part_row(step, n);
      origins[n] = opaque(reinterpret_cast<char*>(start + row * Offset(array_.stride[1])));
      existing[n] = (Index(map_.sweep.rows) - row) * (plan.segment_width * words) - lane.first_word;
    }
    const auto move_word = [&](int k, Location at) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        move(at_shared<Word<kUnit>>(lane.address + layout_.part(stage, n) + k * kWarp * kUnit),
             reinterpret_cast<Word<kUnit>*>(origins[n] + at.offset), k * kWarp < lane.own_words,
             !at.padding & (k * kWarp < existing[n]));
      }
    };
    if constexpr (K::kFast) {
      CAPSROUTE_UNROLL
      for (int k = 0; k < kFastWords; ++k) move_word(k, {offsets_[k], false});
    } else {
      const int reciprocal = 0x10000 / words + 1;  // exact for the 32 * 32 words of a warp
      CAPSROUTE_KEEP_LOOP
      for (int k = 0; k < words; ++k) {
        const int index = k * kWarp + lane_index(), owner = index * reciprocal >> 16;
        move_word(k, locate(owner, (index - owner * words) * kUnit));
      }
    }
  }

  const ThreadMap<K>& map_;
  const StageLayout<K> layout_;
  const Strided<3>& array_;
  // What a fast form works out once. Padding has a first word that is past every row.
  Lane lane_{};
  Offset offsets_[kFastWords];
};

// A step's logits, mask and gradient of the couplings. After the votes, a stage has a word of each
// for each of a thread's rows. Copies move whole words, so an element of one or two bytes comes in
// the aligned word that holds it, unless the array ends within that word.
template <typename K>
class SideLayout {
  using Offset = typename K::Offset;
  using Slot = Word<sizeof(typename K::Real)>;
  // The bytes in an element that is only part of a word: the mask's, or a half's.
  static constexpr int kLongestPart = K::kBackward && sizeof(typename K::T) == 2 ? 2 : 1;

 public:
  CAPSROUTE_DEVICE explicit SideLayout(const ThreadMap<K>& map)
      : map_(map),
        own_(opaque(int(map.shared + kRows * map.job.plan.part_bytes +
                        (map.warp * kRows * kWarp + lane_index()) * sizeof(Slot)))) {}

  CAPSROUTE_DEVICE void fetch(int stage, int64_t sample, int step) const {
    CAPSROUTE_KEEP_LOOP
    for (int side = 0; side < map_.job.sides.count; ++side, stage += map_.job.plan.side_bytes) {
      const Sides::Array& array = map_.job.sides.arrays[side];
      const uintptr_t first = address(array.bytes, 1, sample, step, 0);
      const Offset between = map_.job.plan.groups * Offset(array.bytes.stride[1]);
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        const uintptr_t element = first + n * between;
        const uintptr_t word = element & -sizeof(Slot);
        const bool wanted = map_.has_row(step, n);
        const bool cut = wanted & (uint32_t(word) == array.cut_word);
        copy_async(at_shared<Slot>(slot(stage, n)), reinterpret_cast<const Slot*>(word), wanted,
                   !cut);
        CAPSROUTE_UNROLL
        for (int k = 0; k < kLongestPart; ++k) {
          const char* const from = in_device_memory(reinterpret_cast<const char*>(element) + k);
          const int to = (slot(stage, n) | element % sizeof(Slot)) + k;
          if (cut && (k == 0 || k < array.size)) *at_shared<char>(to) = *from;
        }
      }
    }
  }

  // The element of `array` for the thread's n-th route, or zero if it has none. `place` is the
  // stage's, plus the array's among the sides.
  template <typename Element>
  CAPSROUTE_DEVICE const Element* find(int place, const Strided<3>& array, int64_t sample, int step,
                                       int n) const {
    const int before = address(array, sizeof(Element), sample, step, n) % sizeof(Slot);
    return at_shared<Element>(slot(place, n) + (sizeof(Element) < sizeof(Slot) ? before : 0));
  }

 private:
  CAPSROUTE_DEVICE int slot(int place, int n) const {
    return own_ + place + n * kWarp * sizeof(Slot);
  }

  // For strides that count units of `size` bytes.
  CAPSROUTE_DEVICE uintptr_t address(const Strided<3>& array, int size, Offset sample, int step,
                                     int n) const {
    const Offset input = map_.first_row() + map_.row(step, n);
    const Offset route = input * Offset(array.stride[1]) + map_.capsule() * Offset(array.stride[2]);
    return reinterpret_cast<uintptr_t>(array.data) + (sample * array.stride[0] + route) * size;
  }

  const ThreadMap<K>& map_;
  const int own_;
};

}  // namespace capsroute::cuda
