#include "ptxsim/machine/block.hpp"

#include <utility>

namespace ptxsim {
namespace {

constexpr size_t kNamedBarriers = 16;

}  // namespace

Block::Block(Cluster& own_cluster, uint32_t own_rank)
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

uint32_t Block::coordinate(int axis) const {
  const Launch& launch = cluster.grid.launch;
  return (launch.clusters.coordinate(cluster.number, axis) * launch.blocks.axes[axis]) +
         launch.blocks.coordinate(rank, axis);
}

std::string Block::name() const {
  return concat("block (", coordinate(0), ", ", coordinate(1), ", ", coordinate(2), ")");
}

void Block::wake() {
  for (Warp& warp : warps) warp.wake();
}

void Block::note_exit() {
  --live_warps;
  --cluster.live_warps;
  --cluster.unfinished;
  for (Rendezvous& barrier : barriers) barrier.open_if_complete();
  cluster.barrier.open_if_complete();
  if (live_warps != 0) return;
  shared.require_no_holds("exited too early");
  if (tensor.allocated_columns() != 0)
    fail("exited too early: ", tensor.allocated_columns(), " columns of tensor memory are still allocated");
  let_next_grid_start();
}

void Block::let_next_grid_start() {
  if (!std::exchange(lets_next_grid_start, true)) ++cluster.grid.blocks_that_let_next_start;
}

Cluster::Cluster(Grid& own_grid, uint64_t own_number) : grid(own_grid), number(own_number) {
  for (uint32_t rank = 0; rank < grid.launch.blocks.size(); ++rank) blocks.emplace_back(*this, rank);
}

Block& Cluster::block(uint32_t rank) {
  if (rank >= blocks.size()) fail("out of bounds: a cluster of ", blocks.size(), " has no block of rank ", rank);
  if (blocks[rank].live_warps == 0) fail("exited too early: ", blocks[rank].name(), " is gone, but is still used");
  return blocks[rank];
}

}  // namespace ptxsim
