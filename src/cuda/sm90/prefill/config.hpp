// What the host and the prefill kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/work_item.hpp"
#include "cuda/instances.hpp"
#include "cuda/layout.hpp"
#include "cuda/pipeline/ragged_tensor_map.hpp"
#include "cuda/runtime.hpp"
#include "plan/block_order.hpp"
#include "plan/prefill_plan.hpp"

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
  // Where the code for split-KV would slow unsplit items down, a kernel without it comes first in the list.
  bool has_split_kv;

  HEEDFUL_RULE constexpr core::DType score_type() const { return inputs >= Inputs::kE4M3 ? core::DType::kE4M3 : type; }
  HEEDFUL_RULE constexpr core::DType value_type() const {
    return inputs == Inputs::k16Bit ? type : core::DType::kFloat16;
  }
  HEEDFUL_RULE constexpr bool converts_keys() const { return inputs == Inputs::kFp8Cache; }
  HEEDFUL_RULE constexpr bool converts_values() const { return inputs == Inputs::kFp8Cache || inputs == Inputs::kE4M3; }
  HEEDFUL_RULE constexpr bool stages_output() const { return query_buffers >= 2; }
  // An item's output is stored after the loads of Q for this many later items have been issued.
  HEEDFUL_RULE constexpr int output_lag() const { return core::max(query_buffers - 1, 1); }
  HEEDFUL_RULE constexpr int item_stages() const { return 8 * output_lag(); }
  HEEDFUL_RULE constexpr int max_items_at_once() const { return item_stages() > 8 ? 4 : 1; }
  HEEDFUL_RULE constexpr int producer_warpgroups() const { return converts_values() ? 2 : 1; }
  // A consumer writes its accumulator to a partial, and each lane's copy of its rows' softmax states.
  HEEDFUL_RULE constexpr int32_t m_tile_partial_bytes() const { return kMTileRows * (dim_v + 8) * 4; }
};

// The kernels that are built for a type. A call gets the first that can run it, or a like one with fewer consumers.
// Each has the most keys whose scores fit in registers, then as many stages as fit in shared memory.
template <core::DType kType>
constexpr auto configs() {
  using enum Inputs;
  // clang-format off
  constexpr auto kAll = std::to_array<Config>({
      //                 dims   consumers keys  K  V  Q  general split-KV
      {kType, k16Bit,     64,  64, 3,     128,  4, 4, 3, false, false},
      {kType, k16Bit,     64,  64, 3,     128,  4, 4, 3, false, true},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 3, false, false},
      {kType, k16Bit,     64,  64, 2,     128,  4, 4, 2, true,  true},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, false, false},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, false, true},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, true,  false},
      {kType, k16Bit,    128, 128, 2,     128,  2, 3, 2, true,  true},
      {kType, k16Bit,    192, 128, 2,     128,  2, 2, 1, false, true},
      {kType, k16Bit,    192, 192, 2,      96,  2, 2, 1, false, true},
      {kType, k16Bit,    256, 256, 2,      80,  2, 2, 1, false, true},
      {kType, k16Bit,    256, 256, 2,      64,  2, 2, 1, true,  true},
      {kType, k16Bit,    512, 256, 2,      32,  2, 2, 1, true,  true},
      {kType, kFp8Cache,  64,  64, 2,     128,  2, 3, 2, false, true},
      {kType, kFp8Cache, 128, 128, 2,     128,  2, 2, 1, false, true},
      {kType, kFp8Cache, 128, 128, 2,      64,  2, 3, 2, true,  true},
      {kType, kFp8Cache, 256, 128, 2,      64,  2, 2, 1, true,  true},
      {kType, kE4M3Keys, 128, 128, 2,     128,  3, 3, 2, false, true},
      {kType, kE4M3,     128, 128, 2,     128,  3, 2, 2, false, true},
      {kType, kE4M3,     128, 128, 2,      64,  4, 4, 2, true,  true},
      {kType, kE4M3,     256, 128, 2,      64,  4, 4, 2, true,  true},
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

// The workspace for split-KV. It has room and a counter for every M tile of every partial.
struct PartialSpace {
  std::byte* m_tiles;
  gpu::SharedCounter* counters;
};

struct Parameters {
  RaggedTensorMap q_map;
  RaggedTensorMap k_map;  // this and `v_map` are unset with `gathers`
  RaggedTensorMap v_map;
  RaggedTensorMap out_map;  // set only with stages_output() and `output_in_chunks`
  core::GqaPacking packing;
  plan::PrefillTiling tiling;
  plan::BlockOrder order;
  int32_t cluster;   // 2: a cluster takes each item, half the rows to a CTA, and multicasts K and V
  int32_t key_grid;  // tiles start at multiples of this many slots
  int32_t items;     // this and `splits` are used only without a plan
  int32_t splits;
  int32_t items_at_once;  // how many items the scheduler works out together, a lane for each
  int32_t value_slices;   // how many items divide the channels of a wide V; each computes the same scores
  bool gathers;           // K and V are loaded row by row, since their pages are too small for TMA
  bool output_in_chunks;
  bool rotary_vectorized;
  const plan::PrefillPlan* plan;  // null when the host knows the lengths
  gpu::SharedCounter* counter;    // hands out item indices; null when clusters take items round-robin
  PartialSpace partial_space;
  core::Fault* errors;
  core::Problem problem;
};

using Instance = gpu::Instance<Config>;

// Each type has its own source file, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::prefill
