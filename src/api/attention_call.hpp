// From the arguments of an attention or MLA call to a core::Problem.
#pragma once

#include <optional>

#include "api/call_memory.hpp"
#include "api/options.hpp"
#include "core/problem.hpp"

namespace heedful::api {

// Valid for as long as the arguments are.
class AttentionCall {
 public:
  // `plan_to_fill`, unless null, stands in for any plan among the arguments.
  AttentionCall(const heedful_attention_args& args, const heedful_execution& execution, Touches touches,
                const heedful_plan* plan_to_fill);
  AttentionCall(const heedful_mla_decode_args& args, const heedful_execution& execution, Touches touches,
                const heedful_plan* plan_to_fill);
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  heedful_device device() const { return memory_.device(); }
  const CallMemory& memory() const { return memory_; }
  const core::Problem& problem() const { return problem_; }
  const heedful_plan* plan() const { return plan_; }

 private:
  // In the roles that they have in core::Problem.
  struct Tensors {
    TensorArgument q;
    TensorArgument k;
    TensorArgument v;
    const heedful_tensor& out;
    const heedful_tensor& lse;
  };

  AttentionCall(const Tensors& tensors, const heedful_execution& execution, Touches touches,
                const heedful_plan* plan_to_fill);
  AttentionCall(const heedful_mla_decode_args& args, const LatentPair& queries, const LatentPair& cache,
                const heedful_execution& execution, Touches touches, const heedful_plan* plan_to_fill);

  void read_queries_and_outputs();
  void read_batching(const heedful_batching& options, const heedful_key_lists* lists, const TensorArgument& queries,
                     const TensorArgument& keys, bool appends);
  void attach_sparsity();
  void read_append(const NewTokens& tokens, const heedful_tensor& cu_seqlens_new);
  void read_rotary(const heedful_rotary* given, const std::optional<NewTokens>& appended);
  void read_scheduling(const heedful_scheduling* given);

  TensorArgument q_;
  TensorArgument k_;
  TensorArgument v_;
  TensorArgument out_;
  std::optional<TensorArgument> lse_;
  heedful_tensor buffer_bytes_;  // the plan to fill, or else the workspace
  std::optional<TensorArgument> buffer_;
  CallMemory memory_;
  core::Sparsity sparsity_;
  core::Problem problem_;
  const heedful_plan* plan_;
};

}  // namespace heedful::api
