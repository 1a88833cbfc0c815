// From the arguments of an attention call to a core::Problem.
#pragma once

#include <optional>

#include "api/call_memory.hpp"
#include "core/problem.hpp"

namespace heedful::api {

// Valid for as long as the arguments are.
class AttentionCall {
 public:
  // `plan_to_fill`, unless null, stands in for any plan among the arguments.
  AttentionCall(const heedful_attention_args& args, const heedful_execution& execution, Touches touches,
                const heedful_plan* plan_to_fill);
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  heedful_device device() const { return memory_.device(); }
  const core::Problem& problem() const { return problem_; }
  const heedful_plan* plan() const { return plan_; }

 private:
  void read_tensors(bool appends);
  void read_scheduling(const heedful_scheduling& scheduling);

  TensorArgument q_;
  TensorArgument k_;
  TensorArgument v_;
  TensorArgument out_;
  std::optional<TensorArgument> lse_;
  heedful_tensor buffer_bytes_;  // the plan to fill, or else the workspace
  std::optional<TensorArgument> buffer_;
  CallMemory memory_;
  core::Problem problem_;
  const heedful_plan* plan_;
};

}  // namespace heedful::api
