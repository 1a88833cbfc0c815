// What lets the GPU planner run on the host: a card, its kernels, and a team of one thread.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "plan/planner.hpp"

namespace heedful::plan {

inline constexpr Machine kH100{.sms = 132,
                               .dram_bytes = 3.1e6F,
                               .l2_capacity = 50e6F,
                               .sm_bytes = 63e3F,
                               .sm_flops = 8.1e6F,
                               .mma_sync_share = 0.6F,
                               .has_pdl = true};

inline constexpr std::array kKernels{KernelShape{.dispatch = Dispatch::kChains,
                                                 .rows = 64,
                                                 .row_step = 16,
                                                 .stack_rows = 64,
                                                 .stack_efficiency = 0.55F,
                                                 .tile_keys = 64,
                                                 .dim = 128,
                                                 .dim_v = 128,
                                                 .ctas_per_sm = 2,
                                                 .tiles_in_flight = 1.7F,
                                                 .efficiency = 0.36F,
                                                 .item_time = 3,
                                                 .start_time = 0},
                                     KernelShape{.dispatch = Dispatch::kQueue,
                                                 .rows = 64,
                                                 .m_tiles = 2,
                                                 .tile_keys = 128,
                                                 .dim = 128,
                                                 .dim_v = 128,
                                                 .tiles_in_flight = 2,
                                                 .efficiency = 0.78F,
                                                 .item_time = 1,
                                                 .start_time = 5}};

struct OneThread {
  static void pass_halfway() {}

  template <class Work>
  void each(int64_t count, Work work) const {
    for (int32_t index = 0; index < count; ++index) work(index);
  }
  template <class ValueOf, class Store>
  int64_t scan(int64_t count, ValueOf value_of, Store store) const {
    int64_t total = 0;
    for (int32_t index = 0; index < count; ++index) {
      const int64_t value = value_of(index);
      store(index, total);
      total += value;
    }
    return total;
  }
  template <class Number>
  Number add(Number& total, Number term) const {
    return std::exchange(total, total + term);
  }
  static int32_t claim(int32_t& slot, int32_t value) { return slot == kNone ? std::exchange(slot, value) : slot; }
  static void raise(int32_t& maximum, int32_t value) { maximum = std::max(maximum, value); }
  static void lower(int32_t& minimum, int32_t value) { minimum = std::min(minimum, value); }
};

// Makes a plan in `bytes`, which start as garbage. With `shared_keys` it has room for prefixes.
inline PlanMemory run_planner(const core::Problem& problem, const Machine& machine, const Route& route,
                              std::vector<std::byte>& bytes, int64_t* shared_keys = nullptr) {
  const bool shares = shared_keys != nullptr;
  Allocator sizer(nullptr);
  take_plan(sizer, problem, machine.sms, shares);
  bytes.assign(sizer.bytes(), std::byte{0x7F});
  Allocator allocator(bytes.data());
  const PlanMemory memory = take_plan(allocator, problem, machine.sms, shares);
  OneThread team;
  PlanRequest request = PlanRequest::of(problem, machine, route, memory, shared_keys);
  request.visits = Visits::of(problem);
  Planner(team, problem, request, *std::make_unique<PlannerScratch>()).run(false);
  return memory;
}

}  // namespace heedful::plan
