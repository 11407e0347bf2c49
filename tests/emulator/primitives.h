// csrc/cuda/device/primitives.cuh for the host. It is included first, and takes that file's guard.
#define CAPSROUTE_PRIMITIVES

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstring>

#include "machine.h"

#define CAPSROUTE_KERNEL(threads)
#define CAPSROUTE_KERNEL_FOR(threads, blocks)
#define CAPSROUTE_ARGUMENT
#define CAPSROUTE_DEVICE inline
#define CAPSROUTE_UNROLL
#define CAPSROUTE_UNROLL_BY_4
#define CAPSROUTE_KEEP_LOOP
#define CAPSROUTE_RARELY(condition) (condition)
#define __CUDA_ARCH_LIST__ 0

namespace capsroute::cuda {

using Float16 = c10::Half;
using Bfloat16 = c10::BFloat16;

using emulator::block_index;
using emulator::commit_copies;
using emulator::Scope;
using emulator::shared_memory;
using emulator::Site;
using emulator::thread_index;

template <typename Argument>
void launch_kernel(void (*kernel)(Argument), const Grid& grid, Argument argument, const Stream&) {
  if (grid.shared_bytes > kSharedBytes)
    throw std::runtime_error("emulator: too much shared memory");
  emulator::run_kernel({[&] { kernel(argument); }, grid});
}

inline int first_shared_address() { return 0; }
template <typename T>
T* at_shared(int address) {
  return reinterpret_cast<T*>(shared_memory() + address);
}

template <typename T>
T shuffle(T value, int lane, Site site = {}) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange(bits, lane, site);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T shuffle_down(T value, int distance, Site site = {}) {
  const int lane = thread_index() % kWarp;
  return shuffle(value, lane + distance < kWarp ? lane + distance : lane, site);
}

template <typename T>
T shuffle_xor(T value, int mask, Site site = {}) {
  return shuffle(value, thread_index() ^ mask, site);
}

inline bool warp_any(bool vote, Site site = {}) { return barrier(Scope::kWarp, site, vote); }
inline bool block_any(bool vote, Site site = {}) { return barrier(Scope::kBlock, site, vote); }
inline void warp_sync(Site site = {}) { barrier(Scope::kWarp, site); }
inline void block_sync(Site site = {}) { barrier(Scope::kBlock, site); }
inline void cluster_sync(Site site = {}) { barrier(Scope::kCluster, site); }
inline void grid_sync(Site site = {}) { barrier(Scope::kGrid, site); }

template <typename T>
const T* in_peer(const T* address, int rank) {
  return static_cast<const T*>(emulator::in_peer(address, rank));
}

template <typename Word>
void copy_async(Word* shared, const Word* source, bool wanted, bool active = true) {
  if (active) emulator::start_copy(shared, source, sizeof(Word), wanted ? sizeof(Word) : 0);
}

template <typename T>
T* in_device_memory(T* address) {
  return address;
}

template <int kPending>
void wait_for_copies() {
  emulator::land_copies(kPending);
}

// Touches both ends, so that a range outside the votes faults.
inline void prefetch_to_l2(const void* source, unsigned bytes) {
  if ((uintptr_t(source) | bytes) % 16) __builtin_trap();
  const volatile char* const range = static_cast<const char*>(source);
  (void)range[0], (void)range[bytes - 1];
}

template <typename T>
T opaque(T x) {
  return x;
}

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }
inline float fast_exp(float x) { return std::exp2(x * 1.442695041f); }
inline float moderate_exp(float x) { return flushed(fast_exp(x)); }
inline float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float fast_inverse_root(float x) { return 1 / std::sqrt(flushed(x)); }
inline double fast_inverse_root(double x) { return 1 / std::sqrt(x); }
inline double fast_exp(double x) { return std::exp(x); }
inline double moderate_exp(double x) { return std::exp(x); }
inline double fast_reciprocal(double x) { return 1 / x; }

template <typename Real>
Real rounded_product(Real a, Real b) {
  const volatile Real product = a * b;
  return product;
}

template <typename Half>
void unpack(Half, uint32_t word, float& low, float& high) {
  low = Half(word & 0xffff, Half::from_bits());
  high = Half(word >> 16, Half::from_bits());
}

template <typename Half>
uint32_t pack(Half, float low, float high) {
  return Half(low).x | uint32_t{Half(high).x} << 16;
}

}  // namespace capsroute::cuda
