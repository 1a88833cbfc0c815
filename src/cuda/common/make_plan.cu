// The planning kernel. Its one CTA checks cu_seqlens, records the lengths, and counting-sorts the prefill sequences by
// their number of keys.
#include "core/visibility.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/common/make_plan.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/runtime.hpp"
#include "plan/prefill_splits.hpp"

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

// A tally has entries in its high half and items in its low half, so that one atomic reserves both in the same order.
using Tally = unsigned long long;

HEEDFUL_DEVICE int32_t keys_of(const core::MaskRules& rules, const plan::PlannedSequence& sequence) {
  return core::sequence_keys(rules, sequence.len_q, sequence.len_k).window.size();
}

// Adds every lane's load to the batch's. A whole warp calls this.
HEEDFUL_DEVICE void add_to(plan::BatchLoad& load, plan::BatchLoad own) {
  const auto add = [](unsigned long long& total, unsigned long long term) {
    term = arch::sum_over_lanes<1>(term);
    if (arch::lane() == 0 && term != 0) atomicAdd(&total, term);
  };
  add(load.decoded_keys, own.decoded_keys);
  add(load.prefill_scores, own.prefill_scores);
  add(load.item_keys, own.item_keys);
}

// There are four buckets to each doubling of the keys, and the most keys come first.
HEEDFUL_DEVICE int bucket_of(int32_t keys) {
  return kBuckets - 1 -
         static_cast<int>((__float_as_uint(static_cast<float>(keys) + 1.0F) - __float_as_uint(1.0F)) >> 21U);
}

// Replaces the tallies by their exclusive prefix sums, and returns the total. One warp calls this.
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
  __shared__ int32_t partials;
  const core::Batching& batching = parameters.batching;
  const PlanRequest& request = parameters.request;
  if (threadIdx.x == 0) {
    load = {};
    partials = 0;
  }
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0;
  arch::pdl_launch_dependents();
  arch::prefetch_parameters<kThreads>(parameters);
  arch::pdl_wait();

  const bool bad_offsets = has_bad_offsets(batching, parameters.errors);
  if (request.sequences != nullptr) {
    for (int64_t index = threadIdx.x; index <= batching.batch; index += kThreads) {
      request.sequences[index] = plan::plan_sequence(batching, static_cast<int32_t>(index), bad_offsets);
    }
  }
  if (request.prefill == nullptr) return;

  __syncthreads();

  // The number of splits depends on the whole batch's load, so a call that may split counts its items a second time.
  // The last pass writes the entries.
  const int last_pass = request.splits_keys ? 2 : 1;
  int32_t clusters = request.clusters;
#pragma unroll 1
  for (int pass = 0;; ++pass) {
    const bool writes_entries = pass == last_pass;
    plan::BatchLoad own{};
    for (int64_t index = threadIdx.x; index <= batching.batch; index += kThreads) {
      const plan::PlannedSequence sequence = plan::plan_sequence(batching, static_cast<int32_t>(index), bad_offsets);
      const int32_t unsplit_items = request.tiling.head_groups * request.tiling.blocks(sequence.rows.count);
      const int32_t keys = keys_of(parameters.rules, sequence);
      if (request.decoded.contains(sequence.len_q)) {
        own.decoded_keys += keys;
      } else if (unsplit_items > 0) {
        own.prefill_scores += int64_t{keys} * sequence.len_q;
        own.item_keys += int64_t{keys} * unsplit_items;
        const bool splits_now = request.splits_keys && pass > 0;
        const int32_t splits =
            splits_now ? plan::count_splits(keys, static_cast<int64_t>(load.item_keys), clusters) : 1;
        const int32_t items = unsplit_items * splits;
        const Tally place = atomicAdd(&buckets[bucket_of(keys)], (Tally{1} << 32U) + items);
        if (!writes_entries) continue;
        const int32_t first_partial = splits > 1 ? atomicAdd(&partials, items) : 0;
        request.prefill->entry(static_cast<int32_t>(place >> 32U)) = {static_cast<int32_t>(place), splits,
                                                                      first_partial, sequence};
      }
    }
    if (writes_entries) return;

    if (pass == 0) add_to(load, own);
    __syncthreads();
    if (parameters.shares_gpu)
      clusters = plan::prefill_clusters(load, parameters.shape, parameters.cache_bytes, request.clusters);
    if (pass + 1 < last_pass) {
      if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0;
    } else if (threadIdx.x < arch::kWarpThreads) {
      const Tally total = sum_earlier_buckets(buckets);
      if (threadIdx.x == 0)
        *request.prefill = {static_cast<int32_t>(total >> 32U), static_cast<int32_t>(total), clusters};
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
