// Finds the unions of unions.hpp, each with one CTA.
//
// A table in shared memory has a byte for each entry's value, in which each query sets its bit. A hash table would
// serve any values at once, but its order would depend on the threads' pace, and the output's bits with it.
#include "cuda/runtime.hpp"
#include "cuda/sparse/unions.hpp"
#include "cuda/tile/score_tensors.cuh"

namespace heedful::sparse {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * arch::kWarpThreads;
constexpr int kTableBytes = 32768;
constexpr int32_t kMaxRounds = 8;

struct Parameters {
  int32_t queries;
  int32_t kv_heads;
  int32_t slots;  // that lists of slots can name
  Unions unions;
  core::KeyLists lists;
  core::Batching batching;
};

struct Shared {
  uint4 table[kTableBytes / arch::kChunkBytes];
  uint16_t marked_bytes[kWarps][arch::kWarpThreads * arch::kChunkBytes];
  int32_t warp_values[3][kWarps];
};

class UnionSearch {
 public:
  HEEDFUL_DEVICE UnionSearch(const core::KeyLists& lists, core::CachePlace token, int32_t kv_head, int32_t queries,
                             Union& result)
      : lists_(lists), token_(token), kv_head_(kv_head), queries_(queries), result_(result) {}

  // Returns the union's entries. It is kNone if sharing would not pay, or if a list has a repeat or bad index data.
  // `keys` is how many exist.
  HEEDFUL_DEVICE int32_t find(int32_t keys) const {
    bool is_bad = false;
    for (int32_t query = 0; query < queries_; ++query)
      is_bad |= static_cast<bool>(lists_.check_count(0, lists_.count(token_of(query))));
    if (is_bad) return plan::kNone;
    const int32_t values = core::ceil_div(keys, lists_.block_size);
    const core::KeyRange range = values <= kTableBytes ? core::KeyRange{0, values} : range_of_entries(values);
    const int32_t first = range.begin;
    const int32_t span = range.end - range.begin;
    if (span <= 0 || span > kMaxRounds * kTableBytes) return plan::kNone;
    if (threadIdx.x == 0) result_.first_entry = first;

    int32_t count = 0;
#pragma unroll 1
    for (int32_t done = 0; done < span && count != plan::kNone; done += kTableBytes) {
      const int32_t chunks = core::ceil_div(min(span - done, kTableBytes), arch::kChunkBytes);
      if (done != 0) __syncthreads();  // Other warps may still collect from the table.
      count = mark(first + done, chunks, values) ? collect(done, chunks, count) : plan::kNone;
    }
    return count;
  }

 private:
  HEEDFUL_DEVICE core::CachePlace token_of(int32_t query) const { return {token_.outer, token_.token + query}; }

