// What the host and the MLA kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "cuda/sparse/call.hpp"

namespace heedful::sm90::mla {

inline constexpr int kRows = 64;  // an item's rows: wgmma's M
inline constexpr int kTileKeys = 64;
inline constexpr int kRopeChannels = gpu::kMaxRopeChannels;

struct Config {
  core::DType type;  // QK's and PV's operand type; FP16 with an FP8 cache, whatever the queries
  bool fp8_cache;    // E4M3 or E5M2
  int latent;        // the largest latent dim
  // The number of buffers that each hold half of a tile's latent channels, for one PV warpgroup. If it is odd, a tile's
  // second half is "late": its buffer is freed one tile later than the first half's.
  int halves;
  int fp8_stages;       // stages of unconverted FP8; each has half of a tile's keys
  bool listed = false;  // An item is a pass over key lists (sparse/listed_keys.cuh).
  bool records = false;

  HEEDFUL_RULE constexpr int stages() const { return (halves + 1) / 2; }
};

// The kernels that are built for a type, by rising latent dim. Each has as many stages as fit in shared memory.
template <core::DType kType>
constexpr auto configs() {
  constexpr auto kAll = std::to_array<Config>({{kType, false, 256, 10, 0},
                                               {kType, true, 256, 6, 8},
                                               {kType, false, 512, 5, 0},
                                               {kType, true, 512, 4, 3},
                                               {kType, false, 512, 5, 0, true},
                                               {kType, false, 512, 4, 0, true, true}});
  constexpr auto is_wanted = [](const Config& config) {
    constexpr bool kIsBfloat16 = kType == core::DType::kBFloat16;
    // A sample has lists in the type in which it has the sparse kernel.
    return HEEDFUL_KERNEL_SAMPLE ? config.listed == kIsBfloat16 : !(config.fp8_cache && kIsBfloat16);
  };
  std::array<Config, std::ranges::count_if(kAll, is_wanted)> built{};
  std::ranges::copy_if(kAll, built.begin(), is_wanted);
  return built;
}

std::string name_of(const Config& config);

struct Parameters {
  RaggedTensorMap q_latent_map;
  RaggedTensorMap q_rope_map;
  RaggedTensorMap latent_map;  // this and `rope_map` are unset with `gathers`
  RaggedTensorMap rope_map;
  int32_t cluster;   // 2: the CTAs of neighbouring head groups form a cluster, and multicast their loads
  int32_t key_grid;  // tiles start at multiples of this many slots
  bool gathers;
  gpu::Call call;
};

struct ListedParameters : Parameters, sparse::Call {};

template <bool kListed>
using ParametersOf = std::conditional_t<kListed, ListedParameters, Parameters>;

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::mla
