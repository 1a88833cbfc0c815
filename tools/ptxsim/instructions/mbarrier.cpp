// Barriers in shared memory.
#include "ptxsim/machine/mbarrier.hpp"

#include "ptxsim/instructions/families.hpp"
#include "ptxsim/instructions/spaces.hpp"

namespace ptxsim {
namespace {

// Takes `[barrier]` and perhaps a number, which is 1 by default, and calls body(barrier, number) in each lane.
template <class Body>
Action on_barrier(Decoder& decoder, Body body) {
  decoder.ignore({"release", "relaxed", "cta", "cluster"});
  const Reach reach = take_shared_space(decoder);
  const Address address = decoder.address();
  const std::optional<Operand> number = decoder.has_operand() ? std::optional(decoder.operand()) : std::nullopt;
  return [=](Warp& warp) {
    const Lanes<uint64_t> addresses = warp.read(address);
    const Words numbers = number ? warp.read<uint32_t>(*number) : lanes_of([](int) { return 1U; });
    each_lane(warp.active(), [&](int lane) { body(Mbarrier(warp, addresses[lane], reach), numbers[lane]); });
  };
}

Action init(Decoder& decoder) {
  return on_barrier(decoder, [](const Mbarrier& barrier, uint32_t arrivals) { barrier.init(arrivals); });
}

Action expect_bytes(Decoder& decoder) {
  return on_barrier(decoder, [](const Mbarrier& barrier, uint32_t bytes) { barrier.expect_bytes(bytes); });
}

Action arrive(Decoder& decoder) {
  decoder.operand();  // the state, which no wait here takes
  return on_barrier(decoder, [expects = decoder.take("expect_tx")](const Mbarrier& barrier, uint32_t number) {
    if (expects) barrier.expect_bytes(number);
    barrier.arrive(expects ? 1 : number);
  });
}

// A failed poll returns false, since its kernel may have other things to do. A warp that only polls again sleeps.
Action poll(Decoder& decoder) {
  decoder.ignore({"acquire", "relaxed", "cta", "cluster"});
  const Reach reach = take_shared_space(decoder);
  const Operand result = decoder.operand();
  const Address address = decoder.address();
  const Operand parity = decoder.operand();
  if (decoder.has_operand()) decoder.operand();  // how long the hardware may sleep
  return [=](Warp& warp) {
    const Lanes<uint64_t> addresses = warp.read(address);
    const Words parities = warp.read<uint32_t>(parity);
    const int first = first_lane(warp.active());
    const Mbarrier barrier(warp, addresses[first], reach);
    LaneMask done = barrier.has_completed(parities[first]) ? warp.active() : 0;
    if (!is_uniform(addresses, warp.active()) || !is_uniform(parities, warp.active())) {
      done = lanes_where([&](int lane) {
        return has_lane(warp.active(), lane) && Mbarrier(warp, addresses[lane], reach).has_completed(parities[lane]);
      });
    }
    if (done == 0 && warp.is_spinning()) {
      warp.wait([barrier] { return barrier.describe(); });
    } else {
      warp.write(result, lanes_of([&](int lane) { return done & (1U << lane); }));
    }
  };
}

Action arrive_after_copies(Decoder& decoder) {
  const Reach reach = take_shared_space(decoder);
  return [=, address = decoder.address()](Warp& warp) {
    warp.copies.issue().on_completion = [&warp, reach, addresses = warp.read(address), lanes = warp.active()] {
      each_lane(lanes, [&](int lane) { Mbarrier(warp, addresses[lane], reach).arrive(1); });
    };
  };
}

// The words land late, with their bytes on a barrier of the same CTA.
Action send_word(Decoder& decoder) {
  decoder.ignore({"weak"});
  decoder.need({"shared::cluster", "mbarrier::complete_tx::bytes"});
  const Address address = decoder.address();
  const Operand value = decoder.operand();
  const Address barrier_address = decoder.address();
  constexpr uint32_t kBytes = sizeof(uint32_t);
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const uint32_t word = warp.read<uint32_t>(value)[lane];
      const SharedPlace place = SharedPlace::of(warp, warp.read(address)[lane], Reach::kCluster, kBytes);
      const Mbarrier barrier(warp, warp.read(barrier_address)[lane], Reach::kCluster);
      if (barrier.rank() != place.cta->rank) fail("bad operand: the word and its mbarrier are in different CTAs");
      warp.bulk_loads.issue().on_completion = [=, count = barrier.completion_of(kBytes)] {
        std::memcpy(place.touch(kBytes, Access::kWrite), &word, kBytes);
        count();
      };
    });
  };
}

}  // namespace

Forms mbarrier_forms() {
  return {
      {"mbarrier.init", init, "b64"},
      {"mbarrier.expect_tx", expect_bytes, "b64"},
      {"mbarrier.arrive", arrive, "b64"},
      {"mbarrier.test_wait.parity", poll, "b64"},
      {"mbarrier.try_wait.parity", poll, "b64"},
      {"cp.async.mbarrier.arrive.noinc", arrive_after_copies, "b64"},
      {"st.async", send_word, "b32"},
  };
}

}  // namespace ptxsim
