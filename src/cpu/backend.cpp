#include "cpu/backend.hpp"

#include <string>

#include "core/error.hpp"
#include "cpu/instruction_set.hpp"
#include "cpu/operations.hpp"
#include "cpu/prefix_tree.hpp"
#include "cpu/schedule.hpp"

namespace heedful::cpu {
namespace {

const Kernels& kernels() { return *instruction_set().kernels; }

class CpuBackend final : public core::Backend {
 public:
  bool runs_on(int32_t /*device*/) const override { return true; }

  std::string detail(int32_t /*device*/) const override {
    return core::concat(instruction_set().name, ", ", thread_count(), thread_count() == 1 ? " thread" : " threads");
  }

  // Each sequence gets the kernel that suits it; this names the one for the longest.
  core::KernelChoice choose(const core::Problem& problem, int32_t /*device*/) const override {
    const Kernels chosen = instruction_set().kernels_for(problem);
    const int32_t len_q = core::has_lists(problem) ? 1 : problem.batching.max_len_q;
    return {kernel_for(chosen, problem.shape, len_q).name, 0, plan_bytes(problem.batching)};
  }

  void attend(const core::Problem& problem, const core::Execution& execution) const override {
    cpu::attend(instruction_set().kernels_for(problem), problem, execution.interrupt);
  }

  void update_plan(const core::Problem& problem, const core::Execution& /*execution*/, void* plan) const override {
    const std::vector<Sequence> sequences = resolve_sequences(problem.batching);
    int64_t shared_keys = 0;
    for (const SharedRun& run : find_shared_runs(instruction_set().kernels_for(problem), problem, sequences)) {
      shared_keys += (std::ssize(run.sharers) - 1) * run.keys.size();
    }
    write_plan(sequences, shared_keys, plan);
  }

  void pack(std::span<const core::PackProblem> problems, const core::Execution& /*execution*/) const override {
    cpu::pack(kernels(), problems);
  }

  void attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                     const core::Execution& execution) const override {
    cpu::attend_packed(kernels(), problem, operands, execution.interrupt);
  }

  void append_kv(const core::AppendProblem& problem, const core::Execution& /*execution*/) const override {
    if (problem.slots) {
      append_to_slots(kernels(), problem);
    } else {
      append_to_sequences(kernels(), problem, resolve_sequences(problem.batching));
    }
  }

  void apply_rotary(const core::RotaryProblem& problem, const core::Execution& /*execution*/) const override {
    cpu::apply_rotary(kernels(), problem);
  }

  void merge_states(const core::MergeProblem& problem, const core::Execution& /*execution*/) const override {
    cpu::merge_states(kernels(), problem);
  }
};

}  // namespace

const core::Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace heedful::cpu
