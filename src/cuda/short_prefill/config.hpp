// What the host and the short prefill kernel agree on: its compile-time shape and its parameters.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "cuda/common/call.hpp"
#include "cuda/instances.hpp"

namespace heedful::short_prefill {

inline constexpr int kMTileRows = 64;  // one warpgroup's rows
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kSmWarpgroups = 4;  // in one CTA or several, which leaves a thread 128 registers

struct Config {
  core::DType type;
  bool uses_wgmma;
  int dim;  // the most channels of K and V
  int tile_keys;
  bool has_terms = false;  // It has code for the score terms, and for a causal mask or window.

  HEEDFUL_RULE constexpr int row_bytes() const { return 2 * core::round_up(dim, 64); }
  // Shared memory holds each tile of K and of V, and then one or two M tiles for each warpgroup.
  constexpr int64_t shared_bytes(int32_t tiles, int32_t warpgroups, int32_t rounds) const {
    return ((int64_t{tiles} * 2 * tile_keys) + (int64_t{warpgroups} * core::min(rounds, 2) * kMTileRows)) * row_bytes();
  }
};

// The kernels that are built for a family's compute capability and a type. A call is offered the one that pads it
// least.
template <int kTarget, core::DType kType>
constexpr auto configs() {
  constexpr bool kHopper = kTarget >= 90;
  constexpr auto kAll = std::to_array<Config>({{kType, kHopper, 48, 80},
                                               {kType, kHopper, 64, 64},
                                               {kType, kHopper, 64, 80},
                                               {kType, kHopper, 80, 64},
                                               {kType, kHopper, 80, 80},
                                               {kType, kHopper, 64, 64, true}});
  // mma.sync's operands leave no registers for the score terms.
  std::array<Config, kAll.size() - (kHopper ? 0 : 1)> built{};
  std::copy_n(kAll.begin(), built.size(), built.begin());
  return built;
}

std::string name_of(const Config& config);

struct Parameters {
  int32_t tiles;      // that shared memory has room for
  bool keeps_output;  // It fits L2, so the queries leave that first.
  gpu::Call call;
};

// Its kernel's threads and shared bytes are the most that a launch can have.
using Instance = gpu::Instance<Config>;

}  // namespace heedful::short_prefill
