// TMA loads, stores and prefetches. Each moves one box of a five-axis tensor, or a run of bytes.
#pragma once

#include <cstdint>

#include "cuda/arch/barrier.cuh"
#include "cuda/arch/copy.cuh"
#include "cuda/runtime.hpp"

namespace heedful::arch {

// The coordinates of a box's first element, innermost axis first.
struct BoxCoordinates {
  int32_t at[5];
};

HEEDFUL_DEVICE void prefetch_tensor_map(const gpu::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

HEEDFUL_DEVICE void tma_load(uint32_t destination, const gpu::TensorMap& map, BoxCoordinates box, Barrier& arrived,
                             Reuse reuse = Reuse::kLikely) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "r"(arrived.address()),
      "l"(cache_policy(reuse))
      : "memory");
}

// The addresses and `bytes` are multiples of 16.
HEEDFUL_DEVICE void bulk_load(uint32_t destination, const void* source, uint32_t bytes, Barrier& arrived, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(arrived.address()), "l"(cache_policy(reuse))
      : "memory");
}

// One read of L2 fills `destination`, and counts its bytes on `arrived`, in both CTAs of a cluster of two.
HEEDFUL_DEVICE void tma_load_multicast(uint32_t destination, const gpu::TensorMap& map, BoxCoordinates box,
                                       Barrier& arrived, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "r"(arrived.address()),
      "h"(uint16_t{0b11}), "l"(cache_policy(reuse))
      : "memory");
}

// What lies out of bounds is not written.
HEEDFUL_DEVICE void tma_store(const gpu::TensorMap& map, BoxCoordinates box, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(&map),
               "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "r"(source)
               : "memory");
}

// Waits until this thread's TMA stores have read their shared memory.
HEEDFUL_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

HEEDFUL_DEVICE void tma_prefetch(const gpu::TensorMap& map, BoxCoordinates box, Reuse reuse = Reuse::kLikely) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], %6;" ::"l"(&map),
               "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "l"(cache_policy(reuse))
               : "memory");
}

}  // namespace heedful::arch
