// The C ABI of an append on its own.
#include "api/dispatch.hpp"
#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

constexpr const char* kUnused = "has no use in append_kv; leave it out";

void forbid_query_options(const heedful_batching& batching, const heedful_scales& scales,
                          const heedful_rotary& rotary) {
  forbid(is_given(batching.cu_seqlens_q), "cu_seqlens_q", kUnused);
  forbid(is_given(batching.max_seqlen_q), "max_seqlen_q", kUnused);
  forbid(is_given(batching.seqlens_q), "seqlens_q", kUnused);
  forbid(is_given(batching.leftpad_k), "leftpad_k", kUnused);
  forbid(is_given(scales.q_scale), "q_scale", kUnused);
  forbid(is_given(scales.out_scale), "out_scale", kUnused);
  forbid(is_given(rotary.positions_q), "rotary.positions_q", kUnused);
  forbid(rotary.keys != HEEDFUL_ROTATE_DEFAULT && rotary.keys != HEEDFUL_ROTATE_NEW_KEYS, "rotary.keys",
         R"(append_kv rotates the new keys; use "new", or leave it unset)");
}

core::Rotary read_rotary(const CallMemory& memory, const heedful_rotary& options, const TensorArgument& k_new,
                         bool by_slots) {
  core::Rotary rotary = read_rotary_tables(memory, options, k_new);
  forbid(by_slots && !is_given(options.positions_k), "rotary.positions_k",
         "is required with slots, which say nothing of a token's position");
  rotary.keys = core::RotatedKeys::kNew;
  rotary.positions_k = read_per_token(memory, "rotary.positions_k", options.positions_k, k_new.token_shape());
  return rotary;
}

void append_kv(const heedful_append_kv_args& args, const heedful_execution& execution) {
  const Versioned append("append", args.append);
  const Versioned batching("batching", args.batching);
  const Versioned scales("scales", args.scales);
  const Versioned rotary("rotary", args.rotary);
  forbid_query_options(*batching, *scales, *rotary);

  const TensorArgument k("k_cache", args.k_cache);
  const TensorArgument v("v_cache", args.v_cache);
  check_pair(k, v);
  CallMemory memory(k, Touches::kEverything);
  memory.write(k);
  memory.write(v);
  const NewTokens tokens = read_new_tokens(memory, *append, k, v);

  core::AppendProblem problem;
  problem.shape = {.heads = k.size(-2), .kv_heads = k.size(-2), .dim = k.size(-1), .dim_v = v.size(-1)};
  problem.k = k.head_tensor();
  problem.v = v.head_tensor();
  problem.k_new = tokens.k.head_tensor();
  problem.v_new = tokens.v.head_tensor();

  const bool by_slots = is_given(args.slots);
  const int32_t batch = appended_batch(*append, tokens.k);
  if (by_slots) {
    constexpr const char* kReplaced = "has no use with slots, which place every token; give one or the other";
    forbid_key_batching(*batching, kReplaced);
    forbid(is_given(append->cu_seqlens_new), "cu_seqlens_new", kReplaced);
    problem.slots = read_slots(memory, args.slots, tokens.k);
  } else {
    forbid(!is_given(batching->seqlens_k), "seqlens_k",
           "is absent; append_kv needs it or slots, to know where to write");
    problem.batching.batch = batch;
    read_append_batching(memory, append->cu_seqlens_new, tokens.k, problem.batching);
    read_key_batching(memory, *batching, k, problem.batching);
  }
  problem.k_scale = read_head_factor(memory, "k_scale", scales->k_scale, batch, problem.shape.kv_heads);
  problem.v_scale = read_head_factor(memory, "v_scale", scales->v_scale, batch, problem.shape.kv_heads);
  check_divisor("k_scale", problem.k_scale);
  check_divisor("v_scale", problem.v_scale);
  if (is_given(*rotary)) problem.rotary = read_rotary(memory, *rotary, tokens.k, by_slots);

  const Target target = choose_target(execution, memory.device());
  target.backend.append_kv(problem, backend_execution(execution, target));
}

}  // namespace
}  // namespace heedful::api

heedful_status heedful_append_kv(const heedful_append_kv_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::append_kv, args, execution);
}
