#include "ptxsim/machine/cta.hpp"

#include <utility>

namespace ptxsim {
namespace {

constexpr size_t kNamedBarriers = 16;

}  // namespace

Cta::Cta(Cluster& own_cluster, uint32_t own_rank)
    : cluster(own_cluster),
      rank(own_rank),
      shared("shared memory", kReservedSharedBytes,
             cluster.grid.kernel->dynamic_shared_start + cluster.grid.launch.dynamic_shared_bytes, kChunkBytes),
      barriers(kNamedBarriers, Rendezvous(live_warps)) {
  for (auto left = static_cast<int>(cluster.grid.launch.threads.size()); left > 0; left -= kLanes)
    warps.emplace_back(*this, live_warps++, kAllLanes >> std::max(kLanes - left, 0));
  cluster.live_warps += live_warps;
  cluster.unfinished += live_warps;
}

uint32_t Cta::coordinate(int axis) const {
  const Launch& launch = cluster.grid.launch;
  return (launch.clusters.coordinate(cluster.number, axis) * launch.ctas.axes[axis]) +
         launch.ctas.coordinate(rank, axis);
}

std::string Cta::name() const { return concat("CTA (", coordinate(0), ", ", coordinate(1), ", ", coordinate(2), ")"); }

void Cta::wake() {
  for (Warp& warp : warps) warp.wake();
}

void Cta::note_exit() {
  --live_warps;
  --cluster.live_warps;
  --cluster.unfinished;
  for (Rendezvous& barrier : barriers) barrier.open_if_complete();
  cluster.barrier.open_if_complete();
  if (live_warps != 0) return;
  shared.require_no_holds("exited too early");
  if (tensor.allocated_columns() != 0)
    fail("exited too early: ", tensor.allocated_columns(), " columns of tensor memory are still allocated");
  launch_dependents();
}

void Cta::launch_dependents() {
  if (!std::exchange(has_launched_dependents, true)) ++cluster.grid.ctas_that_launched_dependents;
}

Cluster::Cluster(Grid& own_grid, uint64_t own_number) : grid(own_grid), number(own_number) {
  for (uint32_t rank = 0; rank < grid.launch.ctas.size(); ++rank) ctas.emplace_back(*this, rank);
}

Cta& Cluster::cta(uint32_t rank) {
  if (rank >= ctas.size()) fail("out of bounds: a cluster of ", ctas.size(), " has no CTA of rank ", rank);
  if (ctas[rank].live_warps == 0) fail("exited too early: ", ctas[rank].name(), " is gone, but is still used");
  return ctas[rank];
}

}  // namespace ptxsim
