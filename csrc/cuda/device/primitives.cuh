// All that the kernels ask of the GPU. The tests' emulator supplies a host version in its place.
#ifndef CAPSROUTE_PRIMITIVES
#define CAPSROUTE_PRIMITIVES

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "errors.h"
#include "grid.h"

#define CAPSROUTE_KERNEL(threads) __global__ __launch_bounds__(threads, 1)
// For a kernel that must leave the registers for so many blocks on an SM.
#define CAPSROUTE_KERNEL_FOR(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define CAPSROUTE_ARGUMENT __grid_constant__
#define CAPSROUTE_DEVICE __device__ __forceinline__
#define CAPSROUTE_UNROLL _Pragma("unroll")
#define CAPSROUTE_UNROLL_BY_4 _Pragma("unroll 4")
#define CAPSROUTE_KEEP_LOOP _Pragma("unroll 1")
#define CAPSROUTE_RARELY(condition) __builtin_expect(condition, false)

namespace capsroute::cuda {

using Float16 = __half;
using Bfloat16 = __nv_bfloat16;

template <typename Argument>
void launch_kernel(void (*kernel)(Argument), const Grid& grid, Argument argument,
                   const Stream& stream) {
  void* arguments[] = {&argument};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads,
                         arguments, grid.shared_bytes, static_cast<cudaStream_t>(stream.handle)),
        "launching a kernel");
}

CAPSROUTE_DEVICE int thread_index() { return threadIdx.x; }
CAPSROUTE_DEVICE int block_index() { return blockIdx.x; }

CAPSROUTE_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Shared memory by 32-bit addresses, which are cheaper to work with. The first is a multiple of
// 128.
CAPSROUTE_DEVICE int first_shared_address() { return __cvta_generic_to_shared(shared_memory()); }
template <typename T>
CAPSROUTE_DEVICE T* at_shared(int address) {
  return static_cast<T*>(__cvta_shared_to_generic(unsigned(address)));
}

// Every lane of the warp must take part in these.
constexpr unsigned kAllLanes = ~0u;
template <typename T>
CAPSROUTE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
template <typename T>
CAPSROUTE_DEVICE T shuffle_down(T value, int distance) {
  return __shfl_down_sync(kAllLanes, value, distance);
}
template <typename T>
CAPSROUTE_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}
CAPSROUTE_DEVICE bool warp_any(bool condition) { return __any_sync(kAllLanes, condition); }
CAPSROUTE_DEVICE void warp_sync() { __syncwarp(); }

// The vote tells the compiler that a warp's lanes agree, so a branch on it needs no reconvergence.
CAPSROUTE_DEVICE bool block_any(bool condition) { return warp_any(__syncthreads_or(condition)); }
CAPSROUTE_DEVICE void block_sync() { __syncthreads(); }
CAPSROUTE_DEVICE void grid_sync() {
  cooperative_groups::this_grid().sync();
  // That barrier leaves the compiler unsure that warps have converged. Without one that does, every
  // loop around it would pay for divergence, in instructions and registers.
  __syncthreads();
}

// A barrier for the cluster that publishes shared memory, and nothing else.
CAPSROUTE_DEVICE void cluster_sync() {
#if __CUDA_ARCH__ < 900
  __trap();
#elif __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // The barrier's own release would also wait for every write to device memory.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
#else
  cooperative_groups::this_cluster().sync();
#endif
}

// The same shared-memory address in another block of the cluster.
template <typename T>
CAPSROUTE_DEVICE const T* in_peer(const T* address, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<const T*>(__cluster_map_shared_rank(address, rank));
#else
  return address;
#endif
}

// Starts a copy of one aligned Word to shared memory, or of zeros if `source` is not `wanted`.
// A lane that is not `active` does nothing, at less cost than a branch around the call.
template <typename Word>
CAPSROUTE_DEVICE void copy_async(Word* shared, const Word* source, bool wanted,
                                 bool active = true) {
#if __CUDA_ARCH__ >= 800
#define CAPSROUTE_COPY(cache)                                                        \
  asm volatile(                                                                      \
      "{ .reg .pred skip, go; setp.eq.b32 skip, %2, 0; setp.ne.b32 go, %3, 0;\n"     \
      "@go cp.async." cache ".shared.global [%0], [%1], %4, skip; }" ::"r"(address), \
      "l"(source), "r"(int{wanted}), "r"(int{active}), "n"(sizeof(Word))             \
      : "memory")
  const unsigned address = __cvta_generic_to_shared(shared);
  if constexpr (sizeof(Word) == 16) {
    CAPSROUTE_COPY("cg");
    return;
  } else if constexpr (sizeof(Word) >= 4) {
    CAPSROUTE_COPY("ca");
    return;
  }
#undef CAPSROUTE_COPY
#endif
  if (active) *shared = wanted ? *source : Word{};
}

// Tells the compiler where an opaque pointer points.
template <typename T>
CAPSROUTE_DEVICE T* in_device_memory(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

// Closes a group of this thread's copies.
CAPSROUTE_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
CAPSROUTE_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// A hint. The address and the length are multiples of 16.
CAPSROUTE_DEVICE void prefetch_to_l2(const void* source, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

// In float32 these use the special-function unit: within 2 ulp, and exact at exp(0) and 1 / 1.
CAPSROUTE_DEVICE float fast_exp(float x) { return __expf(x); }
// Three instructions shorter, for where the result is known not to be subnormal.
CAPSROUTE_DEVICE float moderate_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
  return x;
}
CAPSROUTE_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CAPSROUTE_DEVICE float fast_inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CAPSROUTE_DEVICE double fast_inverse_root(double x) { return rsqrt(x); }
CAPSROUTE_DEVICE double fast_exp(double x) { return exp(x); }
CAPSROUTE_DEVICE double moderate_exp(double x) { return exp(x); }
CAPSROUTE_DEVICE double fast_reciprocal(double x) { return 1 / x; }

// `x`, with its origin hidden from the compiler. Inside a loop, that keeps what depends on it from
// holding registers all through the loop. Before one, it keeps `x` from being worked out again in
// every pass.
template <typename T>
CAPSROUTE_DEVICE T opaque(T x) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
  return x;
}

// A product that is never fused into a later sum.
CAPSROUTE_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
CAPSROUTE_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// Two half-precision numbers in one word, the first in its low bits.
CAPSROUTE_DEVICE void unpack(Bfloat16, uint32_t word, float& low, float& high) {
  low = __uint_as_float(word << 16);
  high = __uint_as_float(word & 0xffff0000u);
}
CAPSROUTE_DEVICE void unpack(Float16, uint32_t word, float& low, float& high) {
  low = __half2float(__ushort_as_half(word & 0xffff));
  high = __half2float(__ushort_as_half(word >> 16));
}
CAPSROUTE_DEVICE uint32_t pack(Bfloat16, float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}
CAPSROUTE_DEVICE uint32_t pack(Float16, float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

}  // namespace capsroute::cuda

#endif  // CAPSROUTE_PRIMITIVES
