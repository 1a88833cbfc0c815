// What the host and the prefill kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "cuda/sparse/call.hpp"

namespace heedful::sm90::prefill {

inline constexpr int kMTileRows = 64;  // one consumer warpgroup's rows: wgmma's M

enum class Inputs : uint8_t {
  k16Bit,
  kFp8Cache,  // E4M3 or E5M2; a warpgroup converts K to Q's type, and V to FP16
  kE4M3,      // QK on the FP8 tensor cores; V is converted to FP16, so that small P and long sums stay exact
  kE4M3Keys,  // as kE4M3, but an earlier launch has converted V (value_copy.hpp)
};

struct Config {
  core::DType type;  // the type of the output, and of a 16-bit Q
  Inputs inputs;
  int dim;
  int dim_v;  // V's channels in one item; from a dim of 256, several items can divide a wider V
  int consumers;
  int tile_keys;
  int key_stages;
  int value_stages;
  // With two Q buffers, the next item's Q loads early, and an item's output is staged in its Q buffer for a TMA store.
  // With three, a load of Q need not wait for that store, which an item of one or two tiles cannot hide.
  int query_buffers;
  // A general kernel has code for the score terms, sink tokens, chunks and every output type.
  bool general;
  // A sparse kernel visits only the tiles that key ranges and a block mask show.
  bool sparse = false;
  bool listed = false;  // An item is a pass over key lists (sparse/listed_keys.cuh).

  HEEDFUL_RULE constexpr core::DType score_type() const { return inputs >= Inputs::kE4M3 ? core::DType::kE4M3 : type; }
  HEEDFUL_RULE constexpr core::DType value_type() const {
    return inputs == Inputs::k16Bit ? type : core::DType::kFloat16;
  }
  HEEDFUL_RULE constexpr bool converts_keys() const { return inputs == Inputs::kFp8Cache; }
  HEEDFUL_RULE constexpr bool converts_values() const { return inputs == Inputs::kFp8Cache || inputs == Inputs::kE4M3; }
  HEEDFUL_RULE constexpr bool stages_output() const { return query_buffers >= 2; }
  // An item's output is stored after the loads of Q for this many later items have been issued.
  HEEDFUL_RULE constexpr int output_lag() const { return core::max(query_buffers - 1, 1); }
  // A consumer with no query skips its work. With two, the other could not use the time. A sparse kernel has no
  // register to remember it.
  HEEDFUL_RULE constexpr bool may_idle() const { return consumers == 3 && !sparse; }
  // TMA takes twice as long over a row that ends inside its box. So a small dim's last panel gets narrower boxes, and
  // the rest of its channels are zeroed in shared memory.
  HEEDFUL_RULE constexpr bool trims_boxes() const { return inputs == Inputs::k16Bit && dim < 128; }
  HEEDFUL_RULE constexpr int item_stages() const { return 8 * output_lag(); }
  HEEDFUL_RULE constexpr int producer_warpgroups() const { return converts_values() || listed ? 2 : 1; }
};

// The kernels that are built for a type. A call is offered the narrowest that can run it. A tile has the most keys
// whose scores fit in registers, but for the short ones, which pad short sequences less.
template <core::DType kType>
constexpr auto configs() {
  using enum Inputs;
  // clang-format off
  constexpr auto kAll = std::to_array<Config>({
      //                 dims   consumers keys  K  V  Q  general sparse listed
      {kType, k16Bit,     48,  48, 3,     128,  4, 4, 3, false},
      {kType, k16Bit,     64,  64, 3,     128,  4, 4, 3, false},
      {kType, k16Bit,     64,  64, 3,      80,  4, 4, 3, false},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 3, false},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 2, true},
      {kType, k16Bit,     80,  80, 3,      96,  2, 3, 2, false},
      {kType, k16Bit,     96,  96, 2,     128,  2, 3, 2, false},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, false},
      {kType, k16Bit,    128, 128, 2,      64,  3, 4, 3, false},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, true},
      {kType, k16Bit,    192, 128, 2,     128,  2, 2, 1, false},
      {kType, k16Bit,    192, 192, 2,      96,  2, 2, 1, false},
      {kType, k16Bit,    256, 256, 2,      80,  2, 2, 1, false},
      {kType, k16Bit,    256, 256, 2,      48,  2, 2, 2, false},
      {kType, k16Bit,    256, 256, 2,      64,  2, 2, 1, true},
      {kType, k16Bit,    512, 256, 2,      32,  2, 2, 1, true},
      {kType, k16Bit,     64,  64, 3,     128,  4, 4, 3, false, true},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 3, false, true},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 2, true,  true},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, false, true},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, true,  true},
      {kType, k16Bit,    256, 256, 2,      64,  2, 2, 1, false, true},
      {kType, k16Bit,    256, 256, 2,      64,  2, 2, 1, true,  true},
      {kType, k16Bit,    128, 128, 2,      64,  4, 4, 2, false, false, true},
      {kType, k16Bit,    256, 256, 2,      64,  2, 2, 1, false, false, true},
      {kType, kFp8Cache,  64,  64, 2,     128,  2, 3, 2, false},
      {kType, kFp8Cache, 128, 128, 2,     128,  2, 2, 1, false},
      {kType, kFp8Cache, 128, 128, 2,      64,  2, 3, 2, true},
      {kType, kFp8Cache, 256, 128, 2,      64,  2, 2, 1, true},
      {kType, kE4M3Keys, 128, 128, 2,     128,  3, 3, 2, false},
      {kType, kE4M3,     128, 128, 2,     128,  3, 2, 2, false},
      {kType, kE4M3,     128, 128, 2,      64,  4, 4, 2, true},
      {kType, kE4M3,     256, 128, 2,      64,  4, 4, 2, true},
  });
  // clang-format on
  // FP8 queries give a BF16 output, so only that type has their kernels.
  constexpr size_t kCount = std::ranges::count_if(
      kAll, [](const Config& config) { return kType == core::DType::kBFloat16 || config.score_type() == kType; });
  std::array<Config, kCount> built{};
  std::copy_n(kAll.begin(), kCount, built.begin());
  return built;
}

std::string name_of(const Config& config);

struct Parameters {
  RaggedTensorMap q_map;
  RaggedTensorMap k_map;  // this and `v_map` are unset with `gathers`
  RaggedTensorMap v_map;
  RaggedTensorMap out_map;  // set only with stages_output() and `output_in_chunks`
  LastPanel q_last;         // this and the next two are set only with trims_boxes()
  LastPanel k_last;
  LastPanel v_last;
  int32_t cluster;        // 2: a cluster takes each item, half the rows to a CTA, and multicasts K and V
  int32_t key_grid;       // tiles start at multiples of this many slots
  bool gathers;           // K and V are loaded row by row, since their pages are too small for TMA
  bool output_in_chunks;  // of Config::type, where TMA can reach them
  bool rotary_vectorized;
  gpu::Call call;
};

struct ListedParameters : Parameters, sparse::Call {};

template <bool kSparse, bool kListed>
using ParametersOf = std::conditional_t<kListed, ListedParameters, sparse::ParametersOf<Parameters, kSparse>>;

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::prefill
