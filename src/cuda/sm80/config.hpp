// What the host and the mma.sync kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <span>
#include <string>

#include "cuda/common/decode_call.hpp"
#include "cuda/common/merge_parts.hpp"
#include "cuda/instances.hpp"

namespace heedful::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr size_t kMostSharedBytes = size_t{99} * 1024;  // of a block, on the smaller cards
inline constexpr int kSlabRows = 16;                           // mma's M

enum class Role : uint8_t {
  kPrefill,  // the warps divide the rows
  kDecode,   // they divide a tile's keys, and the channels past 128
  kLatent,   // as decode, for MLA
};

struct Config {
  core::DType type;  // of the QK product; FP8 queries become FP16
  bool fp8_cache;    // of either format
  Role role;
  int dim;    // the most channels of V, and but for MLA of K
  int slabs;  // of each warp, which share each load from shared memory
  int warp_keys;
  // Else it lacks the code for score terms, sink tokens, chunks and unusual outputs, which leaves it more registers.
  bool general = true;

  HEEDFUL_RULE constexpr int key_dim() const { return role == Role::kLatent ? gpu::kMostRopeChannels : dim; }
  HEEDFUL_RULE constexpr int element_bytes() const { return fp8_cache ? 1 : 2; }
  HEEDFUL_RULE constexpr int row_warps() const { return role == Role::kPrefill ? kWarps : 1; }
  HEEDFUL_RULE constexpr int channel_warps() const { return role == Role::kPrefill ? 1 : core::max(dim / 128, 1); }
  HEEDFUL_RULE constexpr int key_warps() const { return kWarps / row_warps() / channel_warps(); }
  HEEDFUL_RULE constexpr int warp_channels() const { return dim / channel_warps(); }
  HEEDFUL_RULE constexpr int rows() const { return row_warps() * slabs * kSlabRows; }
  HEEDFUL_RULE constexpr int tile_keys() const { return key_warps() * warp_keys; }
  // On a multiprocessor, as far as registers go.
  HEEDFUL_RULE constexpr int most_blocks() const { return role == Role::kPrefill ? 2 : 3; }
};

// The kernels that are built for a type. A call gets the first that can run it. While one block starts or ends an item,
// another must keep the multiprocessor busy, so one that is not general is only for cards that hold two of it.
constexpr auto configs(core::DType type) {
  using enum Role;
  // clang-format off
  return std::to_array<Config>({
      //     fp8              dim  slabs keys general
      {type, false, kPrefill,  64, 2, 128, false},
      {type, false, kPrefill, 128, 2, 64, false},
      {type, false, kPrefill, 256, 1, 64, false},
      {type, false, kPrefill,  64, 2, 64},
      {type, false, kPrefill, 128, 2, 32},
      {type, false, kPrefill, 256, 1, 32},
      {type, true,  kPrefill, 128, 2, 32},
      {type, true,  kPrefill, 256, 1, 32},
      {type, false, kDecode,   64, 1, 32},
      {type, false, kDecode,  128, 1, 16},
      {type, false, kDecode,  256, 1, 16},
      {type, false, kDecode,  512, 1, 16},
      {type, true,  kDecode,  128, 1, 32},
      {type, true,  kDecode,  512, 1, 32},
      {type, false, kLatent,  512, 1, 32},
      {type, true,  kLatent,  512, 1, 32},
  });
  // clang-format on
}

std::string name_of(const Config& config);

struct Parameters {
  bool output_in_chunks;
  bool rows_in_line;     // an inner tile's rows are evenly spaced and of whole chunks
  gpu::PartList* parts;  // null when nothing is ever split
  gpu::DecodeCall call;
};

using Instance = gpu::Instance<Config>;

// One source file each, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm80
