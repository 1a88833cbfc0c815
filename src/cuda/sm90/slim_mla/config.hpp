// What the host and the slim MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/mla_layout.hpp"
#include "cuda/common/plain_step.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/row_map.hpp"

namespace heedful::sm90::slim_mla {

inline constexpr int kSlabRows = 16;  // mma's M
inline constexpr int kTileKeys = 16;
inline constexpr int kLatent = gpu::kMostLatentChannels;
inline constexpr int kRopeChannels = gpu::kMostRopeChannels;
inline constexpr int kPanelChannels = 64;  // in a row of a swizzled tile's panel

struct Config {
  core::DType type;
  int slabs;
  bool plain_step;

  HEEDFUL_RULE constexpr gpu::StepTypes step_types() const { return {type, false, kRopeChannels, kLatent}; }
  constexpr gpu::MlaTile tile() const { return {slabs * kSlabRows, kTileKeys, kLatent, true}; }
};

// The kernels that are built for a type. A call gets the first that can run it.
constexpr auto configs(core::DType type) {
  return std::to_array<Config>({{type, 1, false}, {type, 1, true}, {type, 2, false}, {type, 2, true}});
}

std::string name_of(const Config& config);

struct Parameters {
  RowMap latent_map;  // a panel map
  RowMap rope_map;
  int32_t key_grid;
  bool output_in_chunks;
  gpu::SharedCounter* counters;
  gpu::DecodeCall call;
};

using Instance = gpu::Instance<Config>;

// One source file each, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::slim_mla
