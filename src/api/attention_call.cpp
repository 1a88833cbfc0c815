#include "api/attention_call.hpp"

#include "api/numbers.hpp"
#include "api/plan_signature.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

using core::DType;

void check_inputs(const TensorArgument& q, const TensorArgument& k, const TensorArgument& v) {
  check_heads(q);
  check_token_count(q);
  check_keys_fit_queries(k, q);
  check_pair(k, v);
}

float read_mla_scale(const heedful_optional_real& option) {
  if (const std::optional<float> scale = finite_float("scale", option)) return *scale;
  core::fail(HEEDFUL_INVALID_ARGUMENT,
             "scale: is absent; MLA needs the model's own, which the absorbed shapes do not tell");
}

heedful_masking masking_of(const heedful_mla_decode_args& args) {
  heedful_masking masking{};
  masking.causal = args.causal;
  masking.window_left = args.window_left;
  masking.window_right = args.window_right;
  return masking;
}

void check_append_options(bool appends, const heedful_tensor& cu_seqlens_new, const heedful_batching& batching) {
  forbid(!appends && is_given(cu_seqlens_new), "cu_seqlens_new", "has no use without append; give both");
  forbid(appends && !is_given(batching.seqlens_k), "seqlens_k",
         "is absent; an append needs it, to know where to write");
}

void check_output(const TensorArgument& out, const TensorArgument& q, const TensorArgument& v, int32_t dim_v) {
  const DType usual = core::usual_output(q.dtype());
  if (out.dtype() != usual && out.dtype() != DType::kFloat32 && !core::is_fp8(out.dtype())) {
    out.refuse_type(core::name_of(usual), usual == DType::kFloat32 ? "" : ", float32", " or FP8 as the out_dtype for ",
                    core::name_of(q.dtype()), " queries");
  }
  out.require_shape(q.shape().with_last(dim_v), "the shape of ", q.name(), " with the dim of ", v.name());
}

heedful_tensor plan_bytes(const heedful_plan& plan, heedful_device device) {
  check_plan_struct(plan);
  return as_tensor(plan.data, plan.bytes, device);
}

}  // namespace

AttentionCall::AttentionCall(const Tensors& tensors, const heedful_execution& execution, Touches touches,
                             const heedful_plan* plan_to_fill)
    : q_(tensors.q),
      k_(tensors.k),
      v_(tensors.v),
      out_("out", tensors.out),
      buffer_bytes_(plan_to_fill != nullptr ? plan_bytes(*plan_to_fill, q_.device())
                                            : as_tensor(execution.workspace, execution.workspace_bytes, q_.device())),
      memory_(q_, touches),
      plan_(plan_to_fill) {
  if (is_given(tensors.lse)) lse_.emplace("lse", tensors.lse);
  if (buffer_bytes_.data != nullptr) {
    memory_.write_buffer(buffer_.emplace(plan_to_fill != nullptr ? "plan" : "workspace", buffer_bytes_));
  }
}

AttentionCall::AttentionCall(const heedful_attention_args& args, const heedful_execution& execution, Touches touches,
                             const heedful_plan* plan_to_fill)
    : AttentionCall(
          Tensors{.q = {"q", args.q}, .k = {"k", args.k}, .v = {"v", args.v}, .out = args.out, .lse = args.lse},
          execution, touches, plan_to_fill) {
  const Versioned batching("batching", args.batching);
  const Versioned masking("masking", args.masking);
  const Versioned scoring("scoring", args.scoring);
  const Versioned scales("scales", args.scales);
  const Versioned append("append", args.append);

  const bool appends = is_given(append->k) || is_given(append->v);
  check_append_options(appends, append->cu_seqlens_new, *batching);
  check_inputs(q_, k_, v_);
  problem_.shape = {.heads = q_.heads(), .kv_heads = k_.heads(), .dim = q_.size(-1), .dim_v = v_.size(-1)};
  read_queries_and_outputs();
  problem_.k = k_.head_tensor();
  problem_.v = v_.head_tensor();
  for (const TensorArgument* cache : {&k_, &v_}) appends ? memory_.write(*cache) : memory_.read(*cache);
  memory_.read(q_);

  read_batching(*batching, args.key_lists, q_, k_, appends);
  sparsity_.ranges = read_key_ranges(memory_, args.key_ranges, q_);
  sparsity_.block_mask = read_block_mask(memory_, args.block_mask, problem_.shape.heads, problem_.batching);
  problem_.rules = read_mask_rules(*masking);
  problem_.scoring = read_scoring(memory_, *scoring, *masking, problem_.shape, problem_.batching);
  problem_.scales = read_scales(memory_, *scales, problem_.batching.batch, problem_.shape.kv_heads);

  std::optional<NewTokens> appended;
  if (appends) {
    read_append(appended.emplace(read_new_tokens(memory_, *append, k_, v_)), append->cu_seqlens_new);
    check_divisor("k_scale", problem_.scales.k);
    check_divisor("v_scale", problem_.scales.v);
  }
  read_rotary(args.rotary, appended);
  read_scheduling(args.scheduling);
  attach_sparsity();
}

AttentionCall::AttentionCall(const heedful_mla_decode_args& args, const heedful_execution& execution, Touches touches,
                             const heedful_plan* plan_to_fill)
    : AttentionCall(args, {{"q_latent", args.q_latent}, {"q_rope", args.q_rope}, HeadAxis::kPresent},
                    {{"kv_latent", args.kv_latent}, {"k_rope", args.k_rope}, HeadAxis::kAbsent}, execution, touches,
                    plan_to_fill) {}

