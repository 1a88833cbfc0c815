// What the host and the decode kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "cuda/common/plain_step.hpp"
#include "cuda/instances.hpp"
#include "cuda/layout.hpp"
#include "cuda/runtime.hpp"

namespace heedful::sm90::decode {

inline constexpr int kProducerWarps = 4;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kMTileRows = 16;  // one warp's rows: mma's M

enum class Variant : uint8_t {
  kGeneral,
  kAppending,  // has new_keys.cuh's code, whose mere presence costs the shortest calls 0.7 us
  kPlainStep,
};

struct Config {
  core::DType type;  // QK's operand type; FP8 queries become FP16
  bool fp8_cache;    // E4M3 or E5M2
  int dim;           // the largest head dim of K and of V
  Variant variant = Variant::kGeneral;
  bool cooperative_combine = false;  // several CTAs divide each combine (common/cooperative_combine.cuh)

  HEEDFUL_RULE constexpr bool appends() const { return variant == Variant::kAppending; }
  HEEDFUL_RULE constexpr gpu::StepTypes step_types() const { return {type, fp8_cache, dim, dim}; }
  HEEDFUL_RULE constexpr int row_bytes() const { return fp8_cache ? dim : 2 * dim; }
  // A tile is 8 KB of K, so that the pipeline has a stage for each consumer warp.
  HEEDFUL_RULE constexpr int tile_keys() const { return core::clamp(8192 / row_bytes(), 16, 64); }
  // The stages hold 128 KB: 5 us at one SM's share of the bandwidth, which hides an item's epilogue.
  HEEDFUL_RULE constexpr int stages() const { return 65536 / (tile_keys() * row_bytes()); }
  // This many warps divide the channels, so that each one's accumulator fits in 64 registers.
  HEEDFUL_RULE constexpr int channel_warps() const { return core::max(dim / 128, 1); }
  HEEDFUL_RULE constexpr int warp_channels() const { return dim / channel_warps(); }
  // At dim 128, an M tile of Q for each warp would leave no shared memory for the cooperative combine.
  HEEDFUL_RULE constexpr int max_rows() const {
    return kMTileRows * kConsumerWarps / (cooperative_combine ? dim / 64 : channel_warps());
  }
};

// The kernels that are built for a type. A call gets the first that can run it.
constexpr auto configs(core::DType type) {
  using enum Variant;
  // clang-format off
  return std::to_array<Config>({
      {type, false,  64}, {type, true,  64},
      {type, false,  64, kAppending}, {type, true,  64, kAppending},
      {type, false,  64, kPlainStep}, {type, true,  64, kPlainStep},
      {type, false, 128}, {type, true, 128},
      {type, false, 128, kAppending}, {type, true, 128, kAppending},
      {type, false, 128, kPlainStep}, {type, true, 128, kPlainStep},
      {type, false, 256}, {type, true, 256},
      {type, false, 512}, {type, true, 512},
      {type, false,  64, kGeneral, true}, {type, true,  64, kGeneral, true},
      {type, false,  64, kPlainStep, true}, {type, true,  64, kPlainStep, true},
      {type, false, 128, kGeneral, true}, {type, true, 128, kGeneral, true},
      {type, false, 128, kPlainStep, true}, {type, true, 128, kPlainStep, true},
  });
  // clang-format on
}

std::string name_of(const Config& config);

struct Parameters {
  gpu::SharedCounter* counters;  // one for each plan::SplitGroup
  gpu::DecodeCall call;
};

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::decode