  // Calls visit(entry, query) for this thread's slice of the lists.
  template <class Visit>
  HEEDFUL_DEVICE void each_entry(Visit visit) const {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int32_t query = 0; query < queries_; ++query) {
      const core::Vector<int32_t> entries = lists_.entries(token_of(query), kv_head_);
      const int32_t count = lists_.count(token_of(query));
#pragma unroll 1
      for (auto first = static_cast<int32_t>(threadIdx.x); first < count; first += kAtOnce * kThreads) {
        int32_t loaded[kAtOnce];
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) {
          const int32_t index = first + (step * kThreads);
          loaded[step] = index < count ? entries[index] : core::KeyLists::kSkipped;
        }
#pragma unroll
        for (const int32_t entry : loaded) visit(entry, query);
      }
    }
  }

  // It leaves out those that are not among the `values` that exist.
  HEEDFUL_DEVICE core::KeyRange range_of_entries(int32_t values) const {
    int32_t negated_first = -core::kMaxTokens;
    int32_t end = 0;
    each_entry([&](int32_t entry, int32_t) {
      if (static_cast<uint32_t>(entry) >= static_cast<uint32_t>(values)) return;
      negated_first = max(negated_first, -entry);
      end = max(end, entry + 1);
    });
    publish(0, arch::warp_max(negated_first));
    publish(1, arch::warp_max(end));
    __syncthreads();
    return {-largest_of(0), largest_of(1)};
  }

  // Fills the table for the values from `first` on, and counts all entries. Returns false if a list has a bad one, or a
  // repeat, which one bit cannot count.
  HEEDFUL_DEVICE bool mark(int32_t first, int32_t chunks, int32_t values) const {
    for (auto chunk = static_cast<int32_t>(threadIdx.x); chunk < chunks; chunk += kThreads) shared_.table[chunk] = {};
    __syncthreads();
    uint32_t repeats = 0;
    uint32_t worst = 0;  // of the entries plus one, so that kSkipped is the least and other negative ones the most
    int32_t total = 0;
    each_entry([&](int32_t entry, int32_t query) {
      worst = max(worst, static_cast<uint32_t>(entry) + 1);
      total += entry >= 0 ? 1 : 0;
      const uint32_t byte = static_cast<uint32_t>(entry) - static_cast<uint32_t>(first);
      const uint32_t bit = 1U << (query + (byte % 4 * 8));
      if (byte < kTableBytes) repeats |= atomicOr(reinterpret_cast<uint32_t*>(shared_.table) + (byte / 4), bit) & bit;
    });
    publish(2, arch::warp_sum(total));
    return __syncthreads_or(repeats != 0 || worst > static_cast<uint32_t>(values)) == 0;
  }

  // Calls visit(the first byte's index, a bit for each byte that is not empty) for a chunk of each lane at a time. A
  // warp takes one stretch of the table.
  template <class Visit>
  HEEDFUL_DEVICE void each_chunk(int32_t chunks, Visit visit) const {
    const int32_t each = core::ceil_div(chunks, kThreads) * arch::kWarpThreads;
    const int32_t start = arch::warp() * each;
#pragma unroll 1
    for (int32_t first = start; first < start + each; first += arch::kWarpThreads) {
      const int32_t index = first + arch::lane();
      visit(index * arch::kChunkBytes, index < chunks ? tile::nonzero_bytes(shared_.table[index]) : 0);
    }
  }

  // Adds the table's entries to the `count` that the union has. Returns the new count, or kNone if that would not pay.
  HEEDFUL_DEVICE int32_t collect(int32_t distance, int32_t chunks, int32_t count) const {
    const auto limit = static_cast<int32_t>(int64_t{sum_of(2, kWarps)} * 3 / 4);
    int32_t own = 0;
    each_chunk(chunks, [&](int32_t, uint32_t marked) { own += __popc(marked); });
    publish(0, arch::warp_sum(own));
    __syncthreads();
    const int32_t total = count + sum_of(0, kWarps);
    if (total > limit) return plan::kNone;
    uint32_t* next = result_.entries() + count + sum_of(0, arch::warp());
    each_chunk(chunks, [&](int32_t first, uint32_t marked) { next += write_entries(next, distance, first, marked); });
    return total;
  }

  // Returns how many the warp has written. They pass through shared memory, since L2 is slow on scattered words.
  HEEDFUL_DEVICE int32_t write_entries(uint32_t* target, int32_t distance, int32_t first, uint32_t marked) const {
    uint16_t* const bytes = shared_.marked_bytes[threadIdx.x / arch::kWarpThreads];
    int32_t end = arch::inclusive_sum(__popc(marked));
    const int32_t count = arch::warp_max(end);
#pragma unroll 1
    for (; marked != 0; marked &= marked - 1) bytes[--end] = static_cast<uint16_t>(first + __ffs(marked) - 1);
    __syncwarp();
#pragma unroll 1
    for (int32_t index = arch::lane(); index < count; index += arch::kWarpThreads) {
      const uint32_t byte = bytes[index];
      target[index] = ((distance + byte) << 8U) | reinterpret_cast<const uint8_t*>(shared_.table)[byte];
    }
    __syncwarp();
    return count;
  }

  // Each warp leaves a value in a row of `warp_values`, which all read after a barrier.
  HEEDFUL_DEVICE void publish(int row, int32_t value) const {
    if (arch::lane() == 0) shared_.warp_values[row][threadIdx.x / arch::kWarpThreads] = value;
  }
  HEEDFUL_DEVICE int32_t largest_of(int row) const {
    return arch::warp_max(shared_.warp_values[row][arch::lane() % kWarps]);
  }
  HEEDFUL_DEVICE int32_t sum_of(int row, int warps) const {
    return arch::warp_sum(arch::lane() < warps ? shared_.warp_values[row][arch::lane()] : 0);
  }

  const core::KeyLists& lists_;
  const core::CachePlace token_;
  const int32_t kv_head_;
  const int32_t queries_;
  Union& result_;
  Shared& shared_ = arch::dynamic_shared<Shared>();
};

// The grid has a CTA for each block of a padded batch, or else for each token. Nothing has checked the offsets yet.
__global__ void __launch_bounds__(kThreads) find_unions_kernel(const __grid_constant__ Parameters parameters) {
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  const core::Batching& batching = parameters.batching;
  const auto kv_head = static_cast<int32_t>(blockIdx.x % parameters.kv_heads);
  const auto index = static_cast<int32_t>(blockIdx.x / parameters.kv_heads);
  const int32_t blocks = core::ceil_div(batching.q_tokens, parameters.queries);
  core::CachePlace token{index / blocks, index % blocks * parameters.queries};
  int32_t number = token.outer;
  if (batching.cu_seqlens_q) {
    token = {0, index};
    number = core::last_at_most(batching.batch - 1, index, [&](int32_t other) { return batching.cu_seqlens_q[other]; });
  }
  const core::Sequence sequence = core::resolve_sequence(batching, number);
  if (sequence.rows.start < 0 || sequence.rows.start > token.token) return;
  const int32_t query = token.token - sequence.rows.start;
  // A sequence with a fault has no lengths here, but may still have tasks. Its items then read no union.
  const int32_t queries = min(min(sequence.len_q - query, batching.q_tokens - token.token), parameters.queries);
  if (query % parameters.queries != 0 || queries < 2) return;
  Union& result = *parameters.unions.at(token, kv_head);
  const int32_t count = UnionSearch(parameters.lists, token, kv_head, queries, result)
                            .find(parameters.lists.name_slots ? parameters.slots : sequence.len_k);
  if (threadIdx.x == 0) result.count = count;
}

const gpu::Kernel kKernel{reinterpret_cast<const void*>(find_unions_kernel), kThreads, sizeof(Shared)};

}  // namespace

void find_unions(const core::Problem& problem, const Unions& unions, int32_t queries,
                 const core::Execution& execution) {
  const core::Batching& batching = problem.batching;
  const int64_t blocks =
      batching.cu_seqlens_q ? batching.q_tokens : int64_t{batching.batch} * core::ceil_div(batching.q_tokens, queries);
  if (batching.batch == 0) return;
  gpu::launch(kKernel, {.ctas = static_cast<uint32_t>(blocks * problem.shape.kv_heads)}, execution,
              Parameters{queries, problem.shape.kv_heads, core::count_slots(problem.v), unions, problem.sparsity->lists,
                         batching});
}

}  // namespace heedful::sparse
