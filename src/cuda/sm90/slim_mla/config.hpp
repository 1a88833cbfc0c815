// What the host and the slim MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "cuda/sparse/call.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kRows = 16;     // mma's M
inline constexpr int kBoxKeys = 16;  // a tile that TMA loads
inline constexpr int kLatent = gpu::kMaxLatentChannels;
inline constexpr int kRopeChannels = gpu::kMaxRopeChannels;
inline constexpr int kPanelChannels = 64;  // 16-bit channels in a panel's 128 bytes
// More tiles in flight would only queue up, unfairly among the SMs, and delay every other read.
inline constexpr int kTilesInFlight = 3;

struct Config {
  core::DType type;
  bool listed = false;  // An item is one query's pass over its key lists (sparse/listed_keys.cuh).
  bool records = false;

  // A prompt's listed keys come from L2, which would outrun a softmax for every 16.
  HEEDFUL_RULE constexpr int tile_keys() const { return listed ? 2 * kBoxKeys : kBoxKeys; }
  // Records land in buffers of their own, which take the room of two stages.
  HEEDFUL_RULE constexpr int stages() const { return records ? 3 : listed ? 5 : 8; }
};

// A sample has lists in the type in which the 64-row kernel has them, since the two are offered together.
template <core::DType kType>
constexpr auto configs() {
  if constexpr (!HEEDFUL_KERNEL_SAMPLE) {
    return std::to_array<Config>({{kType}, {kType, true}, {kType, true, true}});
  } else if constexpr (kType == core::DType::kBFloat16) {
    return std::to_array<Config>({{kType, true}, {kType, true, true}});
  } else {
    return std::to_array<Config>({{kType}});
  }
}

std::string name_of(const Config& config);

struct Parameters {
  RaggedTensorMap latent_map;  // from make_panel_map: one box takes all panels of a tile
  RaggedTensorMap rope_map;
  int32_t key_grid;  // tiles start at multiples of this many slots
  gpu::Call call;
};

struct ListedParameters : sparse::Call {
  gpu::Call call;
};

template <bool kListed>
using ParametersOf = std::conditional_t<kListed, ListedParameters, Parameters>;

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::slim_mla
