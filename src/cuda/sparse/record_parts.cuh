// Copies and converts the parts of one record. Eight neighbouring lanes share a record.
#pragma once

#include "core/records.hpp"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/gather.cuh"

namespace heedful::sparse {

inline constexpr int kRecordLanes = arch::kChunksPerPanelRow;
inline constexpr int kWarpRecords = arch::kWarpThreads / kRecordLanes;
inline constexpr int kRecordLines = core::kRecordLatent / arch::kLineBytes;

HEEDFUL_DEVICE int record_lane() { return arch::lane() % kRecordLanes; }

// Where a record lies in global memory.
struct RecordSource {
  static constexpr int32_t kNowhere = -1;
  static constexpr int kScaleUnit = 8;  // bytes; 31 bits of these span the largest page that check_layout allows

  const std::byte* fp8;
  int32_t scales;  // their distance from `fp8`, or kNowhere for a record that must not be read

  static HEEDFUL_DEVICE RecordSource at(const core::HeadTensor& cache, core::CachePlace place) {
    const core::Record record(cache, place);
    return {record.fp8(),
            place.outer < 0 ? kNowhere : static_cast<int32_t>((record.scales() - record.fp8()) / kScaleUnit)};
  }

  HEEDFUL_DEVICE const std::byte* scales_address() const { return fp8 + (int64_t{max(scales, 0)} * kScaleUnit); }

  // A whole warp calls this.
  HEEDFUL_DEVICE RecordSource of_lane(int lane) const {
    const auto address = __shfl_sync(arch::kAllLanes, reinterpret_cast<uintptr_t>(fp8), lane);
    return {reinterpret_cast<const std::byte*>(address), __shfl_sync(arch::kAllLanes, scales, lane)};
  }

  // Starts to copy the record into shared memory, or zeros. fp8_at(chunk) and `bf16_at` are where this lane's chunks
  // go.
  template <class Fp8At>
  HEEDFUL_DEVICE void start(core::DType type, Fp8At fp8_at, uint32_t bf16_at, uint32_t scales_at,
                            arch::Reuse reuse) const {
    const auto format = core::RecordFormat::of(type);
    const bool exists = scales != kNowhere;
    const std::byte* const own = fp8 + (record_lane() * arch::kChunkBytes);
#pragma unroll
    for (int line = 0; line < kRecordLines; ++line) {
      const int chunk = (line * kRecordLanes) + record_lane();
      if (chunk * arch::kChunkBytes < format.fp8_channels)
        arch::cp_async(fp8_at(chunk), own + (line * arch::kLineBytes), exists, reuse);
    }
    arch::cp_async(bf16_at, own + format.bf16_offset(), exists, reuse);
    if (record_lane() != 0) return;
    format.has_scales_apart() ? arch::cp_async_half_chunk(scales_at, scales_address(), exists)
                              : arch::cp_async(scales_at, scales_address(), exists, reuse);
  }
};

HEEDFUL_DEVICE float scale_of(const core::RecordFormat& format, const uint8_t* scales, int channel) {
  constexpr auto kApart = core::RecordFormat::of(core::DType::kDeepSeekV4);
  constexpr auto kTogether = core::RecordFormat::of(core::DType::kDeepSeekV32);
  return format.has_scales_apart() ? core::Record::from_e8m0(scales[channel / kApart.block_channels])
                                   : reinterpret_cast<const float*>(scales)[channel / kTogether.block_channels];
}

// Converts eight channels to a chunk of kType.
template <core::DType kType, core::DType kFrom, class Stored>
HEEDFUL_DEVICE uint4 converted(Stored stored, float scale) {
  if constexpr (kType == kFrom) {
    return stored;
  } else {
    float values[gpu::kVecChannels];
    if constexpr (core::is_fp8(kFrom)) {
      const uint2 low = arch::fp8_to_fp16<kFrom>(stored.x);
      const uint2 high = arch::fp8_to_fp16<kFrom>(stored.y);
      tile::StoredVec<core::DType::kFloat16, gpu::kVecChannels>{{low.x, low.y, high.x, high.y}}.read(values);
    } else {
      tile::StoredVec<kFrom, gpu::kVecChannels>{{stored.x, stored.y, stored.z, stored.w}}.read(values);
    }
#pragma unroll
    for (float& value : values) value *= scale;
    return __builtin_bit_cast(uint4, tile::StoredVec<kType, gpu::kVecChannels>::of(values));
  }
}

}  // namespace heedful::sparse
