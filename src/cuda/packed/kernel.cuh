// The FP16-sums kernel: mma.sync attention on packed Q, K and V (docs/packing.md), with QK and each tile's PV
// accumulated in FP16. Each warp has 32 rows.
#pragma once

#include <type_traits>

#include "cuda/packed/epilogues.cuh"
#include "cuda/packed/gemms.cuh"
#include "cuda/packed/softmax.cuh"
#include "cuda/tile/segment_totals.cuh"

namespace heedful::packed {

template <Config kConfig>
class Attention {
 public:
  HEEDFUL_DEVICE Attention(const Parameters& parameters, const Item& item, int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        item_(item),
        warp_(item.first_row_warp + (warp & (item.row_warps - 1))),
        softmax_(problem_, item, warp_) {
#pragma unroll
    for (auto& m_tile : acc_) m_tile.clear();
  }

  HEEDFUL_DEVICE void run_mainloop(QueryStore<kConfig>& store) {
    const core::PackedOperands& operands = parameters_.operands;
    const core::WorkItem& work = item_.work;
    const int first = arch::warp() * item_.key_warps / kWarps;
    if (first > item_.last_tile) return;
    const auto tile_at = [&](int index) {
      return kConfig.general ? work.tiles.at(index, kKeys) : work.tiles.window.at(index, kKeys);
    };
    Gemms<kConfig> gemms(store, source(operands.q, item_.query_block, 0), source(operands.k, tile_at(first)), warp_);
    const auto add_tile = [&](int index) {
      const core::KeyTile keys = tile_at(index);
      const int32_t key_exponent = __ldg(operands.k.exponents + block_of(keys));
      const int32_t value_exponent = __ldg(operands.v.exponents + block_of(keys));
      float score_factor;
      float value_factor;
      typename Gemms<kConfig>::Scores scores[kMTiles];
      // The exponents are used midway through QK. A later use would also wait for V, whose loads share their
      // scoreboard.
      gemms.gemm_qk(scores, source(operands.k, keys), source(operands.v, keys), [&] {
        score_factor = core::power_of_two(item_.query_exponent +
                                          core::clamp(key_exponent, -core::kMaxExponent, core::kMaxExponent));
        value_factor = core::power_of_two(value_exponent);
        arch::pin(score_factor);
        arch::pin(value_factor);
      });
      softmax_.make_probs(scores, acc_, score_factor, keys, work.inner.contains(index));
      gemms.gemm_pv(acc_, scores, value_factor, source(operands.v, keys),
                    source(operands.k, tile_at(min(index + item_.key_warps, item_.last_tile))));
    };
    tile::SegmentTotals<kConfig.width / 2> totals[kMTiles];
    int index = first;
    do {
      softmax_.reset();
#pragma unroll
      for (auto& m_tile : acc_) m_tile.clear();
#pragma unroll 1
      do {
        add_tile(index);
        index += item_.key_warps;
      } while (index <= item_.last_tile && (index & (kSegmentTiles - 1)) >= item_.key_warps);
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        softmax_.finish(m_tile, states_[m_tile]);
        if (item_.last_tile < kSegmentTiles) continue;
        totals[m_tile].add(states_[m_tile], acc_[m_tile].values, index - item_.key_warps < kSegmentTiles);
      }
    } while (index <= item_.last_tile);
  }

  template <class Epilogue>
  HEEDFUL_DEVICE void finish(QueryStore<kConfig>& store, const Epilogue& epilogue) {
    const core::WorkItem& work = item_.work;
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      auto& states = states_[m_tile];
#pragma unroll 1
      for (int receivers = kWarps / 2; receivers >= item_.row_warps; receivers /= 2) {
        merge_key_warps(store, receivers * arch::kWarpThreads, states, acc_[m_tile]);
      }
      if (is_sender()) continue;
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        const tile::Row at = item_.rows_of(problem_.rules, warp_, m_tile).of_lane(work, row);
        const core::RowResult result = tile::finish_row(states[row], problem_, work, at);
        if (problem_.lse && tile::quad_lane() == 0) tile::store_lse(result.lse, problem_, work, at);
        // A row with no query is empty even beside a NaN value.
        const float factor = result.factor * tile::output_scale(problem_.scales, work);
        acc_[m_tile].each_in_row(row, [&](float& value, int) { value = (at.live ? value : 0.0F) * factor; });
      }
    }
    if (is_sender()) return;
    // An epilogue for every output type is most of the kernel's code, so there is one copy of it.
    static_assert(kMTiles == 2);
#pragma unroll 1
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile, acc_[0] = acc_[1]) {
      Gemms<kConfig>::put_in_order(acc_[0], warp_);
      if (problem_.out.dtype == DType::kFloat16) acc_[0].each([](float& value, int) { keep_in_fp16(value); });
      OutputTile<kConfig.width> output{acc_[0], problem_, work, item_.rows_of(problem_.rules, warp_, m_tile),
                                       parameters_.output_in_chunks};
      epilogue(output);
    }
  }

 private:
  static constexpr int kKeys = kTileKeys<kConfig>;
  static constexpr int kSegmentTiles = plan::kSegmentKeys / kKeys;

  HEEDFUL_DEVICE bool is_sender() const { return threadIdx.x >= item_.row_warps * arch::kWarpThreads; }

  // Each of the first `receivers` threads merges in the state and accumulator of the thread `receivers` after it, which
  // has the same rows and other keys. All warps call this together.
  HEEDFUL_DEVICE void merge_key_warps(QueryStore<kConfig>& store, uint32_t receivers,
                                      core::SoftmaxState (&states)[tile::kLaneRows],
                                      tile::Fragment<kConfig.width>& acc) const {
    constexpr int kValues = sizeof(acc) / sizeof(float);
    constexpr int kPairs = kThreads / 2;
    struct Exchange {
      core::SoftmaxState states[tile::kLaneRows][kPairs];
      float acc[kValues][kPairs];
    };
    static_assert(sizeof(Exchange) <= sizeof(store));
    auto& exchange = reinterpret_cast<Exchange&>(store);
    const uint32_t pair = threadIdx.x & (receivers - 1);
    __syncthreads();
    if (threadIdx.x - receivers < receivers) {
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) exchange.states[row][pair] = states[row];
#pragma unroll
      for (int index = 0; index < kValues; ++index) exchange.acc[index][pair] = acc.values[index];
    }
    __syncthreads();
    if (threadIdx.x >= receivers) return;
