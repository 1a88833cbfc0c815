// What the back ends of all GPU families have in common.
#pragma once

#include <cstddef>
#include <optional>

#include "core/backend.hpp"
#include "core/score_options.hpp"
#include "core/softmax_state.hpp"
#include "cuda/common/decode_call.hpp"

namespace heedful::gpu {

// Refuses, by name, what no GPU's kernels can take. Returns the SMs that the call may use.
int32_t check_support(const core::Problem& problem, int32_t device);

// Returns the SMs that remain after `sm_margin`, and refuses a margin that leaves none.
int32_t usable_sms(const core::Scheduling& scheduling, int32_t device);

inline bool must_split(const core::Scheduling& scheduling) {
  return scheduling.splits > 1 || scheduling.splits_per_sequence;
}

// Returns the workspace's first L2 line boundary, from which its regions are laid out.
std::byte* first_line(void* workspace);

inline size_t whole_lines(size_t bytes) { return core::round_up(bytes, kLineAlignment); }

size_t key_copy_bytes(const core::Problem& problem);

// Joins the kernel names of those std::optional choices that hold a value. A choice's `describe` adds what its launch
// decides. The result is valid until this thread's next call.
template <class... Choices>
std::string_view kernel_names(const Choices&... choices) {
  thread_local std::string names;
  names.clear();
  const auto add = [](const auto& choice) {
    if (!choice) return;
    names.append(names.empty() ? "" : " + ").append(choice->instance->name);
    if constexpr (requires { choice->describe(names); }) choice->describe(names);
  };
  (add(choices), ...);
  return names;
}

struct PreparedCall {
  core::Problem problem;  // `k` is the rotated copy of the keys, if there is one
  Predecessor predecessor;
};

// Launches what must precede attention, where the call needs it: the append (only if `appends`), and RoPE of all keys
// into `key_copy`. Returns nothing if the call has no queries.
std::optional<PreparedCall> prepare_keys(const core::Problem& problem, bool appends, std::byte* key_copy,
                                         const core::Execution& execution);

class GpuBackend : public core::Backend {
 public:
  std::string detail(int32_t device) const final;
  core::KernelChoice choose(const core::Problem& problem, int32_t device) const final;
  void attend(const core::Problem& problem, const core::Execution& execution) const final;
  void update_plan(const core::Problem& problem, const core::Execution& execution, void* plan) const final;
  void pack(std::span<const core::PackProblem> problems, const core::Execution& execution) const override;
  void attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                     const core::Execution& execution) const override;
  void append_kv(const core::AppendProblem& problem, const core::Execution& execution) const final;
  void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const final;
  void merge_states(const core::MergeProblem& problem, const core::Execution& execution) const final;

 private:
  // The compute capabilities that the back end runs on, in words.
  virtual std::string capabilities() const = 0;

  // A GPU family's side of `choose`, `attend` and `update_plan`. It sees the plan without the slot clashes at its
  // start, and the device is current when it launches.
  virtual core::KernelChoice choose_kernels(const core::Problem& problem, int32_t device) const = 0;
  virtual void launch_kernels(const core::Problem& problem, const core::Execution& execution) const = 0;
  // Runs only if the host does not know the lengths. By default the plan holds just the sequences.
  virtual void plan_kernels(const core::Problem& problem, const core::Execution& execution, void* plan) const;
};

}  // namespace heedful::gpu
