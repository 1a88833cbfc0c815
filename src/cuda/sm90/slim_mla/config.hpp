// What the host and the slim MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/plain_step.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kRows = 16;  // mma's M
inline constexpr int kTileKeys = 16;
inline constexpr int kLatent = gpu::kMaxLatentChannels;
inline constexpr int kRopeChannels = gpu::kMaxRopeChannels;
inline constexpr int kPanelChannels = 64;  // 16-bit channels in a panel's 128 bytes

struct Config {
  core::DType type;
  bool plain_step;

  HEEDFUL_RULE constexpr gpu::StepTypes step_types() const { return {type, false, kRopeChannels, kLatent}; }
};

// The kernels that are built for a type: one for any call, then one for a plain step.
constexpr auto configs(core::DType type) { return std::to_array<Config>({{type, false}, {type, true}}); }

std::string name_of(const Config& config);

struct Parameters {
  RaggedTensorMap latent_map;  // from make_panel_map: one box takes all panels of a tile
  RaggedTensorMap rope_map;
  int32_t key_grid;  // tiles start at multiples of this many slots
  bool output_in_chunks;
  gpu::SharedCounter* counters;
  gpu::DecodeCall call;
};

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::slim_mla
