// One block checks the offsets, notes the lengths, and counting-sorts the prefill sequences by their number of keys.
#include "core/visibility.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/common/make_plan.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/runtime.hpp"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBucketsPerLane = 4;
constexpr int kBuckets = arch::kWarpThreads * kBucketsPerLane;

struct Parameters {
  core::Batching batching;
  core::MaskRules rules;
  core::Shape shape;
  int32_t cache_bytes;
  bool shares_gpu;
  PlanRequest request;
  core::Fault* errors;
};

// Entries in the high half and items in the low, so that one atomic reserves both in the same order.
using Tally = unsigned long long;

HEEDFUL_DEVICE float keys_of(const core::MaskRules& rules, const plan::PlannedSequence& sequence) {
  return static_cast<float>(core::sequence_keys(rules, sequence.len_q, sequence.len_k).window.size());
}

// Four buckets to each doubling of the keys, the most keys first.
HEEDFUL_DEVICE int bucket_of(float keys) {
  return kBuckets - 1 - static_cast<int>((__float_as_uint(keys + 1.0F) - __float_as_uint(1.0F)) >> 21U);
}

// Turns each bucket's tally into the sum of those before it, and returns the total. For one warp.
HEEDFUL_DEVICE Tally sum_earlier_buckets(Tally (&buckets)[kBuckets]) {
  Tally* const mine = buckets + (arch::lane() * kBucketsPerLane);
  Tally own = 0;
  for (int bucket = 0; bucket < kBucketsPerLane; ++bucket) own += mine[bucket];
  const Tally through = arch::inclusive_sum(own);
  Tally before = through - own;
  for (int bucket = 0; bucket < kBucketsPerLane; ++bucket) {
    const Tally tally = mine[bucket];
    mine[bucket] = before;
    before += tally;
  }
  return __shfl_sync(arch::kAllLanes, through, arch::kWarpThreads - 1);
}

__global__ void __launch_bounds__(kThreads, 1) make_plan_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ Tally buckets[kBuckets];
  __shared__ plan::BatchLoad load;
  const core::Batching& batching = parameters.batching;
  const PlanRequest& request = parameters.request;
  if (threadIdx.x == 0) load = {};
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0;
  arch::let_next_kernel_start();
  arch::prefetch_parameters<kThreads>(parameters);
  arch::wait_for_earlier_kernels();

  const bool bad_offsets = has_bad_offsets(batching, parameters.errors);
  if (request.sequences != nullptr) {
    for (int64_t index = threadIdx.x; index <= batching.batch; index += kThreads) {
      request.sequences[index] = plan::plan_sequence(batching, static_cast<int32_t>(index), bad_offsets);
    }
  }
  if (request.prefill == nullptr) return;

  __syncthreads();

  // The first pass counts, and the second places.
#pragma unroll 1
  for (bool places = false;; places = true) {
    plan::BatchLoad own{};
    for (int64_t index = threadIdx.x; index <= batching.batch; index += kThreads) {
      const plan::PlannedSequence sequence = plan::plan_sequence(batching, static_cast<int32_t>(index), bad_offsets);
      const int32_t items = request.cut.columns * core::ceil_div(sequence.rows.count, request.cut.queries);
      const float keys = keys_of(parameters.rules, sequence);
      if (request.decoded.contains(sequence.len_q)) {
        own.decoded_keys += keys;
      } else if (items > 0) {
        own.prefill_scores += keys * static_cast<float>(sequence.len_q);
        const Tally place = atomicAdd(&buckets[bucket_of(keys)], (Tally{1} << 32U) + items);
        if (places)
          request.prefill->entry(static_cast<int32_t>(place >> 32U)) = {static_cast<int32_t>(place), sequence};
      }
    }
    if (places) return;

    own = {arch::inclusive_sum(own.decoded_keys), arch::inclusive_sum(own.prefill_scores)};
    if (arch::lane() == arch::kWarpThreads - 1) {
      atomicAdd(&load.decoded_keys, own.decoded_keys);
      atomicAdd(&load.prefill_scores, own.prefill_scores);
    }
    __syncthreads();
    if (threadIdx.x < arch::kWarpThreads) {
      const Tally total = sum_earlier_buckets(buckets);
      const int32_t workers =
          parameters.shares_gpu ? plan::prefill_workers(load, parameters.shape, parameters.cache_bytes, request.workers)
                                : request.workers;
      if (threadIdx.x == 0)
        *request.prefill = {static_cast<int32_t>(total >> 32U), static_cast<int32_t>(total), workers};
    }
    __syncthreads();
  }
}

const Kernel kKernel{reinterpret_cast<const void*>(make_plan_kernel), kThreads, 0};

}  // namespace

void make_plan(const core::Problem& problem, const PlanRequest& request, const core::Execution& execution) {
  launch(kKernel, {}, execution,
         Parameters{problem.batching, problem.rules, problem.shape, core::element_bytes(problem.k.dtype),
                    problem.scheduling.sm_margin == 0, request, execution.errors});
}

}  // namespace heedful::gpu
