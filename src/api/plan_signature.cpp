#include "api/plan_signature.hpp"

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "api/versioned.hpp"

namespace heedful::api {
namespace {

constexpr int64_t kSigned = 0x6865656466756c03;  // "heedful", then the version of this list

// How a value reads in a message.
enum class Form : uint8_t { kNumber, kBound, kZeroIsNone, kSwitch, kType, kAlignment, kOperation, kHash };

struct Entry {
  const char* option;
  int64_t value;
  Form form = Form::kNumber;
};

Entry on_or_off(const char* option, bool value) { return {option, value ? 1 : 0, Form::kSwitch}; }
Entry given_or_not(const char* option, core::Vector<int32_t> tensor) {
  return on_or_off(option, tensor.data != nullptr);
}
Entry type_of(const char* option, core::DType type) { return {option, static_cast<int64_t>(type), Form::kType}; }
Entry hash_of(const char* option, std::string_view text) {
  return {option, static_cast<int64_t>(std::hash<std::string_view>{}(text)), Form::kHash};
}

auto signature(const core::Problem& problem, const Target& target) {
  // The bindings name every field, so a new option does not compile until it is listed below, or left unused because
  // layers may differ in it.
  const auto& [batch, q_tokens, k_slots, k_rows, new_tokens, max_len_q, max_len_k, page_size, pages, cu_seqlens_q,
               cu_seqlens_k, cu_seqlens_new, seqlens_q, seqlens_k, leftpad_k, cache_rows, page_table] =
      problem.batching;
  const auto& [left, right, sink_tokens, chunk, align_start] = problem.rules;
  const auto& [splits, splits_per_sequence, sm_margin, batch_invariant, plans_itself, plan, plan_shape, clashes] =
      problem.scheduling;
  const bool mla = static_cast<bool>(problem.q_latent);
  return std::to_array<Entry>({
      {"operation", mla ? 1 : 0, Form::kOperation},
      hash_of("backend", target.name),
      {"device index", target.device},
      {"batch", batch},
      {"query tokens", q_tokens},
      {"heads", problem.shape.heads},
      {"kv_heads", problem.shape.kv_heads},
      {mla ? "dim of k_rope" : "dim", problem.shape.dim},
      {mla ? "dim of kv_latent" : "dim of v", problem.shape.dim_v},
      type_of(mla ? "type of q_latent" : "type of q", problem.q.dtype),
      type_of(mla ? "type of kv_latent" : "type of k", problem.k.dtype),
      given_or_not("cu_seqlens_q", cu_seqlens_q),
      given_or_not("cu_seqlens_k", cu_seqlens_k),
      given_or_not("cu_seqlens_new", cu_seqlens_new),
      given_or_not("seqlens_q", seqlens_q),
      given_or_not("seqlens_k", seqlens_k),
      given_or_not("leftpad_k", leftpad_k),
      {"tokens to append", problem.k_new ? new_tokens : core::kUnbounded, Form::kBound},
      {"max_seqlen_q (by default from the shapes)", max_len_q},
      {"max_seqlen_k (by default from the shapes)", max_len_k},
      on_or_off("causal (a right window bound of 0)", right == 0),
      {"left window bound", left, Form::kBound},
      {"right window bound", right, Form::kBound},
      {"sink_tokens", sink_tokens},
      {"chunk", chunk, Form::kZeroIsNone},
      {"align", align_start ? 1 : 0, Form::kAlignment},
      {"splits", splits, Form::kZeroIsNone},
      given_or_not("splits_per_sequence", splits_per_sequence),
      on_or_off("batch_invariant", batch_invariant),
      {"sm_margin", sm_margin},
  });
}

std::string spell(int64_t value, Form form) {
  if (form == Form::kSwitch) return value != 0 ? "set" : "not set";
  if (form == Form::kType) return core::name_of(static_cast<core::DType>(value));
  if (form == Form::kAlignment) return value != 0 ? "start" : "end";
  if (form == Form::kOperation) return value != 0 ? "mla_decode" : "attention";
  const bool none = (form == Form::kBound && value == core::kUnbounded) || (form == Form::kZeroIsNone && value == 0);
  return none ? "none" : std::to_string(value);
}

}  // namespace

void check_plan_struct(const heedful_plan& plan) {
  if (plan.struct_size == sizeof plan) return;
  check_struct_size("plan", plan.struct_size);
  if (plan.struct_size < sizeof plan) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "plan: got struct_size ", plan.struct_size, "; expected ", sizeof plan);
  }
  check_unknown_fields("plan", &plan, plan.struct_size, sizeof plan);
}

void sign_plan(heedful_plan& plan, const core::Problem& problem, const Target& target,
               const core::KernelChoice& choice) {
  const auto entries = signature(problem, target);
  static_assert(entries.size() + 2 <= std::extent_v<decltype(plan.made_for)>);
  int64_t* word = plan.made_for;
  *word++ = kSigned;
  for (const Entry& entry : entries) *word++ = entry.value;
  std::end(plan.made_for)[-1] = choice.plan_shape;
}

int64_t planned_shape(const heedful_plan& plan) { return std::end(plan.made_for)[-1]; }

void check_plan_signature(const heedful_plan& plan, const core::Problem& problem, const Target& target) {
  const int64_t* word = plan.made_for;
  if (*word++ != kSigned) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "plan: is empty; fill it with ",
               problem.q_latent ? "heedful_mla_decode_plan_update" : "heedful_plan_update");
  }
  for (const Entry& entry : signature(problem, target)) {
    const int64_t planned = *word++;
    if (planned == entry.value) continue;
    if (entry.form == Form::kHash) {
      core::fail(HEEDFUL_INVALID_ARGUMENT, "plan: was made for another ", entry.option, " than this call's (",
                 target.name, "); make a plan with this call's options");
    }
    core::fail(HEEDFUL_INVALID_ARGUMENT, "plan: was made for other options: ", entry.option, " was ",
               spell(planned, entry.form), ", and here is ", spell(entry.value, entry.form),
               "; make a plan with this call's options");
  }
}

}  // namespace heedful::api