AttentionCall::AttentionCall(const heedful_mla_decode_args& args, const LatentPair& queries, const LatentPair& cache,
                             const heedful_execution& execution, Touches touches, const heedful_plan* plan_to_fill)
    : AttentionCall(Tensors{.q = queries.rope, .k = cache.rope, .v = cache.latent, .out = args.out, .lse = args.lse},
                    execution, touches, plan_to_fill) {
  const Versioned batching("batching", args.batching);
  const Versioned append("append", args.append);
  const DType format = read_cache_format(args.cache_format);

  const bool appends = is_given(append->latent) || is_given(append->rope);
  check_append_options(appends, append->cu_seqlens_new, *batching);
  forbid(is_given(batching->cu_seqlens_k), "cu_seqlens_k", "an MLA cache has rows or pages; give seqlens_k instead");
  queries.check();
  check_token_count(queries.latent);
  const LatentViews views = read_latent_cache(cache, queries, format);
  problem_.shape = {.heads = q_.heads(), .kv_heads = 1, .dim = queries.rope_dim(), .dim_v = queries.latent.size(-1)};
  read_queries_and_outputs();
  problem_.q_latent = queries.latent.head_tensor();
  problem_.k = views.k;
  problem_.v = views.v;
  if (cache.has_rope) appends ? memory_.write(k_) : memory_.read(k_);
  appends ? memory_.write(v_) : memory_.read(v_);
  memory_.read(q_);
  memory_.read(queries.latent);

  read_batching(*batching, args.key_lists, queries.latent, v_, appends);
  sparsity_.extra = read_extra_cache(memory_, args.extra_cache, queries, problem_.v.dtype);
  problem_.rules = read_mask_rules(masking_of(args));
  problem_.scoring.scale = read_mla_scale(args.scale);
  problem_.scoring.sink_logits = read_sink_logits(memory_, args.sink_logits, problem_.shape.heads);
  problem_.scales = read_mla_scales(memory_, args, problem_.batching.batch);

  std::optional<NewTokens> appended;
  if (appends) {
    read_append(appended.emplace(read_new_tokens(memory_, *append, cache, format)), append->cu_seqlens_new);
    check_divisor("kv_scale", problem_.scales.k);
  }
  forbid(!queries.has_rope && is_given(*Versioned("rotary", args.rotary)), "rotary",
         "rotates the rope parts, and there are none; leave it out");
  read_rotary(args.rotary, appended);
  if (format != DType::kAbsent) {
    forbid(is_given(args.kv_scale), "kv_scale", "has no use with records, which hold their own scales; leave it out");
    forbid(problem_.rotary.keys == core::RotatedKeys::kAll, "rotary.keys",
           R"("all" cannot go with records; rotate the keys as they are appended)");
  }
  read_scheduling(args.scheduling);
  attach_sparsity();
}

void AttentionCall::read_queries_and_outputs() {
  check_output(out_, q_, v_, problem_.shape.dim_v);
  problem_.q = q_.head_tensor();
  problem_.out = out_.head_tensor();
  memory_.write(out_);
  if (lse_) {
    problem_.lse = read_lse(*lse_, out_);
    memory_.write(*lse_);
  }
}

void AttentionCall::read_batching(const heedful_batching& options, const heedful_key_lists* lists,
                                  const TensorArgument& queries, const TensorArgument& keys, bool appends) {
  read_query_batching(memory_, options, queries, problem_.batching);
  sparsity_.lists = read_key_lists(memory_, lists, queries, problem_.shape.kv_heads);
  if (!sparsity_.lists.name_slots) return read_key_batching(memory_, options, keys, problem_.batching);
  forbid(appends, "append", "cannot go with lists of slots; write the new tokens to their slots beforehand");
  forbid_key_batching(options, "has no use with lists of slots, which place every key; give one or the other");
  problem_.batching.k_rows = problem_.batching.batch;
}

void AttentionCall::attach_sparsity() {
  check_options_beside_lists(problem_, sparsity_);
  if (sparsity_) problem_.sparsity = &sparsity_;
}

void AttentionCall::read_append(const NewTokens& tokens, const heedful_tensor& cu_seqlens_new) {
  read_append_batching(memory_, cu_seqlens_new, tokens.k, problem_.batching);
  problem_.k_new = tokens.k.head_tensor();
  problem_.v_new = tokens.v.head_tensor();
}

void AttentionCall::read_rotary(const heedful_rotary* given, const std::optional<NewTokens>& appended) {
  const Versioned rotary("rotary", given);
  if (is_given(*rotary)) problem_.rotary = read_attention_rotary(memory_, *rotary, q_, k_, appended, problem_.batching);
}

void AttentionCall::read_scheduling(const heedful_scheduling* given) {
  const Versioned scheduling("scheduling", given);
  forbid(is_given(scheduling->splits) && is_given(scheduling->splits_per_sequence), "splits",
         "got both a number and splits_per_sequence; give one");
  core::Scheduling& result = problem_.scheduling;
  result.splits = count_at_least("splits", scheduling->splits, 1).value_or(0);
  result.splits_per_sequence =
      read_per_sequence(memory_, "splits_per_sequence", scheduling->splits_per_sequence, problem_.batching.batch);
  result.sm_margin = count_at_least("sm_margin", scheduling->sm_margin, 0);
  result.batch_invariant = scheduling->batch_invariant != 0;
  if (plan_ == nullptr && scheduling->plan != nullptr) {
    plan_ = scheduling->plan;
    const heedful_tensor bytes = plan_bytes(*plan_, device());
    if (bytes.data != nullptr) memory_.read({"plan", bytes});
  }
  if (plan_ == nullptr) return;
  result.plan = plan_->data;
  result.plan_shape = planned_shape(*plan_);
}

}  // namespace heedful::api
