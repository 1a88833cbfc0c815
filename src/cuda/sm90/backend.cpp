#include "cuda/sm90/backend.hpp"

#include "cuda/common/gpu_backend.hpp"
#include "cuda/common/make_plan.hpp"
#include "cuda/devices.hpp"
#include "cuda/sm90/prefill/value_copy.hpp"
#include "cuda/sm90/route.hpp"

namespace heedful::sm90 {
namespace {

constexpr int32_t kComputeCapability = 90;

// Lays out the plan that this call would have at `memory`.
gpu::PlanRequest plan_at(void* memory, const core::Problem& problem, const Route& route) {
  gpu::PlanRequest request;
  request.decoded = route.decoded();
  if (problem.batching.uniform()) return request;
  if (route.prefill) {
    request.prefill = static_cast<plan::PrefillPlan*>(memory);
    request.tiling = route.prefill->tiling;
    request.clusters = route.sms / route.prefill->cluster;
    request.splits_keys = route.prefill->max_partials != 0;
  }
  if (route.decode || problem.q_latent) {
    request.sequences =
        reinterpret_cast<plan::PlannedSequence*>(static_cast<std::byte*>(memory) + route.regions.planned_sequences);
  }
  return request;
}

// Returns the caller's plan, or else makes one now. Only the prefill kernel needs one.
gpu::PlanRequest obtain_plan(const core::Problem& problem, const Route& route, const core::Execution& execution) {
  if (problem.scheduling.plan != nullptr) return plan_at(const_cast<void*>(problem.scheduling.plan), problem, route);
  gpu::PlanRequest request = plan_at(gpu::first_line(execution.workspace) + route.regions.own_plan, problem, route);
  request.sequences = nullptr;
  if (request.prefill != nullptr) gpu::make_plan(problem, request, execution);
  return request;
}

class HopperBackend final : public gpu::GpuBackend {
 public:
  bool runs_on(int32_t device) const override {
    return gpu::devices().list[device].compute_capability == kComputeCapability;
  }

 private:
  core::KernelChoice choose_kernels(const core::Problem& problem, int32_t device) const override {
    const Route chosen = route(problem, device);
    const std::string_view names = gpu::kernel_names(chosen.prefill, chosen.mla, chosen.slim_mla, chosen.decode);
    return {names, chosen.regions.workspace_end, chosen.regions.plan_end,
            chosen.prefill ? chosen.prefill->plan_shape() : 0};
  }

  void launch_kernels(const core::Problem& given, const core::Execution& execution) const override {
    const Route chosen = route(given, execution.device);
    auto* const workspace = gpu::first_line(execution.workspace);
    auto prepared = gpu::prepare_keys(given, !chosen.decode || !chosen.decode->instance->config.appends(),
                                      workspace + chosen.regions.key_copy, execution);
    if (!prepared) return;
    auto& [problem, predecessor] = *prepared;
    const gpu::PlanRequest plan = obtain_plan(problem, chosen, execution);
    if (chosen.prefill) {
      core::Problem prompts = problem;
      if (chosen.copies_values()) {
        prompts.v = prefill::copy_values(problem, workspace + chosen.regions.value_copy, execution);
      }
      prefill::launch(prompts, *chosen.prefill, chosen.sms, plan.prefill, workspace,
                      workspace + chosen.regions.prefill_partials, execution);
      predecessor = gpu::Predecessor::kPrefill;
    }
    if (chosen.mla) {
      mla::launch(problem, *chosen.mla, plan.sequences, workspace + chosen.regions.partials, predecessor, execution);
    }
    if (chosen.slim_mla) {
      slim_mla::launch(problem, *chosen.slim_mla, plan.sequences, workspace + chosen.regions.partials, predecessor,
                       execution);
    }
    if (chosen.decode) {
      decode::launch(problem, *chosen.decode, plan.sequences, workspace + chosen.regions.partials, predecessor,
                     execution);
    }
  }

  void plan_kernels(const core::Problem& problem, const core::Execution& execution, void* plan) const override {
    gpu::make_plan(problem, plan_at(plan, problem, route(problem, execution.device)), execution);
  }

  std::string capabilities() const override { return "9.0"; }
};

}  // namespace

const core::Backend& backend() {
  static const HopperBackend instance;
  return instance;
}

}  // namespace heedful::sm90
