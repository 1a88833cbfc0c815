// The back end of every GPU family. A call launches, as far as it needs them: a dense mask's classification, the
// planner, the append, a kernel for prompts, a kernel for steps, and the combine kernel. A family only says which
// attention kernels it has.
#pragma once

#include <cstddef>
#include <optional>

#include "core/backend.hpp"
#include "cuda/common/offers.hpp"

namespace heedful::gpu {

class GpuBackend : public core::Backend {
 public:
  std::string detail(int32_t device) const final;
  core::KernelChoice choose(const core::Problem& problem, int32_t device) const final;
  void attend(const core::Problem& given, const core::Execution& execution) const final;
  void update_plan(const core::Problem& problem, const core::Execution& execution, void* memory) const final;
  void pack(std::span<const core::PackProblem> problems, const core::Execution& execution) const override;
  void attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                     const core::Execution& execution) const override;
  void append_kv(const core::AppendProblem& problem, const core::Execution& execution) const final;
  void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const final;
  void merge_states(const core::MergeProblem& problem, const core::Execution& execution) const final;

 private:
  // The compute capabilities that the back end runs on, in words.
  virtual std::string capabilities() const = 0;

  // Adds every kernel that can run the call, or refuses it by name. One must follow chains and take any length.
  virtual void offer_kernels(const core::Problem& problem, const Target& target, Offers& offers) const = 0;

  // Whether the family's code is compiled for Hopper or later.
  virtual bool has_pdl() const { return true; }
  // Whether the kernel of FP16 sums takes the call.
  virtual bool sums_in_fp16(const core::Problem& /*problem*/) const { return false; }
  // The workspace that the family's own launches need. It must not fall as a shape grows.
  virtual size_t scratch_bytes(const core::Problem& /*problem*/) const { return 0; }

  struct BareKernel;
  struct Routed;
  Routed route(const core::Problem& problem, int32_t device) const;
  std::optional<BareKernel> bare_kernel(const core::Problem& bare, int32_t device) const;
  Routed route_as_given(const core::Problem& problem, int32_t device) const;
};

}  // namespace heedful::gpu
