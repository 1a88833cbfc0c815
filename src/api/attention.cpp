// The C ABI of attention, MLA and their plans. Each call validates, chooses a kernel, checks the buffers, and only then
// runs.
#include "api/attention_call.hpp"
#include "api/dispatch.hpp"
#include "api/fixed_text.hpp"
#include "api/plan_signature.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

// A call that a back end has accepted.
template <class Args>
struct Accepted {
  Accepted(const Args* given_args, const heedful_execution* given_execution, Touches touches,
           const heedful_plan* plan_to_fill = nullptr)
      : args("args", &required("args", given_args)),
        execution("execution", given_execution),
        call(*args, *execution, touches, plan_to_fill),
        target(choose_target(*execution, call.device())),
        choice(target.backend.choose(call.problem(), target.device)) {}

  Versioned<Args> args;
  Versioned<heedful_execution> execution;
  AttentionCall call;
  Target target;
  core::KernelChoice choice;
};

template <class Args>
void attend(const Args* args, const heedful_execution* given_execution) {
  const Accepted accepted(args, given_execution, Touches::kEverything);
  const AttentionCall& call = accepted.call;
  const heedful_execution& execution = *accepted.execution;
  if (const heedful_plan* plan = call.plan()) {
    check_plan_signature(*plan, call.problem(), accepted.target);
    check_buffer("plan", plan->data, plan->bytes, accepted.choice.plan_bytes);
  }
  check_buffer("workspace", execution.workspace, execution.workspace_bytes, accepted.choice.workspace_bytes);
  accepted.target.backend.attend(call.problem(), backend_execution(execution, accepted.target));
}

template <class Args>
void update_plan(const Args* args, const heedful_execution* execution, heedful_plan& plan) {
  const Accepted accepted(args, execution, Touches::kLengths, &plan);
  const core::Problem& problem = accepted.call.problem();
  check_buffer("plan", plan.data, plan.bytes, accepted.choice.plan_bytes);
  accepted.target.backend.update_plan(problem, backend_execution(*accepted.execution, accepted.target), plan.data);
  sign_plan(plan, problem, accepted.target, accepted.choice);
}

template <class Args>
heedful_explanation explain(const Args* args, const heedful_execution* execution) {
  const Accepted accepted(args, execution, Touches::kNothing);
  heedful_explanation explanation{};
  copy_text(explanation.backend, accepted.target.name);
  copy_text(explanation.kernel, accepted.choice.kernel);
  explanation.workspace_bytes = accepted.choice.workspace_bytes;
  explanation.plan_bytes = accepted.choice.plan_bytes;
  return explanation;
}

}  // namespace
}  // namespace heedful::api

namespace api = heedful::api;

heedful_status heedful_attention(const heedful_attention_args* args, const heedful_execution* execution) {
  return api::guarded([&] { api::attend(args, execution); });
}

heedful_status heedful_attention_explain(const heedful_attention_args* args, const heedful_execution* execution,
                                         heedful_explanation* explanation) {
  return api::guarded([&] { api::store_versioned("explanation", explanation, api::explain(args, execution)); });
}

heedful_status heedful_attention_workspace(const heedful_attention_args* args, const heedful_execution* execution,
                                           size_t* bytes) {
  return api::guarded([&] { api::required("bytes", bytes) = api::explain(args, execution).workspace_bytes; });
}

heedful_status heedful_plan_update(const heedful_attention_args* args, const heedful_execution* execution,
                                   heedful_plan* plan) {
  return api::guarded([&] { api::update_plan(args, execution, api::required("plan", plan)); });
}

heedful_status heedful_mla_decode(const heedful_mla_decode_args* args, const heedful_execution* execution) {
  return api::guarded([&] { api::attend(args, execution); });
}

heedful_status heedful_mla_decode_explain(const heedful_mla_decode_args* args, const heedful_execution* execution,
                                          heedful_explanation* explanation) {
  return api::guarded([&] { api::store_versioned("explanation", explanation, api::explain(args, execution)); });
}

heedful_status heedful_mla_decode_workspace(const heedful_mla_decode_args* args, const heedful_execution* execution,
                                            size_t* bytes) {
  return api::guarded([&] { api::required("bytes", bytes) = api::explain(args, execution).workspace_bytes; });
}

heedful_status heedful_mla_decode_plan_update(const heedful_mla_decode_args* args, const heedful_execution* execution,
                                              heedful_plan* plan) {
  return api::guarded([&] { api::update_plan(args, execution, api::required("plan", plan)); });
}
