// State spaces: what an address means.
#pragma once

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

using Reach = SharedPlace::Reach;

enum class Space : uint8_t { kGeneric, kGlobal, kParameter, kShared, kClusterShared, kLocal };

inline Space take_space(Decoder& decoder) {
  if (decoder.take("global")) return Space::kGlobal;
  if (decoder.take("param")) return Space::kParameter;
  if (decoder.take("shared") || decoder.take("shared::cta")) return Space::kShared;
  return decoder.take("shared::cluster") ? Space::kClusterShared : Space::kGeneric;
}

inline Reach take_shared_space(Decoder& decoder) {
  const Space space = take_space(decoder);
  if (space != Space::kShared && space != Space::kClusterShared) decoder.refuse();
  return space == Space::kShared ? Reach::kOwnCta : Reach::kCluster;
}

// Where a space starts among generic addresses. No host memory lies so high.
constexpr uint64_t window_of(Space space) {
  if (space == Space::kGlobal) return 0;
  return space == Space::kParameter ? 0xFF000001'00000000 : 0xFF000002'00000000;
}

// `bytes` is a power of two, and the address a multiple of it.
inline std::byte* locate(const Warp& warp, Space space, uint64_t address, uint32_t bytes, Access access) {
  const auto offset = static_cast<uint32_t>(address);
  if (space == Space::kGeneric) {
    space = address - offset == window_of(Space::kShared)      ? Space::kClusterShared
            : address - offset == window_of(Space::kParameter) ? Space::kParameter
                                                               : Space::kGlobal;
  }
  if (space == Space::kShared || space == Space::kClusterShared) {
    const Reach reach = space == Space::kShared ? Reach::kOwnCta : Reach::kCluster;
    return SharedPlace::of(warp, offset, reach, bytes).touch(bytes, access);
  }
  if ((address & (bytes - 1)) != 0) fail("misaligned: address ", Hex{address}, " needs ", bytes);
  Grid& grid = warp.cta.cluster.grid;
  if (space == Space::kGlobal) return grid.global.at(address, bytes);
  if (access == Access::kWrite || uint64_t{offset} + bytes > grid.launch.parameters.size())
    fail("out of bounds: ", bytes, " bytes at ", offset, " of the ", grid.launch.parameters.size(), " of parameters");
  return &grid.launch.parameters[offset];
}

}  // namespace ptxsim
