// A launch, and the clusters and CTAs of it that are running.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <string>
#include <vector>

#include "ptxsim/machine/global_memory.hpp"
#include "ptxsim/machine/rendezvous.hpp"
#include "ptxsim/machine/tensor_memory.hpp"
#include "ptxsim/machine/warp.hpp"

namespace ptxsim {

struct Grid;

struct Extent {
  std::array<uint32_t, 3> axes{1, 1, 1};

  uint64_t size() const { return uint64_t{axes[0]} * axes[1] * axes[2]; }
  // A coordinate of the element with this number.
  uint32_t coordinate(uint64_t number, int axis) const {
    for (int inner = 0; inner < axis; ++inner) number /= axes[inner];
    return number % axes[axis];
  }
};

// As on hardware, a shared address has its CTA's rank in the cluster above this bit. CUTLASS relies on that.
inline constexpr uint32_t kRankShift = 24;
inline constexpr uint32_t kChunkBytes = 16;
inline constexpr int kPairCtas = 2;  // the CTAs of a pair share Blackwell's MMAs

struct Cta {
  Cta(Cluster& own_cluster, uint32_t own_rank);

  uint32_t coordinate(int axis) const;
  std::string name() const;
  void wake();
  void note_exit();
  void launch_dependents();

  Cluster& cluster;
  const uint32_t rank;
  ChipMemory shared;
  TensorMemory tensor;
  uint32_t live_warps = 0;
  std::vector<Rendezvous> barriers;
  Rendezvous pair_barrier{live_warps};  // in the first CTA of a pair
  uint32_t spare_registers = 0;         // for a thread of one warp
  bool has_launched_dependents = false;
  std::deque<Warp> warps;
};

struct Cluster {
  Cluster(Grid& own_grid, uint64_t own_number);

  // Fails unless there is such a CTA, and it is running.
  Cta& cta(uint32_t rank);

  Grid& grid;
  const uint64_t number;
  uint32_t live_warps = 0;
  uint64_t unfinished = 0;  // warps and asynchronous work
  Rendezvous barrier{live_warps};
  std::deque<Cta> ctas;
};

struct Launch {
  Extent clusters;
  Extent ctas;  // of a cluster
  Extent threads;
  uint32_t dynamic_shared_bytes = 0;
  uint64_t resident_clusters = 1;
  bool uses_pdl = false;  // programmatic dependent launch
  std::vector<std::byte> parameters;
};

struct Grid {
  // What ptxas gives a kernel that uses setmaxnreg: all that one CTA of its size can have.
  uint32_t registers_per_thread() const {
    constexpr uint64_t kFileRegisters = 65536;
    return std::min<uint64_t>(kFileRegisters / launch.threads.size(), UINT8_MAX) / 8 * 8;
  }

  std::shared_ptr<const Kernel> kernel;
  Launch launch;
  Schedule& schedule;
  GlobalMemory& global;
  uint32_t id;
  uint64_t started_clusters = 0;
  uint64_t ctas_that_launched_dependents = 0;
  bool is_oldest = false;  // all earlier grids have finished
  std::list<Cluster> running{};
};

// A place in the shared memory of some CTA of the cluster.
struct SharedPlace {
  // `.shared::cluster` reaches any CTA, and `.shared::cta` only its own.
  enum class Reach : uint8_t { kOwnCta, kCluster };

  static SharedPlace of(const Warp& warp, uint64_t address, Reach reach, uint32_t alignment) {
    const uint32_t rank = static_cast<uint32_t>(address) >> kRankShift;
    const uint32_t offset = address % (1U << kRankShift);
    if ((offset & (alignment - 1)) != 0) fail("misaligned: shared address ", Hex{offset}, " needs ", alignment);
    if (rank == warp.cta.rank) return {&warp.cta, offset};
    if (reach == Reach::kOwnCta) fail("out of bounds: shared address ", Hex{address}, " is not this CTA's");
    return {&warp.cluster().cta(rank), offset};
  }

  SharedPlace in_cta(uint32_t rank) const { return {&cta->cluster.cta(rank), offset}; }
  std::byte* touch(uint32_t bytes, Access access) const { return cta->shared.touch(offset, bytes, access); }

  Cta* cta;
  uint32_t offset;
};

}  // namespace ptxsim
