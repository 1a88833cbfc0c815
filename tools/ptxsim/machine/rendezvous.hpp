// A barrier that counts warps: one of a CTA's sixteen, or a cluster's.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace ptxsim {

class Warp;

class Rendezvous {
 public:
  static constexpr uint32_t kAllLiveWarps = 0;

  explicit Rendezvous(const uint32_t& live_warps) : live_warps_(live_warps) {}

  // A warp that `will_wait` must then call `wait` before it arrives again.
  void arrive(Warp& warp, uint32_t expected_warps, bool will_wait, bool vote = false);
  // Fails if another warp waits at a different instruction.
  void require_same_instruction(const Warp& warp);
  bool has_arrived(const Warp& warp) const { return guests_.contains(&warp); }
  // Whether any warp voted; or nothing, if the warp has to wait.
  std::optional<bool> wait(Warp& warp);
  // To be called when a warp exits, too.
  void open_if_complete();

 private:
  uint32_t needed() const { return expected_ == kAllLiveWarps ? live_warps_ : expected_; }

  const uint32_t& live_warps_;
  uint32_t expected_ = kAllLiveWarps;
  uint32_t arrived_ = 0;
  bool any_vote_ = false;
  const Warp* aligned_guest_ = nullptr;
  uint32_t aligned_instruction_ = 0;
  std::vector<Warp*> waiting_;
  std::map<const Warp*, std::optional<bool>> guests_;  // the result, once the barrier has opened for them
};

}  // namespace ptxsim
