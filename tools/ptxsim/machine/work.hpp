// Asynchronous work. It holds the memory that it uses from its issue until it completes, at some late turn. Any other
// use in between is a fault, so its data may as well move at once.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "ptxsim/lanes.hpp"
#include "ptxsim/machine/chip_memory.hpp"
#include "ptxsim/machine/schedule.hpp"

namespace ptxsim {

class Warp;

class Work {
 public:
  explicit Work(Holder holder) : holder_(holder) {}

  std::byte* hold(ChipMemory& memory, uint32_t offset, uint32_t bytes, Access access,
                  const WorkQueue* follows = nullptr) {
    holds_.push_back({&memory, offset, bytes, access});
    return memory.hold(offset, bytes, access, holder_, follows);
  }

  // For TMA and the tensor cores.
  const std::byte* read_by_proxy(ChipMemory& memory, uint32_t offset, uint32_t bytes) {
    const std::byte* const data = hold(memory, offset, bytes, Access::kRead);
    memory.require_fence(offset, bytes);
    return data;
  }

  std::function<void()> on_completion;
  bool is_ordinary = false;  // its writes need a proxy fence, like a thread's own

 private:
  friend class WorkQueue;

  struct Hold {
    ChipMemory* memory;
    uint32_t offset;
    uint32_t bytes;
    Access access;
  };

  Holder holder_;
  std::vector<Hold> holds_;
};

// One kind of work of one warp.
class WorkQueue final : public Actor {
 public:
  // Where every wait covers all earlier work too, no kernel could tell another order from that of issue.
  enum class Order : uint8_t { kOfIssue, kAny };

  explicit WorkQueue(Warp& warp, Order order = Order::kOfIssue) : warp_(warp), order_(order) {}

  // For the warp's current instruction.
  Work& issue();

  // Closes a group, for each of the active lanes.
  void commit();
  // These make the warp wait until all but the active lanes' latest groups have completed, or all work has. They
  // return whether that is so already.
  bool wait_for_groups(uint64_t latest);
  bool wait_for_all() { return wait_until(issued()); }

  uint64_t issued() const { return completed_ + pending_.size(); }
  // How much work the warp's waits have covered.
  uint64_t awaited() const { return awaited_; }
  std::string describe(uint32_t instruction) const;

  void act() override;
  Cluster& cluster() const override;

 private:
  struct Group {
    LaneMask lanes;
    uint64_t end;
  };

  bool wait_until(uint64_t count);
  void ask_for_turn();

  Warp& warp_;
  Order order_;
  std::deque<Work> pending_;
  std::deque<Group> groups_;
  uint64_t completed_ = 0;
  uint64_t awaited_ = 0;
};

}  // namespace ptxsim
