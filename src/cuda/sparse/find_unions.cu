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
    int32_t negated_first = -core::kMaxTokens;
    int32_t last = 0;
    int32_t total = 0;
    bool is_bad = false;
    for (int32_t query = 0; query < queries_; ++query)
      is_bad |= static_cast<bool>(lists_.check_count(0, lists_.count(token_of(query))));
    if (is_bad) return plan::kNone;
    each_entry([&](int32_t entry, int32_t) {
      is_bad |= static_cast<bool>(lists_.check_entry(0, entry, keys));
      if (entry < 0) return;
      negated_first = max(negated_first, -entry);
      last = max(last, entry);
      ++total;
    });
    publish(0, arch::warp_max(negated_first));
    publish(1, arch::warp_max(last));
    publish(2, arch::warp_sum(total));
    if (__syncthreads_or(is_bad) != 0) return plan::kNone;
    const int32_t first = -largest_of(0);
    const int32_t span = largest_of(1) - first + 1;
    const auto limit = static_cast<int32_t>(int64_t{sum_of(2, kWarps)} * 3 / 4);
    if (span <= 0 || span > kMaxRounds * kTableBytes) return plan::kNone;
    if (threadIdx.x == 0) result_.first_entry = first;

    int32_t count = 0;
#pragma unroll 1
    for (int32_t done = 0; done < span && count != plan::kNone; done += kTableBytes) {
      const int32_t chunks = core::ceil_div(min(span - done, kTableBytes), arch::kChunkBytes);
      count = mark(first + done, chunks) ? collect(done, chunks, count, limit) : plan::kNone;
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

  // Fills the table for the values from `first` on. Returns false if a list has a repeat, which one bit cannot count.
  HEEDFUL_DEVICE bool mark(int32_t first, int32_t chunks) const {
    for (auto chunk = static_cast<int32_t>(threadIdx.x); chunk < chunks; chunk += kThreads) shared_.table[chunk] = {};
    __syncthreads();
    bool repeats = false;
    each_entry([&](int32_t entry, int32_t query) {
      const auto byte = static_cast<uint32_t>(entry - first);
      if (entry < 0 || byte >= kTableBytes) return;
      const uint32_t bit = 1U << (query + (byte % 4 * 8));
      repeats |= (atomicOr(reinterpret_cast<uint32_t*>(shared_.table) + (byte / 4), bit) & bit) != 0;
    });
    return __syncthreads_or(repeats) == 0;
  }

  // Calls visit(the first byte's index, four bytes) for this thread's slice of the table, but for those that are empty.
  template <class Visit>
  HEEDFUL_DEVICE void each_word(int32_t chunks, Visit visit) const {
#pragma unroll 1
    for (auto index = static_cast<int32_t>(threadIdx.x); index < chunks; index += kThreads) {
      const uint4 chunk = shared_.table[index];
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (words[word] != 0) visit((index * arch::kChunkBytes) + (4 * word), words[word]);
      }
    }
  }

  // Adds the table's entries to the `count` that the union has. Returns the new count, or kNone if it passes `limit`.
  HEEDFUL_DEVICE int32_t collect(int32_t distance, int32_t chunks, int32_t count, int32_t limit) const {
    int32_t own = 0;
    each_word(chunks, [&](int32_t, uint32_t word) { own += __popc(tile::nonzero_bytes(word)); });
    __syncwarp();
    const int32_t through_lane = arch::inclusive_sum(own);
    publish(0, arch::warp_max(through_lane));
    __syncthreads();
    const int32_t total = count + sum_of(0, kWarps);
    if (total > limit) return plan::kNone;
    uint32_t* next = result_.entries() + count + sum_of(0, arch::warp()) + through_lane - own;
    each_word(chunks, [&](int32_t first, uint32_t word) {
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const uint32_t members = (word >> (8 * byte)) & 0xFFU;
        if (members != 0) *next++ = (static_cast<uint32_t>(distance + first + byte) << 8U) | members;
      }
    });
    __syncwarp();
    return total;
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
