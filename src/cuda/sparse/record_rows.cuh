// Loads a warp's rows of a tile from a cache of records, and turns them into 16-bit numbers where they land.
//
// A chunk of 16 FP8 channels becomes two chunks. It lands in one of those, and the lane that copied it converts it, so
// the records need no buffer of their own and the lanes wait only for each other's scales.
#pragma once

#include "core/records.hpp"
#include "cuda/sparse/call.hpp"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sparse {

// Of `Latents` it needs only address(row, chunk).
template <core::DType kType, int kRows, class Latents, class Keys>
class RecordRows {
 public:
  // `scales` has kScaleBytes for each row of the tile.
  HEEDFUL_DEVICE RecordRows(core::DType format, Latents latents, Keys& keys, uint8_t* scales, int first_row)
      : format_(core::RecordFormat::of(format)),
        latents_(latents),
        keys_(keys),
        scales_(scales),
        first_row_(first_row) {}

  HEEDFUL_DEVICE void start(const tile::GatheredRows<kRows>& rows, const core::HeadTensor& cache) const {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(round);
      const core::CachePlace place = rows.place_of(row - first_row_);
      const bool exists = place.outer != rows.kNowhere;
      const core::Record record(cache, place);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int chunk = (line * kRowLanes) + own();
        if (is_fp8(chunk)) arch::cp_async(landing(row, chunk), record.fp8() + (chunk * arch::kChunkBytes), exists);
      }
      arch::cp_async(bf16_chunk(row), record.bf16() + (own() * arch::kChunkBytes), exists);
      if (format_.rope_channels() == 0) arch::store_chunk(keys_.address(row, own()), {});
      const uint32_t scales = arch::per_lane(arch::shared_address(scales_ + (row * kScaleBytes)));  // see cp_async
      if (own() == 0) {
        format_.has_scales_apart() ? arch::cp_async_half_chunk(scales, record.scales(), exists)
                                   : arch::cp_async(scales, record.scales(), exists);
      }
    }
  }

  // Starts the records' way from DRAM to L2.
  static HEEDFUL_DEVICE void prefetch(const tile::GatheredRows<kRows>& rows, const core::HeadTensor& cache) {
    const core::CachePlace place = rows.place_of(arch::lane());
    if (place.outer == rows.kNowhere) return;
    const core::Record record(cache, place);
    // A record need not start a line. Stepping back from its last byte reaches every line that it touches.
#pragma unroll 1
    for (int byte = core::RecordFormat::of(cache.dtype).slot_bytes - 1; byte >= 0; byte -= arch::kLineBytes) {
      arch::prefetch_line_to_l2(record.fp8() + byte);
    }
    arch::prefetch_line_to_l2(record.scales());
  }

  // The warp's copies must have arrived.
  HEEDFUL_DEVICE void convert() const {
    __syncwarp();
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(round);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const int chunk = (line * kRowLanes) + own();
        if (!is_fp8(chunk)) continue;
        const uint32_t address = landing(row, chunk);
        const uint4 fp8 = arch::load_chunk(address);
        const float scale = scale_of(row, chunk * arch::kChunkBytes);
        const uint2 low{fp8.x, fp8.y};
        const uint2 high{fp8.z, fp8.w};
        arch::store_chunk(address, scaled(lands_high() ? high : low, scale));
        arch::store_chunk(Keys::moved_along(address, 1), scaled(lands_high() ? low : high, scale));
      }
      if constexpr (kType != core::DType::kBFloat16) {
        arch::store_chunk(bf16_chunk(row), converted<core::DType::kBFloat16>(arch::load_chunk(bf16_chunk(row)), 1.0F));
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kRowLanes = arch::kChunksPerPanelRow;
  static constexpr int kRounds = kRows * kRowLanes / arch::kWarpThreads;
  static constexpr int kLines = core::kRecordLatent / arch::kLineBytes;

  static HEEDFUL_DEVICE int own() { return arch::lane() % kRowLanes; }
  // A row's lanes span two panels. Those in the second start with the other chunk of their pair, to use the other
  // banks.
  static HEEDFUL_DEVICE bool lands_high() { return own() >= kRowLanes / 2; }

  HEEDFUL_DEVICE int row_of(int round) const {
    return first_row_ + (((round * arch::kWarpThreads) + arch::lane()) / kRowLanes);
  }
  HEEDFUL_DEVICE bool is_fp8(int chunk) const { return chunk * arch::kChunkBytes < format_.fp8_channels; }
  HEEDFUL_DEVICE uint32_t landing(int row, int chunk) const {
    return latents_.address(row, (2 * chunk) + (lands_high() ? 1 : 0));
  }
  HEEDFUL_DEVICE uint32_t bf16_chunk(int row) const {
    return format_.rope_channels() != 0 ? keys_.address(row, own())
                                        : latents_.address(row, (2 * kLines * kRowLanes) - kRowLanes + own());
  }

  HEEDFUL_DEVICE float scale_of(int row, int channel) const {
    const uint8_t* const scales = scales_ + (row * kScaleBytes);
    constexpr auto kApart = core::RecordFormat::of(core::DType::kDeepSeekV4);
    constexpr auto kTogether = core::RecordFormat::of(core::DType::kDeepSeekV32);
    return format_.has_scales_apart() ? core::Record::from_e8m0(scales[channel / kApart.block_channels])
                                      : reinterpret_cast<const float*>(scales)[channel / kTogether.block_channels];
  }

  template <core::DType kFrom, class Stored>
  static HEEDFUL_DEVICE uint4 converted(Stored stored, float scale) {
    float values[gpu::kVecChannels];
    using From = tile::StoredVec<kFrom, gpu::kVecChannels>;
    static_assert(sizeof(From) == sizeof(Stored));  // nvcc 12 does not instantiate a type for the cast
    __builtin_bit_cast(From, stored).read(values);
#pragma unroll
    for (float& value : values) value *= scale;
    return __builtin_bit_cast(uint4, tile::StoredVec<kType, gpu::kVecChannels>::of(values));
  }
  static HEEDFUL_DEVICE uint4 scaled(uint2 fp8, float scale) { return converted<core::DType::kE4M3>(fp8, scale); }

  const core::RecordFormat format_;
  Latents latents_;
  Keys& keys_;
  uint8_t* const scales_;
  const int first_row_;
};

}  // namespace heedful::sparse
