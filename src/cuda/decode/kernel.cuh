// The decode kernel of every GPU family, for up to 64 rows at a time. Memory bounds it, so mma.sync keeps up.
//
// A short call's time is one thread's way from its task to its first load, and from its last tile to its store. So the
// four warps have no roles and hand nothing to each other. Two CTAs on an SM hide each other's starts and ends.
#pragma once

#include "cuda/decode/launch.hpp"
#include "cuda/decode/loads.cuh"
#include "cuda/decode/mainloop.cuh"

namespace heedful::decode {

// Up to dim 128, two CTAs leave registers for PDL to start the combine kernel beside them.
HEEDFUL_RULE constexpr int max_registers(int target, const Config& config) {
  return target >= 90 && config.dim <= 128 && !config.general() ? 192 : 255;
}

template <int kTarget, DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kTarget, kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <int kTarget, DType kType, size_t kIndex>
__global__ void __maxnreg__(max_registers(kTarget, kConfigAt<kTarget, kType, kIndex>))
    kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
  const Shared<kConfig> shared(parameters);
  arch::prefetch_parameters<kThreads>(parameters);
  gpu::wait_for_inputs(parameters.call);
  const int warp = arch::warp();
  // Every thread works out the item for itself, which is quicker than sharing it.
  core::WorkItem item;
  for (auto cursor = gpu::ChainCursor<>::start();;) {
    cursor.template make_next<kConfig.tile_keys()>(item, parameters.call, 1, true);
    if (item.sequence == plan::kNone) break;
    attend<Loader<kConfig>>(parameters, shared, item, warp);
  }
  gpu::outlast_predecessor();
}

template <int kTarget, DType kType>
std::span<const Instance> instances() {
  static const auto list = gpu::list_instances<Instance, true, configs<kTarget, kType>().size()>(
      []<size_t kIndex>(std::index_sequence<kIndex>) {
        constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
        const auto* const entry = reinterpret_cast<const void*>(kernel<kTarget, kType, kIndex>);
        return Instance{
            kConfig, name_of(kConfig), {entry, kThreads, kConfig.shared_bytes(kConfig.max_rows(), kMaxStages)}};
      });
  return list;
}

}  // namespace heedful::decode
