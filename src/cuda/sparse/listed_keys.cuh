// How an item with key lists becomes a pass of a main loop, and where each listed key lies.
//
// A pass's tiles count along its listed keys. Those of the first cache take the place of an item's sink tokens, and
// those of an extra cache that of its window.
#pragma once

#include "core/lookups.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/common/items.cuh"
#include "cuda/sparse/call.hpp"

namespace heedful::sparse {

struct ListedKey {
  core::CachePlace place;
  uint32_t members = 0;  // a bit for each query of the pass that sees it; with none, it must not be read
  core::Fault fault;
};

// It lies in shared memory, beside its item. Up to kMaxQueries share the union of their lists (key_union.cuh).
template <int kMaxQueries>
class ListedPass {
 public:
  int32_t first_entry;  // The union's entries count from this one.

  // One thread calls this before the kernel's first item.
  HEEDFUL_DEVICE void forget_sequence() { index_ = plan::kNone; }

  // A warp or a whole CTA, of kThreads, calls this for each item. The planner and the combine kernel know nothing of
  // the keys, so it makes their checks too. Those take as long as a sequence is, so its later items reuse the verdict.
  template <int kThreads>
  HEEDFUL_DEVICE void resolve(const Call& call, core::Fault* errors, int32_t index) {
    if (index == index_) return;
    constexpr bool kIsWarp = kThreads == arch::kWarpThreads;
    const auto any = [](bool own) { return (kIsWarp ? __any_sync(arch::kAllLanes, own) : __syncthreads_or(own)) != 0; };
    const core::Problem& given = call.given;
    const auto thread = static_cast<int32_t>(threadIdx.x % kThreads);
    const bool has_key_offsets = given.batching.cu_seqlens_k || given.batching.cu_seqlens_new;
    const bool bad_offsets = has_key_offsets && any(gpu::finds_bad_offset(given.batching, errors, thread, kThreads));
    const core::Sequence sequence = bad_offsets ? core::Sequence{} : core::resolve_sequence(given.batching, index);
    core::Fault fault = sequence.fault;
    if (!fault && !bad_offsets && (given.k_new || given.rotary)) {
      fault = core::check_lookups(given, index, sequence, {}, {thread, kThreads});
    }
    gpu::record_fault(errors, fault);
    const bool is_bad = any(static_cast<bool>(fault)) || bad_offsets;
    if (thread == 0) {
      index_ = index;
      is_bad_ = is_bad;
      sequence_ = sequence;
      // A pass walks through whole blocks, so it must not take one at a size that the keys could never fill.
      const int32_t keys = max(existing_keys(call.sparsity.lists, given.v), 1);
      block_ = call.list_block.value() <= keys ? call.list_block : plan::Divisor(keys);
    }
    kIsWarp ? __syncwarp() : __syncthreads();
  }

  HEEDFUL_DEVICE bool is_bad() const { return is_bad_; }

  // How many keys `lists` can name in `cache`.
  HEEDFUL_DEVICE int32_t existing_keys(const core::KeyLists& lists, const core::HeadTensor& cache) const {
    return lists.name_slots ? core::count_slots(cache) : sequence_.len_k;
  }

