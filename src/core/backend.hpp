// What the API asks of a back end. Each function throws core::Error before it writes anything: HEEDFUL_UNSUPPORTED
// naming the option that it cannot honour, or HEEDFUL_INVALID_LAYOUT naming the tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "core/fault.hpp"
#include "core/packed.hpp"
#include "core/problem.hpp"

namespace heedful::core {

struct Execution {
  int32_t device = 0;
  void* stream = nullptr;
  void* workspace = nullptr;  // at least KernelChoice::workspace_bytes
  Fault* errors = nullptr;    // may be null

  const volatile int32_t* interrupt = nullptr;  // may be null; nonzero stops attention on the CPU
};

struct KernelChoice {
  std::string_view kernel;  // valid until this thread next calls the back end
  size_t workspace_bytes = 0;
  size_t plan_bytes = 0;
  int64_t plan_shape = 0;  // calls that agree on this divide their work alike, and so can share a plan's tasks
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual bool runs_on(int32_t device) const = 0;
  // Describes what the back end uses on that device, or why it cannot run there.
  virtual std::string detail(int32_t device) const = 0;

  // Reads no tensor's contents; the data pointers of `out` and `lse` may be null.
  virtual KernelChoice choose(const Problem& problem, int32_t device) const = 0;
  // `attend` and `update_plan` take only problems that `choose` has accepted.
  virtual void attend(const Problem& problem, const Execution& execution) const = 0;
  virtual void update_plan(const Problem& problem, const Execution& execution, void* plan) const = 0;

  // `problems` holds one tensor, or K and V.
  virtual void pack(std::span<const PackProblem> problems, const Execution& execution) const = 0;
  virtual void attend_packed(const Problem& problem, const PackedOperands& operands,
                             const Execution& execution) const = 0;

  virtual void append_kv(const AppendProblem& problem, const Execution& execution) const = 0;
  virtual void apply_rotary(const RotaryProblem& problem, const Execution& execution) const = 0;
  virtual void merge_states(const MergeProblem& problem, const Execution& execution) const = 0;
};

}  // namespace heedful::core
