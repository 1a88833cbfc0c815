// The operations of heedful._native.
#pragma once

#include <span>

#include "binding/arguments.hpp"

namespace heedful::python {

Object attention(Arguments<kAttention> in);
// Returns (backend, kernel, workspace bytes, plan bytes).
Object explain(Arguments<kAttention> in);
// Fills the plan among the arguments, giving it memory if it has none.
Object update_plan(Arguments<kAttention> in);

// Takes (form, q, k, v, scale, causal, mask, bias, enable_gqa), where heedful._torch.direct makes the form. Returns
// None for a call that heedful refuses, or would take in another sense than PyTorch's SDPA.
Object attempt_attention(std::span<PyObject* const, 9> values);

// These do for MLA what attention, explain and update_plan do.
Object mla_decode(Arguments<kMla> in);
Object explain_mla(Arguments<kMla> in);
Object update_mla_plan(Arguments<kMla> in);

// Each packed tensor is returned as (data, exponents).
Object pack_q(Arguments<kPackQ> in);
Object pack_kv(Arguments<kPackKv> in);
Object attention_packed(Arguments<kPacked> in);

Object append_kv(Arguments<kAppendKv> in);
Object append_records(Arguments<kAppendRecords> in);
Object apply_rotary(Arguments<kApplyRotary> in);
// `outs` and `lses` are tuples.
Object merge_states(Arguments<kMerge> in);

}  // namespace heedful::python
