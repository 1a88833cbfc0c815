// The mma.sync prefill kernel's shared memory.
#pragma once

#include "cuda/common/visited_tiles.cuh"
#include "cuda/sm80/config.hpp"
#include "cuda/tile/score_terms.cuh"

namespace heedful::sm80 {

using core::DType;

// An item, with what one thread has worked out about it for all.
struct Item {
  core::WorkItem work;
  tile::ScoreScale scale;
  int32_t whole_tiles;  // set only with halves_last_tile(): all but a last one whose second half has no key
  bool has_runs;        // whether each run lies evenly spaced in memory, and so needs no gather
  bool has_terms;       // whether inner tiles' scores need work before the softmax
};

// The rows of a tile that one warp loads.
struct Run {
  const char* keys = nullptr;  // the first row, which need not exist
  const char* values = nullptr;
  uint32_t rows = 0;  // a bit for each that does
};

inline constexpr int kLocatedTiles = 8;

template <Config kConfig>
struct Shared {
  using Tile = arch::SwizzledTile<kConfig.tile_keys, kConfig.padded_dim() * kConfig.element_bytes()>;
  using QueryTile = arch::SwizzledTile<kConfig.rows(), 2 * kConfig.padded_dim()>;

  // Queries that stay in registers need no buffer of their own: they pass through V's, before its first tile.
  static constexpr size_t kValuesOffset =
      kConfig.holds_all_queries() && sizeof(QueryTile) <= sizeof(Tile) ? 0 : sizeof(QueryTile);
  static constexpr size_t kKeysOffset = kValuesOffset + (kConfig.loads_through_registers() ? 0 : sizeof(Tile));

  using OwnItem = gpu::ItemOf<Item, kConfig.sparse>;
  static constexpr int kItems = kConfig.sparse ? 1 : 8;  // A sparse kernel's items are never dealt ahead.

  OwnItem item;
  OwnItem next[kItems];             // item number n of this CTA is at n % kItems
  Run runs[kWarps][kLocatedTiles];  // tile n's is at n % kLocatedTiles
  gpu::QueueCursor cursor;
  int32_t rounds;  // the items taken so far
  alignas(Tile) uint8_t tiles[kKeysOffset + sizeof(Tile)];

  HEEDFUL_DEVICE QueryTile& queries() { return *reinterpret_cast<QueryTile*>(tiles); }
  HEEDFUL_DEVICE Tile& values() { return *reinterpret_cast<Tile*>(tiles + kValuesOffset); }
  HEEDFUL_DEVICE Tile& keys() { return *reinterpret_cast<Tile*>(tiles + kKeysOffset); }
};

}  // namespace heedful::sm80
