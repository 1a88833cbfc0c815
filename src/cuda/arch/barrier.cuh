// The mbarrier of Hopper and Blackwell: a barrier in shared memory that counts arrivals and bytes.
#pragma once

#include <cstdint>

#include "cuda/arch/memory.cuh"

namespace heedful::arch {

class Barrier {
 public:
  HEEDFUL_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  HEEDFUL_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  HEEDFUL_DEVICE void arrive(int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Arrives once all of this thread's cp_async calls so far have landed.
  HEEDFUL_DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  HEEDFUL_DEVICE void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(address(), rank)) : "memory");
  }

  HEEDFUL_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase with parity `phase` has completed. On a new barrier, parity 1 counts as completed.
  HEEDFUL_DEVICE void wait(uint32_t phase) {
#ifdef HEEDFUL_TRAP_ON_HANG
    constexpr long long kPatienceCycles = 1LL << 31;
    const long long start = clock64();
    while (!try_wait(phase)) {
      if (clock64() - start > kPatienceCycles) __trap();
    }
#else
    while (!try_wait(phase)) {
    }
#endif
  }

  // Tests what `wait` waits for, without blocking.
  HEEDFUL_DEVICE bool has_completed(uint32_t phase) {
    uint32_t done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return done != 0;
  }

  // Writes one word in CTA `rank` of the cluster, and counts its four bytes on that CTA's copy of this barrier.
  HEEDFUL_DEVICE void send(int32_t* word, int32_t value, int rank) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     address_in_cta(shared_address(word), rank)),
                 "r"(value), "r"(address_in_cta(address(), rank))
                 : "memory");
  }

  HEEDFUL_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  HEEDFUL_DEVICE bool try_wait(uint32_t phase) {
    uint32_t done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return done != 0;
  }

  uint64_t state_;
};

// This fence goes between the last Barrier::init and the sync that lets other threads, CTAs and TMA use the barriers.
HEEDFUL_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace heedful::arch
