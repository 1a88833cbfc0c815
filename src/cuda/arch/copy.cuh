// cp.async: copies of 16-byte chunks from global to shared memory. Turing lacks it, so its copies are synchronous.
#pragma once

#include "cuda/arch/memory.cuh"

namespace heedful::arch {

// The L2 eviction hint of a load. Evicting KV tiles first keeps code, index data and partials in L2.
enum class Reuse : uint8_t { kLikely, kOften, kNever };

// Loads a chunk into registers, or zeros unless it `exists`.
HEEDFUL_DEVICE uint4 fetch_chunk(const void* source, bool exists) {
  return exists ? __ldg(static_cast<const uint4*>(source)) : uint4{};
}

#if HEEDFUL_FOR_TURING

HEEDFUL_DEVICE void cp_async(uint32_t destination, const void* source, bool exists, Reuse /*reuse*/ = {}) {
  store_chunk(destination, fetch_chunk(source, exists));
}

HEEDFUL_DEVICE void cp_async_bytes(uint32_t destination, const void* source, int bytes) {
  cp_async(destination, source, bytes == kChunkBytes);
  auto* const target = static_cast<uint8_t*>(__cvta_shared_to_generic(destination));
#pragma unroll 1
  for (int byte = 0; byte < bytes % kChunkBytes; ++byte) target[byte] = static_cast<const uint8_t*>(source)[byte];
}

HEEDFUL_DEVICE void cp_async_half_chunk(uint32_t destination, const void* source, bool exists) {
  *static_cast<uint2*>(__cvta_shared_to_generic(destination)) =
      exists ? __ldg(static_cast<const uint2*>(source)) : uint2{};
}

HEEDFUL_DEVICE void cp_async_commit() {}
template <int kPending>
HEEDFUL_DEVICE void cp_async_wait() {}
HEEDFUL_DEVICE void cp_async_wait_all() {}

#else

HEEDFUL_DEVICE uint64_t cache_policy(Reuse reuse) {
  uint64_t usual;
  uint64_t keep;
  uint64_t drop;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(keep));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(drop));
  return reuse == Reuse::kNever ? drop : reuse == Reuse::kOften ? keep : usual;
}

// Starts to copy a chunk from global memory, or zeros unless it `exists`.
//
// Where ptxas 13.0 keeps part of `destination` in a uniform register, it gives the cache policy an illegal register. On
// Hopper `per_lane` prevents that, as tools/check_kernels.py verifies. On Blackwell it does not, and the sm80 kernels
// are assembled for it too, so only Hopper's code has a policy.
HEEDFUL_DEVICE void cp_async(uint32_t destination, const void* source, bool exists, [[maybe_unused]] Reuse reuse = {}) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, "
      "%3;}" ::"r"(destination),
      "l"(source), "r"(uint32_t{exists}), "l"(cache_policy(reuse))
      : "memory");
#else
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(destination),
      "l"(source), "r"(uint32_t{exists})
      : "memory");
#endif
}

// Copies a chunk's first `bytes` and zeroes the rest. This takes several instructions more than cp_async.
HEEDFUL_DEVICE void cp_async_bytes(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
               : "memory");
}

// Copies 8 bytes, or zeros unless they exist.
HEEDFUL_DEVICE void cp_async_half_chunk(uint32_t destination, const void* source, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source), "r"(exists ? 8 : 0)
               : "memory");
}

HEEDFUL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
HEEDFUL_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

HEEDFUL_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif

}  // namespace heedful::arch
