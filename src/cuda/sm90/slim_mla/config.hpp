// What the host and the slim MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <span>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kRows = 16;  // mma's M
inline constexpr int kTileKeys = 16;
inline constexpr int kLatent = gpu::kMaxLatentChannels;
inline constexpr int kRopeChannels = gpu::kMaxRopeChannels;
inline constexpr int kPanelChannels = 64;  // 16-bit channels in a panel's 128 bytes
// More tiles in flight would only queue up, unfairly among the SMs, and delay every other read.
inline constexpr int kTilesInFlight = 3;

struct Parameters {
  RaggedTensorMap latent_map;  // from make_panel_map: one box takes all panels of a tile
  RaggedTensorMap rope_map;
  int32_t key_grid;  // tiles start at multiples of this many slots
  gpu::Call call;
};

using Instance = gpu::Instance<core::DType>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::slim_mla
