// The operations. Each takes its arguments in the order of its signature in the Python package.
#pragma once

#include "binding/object.hpp"

namespace heedful::python {

struct AttentionArguments {
  PyObject *q, *k, *v, *scale;
  PyObject *causal, *align, *window, *sink_tokens, *chunk, *mask, *tree_mask;
  PyObject *softcap, *alibi_slopes, *bias, *sink_logits;
  PyObject *cu_seqlens_k, *max_seqlen_k, *k_scale, *v_scale, *accumulate;
  PyObject *cu_seqlens_q, *max_seqlen_q, *seqlens_q, *seqlens_k, *leftpad_k, *cache_rows, *page_table;
  PyObject *append, *cu_seqlens_new, *rotary, *q_scale, *out_scale;
  PyObject *out, *out_dtype, *lse, *return_lse;
  PyObject *splits, *batch_invariant, *plan, *workspace, *sm_margin, *backend;
};

Object attention(const AttentionArguments& arguments);
// (backend, kernel, workspace bytes, plan bytes)
Object explain(const AttentionArguments& arguments);
// Fills `arguments.plan`, giving it memory if it has none.
Object update_plan(const AttentionArguments& arguments);

struct AppendArguments {
  PyObject *k_cache, *v_cache, *k, *v;
  PyObject *seqlens_k, *cu_seqlens_new, *cu_seqlens_k, *cache_rows, *page_table, *slots;
  PyObject *k_scale, *v_scale, *rotary, *backend;
};

Object append_kv(const AppendArguments& in);

struct RotaryArguments {
  PyObject *x, *rotary, *positions, *out, *backend;
};

Object apply_rotary(const RotaryArguments& in);

struct MergeArguments {
  PyObject *outs, *lses;  // tuples
  PyObject *out, *out_dtype, *lse, *return_lse, *backend;
};

Object merge_states(const MergeArguments& in);

}  // namespace heedful::python
