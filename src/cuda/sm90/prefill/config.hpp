// What the host and the prefill kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "core/work_item.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm90/row_map.hpp"
#include "plan/block_order.hpp"
#include "plan/prefill_plan.hpp"

namespace heedful::gpu {
class SharedCounter;
}

namespace heedful::sm90::prefill {

inline constexpr int kSlabRows = 64;  // one consumer warpgroup's share of an item: wgmma's M

struct Config {
  core::DType type;
  int dim;
  int dim_v;
  int consumers;
  int tile_keys;
  int stages;  // of K, and as many of V
  // Saves a third of QK's shared-memory reads, and frees Q's buffer for the next item at once.
  bool query_in_registers;
  // Has code for the score terms, sink tokens and every output type.
  bool general;
};

// The kernels that are built for a type. A call gets the first that can run it.
constexpr auto configs(core::DType type) {
  return std::to_array<Config>({
      {type, 64, 64, 3, 128, 3, false, false},
      {type, 64, 64, 2, 128, 3, false, true},
      {type, 128, 128, 2, 128, 3, true, false},
      {type, 128, 128, 2, 128, 3, false, false},
      {type, 128, 128, 2, 128, 3, false, true},
      {type, 192, 128, 2, 128, 2, false, false},
      {type, 256, 256, 2, 80, 2, false, false},
      {type, 256, 256, 2, 64, 2, false, true},
      {type, 512, 256, 2, 32, 2, false, true},
  });
}

std::string name_of(const Config& config);

struct Parameters {
  RowMap q_map;
  RowMap k_map;
  RowMap v_map;
  core::RowPacking packing;
  plan::PrefillCut cut;
  plan::BlockOrder order;
  int32_t cluster;      // 2: a pair of blocks takes each item, half the rows each, and shares the loads of K and V
  int32_t items;        // without a plan
  int32_t value_parts;  // items that share the channels of a wide V, and so each work out the same scores
  bool output_in_chunks;
  bool rotary_in_runs;
  const plan::PrefillPlan* plan;  // null when the host knows the lengths
  gpu::SharedCounter* counter;    // null when workers take items in turn
  core::Fault* errors;
  core::Problem problem;
};

struct Instance {
  Config config;
  std::string name;
  gpu::Kernel kernel;
};

// One source file each, so that they compile in parallel.
std::span<const Instance> bfloat16_instances();
std::span<const Instance> float16_instances();

}  // namespace heedful::sm90::prefill
