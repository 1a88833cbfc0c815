// mla_decode, explain_mla and update_mla_plan, which take the same arguments.
#include "binding/planned_call.hpp"

namespace heedful::python {
namespace {

struct MlaAbi {
  using Args = heedful_mla_decode_args;
  static constexpr auto kKeys = &Args::kv_latent;
  static constexpr auto kRun = heedful_mla_decode;
  static constexpr auto kWorkspace = heedful_mla_decode_workspace;
  static constexpr auto kExplain = heedful_mla_decode_explain;
  static constexpr auto kUpdatePlan = heedful_mla_decode_plan_update;
};

class MlaCall : public PlannedCall<MlaAbi> {
 public:
  explicit MlaCall(const MlaArguments& in) : PlannedCall({"q_latent", in.q_latent}, &Args::q_latent, in.common) {
    const bool appends = given(in.common.append);
    const Role cache = appends ? Role::kWritten : Role::kCache;
    call_.require({"q_rope", in.q_rope}, Role::kInput, args_.q_rope);
    call_.require({"kv_latent", in.kv_latent}, cache, args_.kv_latent);
    call_.require({"k_rope", in.k_rope}, cache, args_.k_rope);
    read_outputs(args_.q_latent);
    read_batching(in.max_seqlen_k);
    args_.scale = call_.read_real({"scale", in.scale});
    args_.causal = to_flag({"causal", in.causal}) ? 1 : 0;
    call_.add_factor({"q_scale", in.common.q_scale}, args_.q_scale);
    call_.add_factor({"kv_scale", in.kv_scale}, args_.kv_scale);
    call_.add_factor({"out_scale", in.common.out_scale}, args_.out_scale);
    read_append("(latent, rope)", {"append.latent", append_.latent}, {"append.rope", append_.rope}, append_);
    read_rotation(shape_of(appends ? append_.rope : args_.k_rope, 1));
    read_scheduling();
  }

 private:
  heedful_mla_append append_ = versioned<heedful_mla_append>();
};

}  // namespace

Object mla_decode(const MlaArguments& in) { return MlaCall(in).attend(); }
Object explain_mla(const MlaArguments& in) { return MlaCall(in).explain(); }
Object update_mla_plan(const MlaArguments& in) { return MlaCall(in).update_plan(); }

}  // namespace heedful::python
