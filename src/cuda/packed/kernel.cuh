// Attention on packed Q, K and V, with QK and each tile's PV summed in FP16. Each warp has 32 rows to itself.
#pragma once

#include <type_traits>

#include "cuda/packed/epilogues.cuh"
#include "cuda/packed/products.cuh"
#include "cuda/packed/weights.cuh"

namespace heedful::packed {

template <Config kConfig>
class Attention {
 public:
  HEEDFUL_DEVICE Attention(const Parameters& parameters, const Item& item, int warp)
      : parameters_(parameters), problem_(parameters.problem), item_(item), warp_(warp), weights_(problem_, item, warp) {
#pragma unroll
    for (auto& slab : out_) slab.clear();
  }

  HEEDFUL_DEVICE void add_tiles(QueryStore<kConfig>& store, uint32_t sink) {
    const core::PackedOperands& operands = parameters_.operands;
    const core::WorkItem& work = item_.work;
    const int last = work.tiles.count() - 1;
    const auto tile_at = [&](int index) {
      return kConfig.general ? work.tiles.at(index, kKeys) : work.tiles.window.at(index, kKeys);
    };
    Products<kConfig> products(store, source(operands.q, item_.query_block, 0), source(operands.k, tile_at(0)), warp_, sink);
#pragma unroll 1
    for (int index = 0; index <= last; ++index) {
      products.prefetch_tile(source(operands.v, tile_at(index)));
      // Warps that drifted apart would each fetch the tile from L2.
      if (!(kConfig.variant & 4)) __syncthreads();
      const core::KeyTile keys = tile_at(index);
      const int32_t key_exponent = __ldg(operands.k.exponents + block_of(keys));
      const int32_t value_exponent = __ldg(operands.v.exponents + block_of(keys));
      typename Products<kConfig>::Scores scores[kSlabs];
      products.multiply_keys(scores, source(operands.k, keys), source(operands.v, keys));
      products.prefetch_tile(source(operands.k, tile_at(min(index + 1, last))));
      weights_.make(scores, out_,
                    item_.query_exponent + core::clamp(key_exponent, -core::kMostExponent, core::kMostExponent), keys,
                    work.inner.contains(index));
      products.multiply_values(out_, scores, core::power_of_two(value_exponent), source(operands.v, keys),
                               source(operands.k, tile_at(min(index + 1, last))));
    }
  }

  template <class Epilogue>
  HEEDFUL_DEVICE void finish(const Epilogue& epilogue) {
    const core::WorkItem& work = item_.work;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const tile::WarpRows rows = item_.rows_of(problem_.rules, warp_, slab);
      Products<kConfig>::put_in_order(out_[slab], warp_);
#pragma unroll
      for (int row = 0; row < tile::kLaneRows; ++row) {
        const tile::Row at = rows.of_lane(work, row);
        const core::RowResult result = tile::finish_row(weights_.finish(slab, row), problem_, work, at);
        if (problem_.lse && tile::quad_lane() == 0) tile::store_lse(result.lse, problem_, work, at);
        // A row with no query is empty even beside a NaN value.
        const float factor = result.factor * tile::output_scale(problem_.scales, work);
        out_[slab].each_in_row(row, [&](float& sum, int) { sum = (at.live ? sum : 0.0F) * factor; });
      }
      OutputTile<kConfig.width> output{out_[slab], problem_, work, rows, parameters_.output_in_chunks};
      constexpr float kOnes[2]={1,1}; if (kConfig.variant > 1 && kConfig.variant != 89 && kConfig.width == 128) tile::store_in_chunks<DType::kBFloat16>(out_[slab], kOnes, problem_, work, rows, 0); else
      epilogue(output);
    }
  }

 private:
  static constexpr int kKeys = kConfig.tile_keys();

  HEEDFUL_DEVICE int64_t block_of(const core::KeyTile& keys) const {
    return item_.first_key_block + (static_cast<uint32_t>(keys.first_key) / core::kBlockTokens);
  }

  static HEEDFUL_DEVICE TileSource source(const core::PackedTensor& tensor, int64_t block, int group) {
    const TileSource start{reinterpret_cast<const uint4*>(tensor.data + (block * core::kBlockTokens * kConfig.width))};
    return {start.at(0, group) + arch::lane()};
  }

  HEEDFUL_DEVICE TileSource source(const core::PackedTensor& tensor, const core::KeyTile& keys) const {
    const int token = kKeys == core::kBlockTokens ? 0 : static_cast<uint32_t>(keys.first_key) % core::kBlockTokens;
    return source(tensor, block_of(keys), token / core::kFragmentSide);
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  const Item& item_;
  const int warp_;
  std::conditional_t<kConfig.general, GeneralWeights<kConfig>, PlainWeights<kConfig>> weights_;
  tile::Fragment<kConfig.width> out_[kSlabs];
};

template <Config kConfig, class Epilogue>
HEEDFUL_DEVICE void run_block(const Parameters& parameters, const Epilogue& epilogue) {
  __shared__ QueryStore<kConfig> store;
  __shared__ alignas(Item) uint8_t item_bytes[sizeof(Item)];
  __shared__ uint32_t sink[kThreads];
  Item& item = *reinterpret_cast<Item*>(item_bytes);
  arch::prefetch_parameters(parameters);
  arch::wait_for_earlier_kernels();
  const bool bad_offsets = gpu::has_bad_offsets(parameters.problem.batching, parameters.errors);
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < parameters.items; index += gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) item.find(parameters, index, kConfig.tile_keys(), bad_offsets);
    __syncthreads();
    item.check(parameters);
    __syncthreads();
    if (!item.has_rows()) continue;
    Attention<kConfig> attention(parameters, item, arch::warp());
    if (item.has_keys()) attention.add_tiles(store, arch::shared_address(sink + threadIdx.x));
    attention.finish(epilogue);
  }
}

template <class Epilogue>
struct KernelParameters {
  Parameters call;
  Epilogue epilogue;
};

// nvcc cannot launch a kernel whose template argument is a struct.
template <size_t kIndex, class Epilogue>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    kernel(const __grid_constant__ KernelParameters<Epilogue> parameters) {
  run_block<kConfigs[kIndex]>(parameters.call, parameters.epilogue);
}

}  // namespace heedful::packed
