// A barrier in shared memory, whose phase ends when it has all its arrivals and all its bytes.
#pragma once

#include <cstring>
#include <functional>
#include <string>

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

class Mbarrier {
 public:
  Mbarrier(const Warp& warp, uint64_t address, SharedPlace::Reach reach)
      : place_(SharedPlace::of(warp, address, reach, sizeof(State))) {}

  uint32_t rank() const { return place_.cta->rank; }
  Mbarrier in_cta(uint32_t rank) const { return Mbarrier(place_.in_cta(rank)); }

  void init(uint32_t arrivals) const {
    if (arrivals == 0 || arrivals > UINT16_MAX) fail("wrong arrival count: an mbarrier of ", arrivals);
    const auto count = static_cast<uint16_t>(arrivals);
    store({.arrivals = count, .pending = count, .bytes = 0, .parity = 0, .tag = kTag});
  }

  bool has_completed(uint32_t parity) const { return load().parity != parity % 2; }

  void expect_bytes(int64_t bytes) const {
    constexpr int64_t kMaxBytes = (1 << 20) - 1;
    State state = load();
    if (std::abs(state.bytes + bytes) > kMaxBytes) fail("wrong byte count: ", bytes, " more overflow ", describe());
    state.bytes = static_cast<int32_t>(state.bytes + bytes);
    advance(state);
  }

  void arrive(uint32_t count) const {
    State state = load();
    if (count > state.pending) fail("wrong arrival count: ", count, " more on ", describe());
    state.pending -= count;
    advance(state);
  }

  // What to call when bytes that are sent now have landed. They belong to the phase that is under way.
  std::function<void()> completion_of(uint32_t bytes) const {
    return [barrier = *this, bytes, parity = load().parity] {
      if (barrier.has_completed(parity))
        fail("wrong byte count: ", bytes, " bytes land after the end of their phase, on ", barrier.describe());
      barrier.expect_bytes(-int64_t{bytes});
    };
  }

  std::string describe() const {
    const State state = load();
    std::string text = concat(name(), ", whose phase of parity ", state.parity, " lacks ", state.pending, " of ",
                              state.arrivals, " arrivals");
    if (state.bytes > 0) text += concat(" and ", state.bytes, " bytes");
    if (state.bytes < 0) text += concat(" and has ", -state.bytes, " bytes that were not expected");
    return text;
  }

 private:
  struct State {
    uint16_t arrivals;
    uint16_t pending;
    int32_t bytes : 24;
    uint32_t parity : 1;
    uint32_t tag : 7;
  };
  static_assert(sizeof(State) == sizeof(uint64_t));
  static constexpr uint32_t kTag = 0x55;

  explicit Mbarrier(SharedPlace place) : place_(place) {}

  std::string name() const { return concat("the mbarrier at ", Hex{place_.offset}, " of ", place_.cta->name()); }

  State load() const {
    State state;
    std::memcpy(&state, place_.in_cta(rank()).touch(sizeof(state), Access::kRead), sizeof(state));
    if (state.tag != kTag) fail("not initialised: ", name());
    return state;
  }

  void store(State state) const { std::memcpy(place_.touch(sizeof(state), Access::kWrite), &state, sizeof(state)); }

  void advance(State state) const {
    if (state.pending == 0 && state.bytes == 0) {
      state.pending = state.arrivals;
      state.parity ^= 1U;
      place_.cta->wake();
    }
    store(state);
  }

  SharedPlace place_;
};

}  // namespace ptxsim
