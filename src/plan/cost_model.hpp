// The one cost model, in microseconds. The host prices kernels, tiles and GQA packings with it, and the planner prices
// splits by the real lengths.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.hpp"

namespace heedful::plan {

// A GPU, as far as a call may use it. Rates are per microsecond.
struct Machine {
  int32_t sms = 0;
  float dram_bytes = 0;  // as a kernel can sustain it
  float l2_capacity = 0;
  float sm_bytes = 0;        // that one SM can draw from L2
  float sm_flops = 0;        // one SM's peak, in 16 bits with FP32 sums
  float mma_sync_share = 1;  // of that peak, which mma.sync can reach
  bool has_pdl = false;

  float l2_bytes() const { return 1.6F * dram_bytes; }
  bool operator==(const Machine&) const = default;
};

// What one kernel costs on one call.
struct Costs {
  float lone_tile;            // a cluster's time for a key tile, with its SMs to itself
  float busy_tile;            // the same beside all the CTAs that fit those SMs
  float item;                 // a cluster's time to start and end an item
  float split_item;           // what storing a partial adds to that
  float dram_tile;            // the GPU's time to read a task's tile from DRAM
  float l2_tile;              // the same from L2, once for each group
  float dram_token;           // the GPU's time to read a token's queries and write its output
  float partial_token;        // the GPU's time to write and combine a token of partials
  float early_partial_token;  // the same where later items push them out of L2
};

// One way to divide a call's work. Its tasks have `groups` items each.
struct Load {
  float groups;
  float tasks;
  float tiles;
  float distinct_tiles;  // those that come from DRAM
  float tokens;
  float split_tasks;
  float partial_tokens;
  float span;  // the busiest cluster's time
};

// The least time for `items` of at least `tiles` each. Some cluster must take a whole number of them: 140 items on 132
// SMs take as long as 264.
HEEDFUL_RULE float span_of(const Costs& costs, float items, float tiles, float split_share, int32_t clusters) {
  return ceilf(items / static_cast<float>(clusters)) *
         ((tiles * costs.lone_tile) + costs.item + (split_share * costs.split_item));
}

// The sum of all clusters' times.
HEEDFUL_RULE float work_of(const Costs& costs, const Load& load) {
  return load.groups *
         ((load.tiles * costs.busy_tile) + (load.tasks * costs.item) + (load.split_tasks * costs.split_item));
}

// Drawing an item and working it out take a thread longer than a short item takes the rest of its CTA. So short items
// are dealt beforehand, unless the longest would upset the balance.
HEEDFUL_RULE bool pays_to_deal(const Costs& costs, const Load& load, float longest_tiles, int32_t clusters) {
  constexpr float kShortItems = 8;  // in units of an item's fixed cost
  constexpr float kLongItem = 12;   // Beyond this the balance gains more than a draw costs.
  const float work = work_of(costs, load);
  return work < core::min(kShortItems * costs.item, kLongItem) * load.groups * load.tasks &&
         2 * longest_tiles * costs.busy_tile * static_cast<float>(clusters) < work;
}

HEEDFUL_RULE float price(const Costs& costs, const Load& load, int32_t clusters) {
  constexpr float kCombineLatency = 1.5F;
  const float compute = core::max(work_of(costs, load) / static_cast<float>(clusters), load.span);
  const float memory =
      core::max((load.distinct_tiles * costs.dram_tile) + (load.tokens * costs.dram_token), load.tiles * costs.l2_tile);
  // The two overlap, but not perfectly: where they are equal, the call takes a fifth longer than either.
  const float overlapped = sqrtf(sqrtf((compute * compute * compute * compute) + (memory * memory * memory * memory)));
  const bool is_one_wave = load.tasks * load.groups <= static_cast<float>(clusters);
  const float partials = load.partial_tokens * (is_one_wave ? costs.partial_token : costs.early_partial_token);
  return overlapped + (load.partial_tokens > 0 ? kCombineLatency + partials : 0.0F);
}

}  // namespace heedful::plan
