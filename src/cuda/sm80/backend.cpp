#include "cuda/sm80/backend.hpp"

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/devices.hpp"
#include "cuda/packed/launch.hpp"
#include "cuda/sm80/route.hpp"

namespace heedful::sm80 {
namespace {

constexpr int32_t kOnlyCapability = HEEDFUL_SM80_CODE;  // 0 unless the build names one

void launch(const core::Problem& problem, const Choice& choice, std::byte* workspace,
            const core::Execution& execution) {
  const plan::PartialSpace& partials = choice.layout.partials;
  const Parameters parameters{
      .output_in_chunks = stores_in_chunks(problem),
      .rows_evenly_spaced =
          problem.batching.page_size == 0 && !plan::reads_key_copy(problem) &&
          (problem.shape.dim | problem.shape.dim_v) * core::element_bytes(problem.v.dtype) % gpu::kAlignment == 0,
      .stages = choice.stages,
      .order = choice.order,
      .counters = gpu::counters_after(partials, workspace),
      .partials = lists_partials(choice.role()) ? gpu::PartialList::after(partials, workspace) : nullptr,
      .call = gpu::DecodeCall::of(problem, choice.layout.schedule, plan::planned_sequences(problem), workspace,
                                  gpu::Predecessor::kUnknown, execution)};
  gpu::Grid grid = parameters.call.grid();
  grid.shared_bytes = choice.shared_bytes();
  gpu::launch(choice.instance->kernel, grid, execution, parameters);
  gpu::combine_partials(parameters.call, parameters.partials, partials.count, execution);
}

class MmaBackend : public gpu::GpuBackend {
 public:
  bool runs_on(int32_t device) const final {
    const int32_t capability = gpu::devices().list[device].compute_capability;
    return kOnlyCapability != 0 ? capability == kOnlyCapability : serves(capability);
  }

 private:
  core::KernelChoice choose_kernels(const core::Problem& problem, int32_t device) const final {
    const size_t plan_bytes = plan::planned_sequences_bytes(problem.batching.batch);
    if (problem.scoring.sums_in_fp16) {
      const packed::Route chosen = packed::route(problem, device);
      return {chosen.kernel, chosen.workspace_bytes, plan_bytes};
    }
    const Route chosen = route(problem, instances(problem), device);
    return {gpu::kernel_names(chosen.prompts, chosen.steps), chosen.workspace_bytes, plan_bytes};
  }

  void launch_kernels(const core::Problem& problem, const core::Execution& execution) const final {
    if (problem.scoring.sums_in_fp16) return packed::pack_and_attend(problem, execution);
    const Route chosen = route(problem, instances(problem), execution.device);
    std::byte* const workspace = gpu::first_line(execution.workspace);
    const auto prepared = gpu::prepare_keys(problem, true, workspace, execution);
    if (!prepared) return;
    for (const std::optional<Choice>& choice : {chosen.prompts, chosen.steps}) {
      if (choice) launch(prepared->problem, *choice, workspace + chosen.partials_offset, execution);
    }
  }

  std::string capabilities() const final {
    return kOnlyCapability != 0 ? core::concat(kOnlyCapability / 10, ".", kOnlyCapability % 10) : usual_capabilities();
  }

  virtual bool serves(int32_t capability) const = 0;
  virtual const char* usual_capabilities() const = 0;
  virtual std::span<const Instance> instances(const core::Problem& problem) const = 0;
};

#ifdef HEEDFUL_WITH_SM80
class AmpereBackend final : public MmaBackend {
  // Hopper is left out: it has kernels of its own, and its driver would have to compile these first.
  bool serves(int32_t capability) const override { return capability >= 80 && capability != 90; }
  const char* usual_capabilities() const override { return "8.x, or 10.0 and up"; }
  std::span<const Instance> instances(const core::Problem& problem) const override {
    return problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances();
  }
};
#endif

#ifdef HEEDFUL_WITH_SM75
class TuringBackend final : public MmaBackend {
  bool serves(int32_t capability) const override { return capability == 75; }
  const char* usual_capabilities() const override { return "7.5"; }
  std::span<const Instance> instances(const core::Problem& problem) const override {
    if (problem.q.dtype != core::DType::kBFloat16) return turing_instances();
    core::fail(HEEDFUL_INVALID_TYPE, problem.q_latent ? "q_latent" : "q",
               ": got bfloat16, for which Turing has no arithmetic; use float16",
               problem.q_latent ? "" : R"(, or accumulate="fp16")");
  }
};
#endif

}  // namespace

#ifdef HEEDFUL_WITH_SM80
const core::Backend& backend() {
  static const AmpereBackend instance;
  return instance;
}
#endif

#ifdef HEEDFUL_WITH_SM75
const core::Backend& turing_backend() {
  static const TuringBackend instance;
  return instance;
}
#endif

}  // namespace heedful::sm80
