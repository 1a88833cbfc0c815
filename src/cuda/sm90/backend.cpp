#include "cuda/sm90/backend.hpp"

#include "core/error.hpp"
#include "cuda/common/make_plan.hpp"
#include "cuda/common/operations.hpp"
#include "cuda/devices.hpp"
#include "cuda/sm90/route.hpp"
#include "plan/key_copy.hpp"

namespace heedful::sm90 {
namespace {

constexpr int32_t kComputeCapability = 90;

std::string_view kernel_names(const Route& route) {
  thread_local std::string names;
  names.clear();
  const auto add = [](const auto& choice) {
    if (choice) names.append(names.empty() ? "" : " + ").append(choice->instance->name);
  };
  add(route.prefill);
  add(route.decode);
  add(route.mla);
  return names;
}

std::byte* first_line(void* workspace) {
  return std::bit_cast<std::byte*>(core::round_up<uintptr_t>(std::bit_cast<uintptr_t>(workspace), gpu::kLineAlignment));
}

// What a plan at `memory` holds for this call.
gpu::PlanRequest plan_at(void* memory, const core::Problem& problem, const Route& route) {
  gpu::PlanRequest request;
  request.decoded = route.decoded();
  if (problem.batching.uniform()) return request;
  if (route.prefill) {
    request.prefill = static_cast<plan::PrefillPlan*>(memory);
    request.cut = route.prefill->cut;
    request.workers = route.multiprocessors / route.prefill->cluster;
  }
  if (route.decode || route.mla) {
    request.sequences =
        reinterpret_cast<plan::PlannedSequence*>(static_cast<std::byte*>(memory) + route.regions.planned_sequences);
  }
  return request;
}

// The caller's plan, or else one made now. The decode kernel needs none.
gpu::PlanRequest obtain_plan(const core::Problem& problem, const Route& route, const core::Execution& execution) {
  if (problem.scheduling.plan != nullptr) return plan_at(const_cast<void*>(problem.scheduling.plan), problem, route);
  gpu::PlanRequest request = plan_at(first_line(execution.workspace) + route.regions.own_plan, problem, route);
  request.sequences = nullptr;
  if (request.prefill != nullptr) gpu::make_plan(problem, request, execution);
  return request;
}

class HopperBackend final : public core::Backend {
 public:
  bool runs_on(int32_t device) const override {
    return gpu::devices().list[device].compute_capability == kComputeCapability;
  }

  std::string detail(int32_t device) const override {
    const gpu::Device& gpu = gpu::devices().list[device];
    if (runs_on(device)) return gpu.name;
    return core::concat("needs compute capability 9.0, and the ", gpu.name, " has ", gpu.compute_capability / 10, ".",
                        gpu.compute_capability % 10);
  }

  core::KernelChoice choose(const core::Problem& problem, int32_t device) const override {
    const Route chosen = route(problem, device);
    return {kernel_names(chosen), chosen.regions.workspace_end, chosen.regions.plan_end};
  }

  void attend(const core::Problem& given, const core::Execution& execution) const override {
    const Route chosen = route(given, execution.device);
    const gpu::DeviceScope scope(execution.device);
    auto* const workspace = first_line(execution.workspace);
    auto predecessor = gpu::Predecessor::kUnknown;
    if (given.k_new && gpu::append_kv(core::append_of(given), execution)) predecessor = gpu::Predecessor::kAppend;
    if (given.q.outers == 0 || given.q.tokens == 0) return;

    core::Problem problem = given;
    if (plan::reads_key_copy(given)) {
      problem.k = plan::key_copy(given, workspace + chosen.regions.key_copy);
      gpu::copy_turned_keys(given, problem.k, execution);
      predecessor = gpu::Predecessor::kUnknown;
    }
    const gpu::PlanRequest plan = obtain_plan(problem, chosen, execution);
    if (chosen.prefill) {
      prefill::launch(problem, *chosen.prefill, chosen.multiprocessors, plan.prefill, workspace, execution);
      predecessor = gpu::Predecessor::kPrefill;
    }
    if (chosen.mla) {
      mla::launch(problem, *chosen.mla, plan.sequences, workspace + chosen.regions.parts, predecessor, execution);
    }
    if (chosen.decode) {
      decode::launch(problem, *chosen.decode, plan.sequences, workspace + chosen.regions.parts, predecessor, execution);
    }
  }

  void update_plan(const core::Problem& problem, const core::Execution& execution, void* plan) const override {
    if (problem.batching.uniform()) return;
    const gpu::DeviceScope scope(execution.device);
    gpu::make_plan(problem, plan_at(plan, problem, route(problem, execution.device)), execution);
  }

  void append_kv(const core::AppendProblem& problem, const core::Execution& execution) const override {
    const gpu::DeviceScope scope(execution.device);
    gpu::append_kv(problem, execution);
  }

  void apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const override {
    const gpu::DeviceScope scope(execution.device);
    gpu::apply_rotary(problem, execution);
  }

  void merge_states(const core::MergeProblem& problem, const core::Execution& execution) const override {
    const gpu::DeviceScope scope(execution.device);
    gpu::merge_states(problem, execution);
  }
};

}  // namespace

const core::Backend& backend() {
  static const HopperBackend instance;
  return instance;
}

}  // namespace heedful::sm90