#pragma unroll
    for (int row = 0; row < tile::kLaneRows; ++row) {
      const core::SoftmaxState other = exchange.states[row][pair];
      const float row_max = fmaxf(states[row].row_max, other.row_max);
      const float own_weight = core::relative_weight(states[row].row_max, row_max);
      const float other_weight = core::relative_weight(other.row_max, row_max);
      states[row] = {row_max, (states[row].row_sum * own_weight) + (other.row_sum * other_weight)};
      acc.each_in_row(row, [&](float& sum, int) {
        sum = (sum * own_weight) + (exchange.acc[&sum - acc.values][pair] * other_weight);
      });
    }
  }

  // The error of FP16 sums must not turn a mean of FP16 values into an infinity.
  static HEEDFUL_DEVICE void keep_in_fp16(float& value) {
    constexpr float kLargest = 65504.0F;
    if (fabsf(value) < kLargest * (1.0F + 0x1p-7F)) value = core::clamp(value, -kLargest, kLargest);
  }

  HEEDFUL_DEVICE int64_t block_of(const core::KeyTile& keys) const {
    return item_.first_key_block + (static_cast<uint32_t>(keys.first_key) / core::kBlockTokens);
  }

  static HEEDFUL_DEVICE TileSource source(const core::PackedTensor& tensor, int64_t block, int group) {
    const auto* const start =
        reinterpret_cast<const uint4*>(tensor.data + (block * core::kBlockTokens * kConfig.width));
    return TileSource{start + arch::lane()}.at(0, group);
  }

  HEEDFUL_DEVICE TileSource source(const core::PackedTensor& tensor, const core::KeyTile& keys) const {
    const int token = kKeys == core::kBlockTokens ? 0 : static_cast<uint32_t>(keys.first_key) % core::kBlockTokens;
    return source(tensor, block_of(keys), token / core::kFragmentSide);
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  const Item& item_;
  const int warp_;  // the warp that would have these rows in a whole item
  std::conditional_t<kConfig.general, GeneralSoftmax<kConfig>, PlainSoftmax<kConfig>> softmax_;
  core::SoftmaxState states_[kMTiles][tile::kLaneRows];  // set by the mainloop
  tile::Fragment<kConfig.width> acc_[kMTiles];
};

template <Config kConfig, class Epilogue>
HEEDFUL_DEVICE void run_cta(const Parameters& parameters, const Epilogue& epilogue) {
  __shared__ QueryStore<kConfig> store;
  __shared__ alignas(Item) uint8_t item_bytes[sizeof(Item)];
  Item& item = *reinterpret_cast<Item*>(item_bytes);
  arch::prefetch_parameters<kThreads>(parameters);
  arch::pdl_wait();
  const bool bad_offsets = gpu::has_bad_offsets(parameters.problem.batching, parameters.errors);
#pragma unroll 1
  for (uint32_t piece = blockIdx.x; piece < parameters.pieces.count(); piece += gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) item.find(parameters, piece, kTileKeys<kConfig>, bad_offsets);
    __syncthreads();
    item.check(parameters);
    __syncthreads();
    if (!item.has_rows()) continue;
    Attention<kConfig> attention(parameters, item, arch::warp());
    if (item.has_keys()) attention.run_mainloop(store);
    attention.finish(store, epilogue);
  }
}

template <class Epilogue>
struct KernelParameters {
  Parameters call;
  Epilogue epilogue;
};

// nvcc cannot launch a kernel whose template argument is a struct.
template <size_t kIndex, class Epilogue>
__global__ void __launch_bounds__(kThreads, kResidentCtas)
    kernel(const __grid_constant__ KernelParameters<Epilogue> parameters) {
  run_cta<kConfigs[kIndex]>(parameters.call, parameters.epilogue);
}

}  // namespace heedful::packed
