// Loads a warp's rows of a tile from a cache of records, and turns them into 16-bit numbers where they land.
//
// A chunk of 16 FP8 channels becomes two chunks. It lands in one of those, and the lane that copied it converts it, so
// the records need no buffer of their own and the lanes wait only for each other's scales.
#pragma once

#include "cuda/sparse/call.hpp"
#include "cuda/sparse/record_parts.cuh"

namespace heedful::sparse {

template <core::DType kType, int kRows, class Latents, class Keys>
class RecordRows {
 public:
  // `scales` has kScaleBytes for each row of the tile.
  HEEDFUL_DEVICE RecordRows(core::DType format, Latents& latents, Keys& keys, uint8_t* scales, int first_row)
      : format_(core::RecordFormat::of(format)),
        latents_(latents),
        keys_(keys),
        scales_(scales),
        first_row_(first_row) {}

  HEEDFUL_DEVICE void start(const tile::GatheredRows<kRows>& rows, const core::HeadTensor& cache,
                            arch::Reuse reuse) const {
    const auto own = RecordSource::at(cache, rows.place_of(arch::lane()));
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(round);
      const uint32_t scales = arch::per_lane(arch::shared_address(scales_ + (row * kScaleBytes)));  // see cp_async
      own.of_lane(row - first_row_)
          .start(cache.dtype, [&](int chunk) { return landing(row, chunk); }, bf16_chunk(row), scales, reuse);
      if (format_.rope_channels() == 0) arch::store_chunk(keys_.address(row, record_lane()), {});
    }
  }

  // The warp's copies must have arrived.
  HEEDFUL_DEVICE void convert() const {
    __syncwarp();
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(round);
#pragma unroll
      for (int line = 0; line < kRecordLines; ++line) {
        const int chunk = (line * kRecordLanes) + record_lane();
        if (!is_fp8(chunk)) continue;
        const uint32_t address = landing(row, chunk);
        const uint4 fp8 = arch::load_chunk(address);
        const float scale = scale_of(format_, scales_ + (row * kScaleBytes), chunk * arch::kChunkBytes);
        const uint2 low{fp8.x, fp8.y};
        const uint2 high{fp8.z, fp8.w};
        arch::store_chunk(address, scaled(lands_high() ? high : low, scale));
        arch::store_chunk(Keys::moved_along(address, 1), scaled(lands_high() ? low : high, scale));
      }
      if constexpr (kType != core::DType::kBFloat16) {
        arch::store_chunk(bf16_chunk(row),
                          converted<kType, core::DType::kBFloat16>(arch::load_chunk(bf16_chunk(row)), 1.0F));
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kRounds = kRows / kWarpRecords;

  // A row's lanes span two panels. Those in the second start with the other chunk of their pair, to use the other
  // banks.
  static HEEDFUL_DEVICE bool lands_high() { return record_lane() >= kRecordLanes / 2; }

  HEEDFUL_DEVICE int row_of(int round) const {
    return first_row_ + (((round * arch::kWarpThreads) + arch::lane()) / kRecordLanes);
  }
  HEEDFUL_DEVICE bool is_fp8(int chunk) const { return chunk * arch::kChunkBytes < format_.fp8_channels; }
  HEEDFUL_DEVICE uint32_t landing(int row, int chunk) const {
    return latents_.address(row, (2 * chunk) + (lands_high() ? 1 : 0));
  }
  HEEDFUL_DEVICE uint32_t bf16_chunk(int row) const {
    return format_.rope_channels() != 0
               ? keys_.address(row, record_lane())
               : latents_.address(row, (2 * kRecordLines * kRecordLanes) - kRecordLanes + record_lane());
  }

  static HEEDFUL_DEVICE uint4 scaled(uint2 fp8, float scale) {
    return converted<kType, core::DType::kE4M3>(fp8, scale);
  }

  const core::RecordFormat format_;
  Latents& latents_;
  Keys& keys_;
  uint8_t* const scales_;
  const int first_row_;
};

}  // namespace heedful::sparse
