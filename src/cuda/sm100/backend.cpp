#include "cuda/sm100/backend.hpp"

#include <numeric>

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/common/mla_layout.hpp"
#include "cuda/devices.hpp"
#include "cuda/sm100/config.hpp"

namespace heedful::sm100 {
namespace {

constexpr int32_t kComputeCapability = 100;  // code for sm_100a runs on no other

struct Choice {
  const Instance& instance;
  gpu::MlaLayout mla;
  Loading loading;
};

const Instance& instance_for(core::DType queries) {
  const auto only = [](std::span<const Instance> instances) -> const Instance& {
    if (instances.empty()) gpu::refuse_in_sample_build();
    return instances.front();
  };
  if (core::is_fp8(queries)) return only(fp8_instances());
  return only(queries == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances());
}

int32_t box_keys(const core::Batching& batching) { return std::gcd(kHalfKeys, batching.page_size); }

Loading loading_for(const core::Problem& problem) {
  if (problem.v.dtype != problem.q.dtype) return Loading::kConverted;
  return loads_by_tma(problem, box_keys(problem.batching)) ? Loading::kTma : Loading::kGathered;
}

[[noreturn]] void refuse(const char* operation) {
  core::fail(HEEDFUL_UNSUPPORTED, "backend: got sm100, which has a kernel for mla_decode alone; use sm80 for ",
             operation);
}

Choice route(const core::Problem& problem, int32_t device) {
  if (!problem.q_latent) refuse("attention");
  const int32_t clusters = gpu::check_support(problem, device) / kCtas;
  if (clusters == 0) {
    core::fail(HEEDFUL_UNSUPPORTED, "sm_margin: got ", problem.scheduling.sm_margin,
               ", which leaves one SM; sm100 needs two");
  }
  return {instance_for(problem.q.dtype), gpu::lay_out_mla(problem, {kRows, kTileKeys, kLatent}, clusters),
          loading_for(problem)};
}

void launch(const gpu::PreparedCall& prepared, const Choice& choice, std::byte* partials,
            const core::Execution& execution) {
  const core::Problem& problem = prepared.problem;
  const plan::DecodeLayout& layout = choice.mla.layout;
  const bool by_tma = choice.loading == Loading::kTma;
  const BoxShape box{1, box_keys(problem.batching)};
  const auto map_of = [&](const core::HeadTensor& cache, int32_t dim) {
    if (!by_tma) return RaggedTensorMap{};
    RaggedTensorMap rows = make_tensor_map(cache, 1, dim, box, partials);
    rows.map.allow_small_memory();  // the map's sizes say nothing of the tensor's
    return rows;
  };
  const Parameters parameters{
      .latent_map = map_of(problem.v, problem.shape.dim_v),
      .rope_map = map_of(problem.k, problem.shape.dim),
      .loading = choice.loading,
      .key_grid = key_grid(problem.batching, box, by_tma),
      .partials = gpu::PartialList::after(layout.partials, partials),
      .call = gpu::DecodeCall::of(problem, layout.schedule, plan::planned_sequences(problem), partials,
                                  prepared.predecessor, execution),
  };
  gpu::Grid grid = parameters.call.grid(kCtas);
  grid.ctas *= kCtas;
  gpu::launch(choice.instance.kernel, grid, execution, parameters);
  gpu::combine_partials(parameters.call, parameters.partials, layout.partials.count, execution);
}

class BlackwellBackend final : public gpu::GpuBackend {
 public:
  bool runs_on(int32_t device) const override {
    return gpu::devices().list[device].compute_capability == kComputeCapability;
  }

  void pack(std::span<const core::PackProblem>, const core::Execution&) const override { refuse("packing"); }

  void attend_packed(const core::Problem&, const core::PackedOperands&, const core::Execution&) const override {
    refuse("attention_packed");
  }

 private:
  core::KernelChoice choose_kernels(const core::Problem& problem, int32_t device) const override {
    const Choice choice = route(problem, device);
    thread_local std::string name;
    name = choice.instance.name;
    if (choice.loading != Loading::kTma) name += choice.loading == Loading::kGathered ? " gathered" : " fp8 cache";
    return {name, gpu::kLineAlignment + gpu::key_copy_bytes(problem) + choice.mla.partials_bytes,
            plan::planned_sequences_bytes(problem.batching.batch)};
  }

  void launch_kernels(const core::Problem& problem, const core::Execution& execution) const override {
    const Choice choice = route(problem, execution.device);
    std::byte* const workspace = gpu::first_line(execution.workspace);
    if (const auto prepared = gpu::prepare_keys(problem, true, workspace, execution)) {
      launch(*prepared, choice, workspace + gpu::key_copy_bytes(problem), execution);
    }
  }

  std::string capabilities() const override { return "10.0"; }
};

}  // namespace

const core::Backend& backend() {
  static const BlackwellBackend instance;
  return instance;
}

}  // namespace heedful::sm100
