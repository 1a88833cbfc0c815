// Turns a tile's records into rows of the queries' type, which any kernel then reads as it does a plain cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/records.hpp"
#include "cpu/kernels/rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

template <DType Type>
HEEDFUL_RULE void store_channels(std::byte* row, int channel, Floats x) {
  std::byte* const to = row + (channel * core::element_bytes(Type));
#ifdef __AVX512BF16__
  if constexpr (Type == DType::kBFloat16) return store(to, round_to_bfloat16(x));
#endif
  store_floats_as<Type>(to, x);
}

// Writes the FP8 channels and then the BF16 ones, so a rope key follows its latent. It prefetches `ahead` as it goes.
template <DType Type>
HEEDFUL_RULE void decode_record(core::RecordFormat format, const core::Record& record, const core::Record& ahead,
                                std::byte* row) {
  constexpr int kIntoL2 = 2;
  for (int block = 0, channel = 0; channel < format.fp8_channels; ++block) {
    const Floats scale = splat(record.scale(block));
    for (const int end = channel + format.block_channels; channel < end; channel += kLineBytes) {
      __builtin_prefetch(ahead.fp8() + channel, 0, kIntoL2);
#pragma GCC unroll 4
      for (int first = channel; first < channel + kLineBytes; first += 2 * kLanes) {
        const auto [low, high] = load_two_unscaled<DType::kE4M3>(record.fp8() + first);
        store_channels<Type>(row, first, low * load_scale_of(DType::kE4M3) * scale);
        store_channels<Type>(row, first + kLanes, high * load_scale_of(DType::kE4M3) * scale);
      }
    }
  }
  constexpr int kBf16Bytes = core::kRecordBf16Channels * sizeof(uint16_t);
  for (const int offset : {0, kLineBytes, kBf16Bytes - 1}) __builtin_prefetch(ahead.bf16() + offset, 0, kIntoL2);
  __builtin_prefetch(ahead.scales(), 0, kIntoL2);
  for (int channel = 0; channel < core::kRecordBf16Channels; channel += kLanes) {
    store_channels<Type>(row, format.fp8_channels + channel, from_bfloat16(record.bf16() + (channel * 2)));
  }
}

HEEDFUL_RULE int64_t decoded_row_bytes(const core::Problem& problem) {
  return int64_t{kRecordChannels} * core::element_bytes(problem.q.dtype);
}

// `next` are the slots to prefetch, of which there may be fewer.
[[gnu::noinline]] inline void decode_records(const core::Problem& problem, std::span<const Slot> slots,
                                             std::span<const Slot> next, std::byte* rows) {
  const auto record_at = [&](const Slot& slot) {
    return core::Record(slot.is_extra ? problem.sparsity->extra.v : problem.v, slot.place());
  };
  const auto decode = [&]<DType Type>() {
    for (size_t key = 0; key < slots.size(); ++key, rows += decoded_row_bytes(problem)) {
      decode_record<Type>(core::RecordFormat::of(problem.v.dtype), record_at(slots[key]),
                          record_at(key < next.size() ? next[key] : slots[key]), rows);
    }
  };
  switch (problem.q.dtype) {
    case DType::kBFloat16: return decode.operator()<DType::kBFloat16>();
    case DType::kFloat16: return decode.operator()<DType::kFloat16>();
    default: return decode.operator()<DType::kFloat32>();
  }
}

}  // namespace heedful::cpu::HEEDFUL_ISA
