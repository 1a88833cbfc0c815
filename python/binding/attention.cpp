// attention, explain and update_plan, which take the same arguments.
#include "binding/planned_call.hpp"

namespace heedful::python {
namespace {

struct AttentionAbi {
  using Args = heedful_attention_args;
  static constexpr auto kRun = heedful_attention;
  static constexpr auto kWorkspace = heedful_attention_workspace;
  static constexpr auto kExplain = heedful_attention_explain;
  static constexpr auto kUpdatePlan = heedful_plan_update;
};

Role role_of_keys(const CommonArguments& in) {
  if (given(in.append)) return Role::kWritten;
  const bool cached = given(in.page_table) || given(in.seqlens_k) || given(in.leftpad_k) || given(in.cache_rows);
  return cached ? Role::kCache : Role::kInput;
}

class AttentionCall : public PlannedCall<AttentionAbi> {
 public:
  explicit AttentionCall(const AttentionArguments& in) : PlannedCall({"q", in.q}, &Args::q, in.common) {
    read_tensors(in);
    read_batching(in.max_seqlen_k);
    call_.add_indices({"cu_seqlens_k", in.cu_seqlens_k}, batching_.cu_seqlens_k);
    read_masking(in);
    read_scoring(in);
    read_scales(in);
    read_append("(k_new, v_new)", {"append.k", append_.k}, {"append.v", append_.v}, append_);
    read_rotation(shape_of(given(in.common.append) ? append_.k : args_.k, 2));
    read_scheduling();
  }

 private:
  void read_tensors(const AttentionArguments& in) {
    call_.require({"k", in.k}, role_of_keys(in.common), args_.k);
    call_.require({"v", in.v}, role_of_keys(in.common), args_.v);
    heedful_tensor like = args_.q;
    if (like.rank > 0 && args_.v.rank > 0) like.shape[like.rank - 1] = args_.v.shape[args_.v.rank - 1];
    read_outputs(like);
  }

  void read_masking(const AttentionArguments& in) {
    masking_.causal = to_flag({"causal", in.causal}) ? 1 : 0;
    masking_.align = to_choice({"align", in.align}, {{"end", HEEDFUL_ALIGN_END}, {"start", HEEDFUL_ALIGN_START}});
    const Pair window = to_pair({"window", in.window}, "(left, right), each an int or None");
    masking_.window_left = to_optional_integer({"window", window[0].get()});
    masking_.window_right = to_optional_integer({"window", window[1].get()});
    masking_.sink_tokens = to_integer({"sink_tokens", in.sink_tokens});
    masking_.chunk = to_optional_integer({"chunk", in.chunk});
    call_.add({"mask", in.mask}, Role::kInput, masking_.mask);
    call_.add({"tree_mask", in.tree_mask}, Role::kInput, masking_.tree_mask);
    args_.masking = &masking_;
  }

  void read_scoring(const AttentionArguments& in) {
    scoring_.scale = to_optional_real({"scale", in.scale});
    scoring_.softcap = to_optional_real({"softcap", in.softcap});
    call_.add({"alibi_slopes", in.alibi_slopes}, Role::kInput, scoring_.alibi_slopes);
    call_.add({"bias", in.bias}, Role::kInput, scoring_.bias);
    call_.add({"sink_logits", in.sink_logits}, Role::kInput, scoring_.sink_logits);
    scoring_.accumulate = to_choice({"accumulate", in.accumulate},
                                    {{"fp32", HEEDFUL_ACCUMULATE_FP32}, {"fp16", HEEDFUL_ACCUMULATE_FP16}});
    args_.scoring = &scoring_;
  }

  void read_scales(const AttentionArguments& in) {
    call_.add_factor({"q_scale", in.common.q_scale}, scales_.q_scale);
    call_.add_factor({"k_scale", in.k_scale}, scales_.k_scale);
    call_.add_factor({"v_scale", in.v_scale}, scales_.v_scale);
    call_.add_factor({"out_scale", in.common.out_scale}, scales_.out_scale);
    args_.scales = &scales_;
  }

  heedful_masking masking_ = versioned<heedful_masking>();
  heedful_scoring scoring_ = versioned<heedful_scoring>();
  heedful_scales scales_ = versioned<heedful_scales>();
  heedful_append append_ = versioned<heedful_append>();
};

}  // namespace

Object attention(const AttentionArguments& in) { return AttentionCall(in).attend(); }
Object explain(const AttentionArguments& in) { return AttentionCall(in).explain(); }
Object update_plan(const AttentionArguments& in) { return AttentionCall(in).update_plan(); }

}  // namespace heedful::python
