// What the host and the decode kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"

namespace heedful::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kMTileRows = 16;  // mma's M
// More in flight would only queue up, unfairly among the SMs, and delay every other read.
inline constexpr int kMaxStages = 2;
// Shared memory starts with a header, which has a factor for each row and then a note for each key of the stages.
inline constexpr int kHeaderBytes = 1024;
inline constexpr int kNotesOffset = 256;

enum class Kind : uint8_t {
  kPlain,  // It also needs 16-bit queries and output in whole chunks, and no RoPE.
  kGeneral,
  kMla,  // general too
};

struct Config {
  core::DType type;  // of QK's operands; FP16 with an FP8 cache, whatever the queries
  bool fp8_cache;    // E4M3 or E5M2
  int dim;           // the most channels of V, and but for MLA of K
  Kind kind;
  // The most warps that divide a tile's keys. Where the rows need the others, fewer and longer subtiles hide latency
  // better.
  int key_warps = kWarps;
  int m_tiles = 1;          // of each warp, which share each load from shared memory
  bool uses_wgmma = false;  // The four warps are one warpgroup, whose GEMMs read each tile from shared memory once.
  bool takes_stacks = false;

  HEEDFUL_RULE constexpr bool general() const { return kind != Kind::kPlain; }
  HEEDFUL_RULE constexpr bool is_mla() const { return kind == Kind::kMla; }
  HEEDFUL_RULE constexpr int key_dim() const { return is_mla() ? gpu::kMaxRopeChannels : dim; }
  HEEDFUL_RULE constexpr int element_bytes() const { return fp8_cache ? 1 : 2; }
  // Past 256 channels the accumulator outgrows a warp, so the warps divide the channels.
  HEEDFUL_RULE constexpr int channel_warps() const { return dim > 256 ? kWarps : 1; }
  HEEDFUL_RULE constexpr int warp_channels() const { return dim / channel_warps(); }
  HEEDFUL_RULE constexpr int warp_rows() const { return m_tiles * kMTileRows; }
  HEEDFUL_RULE constexpr int max_rows() const { return kWarps / channel_warps() * warp_rows(); }
  HEEDFUL_RULE constexpr bool holds_queries() const { return dim <= 128 && !uses_wgmma; }  // in registers
  HEEDFUL_RULE constexpr int query_tile_rows() const { return uses_wgmma ? max_rows() : warp_rows(); }
  // A tile is about 32 KB. A warp multiplies one subtile of its keys at a time.
  HEEDFUL_RULE constexpr int tile_keys() const { return is_mla() ? 32 : 16384 / (dim * element_bytes()); }
  HEEDFUL_RULE constexpr int subtile_keys() const {
    return channel_warps() > 1 ? tile_keys() : core::max(tile_keys() / key_warps, 16);
  }
  HEEDFUL_RULE constexpr int subtiles() const { return tile_keys() / subtile_keys(); }

  // A second main loop for shared tasks spares the other calls their code, but general kernels would spill.
  HEEDFUL_RULE constexpr bool has_loop_for_stacks(int target) const { return target >= 80 && !general(); }

  // The rows of a stack mostly need all warps, and longer subtiles then hide latency better.
  HEEDFUL_RULE constexpr Config for_stacks(int target) const {
    Config config = *this;
    config.takes_stacks = true;
    if (!has_loop_for_stacks(target) || fp8_cache) return config;
    config.uses_wgmma = target >= 90;
    config.key_warps = dim == 64 && !config.uses_wgmma ? 2 : 1;
    return config;
  }

  HEEDFUL_RULE constexpr int notes_end() const { return kNotesOffset + (kMaxStages * tile_keys()); }
  // Shared memory holds these three, in this order. The epilogue reuses the last two.
  HEEDFUL_RULE constexpr int fixed_bytes() const {
    return kHeaderBytes + (channel_warps() > 1 ? kWarps * warp_rows() * subtile_keys() * 4 : 0);
  }
  HEEDFUL_RULE constexpr int query_bytes(int rows) const {
    return core::round_up(rows, query_tile_rows()) * 2 * (is_mla() ? dim + key_dim() : dim);
  }
  HEEDFUL_RULE constexpr int stage_bytes() const { return tile_keys() * (dim + key_dim()) * element_bytes(); }
  constexpr int shared_bytes(int rows, int stages) const {
    return fixed_bytes() + query_bytes(rows) + (stages * stage_bytes());
  }
};

// Whether a family of this compute capability has the instance.
constexpr bool is_built(const Config& config, int target) {
  const bool repeats_bfloat16 = target >= 80 && config.type == core::DType::kFloat16 && !config.fp8_cache;
  // Turing's copies pass through registers, which leaves too few for these.
  const bool outgrows_turing =
      config.m_tiles > 1 || (config.dim == 256 && (config.general() || config.key_warps < kWarps));
  if ((target < 80 && outgrows_turing) || (HEEDFUL_KERNEL_SAMPLE && repeats_bfloat16)) return false;
  return config.type == core::DType::kFloat16 || !config.fp8_cache;
}

// The kernels that are built for a family's compute capability and a type. A call is offered those of the least dim
// that can run it. Hopper has kernels of its own for MLA.
template <int kTarget, core::DType kType>
constexpr auto configs() {
  using enum Kind;
  constexpr bool kHopper = kTarget >= 90;
  // clang-format off
  constexpr auto kAll = std::to_array<Config>({
      {kType, false,  64, kPlain}, {kType, false,  64, kPlain, kHopper ? 1 : 2, 1, kHopper},
      {kType, false,  64, kGeneral},
      {kType, false, 128, kPlain}, {kType, false, 128, kPlain, 2}, {kType, false, 128, kPlain, 1, 1, kHopper},
      {kType, false, 128, kGeneral},
      {kType, false, 256, kPlain}, {kType, false, 256, kPlain, 1, 1, kHopper}, {kType, false, 256, kGeneral},
      {kType, false, 512, kGeneral}, {kType, false, 512, kGeneral, 1, 2},
      {kType, false, 512, kMla},     {kType, false, 512, kMla, 1, 2},
      {kType, true,   64, kPlain}, {kType, true,   64, kGeneral},
      {kType, true,  128, kPlain}, {kType, true,  128, kGeneral},
      {kType, true,  256, kPlain}, {kType, true,  256, kGeneral},
      {kType, true,  512, kGeneral},
      {kType, true,  512, kMla},
  });
  // clang-format on
  constexpr auto is_wanted = [](const Config& config) {
    return is_built(config, kTarget) && (kTarget < 90 || !config.is_mla());
  };
  std::array<Config, std::ranges::count_if(kAll, is_wanted)> built{};
  std::ranges::copy_if(kAll, built.begin(), is_wanted);
  return built;
}

std::string name_of(const Config& config);

struct Parameters {
  int32_t stages;
  int32_t query_bytes;
  gpu::Call call;
};

// Its kernel's shared bytes are those of the most rows and stages.
using Instance = gpu::Instance<Config>;

}  // namespace heedful::decode
