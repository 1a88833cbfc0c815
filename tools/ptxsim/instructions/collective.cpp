// What the lanes of a warp do together: shuffles, votes and reductions.
#include <algorithm>
#include <functional>

#include "ptxsim/instructions/lanewise.hpp"

namespace ptxsim {
namespace {

// Takes the last operand, and calls body(warp, each lane's members that are here) once they all are.
template <class Body>
Action among_members(Decoder& decoder, const Body& body) {
  return [members = decoder.operand(), body](Warp& warp) {
    const Words masks = warp.read<uint32_t>(members);
    LaneMask everyone = masks[first_lane(warp.active())];
    if (!is_uniform(masks, warp.active())) each_lane(warp.active(), [&](int lane) { everyone |= masks[lane]; });
    if ((warp.active() & ~everyone) != 0) fail("divergence: lanes ", Hex{warp.active() & ~everyone}, " are no members");
    if (warp.converge(everyone)) body(warp, lanes_of([&](int lane) { return masks[lane] & warp.active(); }));
  };
}

Action synchronize_lanes(Decoder& decoder) {
  return among_members(decoder, [](Warp&, const Words&) {});
}

enum class Shuffle : uint8_t { kUp, kDown, kButterfly, kIndex };

template <Shuffle kMode>
Action shuffle(Decoder& decoder) {
  const std::vector<Operand> results = decoder.operands();  // the value, and perhaps whether its lane was in range
  const Operand value = decoder.operand();
  const Operand selector = decoder.operand();
  const Operand limits = decoder.operand();
  return among_members(decoder, [=](Warp& warp, const Words& members) {
    const Words values = warp.read<uint32_t>(value);
    const Lanes<int32_t> selectors = warp.read<int32_t>(selector);
    const Lanes<int32_t> packed_limits = warp.read<int32_t>(limits);
    Words shuffled;
    Words in_range;
    for (int lane = 0; lane < kLanes; ++lane) {
      constexpr int kLaneBits = kLanes - 1;
      const int by = selectors[lane] & kLaneBits;
      const int segment = (packed_limits[lane] >> 8) & kLaneBits;
      const int limit = (lane & segment) | (packed_limits[lane] & kLaneBits & ~segment);
      const int wanted = kMode == Shuffle::kUp          ? lane - by
                         : kMode == Shuffle::kDown      ? lane + by
                         : kMode == Shuffle::kButterfly ? lane ^ by
                                                        : (lane & segment) | (by & ~segment);
      in_range[lane] = (kMode == Shuffle::kUp ? wanted >= limit : wanted <= limit) ? 1 : 0;
      const int source = in_range[lane] != 0 ? wanted : lane;
      shuffled[lane] = has_lane(members[lane], source) ? values[source] : ~0U;
    }
    warp.write(results[0], shuffled);
    if (results.size() > 1) warp.write(results[1], in_range);
  });
}

template <auto kCount>  // of the ayes and the members
Action vote(Decoder& decoder) {
  const Operand result = decoder.operand();
  const Operand predicate = decoder.operand();
  return among_members(decoder, [=](Warp& warp, const Words& members) {
    const LaneMask ayes = warp.registers.read_predicate(predicate);
    warp.write(result, lanes_of([&](int lane) { return kCount(ayes & members[lane], members[lane]); }));
  });
}

template <class Value, auto kCombine>
Action reduce(Decoder& decoder) {
  const Operand result = decoder.operand();
  const Operand source = decoder.operand();
  return among_members(decoder, [=](Warp& warp, const Words& members) {
    const Lanes<Value> values = warp.read<Value>(source);
    Lanes<Value> totals{};
    each_lane(warp.active(), [&](int lane) {
      const int first = first_lane(members[lane] | (1U << lane));
      totals[lane] = first == lane ? values[lane] : totals[first];
      if (first != lane) return;
      each_lane(members[lane] & ~(1U << lane),
                [&](int other) { totals[lane] = kCombine(totals[lane], values[other]); });
    });
    warp.write(result, totals);
  });
}

Action elect(Decoder& decoder) {
  const std::vector<Operand> results = decoder.operands(2);
  return among_members(decoder, [=](Warp& warp, const Words& members) {
    warp.write(results[0], lanes_of([&](int lane) { return first_lane(members[lane]); }));
    warp.write(results[1], lanes_of([&](int lane) { return first_lane(members[lane]) == lane ? 1 : 0; }));
  });
}

constexpr auto kLarger = [](auto a, auto b) { return std::max(a, b); };

}  // namespace

Forms collective_forms() {
  return {
      {"bar.warp.sync", synchronize_lanes},
      {"shfl.sync.up.b32", shuffle<Shuffle::kUp>},
      {"shfl.sync.down.b32", shuffle<Shuffle::kDown>},
      {"shfl.sync.bfly.b32", shuffle<Shuffle::kButterfly>},
      {"shfl.sync.idx.b32", shuffle<Shuffle::kIndex>},
      {"vote.sync.ballot.b32", vote<[](LaneMask ayes, LaneMask) { return ayes; }>},
      {"vote.sync.any.pred", vote<[](LaneMask ayes, LaneMask) { return ayes; }>},
      {"vote.sync.all.pred", vote<[](LaneMask ayes, LaneMask members) { return ayes == members ? 1U : 0U; }>},
      {"redux.sync.add.s32", reduce<uint32_t, std::plus{}>},
      {"redux.sync.max.s32", reduce<int32_t, kLarger>},
      {"redux.sync.max.u32", reduce<uint32_t, kLarger>},
      {"elect.sync", elect},
  };
}

}  // namespace ptxsim
