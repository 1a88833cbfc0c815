// The operations of heedful._native.
#pragma once

#include "binding/arguments.hpp"

namespace heedful::python {

Object attention(Arguments<kAttention> in);
// Returns (backend, kernel, workspace bytes, plan bytes).
Object explain(Arguments<kAttention> in);
// Fills the plan among the arguments, giving it memory if it has none.
Object update_plan(Arguments<kAttention> in);

// These do for MLA what the three above do for attention.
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
