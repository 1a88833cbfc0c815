// A plain step is the commonest decode: one query for each sequence, and no option but lengths, pages and FP8's scales.
//
// A short call's time is the latency of one thread's path through the code, so plain steps have kernel instances of
// their own. Those run the same source on a copy of the call whose fields are constants, and the compiler drops the
// rest.
#pragma once

#include <type_traits>

#include "cuda/common/decode_call.hpp"

namespace heedful::gpu {

// What an instance is compiled for.
struct StepTypes {
  core::DType type;  // of the queries and the output
  bool fp8_cache;
  int32_t dim;
  int32_t dim_v;
};

// Calls fact(field, value) for each field that has a fixed value in a plain step.
template <class Call, class Fact>
HEEDFUL_RULE void each_plain_fact(Call& call, StepTypes types, Fact fact) {
  const auto absent = [&](auto&... arrays) { (fact(arrays.data, nullptr), ...); };
  const auto untyped = [&](auto&... tensors) { (fact(tensors.dtype, core::DType::kAbsent), ...); };
  const auto each = [&](auto value, auto&... fields) { (fact(fields, value), ...); };
  auto& problem = call.problem;
  auto& batching = problem.batching;
  auto& rules = problem.rules;
  auto& scoring = problem.scoring;
  absent(batching.cu_seqlens_q, batching.cu_seqlens_k, batching.cu_seqlens_new, batching.seqlens_q, batching.leftpad_k,
         batching.cache_rows, scoring.alibi_slopes);
  untyped(scoring.bias, scoring.mask, scoring.tree_mask, scoring.sink_logits);
  each(0, batching.new_tokens, rules.sink_tokens, rules.chunk, problem.rotary.width, call.schedule.unit_shift,
       call.schedule.decoded.min_len_q);
  each(1, batching.q_tokens, batching.max_len_q);
  each(core::kUnbounded, rules.left, rules.right);
  fact(scoring.softcap, 0.0F);
  fact(problem.scheduling.clashes, nullptr);
  fact(problem.rotary.keys, core::RotatedKeys::kNone);
  fact(problem.shape.dim, types.dim);
  fact(problem.shape.dim_v, types.dim_v);
  fact(call.schedule.split_mode, plan::SplitMode::kStreamK);
  fact(call.schedule.decoded.max_len_q, core::kMaxTokens);
  fact(call.queries_vectorized, true);
  fact(call.predecessor, Predecessor::kUnknown);
  if (types.fp8_cache) return;
  each(types.type, problem.q.dtype, problem.k.dtype, problem.v.dtype, problem.out.dtype);
  absent(problem.scales.q.table, problem.scales.k.table, problem.scales.v.table, problem.scales.out.table);
}

inline bool is_plain_step(const DecodeCall& call, StepTypes types) {
  bool plain = true;
  each_plain_fact(call, types, [&](const auto& field, auto value) { plain &= field == value; });
  return plain;
}

// The same test before a DecodeCall exists. A plain step has no append and no prefill, so its predecessor is kUnknown.
inline bool is_plain_step(const core::Problem& problem, const plan::DecodeSchedule& schedule, StepTypes types) {
  return is_plain_step(DecodeCall::of(problem, schedule, nullptr, nullptr, Predecessor::kUnknown, {}), types);
}

// With kPlain, returns a copy of `parameters` in which a plain step's fields are constants; otherwise the original.
// `Parameters` is a DecodeCall, or has one as `call`.
template <bool kPlain, class Parameters>
HEEDFUL_RULE decltype(auto) as_plain_step_if(const Parameters& parameters, StepTypes types) {
  if constexpr (kPlain) {
    Parameters known = parameters;
    const auto assign = [](auto& field, auto value) { field = value; };
    if constexpr (std::is_same_v<Parameters, DecodeCall>) {
      each_plain_fact(known, types, assign);
    } else {
      each_plain_fact(known.call, types, assign);
    }
    return known;
  } else {
    return parameters;
  }
}

}  // namespace heedful::gpu
