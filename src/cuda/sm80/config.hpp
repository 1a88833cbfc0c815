// What the host and the mma.sync kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/combine_kernel.hpp"
#include "cuda/common/plain_step.hpp"
#include "cuda/instances.hpp"
#include "plan/block_order.hpp"

namespace heedful::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kMTileRows = 16;  // mma's M
inline constexpr int kMaxStages = 2;   // more loads in flight would only queue up

enum class Generation : uint8_t { kTuring, kAmpere };

// What an instance of the kernel is for, and so how its warps divide an item.
enum class Role : uint8_t {
  kPrefill,  // the warps divide the rows
  kDecode,   // the warps divide a tile's keys, and the channels of heads wider than 128
  kLatent,   // MLA, divided as decode is
};

// Prefill's and MLA's partials are large, so they are listed for a separate combine kernel. Decode's are combined by
// the last CTA of their split group.
HEEDFUL_RULE constexpr bool lists_partials(Role role) { return role != Role::kDecode; }

enum class Scores : uint8_t {
  kPlain,  // no code for score terms, sink tokens, chunks or unusual outputs, which leaves more registers
  kGeneral,
  kPlainStep,  // replaces the general config listed before it, where common/plain_step.hpp allows
};

struct Config {
  Generation generation;
  core::DType type;  // of QK's operands; FP8 queries become FP16
  bool fp8_cache;    // E4M3 or E5M2
  Role role;
  int dim;      // the most channels of V, and of K except in MLA
  int m_tiles;  // per warp; they share each load from shared memory
  int warp_keys;
  Scores scores = Scores::kGeneral;
  int held = 0;  // channels of Q that stay in registers

  HEEDFUL_RULE constexpr bool general() const { return scores != Scores::kPlain; }
  HEEDFUL_RULE constexpr bool is_plain_step() const { return scores == Scores::kPlainStep; }
  HEEDFUL_RULE constexpr gpu::StepTypes step_types() const { return {type, fp8_cache, key_dim(), dim}; }
  HEEDFUL_RULE constexpr bool holds_all_queries() const { return held == dim; }
  // Turing has no cp.async, so its next tile waits in registers, and K and V alternate in one buffer.
  HEEDFUL_RULE constexpr bool loads_through_registers() const {
    return generation == Generation::kTuring && role == Role::kPrefill;
  }
  HEEDFUL_RULE constexpr int max_stages() const {
    return generation == Generation::kTuring || role == Role::kPrefill ? 1 : kMaxStages;
  }
  HEEDFUL_RULE constexpr int key_dim() const { return role == Role::kLatent ? gpu::kMaxRopeChannels : dim; }
  HEEDFUL_RULE constexpr int element_bytes() const { return fp8_cache ? 1 : 2; }
  // The warps form a grid of row_warps x key_warps x channel_warps.
  HEEDFUL_RULE constexpr int row_warps() const { return role == Role::kPrefill ? kWarps : 1; }
  HEEDFUL_RULE constexpr int channel_warps() const { return role == Role::kPrefill ? 1 : core::max(dim / 128, 1); }
  HEEDFUL_RULE constexpr int key_warps() const { return kWarps / row_warps() / channel_warps(); }
  HEEDFUL_RULE constexpr int warp_channels() const { return dim / channel_warps(); }
  HEEDFUL_RULE constexpr int rows() const { return row_warps() * m_tiles * kMTileRows; }
  HEEDFUL_RULE constexpr int tile_keys() const { return key_warps() * warp_keys; }
  HEEDFUL_RULE constexpr int tile_bytes() const { return tile_keys() * (dim + key_dim()) * element_bytes(); }
};

// The most CTAs on an SM. More would leave a thread too few registers.
inline constexpr int kMaxCtas = 2;

