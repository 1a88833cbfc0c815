// Branches, and waits for other warps and grids.
#include "ptxsim/instructions/lanewise.hpp"
#include "ptxsim/machine/cta.hpp"

namespace ptxsim {
namespace {

Action branch(Decoder& decoder) {
  decoder.ignore({"uni"});
  return [target = static_cast<uint32_t>(decoder.constant())](Warp& warp) { warp.jump(target); };
}

// A CTA outlives its stores of boxes: CUTLASS's GEMMs count on that.
Action leave(Decoder& /*decoder*/) {
  return [](Warp& warp) {
    if (warp.bulk_stores.wait_for_all()) warp.exit();
  };
}

Action trap(Decoder& /*decoder*/) {
  return [](Warp&) { fail("the kernel trapped"); };
}

enum class Arrival : uint8_t { kGoesOn, kWaits, kVotes };

template <Arrival kArrival>
Action named_barrier(Decoder& decoder) {
  const Operand result = kArrival == Arrival::kVotes ? decoder.operand() : Operand{};
  std::vector<Operand> operands;  // the barrier, its threads unless they are the whole CTA, and the vote
  while (decoder.has_operand()) operands.push_back(decoder.operand());
  const bool is_counted = operands.size() == (kArrival == Arrival::kVotes ? 3 : 2);
  return [=](Warp& warp) {
    if (!warp.converge_aligned()) return;
    const auto number = static_cast<uint32_t>(warp.read_uniform(operands[0]));
    const auto threads = static_cast<uint32_t>(is_counted ? warp.read_uniform(operands[1]) : 0);
    if (number >= warp.cta.barriers.size() || threads % kLanes != 0)
      fail("bad operand: barrier ", number, " of ", threads, " threads");
    Rendezvous& barrier = warp.cta.barriers[number];
    if (!barrier.has_arrived(warp)) {
      const bool vote = kArrival == Arrival::kVotes && (warp.registers.read_predicate(operands.back()) & warp.active());
      if (kArrival != Arrival::kGoesOn) barrier.require_same_instruction(warp);
      barrier.arrive(warp, threads / kLanes, kArrival != Arrival::kGoesOn, vote);
    }
    if (kArrival == Arrival::kGoesOn) return;
    const std::optional<bool> any = barrier.wait(warp);
    if (kArrival == Arrival::kVotes && any) warp.write(result, lanes_of([&](int) { return uint32_t{*any}; }));
  };
}

template <Arrival kArrival>
Action cluster_barrier(Decoder& decoder) {
  decoder.ignore({"relaxed", "release", "acquire", "aligned"});
  return [](Warp& warp) {
    if (!warp.converge_aligned()) return;
    if (kArrival == Arrival::kGoesOn) return warp.cluster().barrier.arrive(warp, Rendezvous::kAllLiveWarps, true);
    warp.cluster().barrier.wait(warp);
  };
}

Action launch_dependents(Decoder& /*decoder*/) {
  return [](Warp& warp) { warp.cta.launch_dependents(); };
}

Action wait_for_earlier_grids(Decoder& /*decoder*/) {
  return [](Warp& warp) {
    if (!warp.cluster().grid.is_oldest) warp.wait([] { return std::string("earlier kernels"); });
  };
}

// A warp can claim only what others have released.
template <bool kClaims>
Action set_registers(Decoder& decoder) {
  return [count = static_cast<uint32_t>(decoder.constant())](Warp& warp) {
    if (!warp.converge_aligned()) return;
    uint32_t& spare = warp.cta.spare_registers;
    if (kClaims ? count < warp.register_allowance : count > warp.register_allowance)
      fail("bad operand: the warp has ", warp.register_allowance, " registers a thread");
    if (spare + warp.register_allowance < count) return warp.wait([] { return std::string("spare registers"); });
    spare += std::exchange(warp.register_allowance, count) - count;
    if (!kClaims) warp.cta.wake();
  };
}

}  // namespace

Forms control_forms() {
  return {
      {"bra", branch},
      {"ret", leave},
      {"exit", leave},
      {"trap", trap},
      {"nanosleep.u32", do_nothing},
      {"pmevent", do_nothing},
      {"bar.sync", named_barrier<Arrival::kWaits>},
      {"bar.arrive", named_barrier<Arrival::kGoesOn>},
      {"bar.red.or.pred", named_barrier<Arrival::kVotes>},
      {"barrier.cluster.arrive", cluster_barrier<Arrival::kGoesOn>},
      {"barrier.cluster.wait", cluster_barrier<Arrival::kWaits>},
      {"griddepcontrol.launch_dependents", launch_dependents},
      {"griddepcontrol.wait", wait_for_earlier_grids},
      {"setmaxnreg.inc.sync.aligned.u32", set_registers<true>},
      {"setmaxnreg.dec.sync.aligned.u32", set_registers<false>},
  };
}

}  // namespace ptxsim
