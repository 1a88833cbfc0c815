// attention, explain and update_plan, which take the same arguments.
#include "binding/planned_call.hpp"

namespace heedful::python {
namespace {

struct AttentionAbi {
  using Args = heedful_attention_args;
  static constexpr Operations kOperation = kAttention;
  static constexpr auto kKeys = &Args::k;
  static constexpr auto kRun = heedful_attention;
  static constexpr auto kWorkspace = heedful_attention_workspace;
  static constexpr auto kExplain = heedful_attention_explain;
  static constexpr auto kUpdatePlan = heedful_plan_update;
};

Role role_of_keys(Arguments<kAttention> in) {
  if (given(in["append"])) return Role::kWritten;
  const bool cached = given(in["page_table"]) || given(in["seqlens_k"]) || given(in["leftpad_k"]) ||
                      given(in["cache_rows"]) || given(in["key_lists"]);
  return cached ? Role::kCache : Role::kInput;
}

class AttentionCall : public PlannedCall<AttentionAbi> {
 public:
  AttentionCall(Arguments<kAttention> in, Placeholders placeholders)
      : PlannedCall(in["q"], &Args::q, in, placeholders) {
    const Role keys = role_of_keys(in);
    call_.require(in["k"], keys, args_.k);
    call_.require(in["v"], keys, args_.v);
    heedful_tensor like = args_.q;
    if (like.rank > 0 && args_.v.rank > 0) like.shape[like.rank - 1] = args_.v.shape[args_.v.rank - 1];
    read_outputs(like);
    call_.follow_leader(args_.out);
    read_options(masking_, key_ranges_, scoring_, scales_);
    args_.key_ranges = &key_ranges_;
    args_.block_mask = read_block_mask(call_, in["block_mask"], block_mask_);
    args_.masking = &masking_;
    args_.scoring = &scoring_;
    args_.scales = &scales_;
    read_append("(k_new, v_new)", {"append.k", append_.k}, {"append.v", append_.v}, append_);
    read_rotation(shape_of(given(in["append"]) ? append_.k : args_.k, 2));
  }

 private:
  heedful_masking masking_ = versioned<heedful_masking>();
  heedful_key_ranges key_ranges_ = versioned<heedful_key_ranges>();
  heedful_block_mask block_mask_ = versioned<heedful_block_mask>();
  heedful_scoring scoring_ = versioned<heedful_scoring>();
  heedful_scales scales_ = versioned<heedful_scales>();
  heedful_append append_ = versioned<heedful_append>();
};

}  // namespace

Object attention(Arguments<kAttention> in) { return AttentionCall(in, Placeholders::kRefused).attend(); }
Object explain(Arguments<kAttention> in) { return AttentionCall(in, Placeholders::kTaken).explain(); }
Object update_plan(Arguments<kAttention> in) { return AttentionCall(in, Placeholders::kTaken).update_plan(); }

}  // namespace heedful::python