// The kernels that are built for a type, best first; selector.cpp has the rules.
template <Generation kGeneration>
constexpr auto configs(core::DType type) {
  using enum Role;
  using enum Scores;
  // clang-format off
  if constexpr (kGeneration == Generation::kAmpere) return std::to_array<Config>({
      //                  fp8              dim  M  keys        held (M: m_tiles)
      {kGeneration, type, false, kPrefill,  64, 2, 128, kPlain},
      {kGeneration, type, false, kPrefill,  64, 1, 128, kPlain,  64},
      {kGeneration, type, false, kPrefill,  64, 2,  64},
      {kGeneration, type, false, kPrefill, 128, 2,  64, kPlain},
      {kGeneration, type, false, kPrefill, 128, 1,  64, kPlain, 128},
      {kGeneration, type, false, kPrefill, 128, 2,  32},
      {kGeneration, type, false, kPrefill, 256, 1,  64, kPlain, 192},
      {kGeneration, type, false, kPrefill, 256, 1,  32},
      {kGeneration, type, true,  kPrefill, 128, 2,  32},
      {kGeneration, type, true,  kPrefill, 256, 1,  32},
      {kGeneration, type, false, kDecode,   64, 1,  32},
      {kGeneration, type, false, kDecode,   64, 1,  32, kPlainStep},
      {kGeneration, type, false, kDecode,  128, 1,  16},
      {kGeneration, type, false, kDecode,  128, 1,  16, kPlainStep},
      {kGeneration, type, false, kDecode,  256, 1,  16},
      {kGeneration, type, false, kDecode,  512, 2,  16},
      {kGeneration, type, false, kDecode,  512, 1,  16},
      {kGeneration, type, true,  kDecode,  128, 1,  32},
      {kGeneration, type, true,  kDecode,  512, 1,  32},
      {kGeneration, type, false, kLatent,  512, 2,  32},
      {kGeneration, type, false, kLatent,  512, 1,  32},
      {kGeneration, type, true,  kLatent,  512, 1,  32},
  });
  else return std::to_array<Config>({
      {kGeneration, type, false, kPrefill,  64, 2,  64, kPlain},
      {kGeneration, type, false, kPrefill,  64, 2,  32},
      {kGeneration, type, false, kPrefill, 128, 1,  64, kPlain, 128},
      {kGeneration, type, false, kPrefill, 128, 1,  32},
      {kGeneration, type, false, kPrefill, 256, 1,  16, kPlain},
      {kGeneration, type, false, kPrefill, 256, 1,  16},
      {kGeneration, type, true,  kPrefill, 128, 1,  64},
      {kGeneration, type, true,  kPrefill, 256, 1,  32},
      {kGeneration, type, false, kDecode,   64, 1,  16},
      {kGeneration, type, false, kDecode,  128, 1,  16},
      {kGeneration, type, false, kDecode,  128, 1,  16, kPlainStep},
      {kGeneration, type, false, kDecode,  256, 1,  16},
      {kGeneration, type, false, kDecode,  512, 1,  16},
      {kGeneration, type, true,  kDecode,  128, 1,  16},
      {kGeneration, type, true,  kDecode,  512, 1,  32},
      {kGeneration, type, false, kLatent,  512, 1,  32},
      {kGeneration, type, true,  kLatent,  512, 1,  32},
  });
  // clang-format on
}

std::string name_of(const Config& config);

struct Parameters {
  bool output_in_chunks;
  bool rows_evenly_spaced;  // whether a full tile's K and V rows have one stride, and are whole chunks
  int32_t stages;
  plan::BlockOrder order;        // the order of prefill's blocks
  gpu::SharedCounter* counters;  // one per split group, unless the role lists its partials
  gpu::PartialList* partials;    // that list; null when nothing is ever split
  gpu::DecodeCall call;
};

// An instance's kernel.shared_bytes is for the most stages.
using Instance = gpu::Instance<Config>;

// Each is defined in a source file of its own, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();
std::span<const Instance> turing_instances();

}  // namespace heedful::sm80
