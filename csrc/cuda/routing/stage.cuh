// One step's votes in shared memory: how they are laid out, copied in, read and copied out.
//
// A warp copies just the slices that its own lanes read, so a stage needs no block barrier.
#pragma once

#include "thread_map.cuh"

namespace capsroute::cuda {

// Slices lie end to end, each with its 16-byte chunks permuted so that eight neighbouring lanes
// read eight different groups of banks. An odd number of chunks does that by itself.
template <typename K>
struct StageLayout {
  using T = typename K::T;
  using Real = typename K::Real;
  static constexpr int kMaxChunks = Slice<Real>::kSize / Chunk<T>::kSize;

  const ThreadMap<K>& map;

  CAPSROUTE_DEVICE int chunks() const { return map.quads() * 4 / Chunk<T>::kSize; }
  CAPSROUTE_DEVICE int slice_bytes() const { return chunks() * kChunk; }
  CAPSROUTE_DEVICE int swizzle(int number) const {
    return (chunks() == 4 ? number >> 1 & 3 : chunks() == 2 ? number >> 2 & 1 : 0) * kChunk;
  }

  // The part of the stage at byte `stage` that holds the threads' n-th rows.
  CAPSROUTE_DEVICE char* part(int stage, int n) const {
    return shared_memory() + stage + n * map.job.plan.part_bytes;
  }

  // An idle lane gets its neighbour's.
  CAPSROUTE_DEVICE Chunk<T>* own_chunk(int stage, int n, int c) const {
    const int last = map.active_lanes() > 0 ? map.active_lanes() - 1 : 0;
    const int number = map.first_number + (lane_index() < last ? lane_index() : last);
    const int byte = number * slice_bytes() + (c * kChunk ^ swizzle(number));
    return reinterpret_cast<Chunk<T>*>(part(stage, n) + byte);
  }

  CAPSROUTE_DEVICE Slice<Real> read(int stage, int n) const {
    Slice<Real> slice{};
    CAPSROUTE_UNROLL
    for (int c = 0; c < kMaxChunks; ++c) {
      if (c < chunks()) Chunk<T>(*own_chunk(stage, n, c)).widen(slice, c);
    }
    return slice;
  }

  CAPSROUTE_DEVICE void write(int stage, int n, const Slice<Real>& slice) const {
    CAPSROUTE_UNROLL
    for (int c = 0; c < kMaxChunks; ++c) {
      Chunk<T> chunk;
      chunk.narrow(slice, c);
      if (map.active() && c < chunks()) *own_chunk(stage, n, c) = chunk;
    }
  }
};

// Pairs the words of a stage with those of a [B, I, J, D] array, with neighbouring lanes on
// neighbouring words so that accesses coalesce.
template <typename K>
class Transfer {
  using T = typename K::T;
  using Offset = std::conditional_t<K::kPlain, uint32_t, int64_t>;
  static constexpr int kMaxChunks = StageLayout<K>::kMaxChunks;

 public:
  CAPSROUTE_DEVICE Transfer(const ThreadMap<K>& map, const Strided<3>& array)
      : map_(map), array_(array) {
    if constexpr (K::kPlain) {
      CAPSROUTE_UNROLL
      for (int c = 0; c < kMaxChunks; ++c) {
        const int index = c * kWarp + lane_index();
        offsets_[c] = locate(index / kMaxChunks, index % kMaxChunks * kChunk).offset;
      }
    }
  }

  // Calls move(word in the stage, word in the array, whether the latter exists) for the warp's
  // words of a step. Padding and the rows past the last do not exist.
  template <typename Move>
  CAPSROUTE_DEVICE void for_words(int stage, int64_t sample, int step, Move move) const {
    const int unit = K::kPlain ? kChunk : map_.job.plan.unit;
    if (unit == kChunk) {
      for_words_of<kChunk>(stage, sample, step, move);
    } else if (unit == 8 || sizeof(T) == 8) {
      for_words_of<8>(stage, sample, step, move);
    } else if (unit == 4 || sizeof(T) == 4) {
      for_words_of<4>(stage, sample, step, move);
    } else {
      for_words_of<2>(stage, sample, step, move);
    }
  }

 private:
  struct Location {
    Offset offset;  // in bytes, from the first row of a part
    bool padding;
  };

  // Where a byte of lane `owner`'s place in the stage comes from.
  CAPSROUTE_DEVICE Location locate(int owner, int byte) const {
    const StageLayout<K> layout{map_};
    const Offset vote =
        map_.group * Offset(array_.stride[1]) + map_.capsule() * Offset(array_.stride[2]);
    const int slice = (map_.first_column + owner) & (map_.job.plan.lanes() - 1);
    byte = slice * layout.slice_bytes() + (byte ^ layout.swizzle(map_.first_number + owner));
    return {shuffle(vote, owner) * Offset(sizeof(T)) + byte,
            byte >= int(map_.job.problem.D * sizeof(T))};
  }

  template <int kUnit, typename Move>
  CAPSROUTE_DEVICE void for_words_of(int stage, int64_t sample, int step, Move move) const {
    const Plan& plan = map_.job.plan;
    const StageLayout<K> layout{map_};
    const int words = layout.slice_bytes() / kUnit;
    const int first_word = map_.first_number * words + lane_index();
    const int active = map_.active_lanes() * words - lane_index();
    const int64_t first_row = map_.first_row() + int64_t{step} * (plan.groups * kRows);
    char* origins[kRows];
    int existing[kRows];
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      origins[n] = static_cast<char*>(array_.data) +
                   offset(array_, sample, first_row + n * plan.groups) * sizeof(T);
      existing[n] = (map_.rows(step) - n * plan.groups) * plan.segment_width * words - first_word;
    }
    const auto move_word = [&](int k, Location at) {
      if (k * kWarp >= active) return;
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        move(reinterpret_cast<Word<kUnit>*>(layout.part(stage, n)) + first_word + k * kWarp,
             reinterpret_cast<Word<kUnit>*>(origins[n] + at.offset),
             !at.padding && k * kWarp < existing[n]);
      }
    };
    if constexpr (K::kPlain) {
      CAPSROUTE_UNROLL
      for (int k = 0; k < kMaxChunks; ++k) move_word(k, {offsets_[k], false});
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
  const Strided<3>& array_;
  Offset offsets_[kMaxChunks];
};

}  // namespace capsroute::cuda
