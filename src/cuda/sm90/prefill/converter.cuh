// The prefill kernel's converter warpgroup, which converts FP8 tiles of K and V to 16 bits in shared memory.
#pragma once

#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/convert_fp8.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class Converter {
 public:
  HEEDFUL_DEVICE Converter(const Parameters& parameters, Shared<kConfig>& shared)
      : shared_(shared), cache_type_(parameters.call.problem.v.dtype) {}

  HEEDFUL_DEVICE void run() {
    ItemReader<kConfig> reader;
    PipelineState<kConfig.key_stages> keys;
    PipelineState<kConfig.value_stages> values;
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      for (int left = arch::uniform(item->tiles); left > 0; --left, fp8_.advance(), keys.advance(), values.advance()) {
        if constexpr (kConfig.converts_keys()) {
          convert_tile<kConfig.score_type()>(shared_.fp8_k, shared_.fp8_k_barriers, shared_.k, shared_.k_barriers,
                                             keys);
        }
        convert_tile<kConfig.value_type()>(shared_.fp8_v, shared_.fp8_v_barriers, shared_.v, shared_.v_barriers,
                                           values);
      }
    }
  }

 private:
  template <DType kTo, class Fp8Tiles, class Converted, int kStages>
  HEEDFUL_DEVICE void convert_tile(Fp8Tiles& from, StageBarriers* from_barriers, Converted* to,
                                   StageBarriers* to_barriers, PipelineState<kStages> to_stage) {
    StageBarriers& source = from_barriers[fp8_.index()];
    StageBarriers& destination = to_barriers[to_stage.index()];
    source.full.wait(fp8_.phase());
    destination.empty.wait(to_stage.phase() ^ 1U);
    arch::with_fp8_type(kConfig.inputs == Inputs::kE4M3 ? DType::kE4M3 : cache_type_, [&]<DType kFrom>() {
      constexpr int kRows = kConfig.tile_keys;
      const auto thread = static_cast<int>(threadIdx.x % arch::kWarpgroupThreads);
      tile::convert_row<kFrom, kTo, arch::kWarpgroupThreads / kRows, 4>(
          from.at[fp8_.index()], thread % kRows, to[to_stage.index()], thread % kRows, thread / kRows);
    });
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) {
      destination.full.arrive();
      source.empty.arrive();
    }
  }

  Shared<kConfig>& shared_;
  const DType cache_type_;
  PipelineState<Shared<kConfig>::kFp8Stages> fp8_;
};

}  // namespace heedful::sm90::prefill
