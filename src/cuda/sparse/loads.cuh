// Finds, loads and masks the sparse kernel's tiles. The decode kernel's Loader supplies the rest.
#pragma once

#include "cuda/decode/loads.cuh"
#include "cuda/sparse/item_state.cuh"
#include "cuda/sparse/record_rows.cuh"

namespace heedful::sparse {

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

template <Config kConfig>
class Loader : public decode::Loader<kConfig> {
  using Base = decode::Loader<kConfig>;
  using Shared = decode::Shared<kConfig>;

 public:
  HEEDFUL_DEVICE Loader(const Parameters& parameters, const Shared& shared, const core::WorkItem& pass, int warp)
      : Base(parameters, shared, pass, warp), parameters_(parameters), state_(ItemState::of<kConfig>(parameters)) {}

  HEEDFUL_DEVICE bool is_poisoned() const { return this->poisoned_ || item_.poisoned != 0; }

  HEEDFUL_DEVICE void prefetch_start() { fetch_entry(0); }

  HEEDFUL_DEVICE void load_tile(int index, int stage) {
    if (first_row() >= kTileKeys) return;
    const core::KeyTile keys = item_.tiles.at(index, kTileKeys);
    const bool is_extra = has_lists() && kConfig.is_mla() && state_.listed.is_in_extra_cache(item_, index);
    const core::HeadTensor& v = is_extra ? parameters_.sparsity.extra.v : problem_.v;
    const Rows rows([&](int row) {
      return has_lists() ? listed_place(keys, row, is_extra, stage) : visited_place(keys, row, false);
    });
    __syncwarp();
    fetch_entry(index + 1);
    if constexpr (kTakesRecords) {
      if (core::is_records(v.dtype)) return records(stage).start(rows, v, reuse_of(parameters_));
    }
    const auto copy = [&]<class Tile>(const Rows& from, Tile& tile, const core::HeadTensor& cache, int32_t dim) {
      from.template copy<Tile>(cache, item_.kv_head, {0, dim * kConfig.element_bytes()}, tile.address(first_row(), 0),
                               reuse_of(parameters_));
    };
    const bool reads_copy = plan::reads_key_copy(problem_);
    const Rows key_rows = reads_copy ? Rows([&](int row) { return visited_place(keys, row, true); }) : rows;
    __syncwarp();
    copy(key_rows, shared_.keys(stage), is_extra ? parameters_.sparsity.extra.k : problem_.k, problem_.shape.dim);
    copy(rows, shared_.values(stage), v, problem_.shape.dim_v);
  }

  HEEDFUL_DEVICE void finish_tile(int stage) const {
    if constexpr (kTakesRecords) {
      if (core::is_records(problem_.v.dtype)) records(stage).convert();
    }
  }

  HEEDFUL_DEVICE void add_tile(decode::Attention<kConfig>& attention, int index, int stage) const {
    const core::KeyTile keys = item_.tiles.at(index, kTileKeys);
    attention.add_tile(keys, stage,
                       [&](auto& scores, const tile::WarpRows& rows, const core::KeyTile& subtile, int column) {
                         const bool is_edge = !has_lists() && !item_.inner.contains(index);
                         attention.finish_scores(scores, rows, has_lists() ? subtile : visited().place(subtile),
                                                 !is_edge || !kConfig.is_mla());
                         if (is_edge && !kConfig.is_mla()) visited().template hide<true>(scores, rows, item_, subtile);
                         if (has_lists()) hide_unlisted(scores, rows, members(stage) + column);
                       });
  }

 private:
  using Base::item_;
  using Base::problem_;
  using Base::shared_;
  static constexpr int kTileKeys = kConfig.tile_keys();
  static constexpr int kRows = core::round_up(kTileKeys / kWarps, 8);  // A warp takes whole periods of the swizzle.
  static constexpr bool kTakesRecords = kConfig.is_mla() && !kConfig.fp8_cache;
  using Rows = tile::GatheredRows<kRows>;

  HEEDFUL_DEVICE bool has_lists() const { return parameters_.sparsity.has_lists(); }
  HEEDFUL_DEVICE gpu::VisitedTiles visited() const { return {parameters_.sparsity, state_.squares}; }
  HEEDFUL_DEVICE int first_row() const { return this->warp_ * kRows; }
  HEEDFUL_DEVICE uint8_t* members(int stage) const { return shared_.key_notes(stage); }

  HEEDFUL_DEVICE auto records(int stage) const {
    return RecordRows<kConfig.type, kRows, typename Shared::Values, typename Shared::Keys>(
        problem_.v.dtype, shared_.values(stage), shared_.keys(stage),
        &arch::dynamic_shared<uint8_t>() + parameters_.tail_offset + (stage * kTileKeys * kScaleBytes), first_row());
  }

  HEEDFUL_DEVICE void report(const core::Fault& fault) {
    gpu::record_fault(this->call_.errors, fault);
    this->poisoned_ |= static_cast<bool>(fault);
  }

  HEEDFUL_DEVICE void fetch_entry(int index) {
    static_assert(kRows <= arch::kWarpThreads);
    if (!has_lists() || index >= item_.tiles.count() || arch::lane() >= kRows) return;
    entry_ = state_.listed.fetch(kConfig.is_mla() && state_.listed.is_in_extra_cache(item_, index),
                                 item_.tiles.at(index, kTileKeys).first_key + first_row() + arch::lane());
  }

  // These two return where one of this warp's rows of a tile lies.
  HEEDFUL_DEVICE core::CachePlace listed_place(const core::KeyTile& keys, int row, bool is_extra, int stage) {
    const int column = first_row() + row;
    const ListedKey key = keys.holds(column)
                              ? state_.listed.find(parameters_, item_, is_extra, keys.first_key + column, entry_)
                              : ListedKey{};
    report(key.fault);
    // Rows with no query see every key, since a row that sees none slows the softmax.
    members(stage)[column] = static_cast<uint8_t>(key.members | (~0U << state_.listed.queries()));
    return key.members != 0 ? key.place : core::CachePlace{Rows::kNowhere, 0};
  }

  HEEDFUL_DEVICE core::CachePlace visited_place(const core::KeyTile& keys, int row, bool in_copy) {
    const core::KeyTile own = visited().place({keys.first_key + first_row() + row, keys.keys});
    if (!own.holds(0)) return {Rows::kNowhere, 0};
    const core::CachePlace place = plan::locate_key(problem_.batching, item_, own.first_key, in_copy);
    const core::Fault fault =
        in_copy ? core::Fault{} : core::check_page(problem_.batching, item_.sequence, place.outer);
    report(fault);
    return fault ? core::CachePlace{Rows::kNowhere, 0} : place;
  }

  const Parameters& parameters_;
  ItemState& state_;
  int32_t entry_ = 0;  // of this lane's key in the next tile to be loaded
};

}  // namespace heedful::sparse
