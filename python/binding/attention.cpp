// attention, explain and update_plan, which take the same arguments.
#include "binding/planned_call.hpp"

namespace heedful::python {
namespace {

struct AttentionAbi {
  using Args = heedful_attention_args;
  static constexpr auto kKeys = &Args::k;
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
    args_.masking = &read_masking(call_, in.scores, masking_);
    args_.scoring = &read_scoring(call_, in.scores, scoring_);
    scoring_.accumulate = to_choice({"accumulate", in.accumulate},
                                    {{"fp32", HEEDFUL_ACCUMULATE_FP32}, {"fp16", HEEDFUL_ACCUMULATE_FP16}});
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
