// What a CTA of the FP16-sums kernel works on: a block of one head's queries, or a piece of it, and its key tiles.
#pragma once

#include "core/lookups.hpp"
#include "core/work_item.hpp"
#include "cuda/common/record_fault.cuh"
#include "cuda/packed/config.hpp"
#include "cuda/tile/rows.cuh"

namespace heedful::packed {

// A tile has the most keys that fit the registers. Turing's conversions take more registers, so it gets fewer.
template <Config kConfig>
inline constexpr int kTileKeys = kConfig.general ? 32 : (HEEDFUL_FOR_TURING ? 4096 : 8192) / kConfig.width;

struct Item {
  core::WorkItem work;  // keys count from the first packed one, and no tile straddles a block
  core::Sequence sequence;
  core::GqaPacking packing;
  int64_t query_block;  // this and `first_key_block` index the packed tensors' blocks
  int64_t first_key_block;
  int32_t query_exponent;
  int32_t last_tile;
  int32_t row_warps;       // the warps that divide the piece's rows: 4, 2 or 1
  int32_t key_warps;       // the warps that share the same rows, and alternate tiles
  int32_t first_row_warp;  // where the piece starts in its block, in units of a warp's rows

  HEEDFUL_DEVICE bool has_rows() const {
    return first_row_warp * kMTiles * tile::kWarpRows < work.rows.count - work.first_query;
  }
  HEEDFUL_DEVICE bool has_keys() const { return work.tiles.sinks.keys.size() + work.tiles.window.keys.size() > 0; }

  // One thread fills in the item of piece number `piece`.
  HEEDFUL_DEVICE void find(const Parameters& parameters, uint32_t piece, int32_t tile_keys, bool bad_offsets) {
    const Pieces& pieces = parameters.pieces;
    const uint32_t wholes = min(piece, pieces.wholes);
    const uint32_t halves = min(piece - wholes, pieces.halves);
    const uint32_t divided_warps = (2 * halves) + (piece - wholes - halves);
    const auto index = static_cast<int32_t>(wholes + (divided_warps / kWarps));
    first_row_warp = divided_warps % kWarps;
    row_warps = wholes < pieces.wholes ? kWarps : (halves < pieces.halves ? kWarps / 2 : kWarps / 4);
    key_warps = kWarps / row_warps;
    const core::Problem& problem = parameters.problem;
    const core::Batching& batching = problem.batching;
    const plan::ItemPlace place = parameters.order.place(index);
    const int32_t block = parameters.query_blocks - 1 - place.task;  // the last blocks see the most keys
    const int32_t outer = place.group / problem.shape.heads;
    // With bad offsets, the entry after the last sequence takes all varlen rows.
    const BlockMap queries{bad_offsets ? core::Vector<int32_t>{} : batching.cu_seqlens_q};
    core::WorkItem found{};
    found.sequence =
        bad_offsets && batching.cu_seqlens_q ? batching.batch : queries.sequence_of(batching.batch, outer, block);
    found.first_query = static_cast<int32_t>(core::min<int64_t>(
        int64_t{block - queries.first_block(found.sequence)} * core::kBlockTokens, core::kMaxTokens));
    found.first_head = place.group % problem.shape.heads;
    found.kv_head = found.first_head / problem.shape.gqa_ratio();
    sequence = plan::resolve_any(batching, found.sequence, bad_offsets);
    if (parameters.plan != nullptr && !bad_offsets) {
      sequence.fault = plan::resolve_planned(batching, parameters.plan[found.sequence], false).fault;
    }
    core::assign_sequence(found, sequence);
    found.leftpad = 0;
    const int32_t live_queries = min(found.len_q - found.first_query, core::kBlockTokens);
    core::BlockKeys seen{};
    if (live_queries > 0) {
      seen = core::block_keys(problem.rules, found.first_query, live_queries, found.len_q, found.len_k);
    } else {
      found.len_k = 0;
    }
    core::assign_keys(found, seen, tile_keys, tile_keys);
    for (core::TiledRange* range : {&found.tiles.sinks, &found.tiles.window})
      range->origin -= range->origin % tile_keys;
    work = found;
    last_tile = found.tiles.count() - 1;
    packing = core::GqaPacking::of(1, core::kBlockTokens);
    if (!has_keys()) return;

    const BlockMap keys{batching.cu_seqlens_k};
    const core::PackedOperands& operands = parameters.operands;
    query_block = operands.q.index(outer, found.first_head, block);
    first_key_block = operands.k.index(keys.outer(found.sequence), found.kv_head, keys.first_block(found.sequence));
    query_exponent = core::clamp(operands.q.exponents[query_block], -core::kMaxExponent, core::kMaxExponent);
    work.first_window = core::first_window_of(found, problem.rules);
  }

  // All threads check the index data. Packing skipped what bad index data points to; here it is reported.
  HEEDFUL_DEVICE void check(const Parameters& parameters) {
    const core::Problem& problem = parameters.problem;
    core::Fault fault = sequence.fault;
    if (!fault && work.sequence < problem.batching.batch) {
      fault = core::check_lookups(problem, work.sequence, sequence,
                                  core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k),
                                  {static_cast<int32_t>(threadIdx.x), kThreads});
    }
    gpu::record_fault(parameters.errors, fault);
    if (fault) work.poisoned = 1;
  }

  HEEDFUL_DEVICE tile::WarpRows rows_of(const core::MaskRules& rules, int warp, int m_tile) const {
    return {packing, rules, 0, ((warp * kMTiles) + m_tile) * tile::kWarpRows};
  }
};

}  // namespace heedful::packed
