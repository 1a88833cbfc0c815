// A record on its way through shared memory, for the Hopper kernels that convert whole records ahead of their GEMMs.
#pragma once

#include "cuda/sparse/record_parts.cuh"

namespace heedful::sparse {

// Its size is an odd multiple of 64 bytes, so that two of them use all banks.
class alignas(16) LandedRecord {
 public:
  static constexpr int kPanelChannels = arch::kPanelRowBytes / 2;
  static constexpr int kRopePanel = core::kRecordLatent / kPanelChannels;

  template <core::DType kFormat>
  HEEDFUL_DEVICE void start(const RecordSource& source, arch::Reuse reuse) {
    const uint32_t fp8 = arch::per_lane(arch::shared_address(fp8_));  // see cp_async
    source.start(
        kFormat, [&](int chunk) { return fp8 + (chunk * arch::kChunkBytes); },
        fp8 + sizeof(fp8_) + (record_lane() * arch::kChunkBytes), fp8 + sizeof(fp8_) + sizeof(bf16_), reuse);
  }

  // The record's eight lanes fill a row of one panel at a time, by store(panel, chunk). The last has the ropes.
  template <core::DType kType, core::DType kFormat, class Store>
  HEEDFUL_DEVICE void convert(Store store) const {
    constexpr auto kRecord = core::RecordFormat::of(kFormat);
    constexpr int kPanels = kRecord.fp8_channels / kPanelChannels;
    const int own = record_lane();
    // The compiler keeps the order of loads and stores in shared memory, so each load comes two panels early.
    uint2 fp8[kPanels];
    fp8[0] = fp8_[own];
    fp8[1] = fp8_[kRecordLanes + own];
    float scale = scale_of(kRecord, scales_, 0);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel + 2 < kPanels) fp8[panel + 2] = fp8_[((panel + 2) * kRecordLanes) + own];
      const uint4 chunk = converted<kType, core::DType::kE4M3>(fp8[panel], scale);
      if (const int next = (panel + 1) * kPanelChannels; next % kRecord.block_channels == 0 && panel + 1 < kPanels)
        scale = scale_of(kRecord, scales_, next);
      store(panel, chunk);
    }
    const uint4 wide = converted<kType, core::DType::kBFloat16>(bf16_[own], 1.0F);
    if constexpr (kRecord.rope_channels() == 0) store(kPanels, wide);
    store(kRopePanel, kRecord.rope_channels() != 0 ? wide : uint4{});
  }

 private:
  uint2 fp8_[core::kRecordLatent / sizeof(uint2)];
  uint4 bf16_[2 * core::kRecordBf16Channels / sizeof(uint4)];
  uint8_t scales_[64];
};

}  // namespace heedful::sparse
