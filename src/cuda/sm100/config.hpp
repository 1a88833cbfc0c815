// What the host and Blackwell's MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <span>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "plan/segments.hpp"

namespace heedful::sm100 {

// A cluster of two CTAs takes each item. Each CTA has half of its rows, and loads half of each MMA's B operand.
inline constexpr int kCtas = 2;
inline constexpr int kRows = 128;
inline constexpr int kTileKeys = 128;
inline constexpr int kLatent = gpu::kMaxLatentChannels;  // narrower latents are padded with zeros
inline constexpr int kCtaRows = kRows / kCtas;
inline constexpr int kHalfKeys = kTileKeys / kCtas;
inline constexpr int kHalfChannels = kLatent / kCtas;
inline constexpr int kSegmentTiles = plan::kSegmentKeys / kTileKeys;

enum class Loading : uint8_t {
  kTma,        // in boxes
  kGathered,   // row by row, with cp.async
  kConverted,  // gathered from an FP8 cache, then converted to the queries' 16-bit type
};

struct Parameters {
  RaggedTensorMap latent_map;  // both maps are set only for Loading::kTma
  RaggedTensorMap rope_map;
  Loading loading;
  // Key tiles start at multiples of this many slots, so that no box crosses a page.
  int32_t key_grid;
  gpu::Call call;
};

// A kernel is compiled for the type of P: that of the queries, or E4M3 for FP8 queries of either format.
using Instance = gpu::Instance<core::DType>;

// Each has its own source file, so that they compile in parallel. A sample build may leave one empty.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();
std::span<const Instance> fp8_instances();

}  // namespace heedful::sm100
