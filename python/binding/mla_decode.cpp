// mla_decode, explain_mla and update_mla_plan, which take the same arguments.
#include "binding/planned_call.hpp"

namespace heedful::python {
namespace {

struct MlaAbi {
  using Args = heedful_mla_decode_args;
  static constexpr Operations kOperation = kMla;
  static constexpr auto kKeys = &Args::kv_latent;
  static constexpr auto kRun = heedful_mla_decode;
  static constexpr auto kWorkspace = heedful_mla_decode_workspace;
  static constexpr auto kExplain = heedful_mla_decode_explain;
  static constexpr auto kUpdatePlan = heedful_mla_decode_plan_update;
};

class MlaCall : public PlannedCall<MlaAbi> {
 public:
  MlaCall(Arguments<kMla> in, Placeholders placeholders)
      : PlannedCall(in["q_latent"], &Args::q_latent, in, placeholders) {
    const bool appends = given(in["append"]);
    const Role cache = appends ? Role::kWritten : Role::kCache;
    call_.add(in["q_rope"], Role::kInput, args_.q_rope);
    call_.require(in["kv_latent"], cache, args_.kv_latent);
    call_.add(in["k_rope"], cache, args_.k_rope);
    read_outputs(args_.q_latent);
    read_options();
    args_.extra_cache = read_extra_cache(call_, in["extra_cache"], shape_of(args_.q_latent, 2), extra_cache_);
    read_append("(latent, rope)", {"append.latent", append_.latent}, {"append.rope", append_.rope}, append_);
    read_rotation(shape_of(appends ? append_.rope : args_.k_rope, 1));
  }

 private:
  heedful_extra_cache extra_cache_ = versioned<heedful_extra_cache>();
  heedful_mla_append append_ = versioned<heedful_mla_append>();
};

}  // namespace

Object mla_decode(Arguments<kMla> in) { return MlaCall(in, Placeholders::kRefused).attend(); }
Object explain_mla(Arguments<kMla> in) { return MlaCall(in, Placeholders::kTaken).explain(); }
Object update_mla_plan(Arguments<kMla> in) { return MlaCall(in, Placeholders::kTaken).update_plan(); }

}  // namespace heedful::python
