// The host's half of planning: which kernels run a call, and with what tiling.
//
// A GPU family offers the kernels that can run the call, and the cheapest wins. The host often does not know the key
// lengths, so it prices typical ones. All that depends on the real lengths is left to planner.hpp.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "plan/cost_model.hpp"
#include "plan/task_list.hpp"

namespace heedful::plan {

inline int32_t largest_divisor(int32_t number, int32_t limit) {
  int32_t divisor = core::min(number, limit);
  while (number % divisor != 0) --divisor;
  return divisor;
}

// How a kernel's clusters come by their items.
enum class Dispatch : uint8_t {
  kChains,  // Each follows a chain of tasks, by stream-K if need be. That suits kernels that memory bounds.
  kQueue,   // Each takes the longest item that is left. Items that share their keys then run together, out of L2.
};

// What routing must know of a kernel.
struct KernelShape {
  Dispatch dispatch;
  int32_t rows;            // in one GqaPacking
  int32_t m_tiles = 1;     // the packings in an item, across its cluster
  int32_t row_step = 0;    // if not 0, an item with fewer rows saves their time, in steps of so many
  float idle_saving = 0;   // the share of an item's time that each of a CTA's M tiles saves if it has no query
  int32_t heads = 0;       // if not 0, the only GQA packing that it can take
  int32_t stack_rows = 0;  // the most of an item over a shared prefix, or 0 if it takes none
  float stack_efficiency = 0;
  int32_t tile_keys;
  int32_t dim;  // this and `dim_v` are the channels that it multiplies, padding included
  int32_t dim_v;
  int32_t cluster = 1;
  bool pairs_groups = false;  // neighbouring groups multicast their loads, if there is an even number
  int32_t ctas_per_sm = 1;
  bool can_split = true;  // It can leave partials.
  float issue_time = 0;   // the least for a tile, where warps must gather or convert it
  float tiles_in_flight;
  float efficiency;                   // its share of the SM's peak
  float item_time;                    // in microseconds, to start and end an item
  float draw_time = core::kInfinity;  // A longer item hides the drawing of the next.
  float start_time;                   // the same for a launch, most of which is fetching its code

  bool operator==(const KernelShape&) const = default;
};

inline constexpr int32_t kMaxStackQueries = 32;

// One kernel's share of a call.
struct ListRoute {
  int32_t kernel = kNone;  // among those offered
  Dispatch dispatch;
  int32_t min_len_q;  // it takes the sequences with `min_len_q` to `max_len_q` queries
  int32_t max_len_q;
  Tiling tiling;
  Costs costs;
  int32_t cluster;
  int32_t ctas_per_sm;
  int32_t group_clusters;  // that follow one chain, and take its groups in turn
  int32_t chains;
  int32_t clusters;       // that are launched
  int32_t splits;         // of every block of a uniform batch; otherwise 1 if the planner may not split
  int32_t stack_queries;  // the most of an item over a shared prefix (prefixes.hpp), or 0 if the plan seeks none
  float stack_tile;       // that item's Costs::busy_tile
  bool hides_draws;       // as its items were priced
  bool ends_light;        // In a uniform batch, a sequence's last block takes less time than the others.
  float time;             // as it was priced

  HEEDFUL_RULE explicit operator bool() const { return kernel != kNone; }
};

// Steps are the sequences of the kernel that follows chains, and prompts those of the kernel with a queue.
inline constexpr int kSteps = 0;
inline constexpr int kPrompts = 1;
using Route = std::array<ListRoute, 2>;

// `kernels` has at least one that follows chains.
Route choose_route(const core::Problem& problem, const Machine& machine, std::span<const KernelShape> kernels);

// Whether a call with ranges or a block mask should run the planner, though its lengths or its caller's plan need none.
bool pays_to_count_visits(const core::Problem& problem, const Route& route);

// Calls whose routes agree on this can share a plan.
int64_t plan_shape(const Route& route);

// Whether a call whose lengths are on the device can do without a table.
bool warps_can_plan(const core::Problem& problem, const Route& route, int32_t sms);

// `table` is null for such a call, and for a uniform batch.
TaskList task_list(const core::Problem& problem, const ListRoute& list, const Task* table);
Queue uniform_queue(const core::Problem& problem, const ListRoute& list);

}  // namespace heedful::plan
