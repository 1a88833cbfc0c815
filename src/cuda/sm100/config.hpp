// What the host and Blackwell's MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <span>

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/decode_call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "plan/segments.hpp"

namespace heedful::sm100 {

// A worker is a pair of blocks. Each has half of an item's rows, and loads half of each product's right operand.
inline constexpr int kCtas = 2;
inline constexpr int kRows = 128;
inline constexpr int kTileKeys = 128;
inline constexpr int kLatent = gpu::kMaxLatentChannels;  // narrower ones are padded with zeros
inline constexpr int kCtaRows = kRows / kCtas;
inline constexpr int kHalfKeys = kTileKeys / kCtas;
inline constexpr int kHalfChannels = kLatent / kCtas;
inline constexpr int kSegmentTiles = plan::kSegmentKeys / kTileKeys;

enum class Loading : uint8_t {
  kTma,        // by TMA
  kGathered,   // row by row
  kConverted,  // gathered, from an FP8 cache under 16-bit queries
};

struct Parameters {
  RaggedTensorMap latent_map;  // these two are set for kTma
  RaggedTensorMap rope_map;
  Loading loading;
  int32_t key_grid;
  gpu::PartialList* partials;  // null when nothing is ever split
  gpu::DecodeCall call;
};

// A kernel is compiled for the type of its weights: that of the queries, or E4M3 for FP8 ones of either format.
using Instance = gpu::Instance<core::DType>;

// One source file each, so that they compile in parallel. A sample build may leave one empty.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();
std::span<const Instance> fp8_instances();

}  // namespace heedful::sm100
