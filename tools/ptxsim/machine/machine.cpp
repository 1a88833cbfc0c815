#include "ptxsim/machine/machine.hpp"

namespace ptxsim {

// Never destroyed: the library may call in while the process ends.
Machine& Machine::instance() {
  static auto* const machine = new Machine;
  return *machine;
}

void Machine::run() {
  try {
    run_to_end();
  } catch (const Fault&) {
    schedule.clear();
    grids_.clear();
    throw;
  }
}

void Machine::run_to_end() {
  constexpr uint64_t kMaxIdleTurns = 1'000'000;
  schedule.idle_turns = 0;
  start_what_may();
  while (Actor* const actor = schedule.next()) {
    Cluster& cluster = actor->cluster();
    Grid& grid = cluster.grid;
    const uint64_t signals = grid.ctas_that_launched_dependents;
    try {
      actor->act();
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  of ", grid.kernel->name);
    }
    if (++schedule.idle_turns > kMaxIdleTurns) fail("endless loop: nothing finishes any more", describe_warps());
    const bool has_finished = cluster.unfinished == 0;
    if (has_finished) grid.running.remove_if([&](const Cluster& each) { return &each == &cluster; });
    if (has_finished || grid.ctas_that_launched_dependents != signals) start_what_may();
  }
  if (!grids_.empty()) fail("deadlock: every warp waits", describe_warps());
}

void Machine::start_what_may() {
  const auto has_started = [](const Grid& grid) { return grid.started_clusters == grid.launch.clusters.size(); };
  while (!grids_.empty() && has_started(grids_.front()) && grids_.front().running.empty()) grids_.pop_front();
  if (!grids_.empty() && !grids_.front().is_oldest) {
    grids_.front().is_oldest = true;
    for (Cluster& cluster : grids_.front().running) {
      for (Cta& cta : cluster.ctas) cta.wake();
    }
  }
  for (Grid& grid : grids_) {
    if (!grid.is_oldest && !grid.launch.uses_pdl) return;
    while (!has_started(grid) && grid.running.size() < grid.launch.resident_clusters)
      grid.running.emplace_back(grid, grid.started_clusters++);
    if (grid.ctas_that_launched_dependents < grid.launch.clusters.size() * grid.launch.ctas.size()) return;
  }
}

// One cluster is enough to show why, and the oldest grid's cannot be waiting for another grid.
std::string Machine::describe_warps() const {
  const Grid& grid = grids_.front();
  std::string text =
      concat(", in ", grid.kernel->name, "; the first of ", grid.running.size(), " running clusters has");
  for (const Cta& cta : grid.running.front().ctas) {
    for (const Warp& warp : cta.warps) text += warp.describe_paths();
  }
  return text;
}

}  // namespace ptxsim
