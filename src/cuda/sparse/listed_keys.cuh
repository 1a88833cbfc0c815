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

HEEDFUL_DEVICE arch::Reuse reuse_of(const Call& call) {
  return call.reuses_keys ? arch::Reuse::kOften : arch::Reuse::kNever;
}

struct ListedKey {
  core::CachePlace place;
  uint32_t members = 0;  // a bit for each query of the pass that sees it; with none, it must not be read
  core::Fault fault;
};

// It lies in shared memory, beside its item. Its queries share the union of their lists, or else there is one.
class ListedPass {
 public:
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
    if (thread == 0) remember(index, sequence, is_bad);
    kIsWarp ? __syncwarp() : __syncthreads();
  }

  // A warp may try this first, which has far less code. It returns false if the sequence needs those checks or has a
  // fault.
  HEEDFUL_DEVICE bool try_to_resolve(const Call& call, int32_t index) {
    const core::Problem& given = call.given;
    if (given.batching.cu_seqlens_k || given.batching.cu_seqlens_new || given.k_new || given.rotary) return false;
    const core::Sequence sequence = core::resolve_sequence(given.batching, index);
    if (sequence.len_q == 0) return false;
    if (arch::lane() == 0) remember(index, sequence, false);
    __syncwarp();
    return true;
  }

  HEEDFUL_DEVICE int32_t queries() const { return queries_; }

  // How many keys `lists` can name in `cache`.
  HEEDFUL_DEVICE int32_t existing_keys(const core::KeyLists& lists, const core::HeadTensor& cache) const {
    return lists.name_slots ? core::count_slots(cache) : len_k_;
  }

  // Turns a resolved item, which has `item_queries`, into the pass that starts at its query `first`. One thread calls
  // this.
  template <int kTileKeys>
  HEEDFUL_DEVICE void begin(const Call& call, core::Fault* errors, core::WorkItem& item, int32_t first,
                            int32_t item_queries) {
    const core::Sparsity& sparsity = call.sparsity;
    Union* const shared = first == 0 ? union_of(call, item, item_queries) : nullptr;
    const int32_t queries = shared == nullptr ? 1 : item_queries;
    const core::TiledRange scheduled = item.tiles.window;
    item.first_query += first;
    item.poisoned = is_bad_ ? 1 : 0;
    if (item.is_split()) item.partial_token += first;
    queries_ = queries;
    core::KeyRange common{0, core::kMaxTokens};
#pragma unroll 1
    for (int32_t query = 0; query < queries && !sparsity.lists.name_slots; ++query) {
      visible_[query] =
          sparsity.ranges.visible(call.given.rules, item.rows, item.first_query + query, item.len_q, len_k_);
      common = overlap(common, visible_[query].window);
    }
    common_ = common;
    // The pass looks like the end of a shorter sequence. The scales are read only for an item with keys, and RoPE needs
    // only the distance from a query to its slot.
    const int32_t later_queries = item.len_q - (item.first_query + queries);
    item.len_q = item.rows.count = item.first_query + queries;
    item.len_k = 1;
    item.leftpad = leftpad_ + len_k_ - later_queries - item.len_k;

    const core::CachePlace token = core::query_token(item.rows, item.first_query);
    const auto open = [&](const core::KeyLists& lists, const core::HeadTensor& cache, plan::Divisor block,
                          plan::Divisor page) {
      const int32_t count = lists.count(token);
      const core::Fault fault = lists.check_count(item.sequence, count);
      gpu::record_fault(errors, fault);
      if (fault) item.poisoned = 1;
      const core::Vector<int32_t> entries = lists.entries(token, item.kv_head);
      return Source{
          entries.data, entries.stride, fault ? 0 : count, existing_keys(lists, cache), lists.block_size, 0, block,
          page};
    };
    Source source = open(sparsity.lists, call.given.v, call.list_block, call.pages[0]);
    const Source extra =
        sparsity.extra ? open(sparsity.extra.lists, sparsity.extra.v, plan::Divisor(1), call.pages[1]) : Source{};
    // A pass walks through whole blocks, so it must not take one at a size that the keys could never fill.
    if (source.keys <= source.block_size / 2) source.block = plan::Divisor::power_of_two_from(source.keys);
    if (queries > 1) {
      source.entries = reinterpret_cast<const int32_t*>(shared->entries());
      source.stride = 1;
      source.count = shared->count;
      source.first_entry = shared->first_entry;
    }
    sources_[0] = source;
    sources_[1] = extra;
    const auto tiles_of = [](core::KeyRange keys) { return core::tile_range_of(keys, 0, 1, kTileKeys); };
    item.tiles = {tiles_of(sparsity.lists ? core::KeyRange{0, source.count * source.block.value()} : common),
                  tiles_of({0, extra.count})};

    // A split takes the share of these tiles that it was given of the stand-in's.
    const int32_t tiles = item.poisoned != 0 || scheduled.keys.size() == 0 ? 0 : item.tiles.count();
    const int32_t first_scheduled = scheduled.origin / kTileKeys;
    core::keep_tiles(
        item,
        core::same_share({first_scheduled, scheduled.tiles}, core::ceil_div(scheduled.keys.size(), kTileKeys), tiles),
        kTileKeys);
  }

  // A warp calls this in place of `begin`, for a kernel whose items all have a tile. Returns the query at
  // which the item's next pass starts, or 0 if it has none.
  template <int kTileKeys>
  HEEDFUL_DEVICE int32_t take(const Call& call, const gpu::Call& scheduled, core::WorkItem& item, int32_t first) {
    const int32_t queries = queries_of(scheduled, item);
    __syncwarp();
    // Most lists are full, so the pass's first entries can be asked for before it is worked out.
    if (const core::KeyLists& lists = call.sparsity.lists; lists) {
      const int32_t entry =
          call.list_block.quotient(item.tiles.window.origin) + (arch::lane() * kPrefetchedEntries / arch::kWarpThreads);
      const core::Vector<int32_t> entries =
          lists.entries(core::query_token(item.rows, item.first_query + first), item.kv_head);
      if (entry < lists.width) arch::prefetch_line_to_l2(entries.data + (entry * entries.stride));
    }
    __syncwarp();
    if (arch::lane() == 0) {
      begin<kTileKeys>(call, scheduled.errors, item, first, queries);
      if (item.tiles.count() == 0) core::give_hidden_tile(item);
    }
    __syncwarp();
    return first + queries_ == queries ? 0 : first + queries_;
  }

  // Whether a resolved item is this launch's.
  HEEDFUL_DEVICE bool is_taken(const Call& call, const gpu::Call& scheduled, const core::WorkItem& item) const {
    return call.takes == Takes::kAll ||
           (union_of(call, item, queries_of(scheduled, item)) != nullptr) == (call.takes == Takes::kShared);
  }

  static HEEDFUL_DEVICE bool is_in_extra_cache(const core::WorkItem& item, int32_t tile) {
    return tile >= item.tiles.sinks.tiles;
  }

  // Starts to read the entry of listed key number `index`, in the first cache or the extra one. The key need not exist.
  // A kernel calls this a tile ahead of `find`, which hides a trip to L2.
  HEEDFUL_DEVICE int32_t fetch(bool is_extra, int32_t index) const {
    const Source& source = sources_[is_extra ? 1 : 0];
    const int32_t number = source.block.quotient(index);
    if (number >= source.count) return core::KeyLists::kSkipped;
    arch::prefetch_line_to_l2(source.entries + (min(number + kPrefetchedEntries, source.count - 1) * source.stride));
    // A generic load would hold up the reads of shared memory that follow it.
    return __ldca(source.entries + (number * source.stride));
  }

  // Looks up that key, given what `fetch` has returned.
  HEEDFUL_DEVICE ListedKey find(const Call& call, const core::WorkItem& item, bool is_extra, int32_t index,
                                int32_t entry) const {
    const Source source = sources_[is_extra ? 1 : 0];
    const core::KeyLists& lists = call.sparsity.lists;
    const int32_t queries = queries_;
    uint32_t members = 1;
    int32_t key = index;
    if (is_extra || lists) {
      const int32_t number = source.block.quotient(index);
      if (queries > 1) {
        members = entry & 0xFF;
        entry = source.first_entry + (entry >> 8);
      }
      const int64_t wide = (int64_t{entry} * source.block_size) + (index - (number * source.block.value()));
      if (entry < 0 || wide >= source.keys) {
        return {.fault = (is_extra ? call.sparsity.extra.lists : lists).check_entry(item.sequence, entry, source.keys)};
      }
      key = static_cast<int32_t>(wide);
      if (is_extra || lists.name_slots) return {{source.page.quotient(key), source.page.remainder(key)}, members};
    }
    if (!common_.contains(key)) {
#pragma unroll 1
      for (int32_t query = 0; query < queries; ++query) {
        if (!visible_[query].contains(key)) members &= ~(1U << query);
      }
      if (members == 0) return {};
    }
    const core::Batching& batching = call.given.batching;
    const core::CachePlace place = core::locate_slot(batching, slots_, leftpad_ + key);
    const core::Fault fault = core::check_page(batching, item.sequence, place.outer);
    return {place, fault ? 0 : members, fault};
  }

 private:
  // All that a look-up needs of one cache's list, so that it takes few instructions.
  struct alignas(16) Source {
    const int32_t* entries;
    int64_t stride;
    int32_t count;
    int32_t keys;  // that exist
    int32_t block_size;
    int32_t first_entry;  // of a union
    plan::Divisor block;  // the keys that a pass takes for an entry
    plan::Divisor page;   // the slots of one page or row of the cache
  };

  static constexpr int32_t kPrefetchedEntries = 256;

  static HEEDFUL_DEVICE int32_t queries_of(const gpu::Call& scheduled, const core::WorkItem& item) {
    return min(item.len_q - item.first_query, scheduled.tasks.tiling.item_queries());
  }

  // Returns null if the item's `queries` share none.
  HEEDFUL_DEVICE Union* union_of(const Call& call, const core::WorkItem& item, int32_t queries) const {
    if (queries <= 1 || is_bad_) return nullptr;
    Union* const found = call.unions.at(core::query_token(item.rows, item.first_query), item.kv_head);
    return found->count == plan::kNone ? nullptr : found;
  }

  HEEDFUL_DEVICE void remember(int32_t index, const core::Sequence& sequence, bool is_bad) {
    index_ = index;
    is_bad_ = is_bad;
    slots_ = sequence.slots;
    leftpad_ = sequence.leftpad;
    len_k_ = sequence.len_k;
  }

  Source sources_[2];
  int32_t index_;  // of the sequence that was last resolved
  bool is_bad_;
  core::TokenSpan slots_;
  int32_t leftpad_;
  int32_t len_k_;
  int32_t queries_;
  core::KeyRange common_;  // Every query sees these.
  core::VisibleKeys visible_[kMaxSharers];
};

}  // namespace heedful::sparse
