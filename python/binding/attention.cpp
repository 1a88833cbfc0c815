// attention, explain and update_plan, which take the same arguments, and the adapters' short way to attention.
#include <array>

#include "binding/planned_call.hpp"
#include "binding/stand_ins.hpp"
#include "core/packed.hpp"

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

  // The library would group heads unasked, and read FP8. A refusal costs an exception, so the usual ones are here too.
  bool stands_for_sdpa(bool enable_gqa) const {
    const heedful_tensor& q = args_.q;
    const bool is_half = q.dtype == HEEDFUL_FLOAT16 || q.dtype == HEEDFUL_BFLOAT16;
    const bool has_type = is_half || (q.dtype == HEEDFUL_FLOAT32 && q.device.kind != HEEDFUL_DEVICE_CUDA);
    const bool has_shape = q.shape[0] == args_.k.shape[0] && (enable_gqa || q.shape[2] == args_.k.shape[2]);
    const bool has_sums = scoring_.accumulate == HEEDFUL_ACCUMULATE_FP32 || q.shape[3] <= core::kMaxPackedDim;
    return has_type && has_shape && has_sums && !call_.needs_gradients();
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

Object attempt_attention(std::span<PyObject* const, 9> values) {
  using In = Arguments<kAttention>;
  constexpr std::array kGiven = {In::position("q"),     In::position("k"),      In::position("v"),
                                 In::position("scale"), In::position("causal"), In::position("mask"),
                                 In::position("bias")};
  std::array<PyObject*, In::count()> all{};
  for (size_t index = 0; index < all.size(); ++index) {
    all[index] = PyTuple_GetItem(values.front(), static_cast<Py_ssize_t>(index));
    if (all[index] == nullptr) throw PythonError();
  }
  std::array<Object, 3> stand_ins;
  for (size_t index = 0; index < kGiven.size(); ++index) {
    PyObject*& slot = all[kGiven[index]];
    PyObject* value = values[1 + index];
    if (index < stand_ins.size() && slot == Py_True) {
      stand_ins[index] = heads_first(value);
      value = stand_ins[index].get();
    }
    slot = value;
  }
  try {
    AttentionCall call(In(all.data()), Placeholders::kRefused);
    return call.stands_for_sdpa(values.back() == Py_True) ? call.attend() : none();
  } catch (const PythonError&) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0 && PyErr_ExceptionMatches(PyExc_ValueError) == 0) throw;
    PyErr_Clear();
    return none();
  }
}

}  // namespace heedful::python
