// Finds the union of the lists of an item's queries, so that they can share each tile and its load.
//
// A table in shared memory has a byte for each entry's value, in which each query sets its bit. A hash table would
// serve any values at once, but its order would depend on the threads' pace, and the output's bits with it.
#pragma once

#include "cuda/sparse/item_state.cuh"
#include "cuda/tile/score_tensors.cuh"

namespace heedful::sparse {

// The whole CTA uses this. An entry of the union is its distance from `first_entry`, above a byte of those bits.
template <int kTableBytes>
class KeyUnion {
 public:
  static constexpr int32_t kNone = -1;

  HEEDFUL_DEVICE KeyUnion(const Parameters& parameters, ItemState& state, void* table, int32_t queries)
      : parameters_(parameters),
        lists_(parameters.sparsity.lists),
        state_(state),
        table_(static_cast<uint4*>(table)),
        queries_(queries) {}

  // Returns the union's entries. It is kNone if sharing would not pay, or if a list has a repeat or bad index data.
  // `keys` is how many exist.
  HEEDFUL_DEVICE int32_t find(int32_t keys) const {
    constexpr int32_t kMaxRounds = 8;
    int32_t negated_first = -core::kMaxTokens;
    int32_t last = 0;
    int32_t total = 0;
    bool is_bad = false;
    for (int32_t query = 0; query < queries_; ++query)
      is_bad |= static_cast<bool>(lists_.check_count(0, lists_.count(token_of(query))));
    if (is_bad) return kNone;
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
    if (__syncthreads_or(is_bad) != 0) return kNone;
    const int32_t first = -largest_of(0);
    const int32_t span = largest_of(1) - first + 1;
    // A shared tile has more rows, so it must save a quarter of the loads to pay.
    const int32_t limit = min(sum_of(2, kWarps) * 3 / 4, parameters_.union_capacity);
    if (span <= 0 || span > kMaxRounds * kTableBytes) return kNone;
    if (threadIdx.x == 0) state_.listed.first_entry = first;

    int32_t count = 0;
#pragma unroll 1
    for (int32_t done = 0; done < span && count != kNone; done += kTableBytes) {
      const int32_t chunks = core::ceil_div(min(span - done, kTableBytes), arch::kChunkBytes);
      count = mark(first + done, chunks) ? collect(done, chunks, count, limit) : kNone;
    }
    return count;
  }

 private:
  HEEDFUL_DEVICE core::CachePlace token_of(int32_t query) const {
    return core::query_token(state_.item.rows, state_.item.first_query + query);
  }

  // Calls visit(entry, query) for this thread's slice of the lists.
  template <class Visit>
  HEEDFUL_DEVICE void each_entry(Visit visit) const {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int32_t query = 0; query < queries_; ++query) {
      const core::Vector<int32_t> entries = lists_.entries(token_of(query), state_.item.kv_head);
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
    for (auto chunk = static_cast<int32_t>(threadIdx.x); chunk < chunks; chunk += kThreads) table_[chunk] = {};
    __syncthreads();
    bool repeats = false;
    each_entry([&](int32_t entry, int32_t query) {
      const auto byte = static_cast<uint32_t>(entry - first);
      if (entry < 0 || byte >= kTableBytes) return;
      const uint32_t bit = 1U << (query + (byte % 4 * 8));
      repeats |= (atomicOr(reinterpret_cast<uint32_t*>(table_) + (byte / 4), bit) & bit) != 0;
    });
    return __syncthreads_or(repeats) == 0;
  }

  // Calls visit(the first byte's index, four bytes) for this thread's slice of the table, but for those that are empty.
  template <class Visit>
  HEEDFUL_DEVICE void each_word(int32_t chunks, Visit visit) const {
#pragma unroll 1
    for (auto index = static_cast<int32_t>(threadIdx.x); index < chunks; index += kThreads) {
      const uint4 chunk = table_[index];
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
    if (total > limit) return kNone;
    uint32_t* next = state_.union_entries(parameters_) + count + sum_of(0, arch::warp()) + through_lane - own;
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
    if (arch::lane() == 0) state_.warp_values[row][threadIdx.x / arch::kWarpThreads] = value;
  }
  HEEDFUL_DEVICE int32_t largest_of(int row) const {
    const int32_t* const values = state_.warp_values[row];
    return max(max(values[0], values[1]), max(values[2], values[3]));
  }
  HEEDFUL_DEVICE int32_t sum_of(int row, int warps) const {
    int32_t sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += warp < warps ? state_.warp_values[row][warp] : 0;
    return sum;
  }

  const Parameters& parameters_;
  const core::KeyLists& lists_;
  ItemState& state_;
  uint4* const table_;
  const int32_t queries_;
};

// Hides each score whose row's query is not among its column's `members`.
template <int kColumns>
HEEDFUL_DEVICE void hide_unlisted(tile::Fragment<kColumns>& scores, const tile::WarpRows& rows,
                                  const uint8_t* members) {
  const auto bit_of = [&](int row) { return 1U << min(rows.query_in_item(tile::row_in_warp(row)), kMaxSharers - 1); };
  const uint32_t bits[tile::kLaneRows] = {bit_of(0), bit_of(1)};
#pragma unroll
  for (int index = 0; index < scores.kPerRow; index += 2) {
    const uint32_t pair = *reinterpret_cast<const uint16_t*>(members + scores.column(index) + tile::lane_column());
#pragma unroll
    for (int element = 0; element < 2 * tile::kLaneRows; ++element) {
      float& score = scores.at(element / 2, index + (element % 2));
      score = ((pair >> (element % 2 * 8)) & bits[element / 2]) != 0 ? score : -core::kInfinity;
    }
  }
}

}  // namespace heedful::sparse
