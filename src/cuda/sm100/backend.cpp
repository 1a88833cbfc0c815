#include "cuda/sm100/backend.hpp"

#include <numeric>

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/devices.hpp"
#include "cuda/sm100/config.hpp"
#include "cuda/sparse/launch.hpp"

namespace heedful::sm100 {
namespace {

constexpr int32_t kComputeCapability = 100;  // code for sm_100a runs on no other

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
  core::fail(HEEDFUL_UNSUPPORTED, "backend: got sm100, which has a kernel for dense mla_decode alone; use sm80 for ",
             operation);
}

void launch(const gpu::Launch& launch) {
  const core::Problem& problem = launch.call.problem;
  const Loading loading = loading_for(problem);
  const bool by_tma = loading == Loading::kTma;
  const BoxShape box{1, box_keys(problem.batching)};
  const auto map_of = [&](const core::HeadTensor& cache, int32_t dim) {
    if (!by_tma) return RaggedTensorMap{};
    RaggedTensorMap rows = make_tensor_map(cache, 1, dim, box, launch.scratch);
    rows.map.allow_small_memory();  // the map's sizes say nothing of the tensor's
    return rows;
  };
  gpu::launch(launch.instance<core::DType>().kernel, launch.grid, launch.execution,
              Parameters{.latent_map = map_of(problem.v, problem.shape.dim_v),
                         .rope_map = map_of(problem.k, problem.shape.dim),
                         .loading = loading,
                         .key_grid = key_grid(problem.batching, box, by_tma),
                         .call = launch.call});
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
  void offer_kernels(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) const override {
    if (!problem.q_latent) refuse("attention");
    if (sparse::is_needed(problem)) refuse("key lists, records, or a cache with no rope part");
    if (target.machine.sms < kCtas) {
      core::fail(HEEDFUL_UNSUPPORTED, "sm_margin: got ", problem.scheduling.sm_margin,
                 ", which leaves one SM; sm100 needs two");
    }
    const Instance& instance = instance_for(problem.q.dtype);
    // The last three figures are those of Hopper's MLA kernel, since this one has not been timed.
    offers.add({.dispatch = plan::Dispatch::kChains,
                .rows = kRows,
                .tile_keys = kTileKeys,
                .dim = kLatent + gpu::kMaxRopeChannels,
                .dim_v = kLatent,
                .cluster = kCtas,
                .tiles_in_flight = 1,
                .efficiency = 0.7F,
                .item_time = 4,
                .start_time = 3},
               {.launch = launch,
                .instance = &instance,
                .name = instance.name,
                .gathers = loading_for(problem) != Loading::kTma});
  }

  std::string capabilities() const override { return "10.0"; }
};

}  // namespace

const core::Backend& backend() {
  static const BlackwellBackend instance;
  return instance;
}

}  // namespace heedful::sm100
