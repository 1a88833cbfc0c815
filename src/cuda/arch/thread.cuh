// A thread's place in its warp, cluster and grid; warp reductions; barriers and PDL; and fences for the compiler.
#pragma once

#include <cstdint>

#define HEEDFUL_DEVICE __device__ __forceinline__

// Turing has no cp.async, no BF16, no warp reduction instruction, and an mma.sync with only half the usual K.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define HEEDFUL_FOR_TURING 1
#else
#define HEEDFUL_FOR_TURING 0
#endif

namespace heedful::arch {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;
inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

HEEDFUL_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// Returns lane 0's value. The compiler then knows that all lanes agree, and keeps it in a uniform register.
HEEDFUL_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Returns the value unchanged, but hides from the compiler all that it knew of it, such as that it is uniform.
HEEDFUL_DEVICE uint32_t per_lane(uint32_t value) { return __shfl_sync(kAllLanes, value, lane()); }

// Returns a zero that the compiler cannot fold: it does not know that every launch has a gridDim.z of 1.
HEEDFUL_DEVICE uint32_t opaque_zero() { return gridDim.z - 1; }

// Each launch in a context has its own id, from 1 on. The replays of a graph's node share one.
HEEDFUL_DEVICE uint64_t grid_id() {
  uint64_t id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}

// One clock serves the whole GPU.
HEEDFUL_DEVICE uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

HEEDFUL_DEVICE int warp() { return uniform(static_cast<int>(threadIdx.x / kWarpThreads)); }

// Returns the sum over this lane and those before it.
template <class Number>
HEEDFUL_DEVICE Number inclusive_sum(Number value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const Number earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// Returns the sum over the lanes that are a multiple of kStride apart.
template <int kStride, class Number>
HEEDFUL_DEVICE Number sum_over_lanes(Number value) {
#pragma unroll
  for (int distance = kStride; distance < kWarpThreads; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

#if HEEDFUL_FOR_TURING
HEEDFUL_DEVICE int32_t warp_sum(int32_t value) { return sum_over_lanes<1>(value); }
HEEDFUL_DEVICE int32_t warp_max(int32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}
#else
HEEDFUL_DEVICE int32_t warp_sum(int32_t value) { return __reduce_add_sync(kAllLanes, value); }
HEEDFUL_DEVICE int32_t warp_max(int32_t value) { return __reduce_max_sync(kAllLanes, value); }
#endif

HEEDFUL_DEVICE float warp_max(float value) {
  const auto flip_if_negative = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };  // keeps the order
  return __int_as_float(flip_if_negative(warp_max(flip_if_negative(__float_as_int(value)))));
}

// Unlike a shuffle, this does not queue behind the tensor cores' reads of shared memory.
HEEDFUL_DEVICE int32_t value_of_lane(int32_t value, int source) { return warp_sum(lane() == source ? value : 0); }

// The compiler must have worked `value` out by here, and cannot use it before.
HEEDFUL_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Stops ptxas from moving instructions across this point, with a loop that never repeats: gridDim.z is 1.
HEEDFUL_DEVICE void keep_order() {
  asm volatile(
      "{.reg .pred p; .reg .u32 left; mov.u32 left, %0;"
      "again: setp.gt.u32 p, left, 1; shr.u32 left, left, 1; @p pmevent 1; @p bra.uni again;}" ::"r"(gridDim.z)
      : "memory");
}

// Returns the condition, in a form that makes ptxas put the `if` branch before the `else`. It ignores __builtin_expect.
//
// A launch prefetches only a kernel's first 64 KB, or 4096 instructions. On an H100 these take 2.4 cycles each when
// they first run, and later ones take 6 from L2, or 13 from DRAM.
HEEDFUL_DEVICE bool comes_first(bool condition) {
  uint32_t copy;
  asm("mov.u32 %0, %1;" : "=r"(copy) : "r"(uint32_t{condition}));
  return copy != 0;
}

// Returns true in one lane of a converged warp.
HEEDFUL_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Barrier 0 is __syncthreads.
HEEDFUL_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Syncs, and returns whether `condition` holds in any of the threads.
HEEDFUL_DEVICE bool named_barrier_any(int barrier, int threads, bool condition) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(uint32_t{condition})
               : "memory");
  return any != 0;
}

HEEDFUL_DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

HEEDFUL_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

HEEDFUL_DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
HEEDFUL_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

HEEDFUL_DEVICE void cluster_sync() {
  arrive_at_cluster();
  wait_for_cluster();
}

template <int kRegisters>
HEEDFUL_DEVICE void release_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HEEDFUL_DEVICE void claim_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Programmatic dependent launch (PDL). Before Hopper these do nothing, since stream order does both jobs.
HEEDFUL_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

HEEDFUL_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace heedful::arch
