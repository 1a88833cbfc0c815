// FlashMLA's records: cache formats whose FP8 channels have a scale for each block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"

namespace heedful::core {

HEEDFUL_RULE constexpr bool is_records(DType type) { return type == DType::kDeepSeekV32 || type == DType::kDeepSeekV4; }

inline constexpr int32_t kRecordLatent = 512;
inline constexpr int32_t kRecordBf16Channels = 64;  // They are the rope key, or else the end of the latent.

struct RecordFormat {
  int32_t bytes;
  int32_t slot_bytes;  // of those, the ones that lie together
  int32_t fp8_channels;
  int32_t block_channels;  // that share a scale

  static HEEDFUL_RULE constexpr RecordFormat of(DType type) {
    return type == DType::kDeepSeekV32 ? RecordFormat{656, 656, 512, 128} : RecordFormat{584, 576, 448, 64};
  }

  HEEDFUL_RULE constexpr int32_t blocks() const { return fp8_channels / block_channels; }
  HEEDFUL_RULE constexpr int32_t rope_channels() const { return fp8_channels + kRecordBf16Channels - kRecordLatent; }
  HEEDFUL_RULE constexpr int32_t bf16_offset() const { return slot_bytes - (2 * kRecordBf16Channels); }
  // Such scales are E8M0, and follow a page's last slot. The others are FP32.
  HEEDFUL_RULE constexpr bool has_scales_apart() const { return slot_bytes != bytes; }
};

// One slot of a cache of records, whose token stride must be `slot_bytes` if the scales lie apart.
class Record {
 public:
  HEEDFUL_RULE Record(const HeadTensor& cache, CachePlace place)
      : format_(RecordFormat::of(cache.dtype)),
        fp8_(static_cast<std::byte*>(cache.data) + cache.offset(place.outer, place.token, 0)),
        scales_(fp8_ + format_.fp8_channels) {
    if (!format_.has_scales_apart()) return;
    scales_ = fp8_ + (int64_t{cache.tokens - place.token} * format_.slot_bytes) +
              (int64_t{place.token} * (format_.bytes - format_.slot_bytes));
  }

  HEEDFUL_RULE std::byte* fp8() const { return fp8_; }
  HEEDFUL_RULE std::byte* bf16() const { return fp8_ + format_.bf16_offset(); }
  HEEDFUL_RULE std::byte* scales() const { return scales_; }

  HEEDFUL_RULE float scale(int32_t block) const {
    if (!format_.has_scales_apart()) return reinterpret_cast<const float*>(scales_)[block];
    return from_e8m0(static_cast<uint32_t>(scales_[block]));
  }

  // `scale` is a result of record_scale.
  HEEDFUL_RULE void set_scale(int32_t block, float scale) const {
    if (format_.has_scales_apart()) {
      scales_[block] = static_cast<std::byte>(__builtin_bit_cast(uint32_t, scale) >> 23U);
    } else {
      reinterpret_cast<float*>(scales_)[block] = scale;
    }
  }

  // E8M0 is FP32's exponent, but that 0 means 2^-127 and 255 NaN.
  static HEEDFUL_RULE float from_e8m0(uint32_t bits) {
    return __builtin_bit_cast(float, (bits << 23U) | (bits == 0 || bits == 0xFFU ? 1U << 22U : 0U));
  }

 private:
  RecordFormat format_;
  std::byte* fp8_;
  std::byte* scales_;
};

// The least power of two, from 2^-126 up, that brings `largest` to 448 or less. Dividing by it rounds nothing.
HEEDFUL_RULE float record_scale(float largest) {
  constexpr uint32_t kAbove448 = (1U << 21U) - 1;  // This carries into the exponent if the fraction is over 1.75.
  const auto exponent = static_cast<int32_t>((__builtin_bit_cast(uint32_t, largest) + kAbove448) >> 23U) - 8;
  return __builtin_bit_cast(float, static_cast<uint32_t>(max(exponent, 1)) << 23U);
}

}  // namespace heedful::core
