// What the host and the mma.sync prefill kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"

namespace heedful::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kMTileRows = 16;  // mma's M

enum class Generation : uint8_t { kTuring, kAmpere };

struct Config {
  Generation generation;
  core::DType type;  // of QK's operands; FP8 queries become FP16
  bool fp8_cache;    // E4M3 or E5M2
  int dim;           // the most channels of K and V
  int m_tiles;       // per warp; they share each load from shared memory
  int tile_keys;
  // A general kernel has code for the score terms, sink tokens, chunks and every output type, and so fewer registers.
  bool general;
  int held = 0;  // channels of Q that stay in registers
  // A sparse kernel visits only the tiles that key ranges and a block mask show.
  bool sparse = false;
  int ctas = 2;  // the most on an SM, which bounds a thread's registers

  HEEDFUL_RULE constexpr bool holds_all_queries() const { return held == dim; }
  // Turing has no cp.async, so its next tile waits in registers, and K and V alternate in one buffer.
  HEEDFUL_RULE constexpr bool loads_through_registers() const { return generation == Generation::kTuring; }
  // Where the keys end in a tile's first half, the second is not multiplied. That is much of a short prompt's work.
  HEEDFUL_RULE constexpr bool halves_last_tile() const { return !general && !sparse && tile_keys % 32 == 0; }
  HEEDFUL_RULE constexpr int element_bytes() const { return fp8_cache ? 1 : 2; }
  HEEDFUL_RULE constexpr int padded_dim() const { return core::round_up(dim, 64); }  // in shared memory
  HEEDFUL_RULE constexpr int run_rows() const { return tile_keys / kWarps; }         // that a warp loads
  HEEDFUL_RULE constexpr int rows() const { return kWarps * m_tiles * kMTileRows; }
};

// The kernels that are built for a type. A call is offered the narrowest that can run it.
template <Generation kGeneration>
constexpr auto configs(core::DType type) {
  // clang-format off
  if constexpr (kGeneration == Generation::kAmpere) return std::to_array<Config>({
      //                  fp8    dim  M  keys general held sparse CTAs (M: m_tiles)
      {kGeneration, type, false,  48, 2,  96, false},
      {kGeneration, type, false,  64, 2,  96, false},
      {kGeneration, type, false,  64, 2,  64, false},
      {kGeneration, type, false,  64, 1,  64, false,  64, false, 4},
      {kGeneration, type, false,  64, 2,  64, true},
      {kGeneration, type, false,  80, 2,  64, false},
      {kGeneration, type, false,  96, 2,  64, false},
      {kGeneration, type, false, 128, 2,  64, false},
      {kGeneration, type, false, 128, 1,  64, false, 128, false, 3},
      {kGeneration, type, false, 128, 2,  32, true},
      {kGeneration, type, false, 256, 1,  64, false, 128},
      {kGeneration, type, false, 256, 1,  32, false, 192},
      {kGeneration, type, false, 256, 1,  32, true},
      {kGeneration, type, false,  64, 2,  64, false,   0, true},
      {kGeneration, type, false, 128, 2,  64, false,   0, true},
      {kGeneration, type, false, 128, 1,  64, false, 128, true},
      {kGeneration, type, false, 256, 1,  64, false, 128, true},
      {kGeneration, type, false, 128, 1,  64, true,    0, true},
      {kGeneration, type, false, 256, 1,  32, true,    0, true},
      {kGeneration, type, true,  128, 2,  32, true},
      {kGeneration, type, true,  256, 1,  32, true},
  });
  else return std::to_array<Config>({
      {kGeneration, type, false,  64, 2,  64, false},
      {kGeneration, type, false,  64, 2,  32, true},
      {kGeneration, type, false, 128, 1,  64, false, 128},
      {kGeneration, type, false, 128, 1,  32, true},
      {kGeneration, type, false, 256, 1,  16, false},
      {kGeneration, type, false, 256, 1,  16, true},
      {kGeneration, type, true,  128, 1,  64, true},
      {kGeneration, type, true,  256, 1,  32, true},
  });
  // clang-format on
}

std::string name_of(const Config& config);

struct Parameters {
  bool rows_evenly_spaced;  // whether the K and V rows of a run have one stride, and are whole chunks
  gpu::Call call;
};

using Instance = gpu::Instance<Config>;

// Each is defined in a source file of its own, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();
std::span<const Instance> turing_instances();

}  // namespace heedful::sm80
