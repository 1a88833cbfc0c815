// The operations. Each takes its arguments in the order of its signature in the Python package.
#pragma once

#include "binding/object.hpp"

namespace heedful::python {

// The arguments that attention and mla_decode both end with.
struct CommonArguments {
  PyObject *cu_seqlens_q, *max_seqlen_q, *seqlens_q, *seqlens_k, *leftpad_k, *cache_rows, *page_table;
  PyObject *append, *cu_seqlens_new, *rotary, *q_scale, *out_scale;
  PyObject *out, *out_dtype, *lse, *return_lse;
  PyObject *splits, *batch_invariant, *plan, *workspace, *sm_margin, *backend;
};

// Those that follow the tensors in attention and attention_packed.
struct ScoreArguments {
  PyObject *scale, *causal, *align, *window, *sink_tokens, *chunk, *mask, *tree_mask;
  PyObject *softcap, *alibi_slopes, *bias, *sink_logits;
};

struct AttentionArguments {
  PyObject *q, *k, *v;
  ScoreArguments scores;
  PyObject *cu_seqlens_k, *max_seqlen_k, *k_scale, *v_scale, *accumulate;
  CommonArguments common;
};

Object attention(const AttentionArguments& in);
// (backend, kernel, workspace bytes, plan bytes)
Object explain(const AttentionArguments& in);
// Fills the plan among the arguments, giving it memory if it has none.
Object update_plan(const AttentionArguments& in);

struct MlaArguments {
  PyObject *q_latent, *q_rope, *kv_latent, *k_rope, *scale, *causal, *kv_scale, *max_seqlen_k;
  CommonArguments common;
};

// As the three above.
Object mla_decode(const MlaArguments& in);
Object explain_mla(const MlaArguments& in);
Object update_mla_plan(const MlaArguments& in);

// The arguments that pack_q and pack_kv both end with.
struct PackOptions {
  PyObject *rotary, *seqlens, *offset, *capacity, *backend;
};

struct PackQueryArguments {
  PyObject *q, *out, *dim_v;
  PackOptions options;
};

// (data, exponents)
Object pack_q(const PackQueryArguments& in);

struct PackKeyArguments {
  PyObject *k, *v, *out_k, *out_v;
  PackOptions options;
};

// Such a pair for each.
Object pack_kv(const PackKeyArguments& in);

struct PackedAttentionArguments {
  PyObject *q, *k, *v;
  ScoreArguments scores;
  PyObject *seqlens_q, *seqlens_k, *out_scale, *out, *out_dtype, *lse, *return_lse, *sm_margin, *backend;
};

Object attention_packed(const PackedAttentionArguments& in);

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
