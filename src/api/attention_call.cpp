#include "api/attention_call.hpp"

#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/plan_signature.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

using core::DType;

void check_inputs(const TensorArgument& q, const TensorArgument& k, const TensorArgument& v) {
  check_heads(q);
  check_token_count(q);
  k.require_type(kFloats);
  if (k.dtype() != q.dtype() && !(core::is_16_bit(q.dtype()) && core::is_fp8(k.dtype()))) {
    k.refuse_type(core::name_of(q.dtype()), ", the type of q (or FP8, under a 16-bit q)");
  }
  check_keys_and_values(k, v);
  if (k.size(-1) != q.size(-1)) k.refuse_shape("a head dim of ", q.size(-1), ", as in q");
  if (q.size(-2) % k.size(-2) != 0) {
    k.refuse(HEEDFUL_INVALID_ARGUMENT, "got ", k.size(-2), " KV heads; the ", q.size(-2),
             " heads of q must be a multiple of that");
  }
}

void check_output(const TensorArgument& out, const TensorArgument& q, const TensorArgument& v) {
  const DType usual = core::is_fp8(q.dtype()) ? DType::kBFloat16 : q.dtype();
  if (out.dtype() != usual && out.dtype() != DType::kFloat32 && !core::is_fp8(out.dtype())) {
    out.refuse_type(core::name_of(usual), usual == DType::kFloat32 ? "" : ", float32", " or FP8 as the out_dtype for ",
                    core::name_of(q.dtype()), " queries");
  }
  out.require_shape(q.shape().with_last(v.size(-1)), "the shape of q with the dim of v");
}

heedful_tensor plan_bytes(const heedful_plan& plan, heedful_device device) {
  check_plan_struct(plan);
  return as_tensor(plan.data, plan.bytes, device);
}

}  // namespace

AttentionCall::AttentionCall(const heedful_attention_args& args, const heedful_execution& execution, Touches touches,
                             const heedful_plan* plan_to_fill)
    : q_("q", args.q),
      k_("k", args.k),
      v_("v", args.v),
      out_("out", args.out),
      buffer_bytes_(plan_to_fill != nullptr ? plan_bytes(*plan_to_fill, q_.device())
                                            : as_tensor(execution.workspace, execution.workspace_bytes, q_.device())),
      memory_(q_, touches),
      plan_(plan_to_fill) {
  const Versioned batching("batching", args.batching);
  const Versioned masking("masking", args.masking);
  const Versioned scoring("scoring", args.scoring);
  const Versioned scales("scales", args.scales);
  const Versioned append("append", args.append);
  const Versioned rotary("rotary", args.rotary);
  const Versioned scheduling("scheduling", args.scheduling);

  const bool appends = is_given(append->k) || is_given(append->v);
  forbid(!appends && is_given(append->cu_seqlens_new), "cu_seqlens_new", "has no use without append; give both");
  forbid(appends && !is_given(batching->seqlens_k), "seqlens_k",
         "is absent; an append needs it, to know where to write");
  if (is_given(args.lse)) lse_.emplace("lse", args.lse);
  if (buffer_bytes_.data != nullptr) {
    memory_.write_buffer(buffer_.emplace(plan_to_fill != nullptr ? "plan" : "workspace", buffer_bytes_));
  }
  read_tensors(appends);

  read_query_batching(memory_, *batching, q_, problem_.batching);
  read_key_batching(memory_, *batching, k_, problem_.batching);
  problem_.rules = read_mask_rules(*masking);
  problem_.scoring = read_scoring(memory_, *scoring, *masking, problem_.shape, problem_.batching);
  problem_.scales = read_scales(memory_, *scales, problem_.batching.batch, problem_.shape.kv_heads);

  std::optional<NewTokens> appended;
  if (appends) {
    appended = read_new_tokens(memory_, *append, k_, v_);
    read_append_batching(memory_, *append, appended->k, problem_.batching);
    check_divisor("k_scale", problem_.scales.k);
    check_divisor("v_scale", problem_.scales.v);
    problem_.k_new = appended->k.head_tensor();
    problem_.v_new = appended->v.head_tensor();
  }
  if (is_given(*rotary)) problem_.rotary = read_attention_rotary(memory_, *rotary, q_, k_, appended, problem_.batching);
  read_scheduling(*scheduling);
}

void AttentionCall::read_tensors(bool appends) {
  check_inputs(q_, k_, v_);
  check_output(out_, q_, v_);
  problem_.shape = {.heads = q_.size(-2), .kv_heads = k_.size(-2), .dim = q_.size(-1), .dim_v = v_.size(-1)};
  problem_.q = q_.head_tensor();
  problem_.k = k_.head_tensor();
  problem_.v = v_.head_tensor();
  problem_.out = out_.head_tensor();

  memory_.write(out_);
  if (lse_) {
    problem_.lse = read_lse(*lse_, out_);
    memory_.write(*lse_);
  }
  for (const TensorArgument* cache : {&k_, &v_}) appends ? memory_.write(*cache) : memory_.read(*cache);
  memory_.read(q_);
}

void AttentionCall::read_scheduling(const heedful_scheduling& scheduling) {
  forbid(is_given(scheduling.splits) && is_given(scheduling.splits_per_sequence), "splits",
         "got both a number and splits_per_sequence; give one");
  core::Scheduling& result = problem_.scheduling;
  result.splits = count_at_least("splits", scheduling.splits, 1).value_or(0);
  result.splits_per_sequence =
      read_per_sequence(memory_, "splits_per_sequence", scheduling.splits_per_sequence, problem_.batching.batch);
  result.sm_margin = count_at_least("sm_margin", scheduling.sm_margin, 0);
  result.batch_invariant = scheduling.batch_invariant != 0;
  if (plan_ == nullptr && scheduling.plan != nullptr) {
    plan_ = scheduling.plan;
    const heedful_tensor bytes = plan_bytes(*plan_, device());
    if (bytes.data != nullptr) memory_.read({"plan", bytes});
  }
  if (plan_ != nullptr) result.plan = plan_->data;
}

}  // namespace heedful::api
