// A record on its way through shared memory, for the Hopper kernels that convert whole records ahead of their GEMMs.
#pragma once

#include "cuda/sparse/record_parts.cuh"

namespace heedful::sparse {

// It holds a slot's bytes as they lie in the cache, and then any scales that lie apart.
class alignas(16) LandedRecord {
 public:
  static constexpr int kPanelChannels = arch::kPanelRowBytes / 2;
  static constexpr int kRopePanel = core::kRecordLatent / kPanelChannels;

  HEEDFUL_DEVICE uint32_t address() const { return arch::shared_address(bytes_); }

  // The record's eight lanes call this.
  HEEDFUL_DEVICE void clear(int bytes) {
#pragma unroll 1
    for (int byte = record_lane() * arch::kChunkBytes; byte < bytes; byte += arch::kPanelRowBytes)
      arch::store_chunk(address() + byte, {});
  }

  // They fill a row of one panel at a time, by store(panel, chunk). The last has the ropes. The compiler keeps the
  // order of loads and stores in shared memory, so each load is written kAhead panels early.
  template <core::DType kType, core::DType kFormat, int kAhead, class Store>
  HEEDFUL_DEVICE void convert(Store store) const {
    constexpr auto kRecord = core::RecordFormat::of(kFormat);
    constexpr int kPanels = kRecord.fp8_channels / kPanelChannels;
    const auto scale_at = scales<kFormat>();
    uint2 fp8[kPanels];
    uint4 bf16;
    const auto load = [&](int panel) {
      if (panel < kPanels) fp8[panel] = reinterpret_cast<const uint2*>(bytes_)[(panel * kRecordLanes) + record_lane()];
      if (panel == kPanels) bf16 = reinterpret_cast<const uint4*>(bytes_ + kRecord.bf16_offset())[record_lane()];
    };
#pragma unroll
    for (int panel = 0; panel < kAhead; ++panel) load(panel);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      load(panel + kAhead);
      const float scale = scale_at(panel * kPanelChannels / kRecord.block_channels);
      store(panel, converted<kType, core::DType::kE4M3>(fp8[panel], scale));
    }
    const uint4 wide = converted<kType, core::DType::kBFloat16>(bf16, 1.0F);
    if constexpr (kRecord.rope_channels() == 0) store(kPanels, wide);
    store(kRopePanel, kRecord.rope_channels() != 0 ? wide : uint4{});
  }

 private:
  // Loads all scales at once, and returns the function that gives a block's.
  template <core::DType kFormat>
  HEEDFUL_DEVICE auto scales() const {
    constexpr auto kRecord = core::RecordFormat::of(kFormat);
    if constexpr (kRecord.has_scales_apart()) {
      return [all = *reinterpret_cast<const uint2*>(bytes_ + kRecord.slot_bytes)](int block) {
        return core::Record::from_e8m0(__byte_perm(all.x, all.y, block) & 0xFFU);
      };
    } else {
      return [all = *reinterpret_cast<const float4*>(bytes_ + kRecord.fp8_channels)](int block) {
        return block == 0 ? all.x : block == 1 ? all.y : block == 2 ? all.z : all.w;
      };
    }
  }

  uint8_t bytes_[core::RecordFormat::of(core::DType::kDeepSeekV32).bytes];
};

}  // namespace heedful::sparse
