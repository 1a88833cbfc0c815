#include "ptxsim/machine/rendezvous.hpp"

#include "ptxsim/machine/warp.hpp"

namespace ptxsim {

void Rendezvous::arrive(Warp& warp, uint32_t expected_warps, bool will_wait, bool vote) {
  if (has_arrived(warp)) fail("wrong arrival count: the warp arrives again before it has waited");
  if (arrived_ != 0 && expected_warps != expected_)
    fail("wrong arrival count: the barrier is gathering ", needed() * kLanes,
         " threads, and this names another number");
  expected_ = expected_warps;
  ++arrived_;
  any_vote_ = any_vote_ || vote;
  if (will_wait) {
    guests_[&warp] = std::nullopt;
    waiting_.push_back(&warp);
  }
  open_if_complete();
}

void Rendezvous::require_same_instruction(const Warp& warp) {
  if (aligned_guest_ != nullptr && aligned_instruction_ != warp.instruction())
    fail("divergence: another warp waits for this aligned barrier in ", aligned_guest_->describe(aligned_instruction_));
  aligned_guest_ = &warp;
  aligned_instruction_ = warp.instruction();
}

std::optional<bool> Rendezvous::wait(Warp& warp) {
  if (!has_arrived(warp)) fail("wrong arrival count: the warp waits without having arrived");
  const std::optional<bool> result = guests_[&warp];
  if (result) {
    guests_.erase(&warp);
  } else {
    warp.wait([this] { return concat("a barrier at which ", arrived_, " of ", needed(), " warps have arrived"); });
  }
  return result;
}

void Rendezvous::open_if_complete() {
  if (arrived_ < needed()) return;
  for (Warp* warp : waiting_) {
    guests_[warp] = any_vote_;
    warp->wake();
  }
  waiting_.clear();
  aligned_guest_ = nullptr;
  arrived_ = 0;
  any_vote_ = false;
}

}  // namespace ptxsim
