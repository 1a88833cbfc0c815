// Every argument of every operation. An operation takes its rows by position, in the order of this table, which is that
// of its signature in Python. The schemas of the PyTorch ops follow from the table too.
#pragma once

#include <tuple>

#include "binding/option_kinds.hpp"

namespace heedful::python {

// One bit for each operation.
using Operations = unsigned;
inline constexpr Operations kAttention = 1, kMla = 2, kPacked = 4, kPackQ = 8, kPackKv = 16, kAppendKv = 32,
                            kApplyRotary = 64, kMerge = 128, kAppendRecords = 256;

// An operation fills those of `fields` whose struct it has. If they do not suit the kind, it does not compile.
template <class Read, class... Fields>
struct Option {
  constexpr Option(const char* option_name, Operations takers, Kind<Read> option_kind, Fields... members)
      : name(option_name), operations(takers), kind(option_kind), fields(members...) {}

  const char* name;
  Operations operations;
  Kind<Read> kind;
  std::tuple<Fields...> fields;
};

inline constexpr auto kOptions = [] {
  using namespace kind;
  using MlaArgs = heedful_mla_decode_args;
  using PackedArgs = heedful_attention_packed_args;
  constexpr Operations kPlanned = kAttention | kMla;
  constexpr Operations kMasked = kAttention | kPacked;
  constexpr Operations kAttends = kAttention | kMla | kPacked;
  constexpr Operations kPacks = kPackQ | kPackKv;
  constexpr auto kOperand = custom("operand");
  constexpr auto kAlign = either({"end", HEEDFUL_ALIGN_END}, {"start", HEEDFUL_ALIGN_START});
  constexpr auto kAccumulate = either({"fp32", HEEDFUL_ACCUMULATE_FP32}, {"fp16", HEEDFUL_ACCUMULATE_FP16});
  constexpr auto kWideFloats = tensor_of("float32, float16 or bfloat16");
  // clang-format off
  return std::make_tuple(
      Option("k_cache", kAppendKv, kOperand),
      Option("v_cache", kAppendKv, kOperand),
      Option("q", kMasked | kPackQ, kOperand),
      Option("k", kMasked | kPackKv | kAppendKv, kOperand),
      Option("v", kMasked | kPackKv | kAppendKv, kOperand),
      Option("q_latent", kMla, kOperand),
      Option("q_rope", kMla, kOperand),
      Option("kv_latent", kMla, kOperand),
      Option("k_rope", kMla, kOperand),
      Option("records", kAppendRecords, kOperand),
      Option("latent", kAppendRecords, kOperand),
      Option("rope", kAppendRecords, kOperand),
      Option("x", kApplyRotary, kOperand),
      Option("outs", kMerge, kOperand),
      Option("lses", kMerge, kOperand),

      Option("scale", kAttends, kReal, &heedful_scoring::scale, &MlaArgs::scale),
      Option("causal", kAttends, kFlag, &heedful_masking::causal, &MlaArgs::causal),
      Option("align", kMasked, kAlign, &heedful_masking::align),
      Option("window", kAttends, kWindow, &heedful_masking::window_left, &heedful_masking::window_right,
             &MlaArgs::window_left, &MlaArgs::window_right),
      Option("sink_tokens", kMasked, kInt, &heedful_masking::sink_tokens),
      Option("chunk", kMasked, kIntOrNone, &heedful_masking::chunk),
      Option("mask", kMasked, tensor_of("bool"), &heedful_masking::mask),
      Option("tree_mask", kMasked, tensor_of("bool"), &heedful_masking::tree_mask),
      Option("first_key", kAttention, kPerQuery, &heedful_key_ranges::first_key),
      Option("last_key", kAttention, kPerQuery, &heedful_key_ranges::last_key),
      Option("block_mask", kAttention, custom("block_mask")),
      Option("key_lists", kPlanned, custom("key_lists")),
      Option("extra_cache", kMla, custom("extra_cache")),
      Option("softcap", kMasked, kReal, &heedful_scoring::softcap),
      Option("alibi_slopes", kMasked, tensor_of("float32"), &heedful_scoring::alibi_slopes),
      Option("bias", kMasked, kWideFloats, &heedful_scoring::bias),
      Option("sink_logits", kAttends, kWideFloats, &heedful_scoring::sink_logits, &MlaArgs::sink_logits),
      Option("accumulate", kAttention, kAccumulate, &heedful_scoring::accumulate),

      // cu_seqlens_q tells the batch, so it comes before every option that has a value for each sequence.
      Option("cu_seqlens_q", kPlanned, kIndices, &heedful_batching::cu_seqlens_q),
      Option("cu_seqlens_k", kAttention | kAppendKv, kIndices, &heedful_batching::cu_seqlens_k),
      Option("max_seqlen_q", kPlanned, kIntOrNone, &heedful_batching::max_seqlen_q),
      Option("max_seqlen_k", kPlanned, kIntOrNone, &heedful_batching::max_seqlen_k),
      Option("seqlens_q", kAttends, kPerSequence, &heedful_batching::seqlens_q, &PackedArgs::seqlens_q),
      Option("seqlens_k", kAttends | kAppendKv, kPerSequence, &heedful_batching::seqlens_k, &PackedArgs::seqlens_k),
      Option("leftpad_k", kPlanned, kPerSequence, &heedful_batching::leftpad_k),
      Option("cache_rows", kPlanned | kAppendKv, kCacheRows, &heedful_batching::cache_rows),
      Option("page_table", kPlanned | kAppendKv, kIndices, &heedful_batching::page_table),
      Option("slots", kAppendKv | kAppendRecords, custom("indices")),
      Option("append", kPlanned, custom("append")),
      Option("cu_seqlens_new", kPlanned | kAppendKv, custom("indices")),
      Option("rotary", kPlanned | kPacks | kAppendKv | kApplyRotary, custom("rotary")),
      Option("positions", kApplyRotary, custom("indices")),
      Option("seqlens", kPacks, custom("indices")),

      Option("q_scale", kPlanned, kFactor, &heedful_scales::q_scale, &MlaArgs::q_scale),
      Option("k_scale", kAttention | kAppendKv, kFactor, &heedful_scales::k_scale),
      Option("v_scale", kAttention | kAppendKv, kFactor, &heedful_scales::v_scale),
      Option("kv_scale", kMla, kFactor, &MlaArgs::kv_scale),
      Option("cache_format", kMla | kAppendRecords, kCacheFormat, &MlaArgs::cache_format,
             &heedful_append_records_args::cache_format),
      Option("out_scale", kAttends, kFactor, &heedful_scales::out_scale, &MlaArgs::out_scale, &PackedArgs::out_scale),

      Option("out", kAttends | kPacks | kApplyRotary | kMerge, custom("output")),
      Option("out_dtype", kAttends | kMerge, custom("dtype")),
      Option("lse", kAttends | kMerge, custom("output")),
      Option("return_lse", kAttends | kMerge, custom("flag")),
      Option("offset", kPacks, custom("integer")),
      Option("capacity", kPacks, custom("integer")),
      Option("dim_v", kPackQ, custom("integer")),

      Option("splits", kPlanned, kSplits, &heedful_scheduling::splits, &heedful_scheduling::splits_per_sequence),
      Option("batch_invariant", kPlanned, kFlag, &heedful_scheduling::batch_invariant),
      Option("plan", kPlanned, custom("memory")),
      Option("workspace", kPlanned, custom("memory")),
      Option("sm_margin", kAttends, kInt32Field, &heedful_scheduling::sm_margin, &PackedArgs::sm_margin),
      Option("backend", ~Operations{}, custom("word")));
  // clang-format on
}();

}  // namespace heedful::python
