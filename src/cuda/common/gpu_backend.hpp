// What the back ends of all GPU families have in common.
#pragma once

#include <cstddef>
#include <optional>

#include "core/backend.hpp"
#include "core/softmax_state.hpp"
#include "cuda/common/decode_call.hpp"

namespace heedful::gpu {

// Refuses, by name, what no GPU's kernels can take. Returns the multiprocessors that the call may use.
int32_t check_support(const core::Problem& problem, int32_t device);

// That last part alone.
int32_t usable_multiprocessors(const core::Scheduling& scheduling, int32_t device);

inline bool must_split(const core::Scheduling& scheduling) {
  return scheduling.splits > 1 || scheduling.splits_per_sequence;
}

// Whether a score is more than a scaled dot product inside one sliding window.
inline bool needs_general_scores(const core::Problem& problem) {
  const core::Scoring& scoring = problem.scoring;
  return core::changes_scores(scoring) || scoring.mask || scoring.tree_mask || problem.rules.sink_tokens != 0 ||
         problem.rules.chunk != 0;
}

// A workspace's regions count from here.
std::byte* first_line(void* workspace);

inline size_t whole_lines(size_t bytes) { return core::round_up(bytes, kLineAlignment); }

size_t key_copy_bytes(const core::Problem& problem);

// Of those optional choices that are made. Valid until this thread's next call.
template <class... Choices>
std::string_view kernel_names(const Choices&... choices) {
  thread_local std::string names;
  names.clear();
  const auto add = [](const auto& choice) {
    if (!choice) return;
    names.append(names.empty() ? "" : " + ").append(choice->instance->name);
    if constexpr (requires { choice->variant(); }) names.append(choice->variant());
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
  // A plan of the sequences alone.
  void update_plan(const core::Problem& problem, const core::Execution& execution, void* plan) const override;
  void pack(std::span<const core::PackProblem> problems, const core::Execution& execution) const override;
  void attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                     const core::Execution& execution) const override;
  void append_kv(const core::AppendProblem& problem, const core::Execution& execution) const final;
  void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const final;
  void merge_states(const core::MergeProblem& problem, const core::Execution& execution) const final;

 private:
  // The compute capabilities that it runs on, in words.
  virtual std::string capabilities() const = 0;
};

}  // namespace heedful::gpu
