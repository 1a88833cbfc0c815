#include "ptxsim/machine/work.hpp"

#include <ranges>

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

Cluster& WorkQueue::cluster() const { return warp_.cluster(); }

std::string WorkQueue::describe(uint32_t instruction) const { return warp_.describe(instruction); }

void WorkQueue::ask_for_turn() {
  constexpr uint32_t kLatenessBits = 2;
  cluster().grid.schedule.add(*this, kLatenessBits);
}

Work& WorkQueue::issue() {
  ++cluster().unfinished;
  ask_for_turn();
  return pending_.emplace_back(Holder{this, warp_.instruction()});
}

void WorkQueue::commit() {
  while (!groups_.empty() && groups_.front().end <= awaited_) groups_.pop_front();
  groups_.push_back({warp_.active(), issued()});
}

bool WorkQueue::wait_for_groups(uint64_t latest) {
  Lanes<uint64_t> seen{};
  for (const Group& group : std::views::reverse(groups_)) {
    bool is_due = false;
    each_lane(group.lanes & warp_.active(), [&](int lane) { is_due = ++seen[lane] > latest || is_due; });
    if (is_due) return wait_until(group.end);
  }
  return true;
}

bool WorkQueue::wait_until(uint64_t count) {
  if (completed_ >= count) awaited_ = std::max(awaited_, count);
  if (completed_ < count) warp_.wait([] { return std::string("its asynchronous work"); });
  return completed_ >= count;
}

void WorkQueue::act() {
  Schedule& schedule = cluster().grid.schedule;
  if (order_ == Order::kAny) std::swap(pending_.front(), pending_[schedule.random_below(pending_.size())]);
  const Work work = std::move(pending_.front());
  pending_.pop_front();
  ++completed_;
  --cluster().unfinished;
  for (const Work::Hold& hold : work.holds_) {
    hold.memory->release(hold.offset, hold.bytes, hold.access);
    if (work.is_ordinary) hold.memory->touch(hold.offset, hold.bytes, hold.access);
  }
  try {
    if (work.on_completion) work.on_completion();
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  on completing ", describe(work.holder_.instruction));
  }
  warp_.wake();
  if (!pending_.empty()) ask_for_turn();
}

}  // namespace ptxsim
