#include "cuda/sm80/backend.hpp"

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/common/make_plan.hpp"
#include "cuda/devices.hpp"
#include "cuda/sm80/route.hpp"

namespace heedful::sm80 {
namespace {

constexpr int32_t kOnlyCapability = HEEDFUL_SM80_CODE;  // 0 unless the build names one

void launch(const core::Problem& problem, const Choice& choice, std::byte* workspace,
            const core::Execution& execution) {
  const plan::PartSpace& parts = choice.layout.parts;
  const auto* const plan =
      static_cast<const plan::PlannedSequence*>(problem.batching.uniform() ? nullptr : problem.scheduling.plan);
  const Parameters parameters{
      .output_in_chunks = stores_in_chunks(problem),
      .rows_in_line =
          problem.batching.page_size == 0 && !plan::reads_key_copy(problem) &&
          (problem.shape.dim | problem.shape.dim_v) * core::element_bytes(problem.v.dtype) % gpu::kAlignment == 0,
      .parts = parts.slots == 0 ? nullptr : reinterpret_cast<gpu::PartList*>(workspace + parts.bytes()),
      .call = gpu::DecodeCall::of(problem, choice.layout.cut, plan, workspace, gpu::Predecessor::kUnknown, execution)};
  gpu::launch(choice.instance->kernel, parameters.call.grid(), execution, parameters);
  if (parts.slots != 0) gpu::merge_parts(parameters.call, parameters.parts, parts.slots, execution);
}

class AmpereBackend final : public gpu::GpuBackend {
 public:
  // Hopper has kernels of its own, and would have to compile these first.
  bool runs_on(int32_t device) const override {
    const int32_t capability = gpu::devices().list[device].compute_capability;
    return kOnlyCapability != 0 ? capability == kOnlyCapability : capability >= 80 && capability != 90;
  }

  core::KernelChoice choose(const core::Problem& problem, int32_t device) const override {
    const Route chosen = route(problem, device);
    return {gpu::kernel_names(chosen.prefill, chosen.decode), chosen.workspace_bytes,
            (problem.batching.batch + size_t{1}) * sizeof(plan::PlannedSequence)};
  }

  void attend(const core::Problem& problem, const core::Execution& execution) const override {
    const Route chosen = route(problem, execution.device);
    const gpu::DeviceScope scope(execution.device);
    std::byte* const workspace = gpu::first_line(execution.workspace);
    const auto prepared = gpu::prepare_keys(problem, true, workspace, execution);
    if (!prepared) return;
    for (const std::optional<Choice>& choice : {chosen.prefill, chosen.decode}) {
      if (choice) launch(prepared->problem, *choice, workspace + chosen.parts_offset, execution);
    }
  }

  void update_plan(const core::Problem& problem, const core::Execution& execution, void* plan) const override {
    if (problem.batching.uniform()) return;
    const gpu::DeviceScope scope(execution.device);
    gpu::PlanRequest request;
    request.sequences = static_cast<plan::PlannedSequence*>(plan);
    gpu::make_plan(problem, request, execution);
  }

 private:
  std::string capabilities() const override {
    return kOnlyCapability != 0 ? core::concat(kOnlyCapability / 10, ".", kOnlyCapability % 10) : "8.x, or 10.0 and up";
  }
};

}  // namespace

const core::Backend& backend() {
  static const AmpereBackend instance;
  return instance;
}

}  // namespace heedful::sm80
