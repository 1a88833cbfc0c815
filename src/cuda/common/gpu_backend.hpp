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

// That last part alone.
int32_t usable_sms(const core::Scheduling& scheduling, int32_t device);

inline bool must_split(const core::Scheduling& scheduling) {
  return scheduling.splits > 1 || scheduling.splits_per_sequence;
}

// A workspace's regions count from here.
std::byte* first_line(void* workspace);

inline size_t whole_lines(size_t bytes) { return core::round_up(bytes, kLineAlignment); }

size_t key_copy_bytes(const core::Problem& problem);

// Joins the names of those optional choices that are made. A choice's `describe` adds what its launch decides.
// The result is valid until this thread's next call.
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
  core::Problem problem;  // with the copy of the keys in their place, if there is one
  Predecessor predecessor;
};

// Appends if told to, and turns all keys into `key_copy`, where the call asks for either. Nothing if it has no queries.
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
  // The compute capabilities that it runs on, in words.
  virtual std::string capabilities() const = 0;

  // A family's side of the three functions above. It sees only its own share of a plan, and the device is current.
  virtual core::KernelChoice choose_kernels(const core::Problem& problem, int32_t device) const = 0;
  virtual void launch_kernels(const core::Problem& problem, const core::Execution& execution) const = 0;
  // By default, a plan of the sequences alone. The host does not know their lengths.
  virtual void plan_kernels(const core::Problem& problem, const core::Execution& execution, void* plan) const;
};

}  // namespace heedful::gpu
