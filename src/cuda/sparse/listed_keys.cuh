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
  return call.reuses_keys ? arch::Reuse::kLikely : arch::Reuse::kNever;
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

  HEEDFUL_DEVICE int32_t queries() const { return queries_; }

  // How many keys `lists` can name in `cache`.
  HEEDFUL_DEVICE int32_t existing_keys(const core::KeyLists& lists, const core::HeadTensor& cache) const {
    return lists.name_slots ? core::count_slots(cache) : sequence_.len_k;
  }

  // Turns a resolved item, which has `item_queries`, into the pass that starts at its query `first`. One thread calls
  // this.
  template <int kTileKeys>
  HEEDFUL_DEVICE void begin(const Call& call, core::Fault* errors, core::WorkItem& item, int32_t first,
                            int32_t item_queries) {
    const core::Sparsity& sparsity = call.sparsity;
    Union* const shared = first == 0 && item_queries > 1 && !is_bad_
                              ? call.unions.at(core::query_token(item.rows, item.first_query), item.kv_head)
                              : nullptr;
    const int32_t queries = shared == nullptr || shared->count == plan::kNone ? 1 : item_queries;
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
    common_ = visible_[0].window;
#pragma unroll 1
    for (int32_t query = 1; query < queries; ++query) common_ = overlap(common_, visible_[query].window);
    // The pass looks like the end of a shorter sequence. The scales are read only for an item with keys, and RoPE needs
    // only the distance from a query to its slot.
    const int32_t later_queries = item.len_q - (item.first_query + queries);
    item.len_q = item.rows.count = item.first_query + queries;
    item.len_k = 1;
    item.leftpad = sequence_.leftpad + sequence_.len_k - later_queries - item.len_k;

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
    sources_[0] = open(sparsity.lists, call.given.v, block_, call.pages[0]);
    sources_[1] =
        sparsity.extra ? open(sparsity.extra.lists, sparsity.extra.v, plan::Divisor(1), call.pages[1]) : Source{};
    if (queries > 1) {
      Source& source = sources_[0];
      source.entries = reinterpret_cast<const int32_t*>(shared->entries());
      source.stride = 1;
      source.count = shared->count;
      source.first_entry = shared->first_entry;
    }
    const auto tiles_of = [](core::KeyRange keys) { return core::tile_range_of(keys, 0, 1, kTileKeys); };
    item.tiles = {tiles_of(sparsity.lists ? core::KeyRange{0, sources_[0].count * block_.value()} : visible_[0].window),
                  tiles_of({0, sources_[1].count})};

    // A split takes the share of these tiles that it was given of the stand-in's.
    const int64_t tiles = item.poisoned != 0 || scheduled.keys.size() == 0 ? 0 : item.tiles.count();
    const int32_t nominal = max(core::ceil_div(scheduled.keys.size(), kTileKeys), 1);
    const auto scaled = [&](int32_t tile) { return static_cast<int32_t>(tile * tiles / nominal); };
    const int32_t first_tile = scaled(scheduled.origin / kTileKeys);
    core::keep_tiles(item, {first_tile, scaled((scheduled.origin / kTileKeys) + scheduled.tiles) - first_tile},
                     kTileKeys);
  }

  // A warp calls this in place of `resolve` and `begin`, for a kernel whose items all have a tile. Returns the query at
  // which the item's next pass starts, or 0 if it has none.
  template <int kTileKeys>
  HEEDFUL_DEVICE int32_t take(const Call& call, const gpu::Call& scheduled, core::WorkItem& item, int32_t first) {
    const int32_t queries = min(item.len_q - item.first_query, scheduled.tasks.tiling.item_queries());
    resolve<arch::kWarpThreads>(call, scheduled.errors, item.sequence);
    __syncwarp();
    if (arch::lane() == 0) {
      begin<kTileKeys>(call, scheduled.errors, item, first, queries);
      if (item.tiles.count() == 0) core::give_hidden_tile(item);
    }
    __syncwarp();
    return first + queries_ == queries ? 0 : first + queries_;
  }

  static HEEDFUL_DEVICE bool is_in_extra_cache(const core::WorkItem& item, int32_t tile) {
    return tile >= item.tiles.sinks.tiles;
  }

  // Starts to read the entry of listed key number `index`, in the first cache or the extra one. The key need not exist.
  // A kernel calls this a tile ahead of `find`, which hides a trip to L2.
  HEEDFUL_DEVICE int32_t fetch(bool is_extra, int32_t index) const {
    constexpr int32_t kPrefetchedEntries = 256;
    const Source& source = sources_[is_extra ? 1 : 0];
    const int32_t number = source.block.quotient(index);
    if (number >= source.count) return core::KeyLists::kSkipped;
    arch::prefetch_line_to_l2(source.entries + (min(number + kPrefetchedEntries, source.count - 1) * source.stride));
    return source.entries[number * source.stride];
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
    const core::CachePlace place = core::locate_slot(batching, sequence_.slots, sequence_.leftpad + key);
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
    plan::Divisor block;  // as `block_`
    plan::Divisor page;   // the slots of one page or row of the cache
  };

  Source sources_[2];
  int32_t index_;  // of the sequence that was last resolved
  bool is_bad_;
  core::Sequence sequence_;
  plan::Divisor block_;  // the keys of an entry of the first cache's lists
  int32_t queries_;
  core::KeyRange common_;  // Every query sees these.
  core::VisibleKeys visible_[kMaxSharers];
};

}  // namespace heedful::sparse