  // Turns a resolved item into the pass of `queries` from its query `first` on. Several share a union of
  // `union_entries`. One thread calls this.
  template <int kTileKeys>
  HEEDFUL_DEVICE void begin(const Call& call, core::Fault* errors, core::WorkItem& item, int32_t first = 0,
                            int32_t queries = 1, int32_t union_entries = 0) {
    const core::Sparsity& sparsity = call.sparsity;
    const core::TiledRange scheduled = item.tiles.window;
    item.first_query += first;
    item.poisoned = is_bad_ ? 1 : 0;
    if (item.is_split()) item.partial_token += first;
    queries_ = queries;
#pragma unroll 1
    for (int32_t query = 0; query < queries; ++query) {
      visible_[query] =
          sparsity.ranges.visible(call.given.rules, item.rows, item.first_query + query, item.len_q, sequence_.len_k);
    }
    // The pass looks like the end of a shorter sequence. The scales are read only for an item with keys, and RoPE needs
    // only the distance from a query to its slot.
    const int32_t later_queries = item.len_q - (item.first_query + queries);
    item.len_q = item.rows.count = item.first_query + queries;
    item.len_k = 1;
    item.leftpad = sequence_.leftpad + sequence_.len_k - later_queries - item.len_k;

    const auto keys_of = [&](const core::KeyLists& lists, int32_t block_size) {
      const int32_t count = lists.count(core::query_token(item.rows, item.first_query));
      const core::Fault fault = lists.check_count(item.sequence, count);
      gpu::record_fault(errors, fault);
      if (fault) item.poisoned = 1;
      return core::KeyRange{0, fault ? 0 : count * block_size};
    };
    const auto tiles_of = [](core::KeyRange keys) { return core::tile_range_of(keys, 0, 1, kTileKeys); };
    const core::KeyRange first_keys = queries > 1      ? core::KeyRange{0, union_entries * block_.value()}
                                      : sparsity.lists ? keys_of(sparsity.lists, block_.value())
                                                       : visible_[0].window;
    item.tiles = {tiles_of(first_keys), tiles_of(keys_of(sparsity.extra.lists, 1))};

    // A split takes the share of these tiles that it was given of the stand-in's.
    const int64_t tiles = item.poisoned != 0 || scheduled.keys.size() == 0 ? 0 : item.tiles.count();
    const int32_t nominal = max(core::ceil_div(scheduled.keys.size(), kTileKeys), 1);
    const auto scaled = [&](int32_t tile) { return static_cast<int32_t>(tile * tiles / nominal); };
    const int32_t first_tile = scaled(scheduled.origin / kTileKeys);
    core::keep_tiles(item, {first_tile, scaled((scheduled.origin / kTileKeys) + scheduled.tiles) - first_tile},
                     kTileKeys);
  }

  static HEEDFUL_DEVICE bool is_in_extra_cache(const core::WorkItem& item, int32_t tile) {
    return tile >= item.tiles.sinks.tiles;
  }

  // Looks up the listed key number `index`, in the first cache or the extra one.
  HEEDFUL_DEVICE ListedKey find(const Call& call, const core::WorkItem& item, bool is_extra, int32_t index,
                                const uint32_t* union_entries = nullptr) const {
    constexpr int32_t kPrefetchedEntries = 256;
    const core::KeyLists& lists = is_extra ? call.sparsity.extra.lists : call.sparsity.lists;
    const core::HeadTensor& cache = is_extra ? call.sparsity.extra.v : call.given.v;
    const int32_t queries = kMaxQueries > 1 ? queries_ : 1;
    uint32_t members = 1;
    int32_t key = index;
    if (lists) {
      const int32_t keys = existing_keys(lists, cache);
      const int32_t number = is_extra ? index : block_.quotient(index);
      int32_t entry = 0;
      if (queries > 1) {
        entry = first_entry + static_cast<int32_t>(union_entries[number] >> 8U);
        members = union_entries[number] & 0xFFU;
      } else {
        const auto entries = lists.entries(core::query_token(item.rows, item.first_query), item.kv_head);
        entry = entries[number];
        arch::prefetch_line(entries.data + (min(number + kPrefetchedEntries, lists.width - 1) * entries.stride));
        const core::Fault fault = lists.check_entry(item.sequence, entry, keys);
        if (fault || entry == core::KeyLists::kSkipped) return {.fault = fault};
      }
      const int32_t in_block = is_extra ? 0 : index - (number * block_.value());
      if (in_block >= keys - (entry * lists.block_size)) return {};
      key = (entry * lists.block_size) + in_block;
      if (lists.name_slots) return {core::place_of_slot(cache, key), members};
    }
#pragma unroll 1
    for (int32_t query = 0; query < queries; ++query) {
      if (!visible_[query].contains(key)) members &= ~(1U << query);
    }
    if (members == 0) return {};
    const core::Batching& batching = call.given.batching;
    const core::CachePlace place = core::locate_slot(batching, sequence_.slots, sequence_.leftpad + key);
    const core::Fault fault = core::check_page(batching, item.sequence, place.outer);
    return {place, fault ? 0 : members, fault};
  }

 private:
  int32_t index_;  // of the sequence that was last resolved
  bool is_bad_;
  core::Sequence sequence_;
  plan::Divisor block_;  // the keys of an entry of the first cache's lists
  int32_t queries_;
  core::VisibleKeys visible_[kMaxQueries];
};

}  // namespace heedful::sparse
