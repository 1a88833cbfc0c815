// What the host and the MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/plain_step.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"

namespace heedful::sm90::mla {

inline constexpr int kRows = 64;  // of an item: wgmma's M
inline constexpr int kTileKeys = 64;
inline constexpr int kRopeChannels = gpu::kMaxRopeChannels;

struct Config {
  core::DType type;  // of both products; FP16 with an FP8 cache, whatever the queries
  bool fp8_cache;    // of either format
  int latent;        // the most channels
  // A tile's latents are two halves, one for each summer. With an odd number, a tile's second half waits for one
  // more tile to end than its first does.
  int halves;
  int fp8_stages;  // of FP8, as loaded; each has half of a tile's keys
  bool plain_step = false;

  HEEDFUL_RULE constexpr gpu::StepTypes step_types() const { return {type, fp8_cache, kRopeChannels, latent}; }
  // Widening leaves no register for it.
  HEEDFUL_RULE constexpr bool can_combine() const { return !fp8_cache; }
  HEEDFUL_RULE constexpr int stages() const { return (halves + 1) / 2; }
};

// The kernels that are built for a type, by rising width; the last is for a plain step. Each has as many stages as fit
// shared memory.
template <core::DType kType>
constexpr auto configs() {
  if constexpr (kType == core::DType::kBFloat16) {
    return std::to_array<Config>(
        {{kType, false, 256, 10, 0}, {kType, false, 512, 5, 0}, {kType, false, 512, 5, 0, true}});
  } else {
    return std::to_array<Config>({{kType, false, 256, 10, 0},
                                  {kType, true, 256, 6, 8},
                                  {kType, false, 512, 5, 0},
                                  {kType, true, 512, 4, 3},
                                  {kType, false, 512, 5, 0, true}});
  }
}

std::string name_of(const Config& config);

struct Parameters {
  RaggedTensorMap q_latent_map;
  RaggedTensorMap q_rope_map;
  RaggedTensorMap latent_map;  // these two are unset with `gathers`
  RaggedTensorMap rope_map;
  int32_t cluster;  // 2: neighbouring columns are a pair of blocks, which share the loads
  int32_t key_grid;
  bool gathers;
  bool output_in_chunks;
  gpu::PartialList* partials;    // null unless another launch merges them
  gpu::SharedCounter* counters;  // unused if it does
  gpu::DecodeCall call;
};

using Instance = gpu::Instance<Config>;

// One source file each, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::mla
