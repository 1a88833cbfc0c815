// How a kernel reports bad index data to the host.
#pragma once

#include "core/sequence.hpp"
#include "cuda/arch/thread.cuh"

namespace heedful::gpu {

// The record keeps the first fault until the host reads it.
HEEDFUL_DEVICE void record_fault(core::Fault* record, const core::Fault& fault) {
  if (record == nullptr || !fault) return;
  if (atomicCAS(reinterpret_cast<int32_t*>(&record->kind), 0, static_cast<int32_t>(fault.kind)) != 0) return;
  record->sequence = fault.sequence;
  record->value = fault.value;
  record->limit = fault.limit;
}

// Runs one thread's slice of the checks on all cu_seqlens.
HEEDFUL_DEVICE bool finds_bad_offset(const core::Batching& batching, core::Fault* record, uint32_t first,
                                     uint32_t step) {
  bool bad = false;
#pragma unroll 1
  for (int64_t index = first; index <= batching.batch; index += step) {
    const core::Fault fault = core::check_offsets(batching, static_cast<int32_t>(index));
    record_fault(record, fault);
    bad |= static_cast<bool>(fault);
  }
  return bad;
}

// The whole CTA calls this.
HEEDFUL_DEVICE bool has_bad_offsets(const core::Batching& batching, core::Fault* record) {
  if (!batching.cu_seqlens_q && !batching.cu_seqlens_k && !batching.cu_seqlens_new) return false;
  return __syncthreads_or(finds_bad_offset(batching, record, threadIdx.x, blockDim.x)) != 0;
}

}  // namespace heedful::gpu
