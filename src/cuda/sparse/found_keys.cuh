// How a Hopper kernel looks up listed keys. A look-up takes a warp about 1000 cycles, so *finder* warps do nothing
// else, and leave each tile's keys in a ring for the warps that gather them.
#pragma once

#include "cuda/pipeline/stages.cuh"
#include "cuda/sparse/listed_keys.cuh"
#include "cuda/sparse/seen_keys.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sparse {

inline constexpr int32_t kNowhere = tile::GatheredRows<1>::kNowhere;

// A `number` counts all the tiles of a CTA's items.
template <int kTileKeys>
class FoundKeys {
 public:
  HEEDFUL_DEVICE void init(int finders, int gatherers) {
    for (StageBarriers& stage : barriers_)
      stage.init(min(finders * arch::kWarpThreads, kTileKeys), gatherers * arch::kWarpThreads);
  }

  // A finder calls these two. Each lane writes the key in a column from `first_column` on.
  HEEDFUL_DEVICE void write(uint32_t number, int first_column, const ListedKey& key, int32_t queries) {
    barriers_[number % kStages].empty.wait((number / kStages % 2) ^ 1U);
    places_[number % kStages][first_column + arch::lane()] =
        key.members != 0 ? key.place : core::CachePlace{kNowhere, 0};
    seen_[number % kSeenStages].write(first_column, key.members, queries);
  }
  HEEDFUL_DEVICE void publish(uint32_t number) { barriers_[number % kStages].full.arrive(); }

  // A gatherer calls this once for each tile. A key that no query sees lies nowhere.
  HEEDFUL_DEVICE core::CachePlace take(uint32_t number, int column) {
    barriers_[number % kStages].full.wait(number / kStages % 2);
    const core::CachePlace place = places_[number % kStages][column];
    barriers_[number % kStages].empty.arrive();
    return place;
  }

  HEEDFUL_DEVICE const SeenKeys& seen(uint32_t number) const { return seen_[number % kSeenStages]; }

 private:
  static constexpr uint32_t kStages = 4;
  // These need no barriers, since no kernel gathers more than nine tiles ahead of its softmax.
  static constexpr uint32_t kSeenStages = 16;

  alignas(8) core::CachePlace places_[kStages][kTileKeys];
  SeenKeys seen_[kSeenStages];
  StageBarriers barriers_[kStages];
};

// One of kFinders warps, which take the tiles' runs of 32 keys in turn.
template <int kTileKeys, int kFinders = 1>
class KeyFinder {
 public:
  HEEDFUL_DEVICE KeyFinder(const Call& call, const gpu::Call& scheduled, FoundKeys<kTileKeys>& found, int finder = 0)
      : call_(call), scheduled_(scheduled), found_(found), finder_(finder) {}

  // Each look-up fetches the next one's entry, to hide a trip to L2.
  HEEDFUL_DEVICE void find(const ListedPass& pass, core::WorkItem& item) {
    const int tiles = arch::uniform(item.tiles.count());
    const int runs = tiles * int{kRuns};
    const int32_t queries = arch::uniform(pass.queries());
    const auto first_run = static_cast<int>((finder_ - (number_ * kRuns)) % kFinders);
    Entry entry;
#pragma unroll 1
    for (int run = first_run - kFinders; run < runs; run += kFinders) {
      ListedKey key;
      if (entry.index != plan::kNone)
        key = pass.find(call_, item, ListedPass::is_in_extra_cache(item, tile_of(run)), entry.index, entry.value);
      const int next = run + kFinders;
      entry = next < runs ? fetch(pass, item, next) : Entry{};
      if (run < 0) continue;
      gpu::poison(scheduled_, item, key.fault);
      found_.write(number_ + tile_of(run), first_column_of(run), key, queries);
      if (tile_of(next) != tile_of(run)) found_.publish(number_ + tile_of(run));
    }
    number_ += tiles;
  }

 private:
  static constexpr uint32_t kRuns = kTileKeys / arch::kWarpThreads;  // in a tile
  static_assert(kFinders <= 2, "A finder must see every phase of its stages' barriers.");

  struct Entry {
    int32_t index = plan::kNone;  // among the listed keys
    int32_t value = 0;
  };

  static HEEDFUL_DEVICE int tile_of(uint32_t run) { return static_cast<int>(run / kRuns); }
  static HEEDFUL_DEVICE int first_column_of(uint32_t run) { return static_cast<int>(run % kRuns) * arch::kWarpThreads; }

  static HEEDFUL_DEVICE Entry fetch(const ListedPass& pass, const core::WorkItem& item, int run) {
    const core::KeyTile keys = item.tiles.at(tile_of(run), kTileKeys);
    const int column = first_column_of(run) + arch::lane();
    if (!keys.holds(column)) return {};
    const int32_t index = keys.first_key + column;
    return {index, pass.fetch(ListedPass::is_in_extra_cache(item, tile_of(run)), index)};
  }

  const Call& call_;
  const gpu::Call& scheduled_;
  FoundKeys<kTileKeys>& found_;
  const int finder_;
  uint32_t number_ = 0;
};

}  // namespace heedful::sparse
