// A warp. Lanes that branch apart become paths; the path that is furthest back runs first, so they reconverge.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ptxsim/machine/registers.hpp"
#include "ptxsim/program/decoder.hpp"

namespace ptxsim {

struct Cta;

class Warp final : public Actor {
 public:
  Warp(Cta& own_cta, uint32_t own_index, LaneMask lanes);

  // The lanes that execute the current instruction.
  LaneMask active() const { return active_; }
  uint32_t instruction() const { return running_.instruction; }

  template <class Value>
  Lanes<Value> read(Operand operand) const {
    return registers.read<Value>(operand);
  }
  Lanes<uint64_t> read(const Address& address) const {
    const Lanes<uint64_t> bases = read<uint64_t>(address.base);
    return lanes_of([&](int lane) { return bases[lane] + address.offset; });
  }
  // For an operand that all active lanes must agree on.
  uint64_t read_uniform(Operand operand) const;
  template <class Value>
  void write(Operand operand, const Lanes<Value>& values) {
    registers.write(operand, values, active_);
  }

  void jump(uint32_t target);
  void exit();
  // The current instruction will be tried again after the next `wake`.
  void wait(std::function<std::string()> for_what);
  void wake();
  // These return false, and wait, until those of the lanes that have not exited are all here.
  bool converge(LaneMask lanes);
  bool converge_aligned();
  // Called when a poll fails. Says whether the path has done nothing since the same poll last failed.
  bool is_spinning();

  void act() override;
  Cluster& cluster() const override;
  std::string describe(uint32_t instruction) const;
  // A line for each path: where it is, and what it waits for.
  std::string describe_paths() const;

  Cta& cta;
  const uint32_t index;
  WorkQueue copies{*this};
  WorkQueue bulk_loads{*this, WorkQueue::Order::kAny};
  WorkQueue bulk_stores{*this};
  WorkQueue products{*this};
  WorkQueue tensor_loads{*this};
  WorkQueue tensor_stores{*this};
  Registers registers;
  uint32_t register_allowance;
  std::vector<std::byte> local_memory;  // each lane's in turn

 private:
  struct Path {
    uint32_t instruction = 0;
    LaneMask lanes = 0;
    std::function<std::string()> waits_for{};
  };

  void run_path(uint32_t reconvergence_point, uint64_t end_of_turn);
  void add_path(Path path);

  const Kernel& kernel_;
  std::vector<Path> paths_;  // in the order of their instructions, but for the running one
  Path running_;
  LaneMask live_;
  LaneMask active_ = 0;
  bool is_acting_ = false;
  bool is_interrupted_ = false;
  uint64_t executed_ = 0;
  uint32_t failed_poll_ = 0;
  uint64_t executed_at_failed_poll_ = 0;
};

}  // namespace ptxsim
