// Finds new tokens that share a cache slot. One CTA puts each into a hash table keyed by its slot, with linear probing.
#include "core/append.hpp"
#include "cuda/common/slot_clashes.hpp"
#include "cuda/common/token_kernel.cuh"

namespace heedful::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int32_t kFree = -1;

struct Parameters {
  core::Batching batching;
  int32_t tokens;
  int32_t log_entries;
  core::SlotClash* clashes;
  int32_t* entries;  // each is a token's number, or kFree
};

HEEDFUL_DEVICE NewToken numbered(const core::Batching& batching, int32_t number) {
  return NewToken::of(batching, {number / batching.new_tokens, number % batching.new_tokens});
}

HEEDFUL_DEVICE void note_clash(core::SlotClash* clashes, const NewToken& own, const NewToken& other) {
  core::SlotClash& clash = clashes[own.index];
  if (atomicCAS(&clash.other, core::SlotClash::kNone, other.index) != core::SlotClash::kNone) return;
  clash.other_slot = other.slot();
  clash.token = own.token;
}

HEEDFUL_DEVICE void insert(const Parameters& parameters, int32_t number) {
  const core::Batching& batching = parameters.batching;
  const NewToken own = numbered(batching, number);
  if (!own.exists()) return;
  const core::CachePlace place = own.destination(batching);
  if (core::check_page(batching, own.index, place.outer)) return;
  const uint64_t hash = __builtin_bit_cast(uint64_t, place) * core::kGoldenRatio;
  const uint64_t last = (uint64_t{1} << parameters.log_entries) - 1;
  for (uint64_t entry = hash >> (64 - parameters.log_entries);; entry = (entry + 1) & last) {
    const int32_t holder = atomicCAS(&parameters.entries[entry], kFree, number);
    if (holder == kFree) return;
    const NewToken other = numbered(batching, holder);
    if (other.destination(batching) != place) continue;
    note_clash(parameters.clashes, own, other);
    note_clash(parameters.clashes, other, own);
    return;
  }
}

// The combine kernel reports any other bad index data.
__global__ void __launch_bounds__(kThreads, 1) slot_clashes_kernel(const __grid_constant__ Parameters parameters) {
  const core::Batching& batching = parameters.batching;
  arch::pdl_launch_dependents();
  arch::pdl_wait();
  for (int64_t index = threadIdx.x; index < batching.batch; index += kThreads) parameters.clashes[index] = {};
  if (!core::may_share_slots(batching) || has_bad_offsets(batching, nullptr)) return;
  for (int64_t entry = threadIdx.x; entry >> parameters.log_entries == 0; entry += kThreads) {
    parameters.entries[entry] = kFree;
  }
  __syncthreads();
  for (int64_t number = threadIdx.x; number < parameters.tokens; number += kThreads) {
    insert(parameters, static_cast<int32_t>(number));
  }
}

const Kernel kKernel{reinterpret_cast<const void*>(slot_clashes_kernel), kThreads, 0};

int32_t count_tokens(const core::Problem& problem) { return problem.k_new.outers * problem.k_new.tokens; }

// The table is at most half full.
int32_t log_entries(const core::Problem& problem) {
  return static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(count_tokens(problem)))) + 1;
}

}  // namespace

size_t slot_clashes_bytes(const core::Problem& problem) {
  if (!problem.k_new) return 0;
  return (problem.batching.batch * sizeof(core::SlotClash)) + (sizeof(int32_t) << log_entries(problem));
}

void find_slot_clashes(const core::Problem& problem, void* memory, const core::Execution& execution) {
  if (!problem.k_new) return;
  auto* const clashes = static_cast<core::SlotClash*>(memory);
  auto* const entries = reinterpret_cast<int32_t*>(clashes + problem.batching.batch);
  launch(kKernel, {}, execution,
         Parameters{problem.batching, count_tokens(problem), log_entries(problem), clashes, entries});
}

}  // namespace heedful::gpu
