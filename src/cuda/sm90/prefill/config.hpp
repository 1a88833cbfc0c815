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

inline constexpr int kMTileRows = 64;  // one consumer warpgroup's share of an item: wgmma's M

enum class Inputs : uint8_t {
  k16Bit,
  kFp8Cache,  // of either format; a warpgroup widens K to Q's type, and V to FP16
  kE4M3,      // QK on the FP8 tensor cores; V is widened to FP16, so that small weights and long sums stay exact
  kE4M3Keys,  // the same, but a launch before this one has widened V (value_copy.hpp)
};

struct Config {
  core::DType type;  // of the output, and of a 16-bit Q
  Inputs inputs;
  int dim;
  int dim_v;  // of one item; from a dim of 256, several items can share out a wider V
  int consumers;
  int tile_keys;
  int key_stages;
  int value_stages;
  // With two, the next item's Q loads early, and the output leaves through its own Q's buffer and TMA.
  // With three, a Q need not wait for that to end, which an item of one or two tiles cannot hide.
  int query_buffers;
  // Has code for the score terms, sink tokens, chunks and every output type.
  bool general;
  // Has code for parts of keys. Where that would slow whole items down, a kernel without it comes first.
  bool has_split_kv;

  HEEDFUL_RULE constexpr core::DType score_type() const { return inputs >= Inputs::kE4M3 ? core::DType::kE4M3 : type; }
  HEEDFUL_RULE constexpr core::DType value_type() const {
    return inputs == Inputs::k16Bit ? type : core::DType::kFloat16;
  }
  HEEDFUL_RULE constexpr bool converts_keys() const { return inputs == Inputs::kFp8Cache; }
  HEEDFUL_RULE constexpr bool converts_values() const { return inputs == Inputs::kFp8Cache || inputs == Inputs::kE4M3; }
  HEEDFUL_RULE constexpr bool stages_output() const { return query_buffers >= 2; }
  // An item's rows leave after the Q of so many later ones has been asked for.
  HEEDFUL_RULE constexpr int output_lag() const { return core::max(query_buffers - 1, 1); }
  HEEDFUL_RULE constexpr int item_stages() const { return 8 * output_lag(); }
  HEEDFUL_RULE constexpr int max_items_at_once() const { return item_stages() > 8 ? 4 : 1; }
  HEEDFUL_RULE constexpr int producer_warpgroups() const { return converts_values() ? 2 : 1; }
  // What a consumer writes of a part: its sums, and each lane's copy of its rows' states.
  HEEDFUL_RULE constexpr int32_t m_tile_partial_bytes() const { return kMTileRows * (dim_v + 8) * 4; }
};

// The kernels that are built for a type. A call gets the first that can run it, or a twin with fewer consumers. Each
// has the most keys whose scores fit the registers, then as many buffers as fit shared memory.
template <core::DType kType>
constexpr auto configs() {
  using enum Inputs;
  // clang-format off
  constexpr auto kAll = std::to_array<Config>({
      //                 dims   consumers keys  K  V  Q  general cuts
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
  // FP8 queries give BF16.
  constexpr size_t kCount = std::ranges::count_if(
      kAll, [](const Config& config) { return kType == core::DType::kBFloat16 || config.score_type() == kType; });
  std::array<Config, kCount> built{};
  std::copy_n(kAll.begin(), kCount, built.begin());
  return built;
}

std::string name_of(const Config& config);

// In the workspace, one of each for every slab of every slot.
struct PartialSpace {
  std::byte* m_tiles;
  gpu::SharedCounter* counters;
};

struct Parameters {
  RaggedTensorMap q_map;
  RaggedTensorMap k_map;  // these two are unset with `gathers`
  RaggedTensorMap v_map;
  RaggedTensorMap out_map;  // set where the output is staged and in chunks
  core::GqaPacking packing;
  plan::PrefillTiling tiling;
  plan::BlockOrder order;
  int32_t cluster;  // 2: a pair of blocks takes each item, half the rows each, and shares the loads of K and V
  int32_t key_grid;
  int32_t items;  // these two without a plan
  int32_t splits;
  int32_t items_at_once;  // that the scheduler works out, a lane for each
  int32_t value_slices;   // items that share the channels of a wide V, and so each work out the same scores
  bool gathers;           // K and V are loaded row by row, since their pages are too small for TMA
  bool output_in_chunks;
  bool rotary_vectorized;
  const plan::PrefillPlan* plan;  // null when the host knows the lengths
  gpu::SharedCounter* counter;    // null when workers take items in turn
  PartialSpace partial_space;
  core::Fault* errors;
  core::Problem problem;
};

using Instance = gpu::Instance<Config>;

// One source file each, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::prefill
