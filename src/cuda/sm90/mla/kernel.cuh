// The Hopper MLA decode kernel: one persistent CTA per SM, with a producer, a QK and two PV warpgroups.
//
//   QK warpgroup     QK(n+1) ...........  softmax(n+1) ...
//   PV warpgroup 0   PV(n) ...
//   PV warpgroup 1                        PV(n) ...
//
// The register file holds the output accumulator (half in each PV warpgroup), most of Q (in the QK warpgroup), and
// little else. That leaves shared memory for two and a half tiles, each of which is loaded once for both QK and PV.
#pragma once

#include "cuda/sm90/mla/listed_producer.cuh"
#include "cuda/sm90/mla/pv_warpgroup.cuh"
#include "cuda/sm90/mla/qk_warpgroup.cuh"

namespace heedful::sm90::mla {

template <Config kConfig>
HEEDFUL_DEVICE void run_cta(const ParametersOf<kConfig.listed>& parameters) {
  // ptxas gives wgmma no register below the 24th, so an accumulator of 128 needs 160. All four counts sum to 512.
  constexpr int kPvRegisters = kConfig.latent == 512 ? 160 : 128;
  constexpr int kQkRegisters = kConfig.listed ? 152 : 168;
  constexpr int kProducerRegisters = 512 - kQkRegisters - (kPvGroups * kPvRegisters);
  auto& shared = arch::dynamic_shared<Shared<kConfig>>();
  if (threadIdx.x == kThreads - 1) shared.init(parameters);
  if (threadIdx.x == kThreads - 1 - arch::kWarpThreads) {
    arch::prefetch_tensor_map(parameters.q_latent_map.map);
    arch::prefetch_tensor_map(parameters.q_rope_map.map);
    if (!parameters.gathers) arch::prefetch_tensor_map(parameters.latent_map.map);
    if (!parameters.gathers) arch::prefetch_tensor_map(parameters.rope_map.map);
  }
  if constexpr (kConfig.listed) {
    if (arch::warp() == 0) shared.lists.at->passes.init();
    if (threadIdx.x == arch::kWarpThreads) shared.init_lists(parameters);
  }
  if (parameters.cluster > 1) arch::arrive_at_cluster();
  shared.items.template publish_first<kTileKeys>(parameters.call, parameters.key_grid, shared.item_amender(parameters));
  if (parameters.cluster > 1) arch::wait_for_cluster();

  const int warpgroup = arch::warp() / kWarpgroupWarps;
  // Each role computes the warp index itself, or the index would be spilled.
  const auto warp = [] { return static_cast<int>(static_cast<uint32_t>(arch::warp()) % kWarpgroupWarps); };
  if (arch::comes_first(warpgroup == 0)) {
    arch::release_registers_down_to<kProducerRegisters>();
    if constexpr (!kConfig.listed) {
      Producer<kConfig>(parameters, shared, warp()).run();
    } else if (arch::comes_first(warp() < kListedGatherers)) {
      ListedProducer<kConfig>(parameters, shared, warp()).run();
    } else {
      find_keys(parameters, shared);
    }
  } else if (arch::comes_first(warpgroup == 1)) {
    arch::claim_registers_up_to<kQkRegisters>();
    QkWarpgroup<kConfig>(parameters, shared, warp()).run();
  } else {
    arch::claim_registers_up_to<kPvRegisters>();
    PvWarpgroup<kConfig>(parameters, shared, warpgroup - 2, warp()).run();
  }
  gpu::outlast_predecessor();
  // A CTA's barriers must outlive the last arrival from the other CTA of its cluster.
  if (parameters.cluster > 1) arch::cluster_sync();
}

template <core::DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <core::DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ ParametersOf<kConfigAt<kType, kIndex>.listed> parameters) {
  run_cta<kConfigAt<kType, kIndex>>(parameters);
}

template <core::DType kType>
std::span<const Instance> instances() {
  static const auto list =
      gpu::list_instances<Instance, true, configs<kType>().size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kType, kIndex>;
        static_assert(sizeof(Shared<kConfig>) <= kMaxSharedBytes);
        return Instance{kConfig,
                        name_of(kConfig),
                        {reinterpret_cast<const void*>(kernel<kType, kIndex>), kThreads, sizeof(Shared<kConfig>)}};
      });
  return list;
}

}  // namespace heedful::sm90::mla
