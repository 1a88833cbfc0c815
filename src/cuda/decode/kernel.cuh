// The decode kernel of every GPU family, for up to 64 rows at a time. Memory bounds it, so mma.sync keeps up.
//
// A short call's time is one thread's way from its task to its first load, and from its last tile to its store. So the
// four warps have no roles and hand nothing to each other. Two CTAs on an SM hide each other's starts and ends.
#pragma once

#include "cuda/decode/launch.hpp"
#include "cuda/decode/mainloop.cuh"
#include "cuda/decode/trimming_loader.cuh"

namespace heedful::decode {

template <int kTarget, DType kType, size_t kIndex>
inline constexpr Config kConfigAt = configs<kTarget, kType>()[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <int kTarget, DType kType, size_t kIndex>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Parameters parameters) {
  constexpr Config kConfig = kConfigAt<kTarget, kType, kIndex>;
  constexpr Config kStacks = kConfig.for_stacks(kTarget);
  constexpr bool kHasTwoLoops = kConfig.has_loop_for_stacks(kTarget);
  constexpr Config kFirst = kHasTwoLoops ? kConfig : kStacks;
  using FirstLoader = std::conditional_t<kConfig.kind == Kind::kGeneral, TrimmingLoader<kFirst>, Loader<kFirst>>;
  const gpu::Call& call = parameters.call;
  const Shared<kFirst> shared(parameters);
  gpu::wait_for_inputs(call);
  const int warp = arch::warp();
  // Every thread works out the item for itself, which is quicker than sharing it.
  core::WorkItem item;
  auto cursor = gpu::ChainCursor<>::start();
  auto stacks = gpu::SharedCursor::start();
  const auto take_shared = [&] {
    return cursor.may_have_shared_tasks(call) && stacks.make_next<kConfig.tile_keys(), kThreads>(item, call, 1, true);
  };
  for (;;) {
    cursor.template make_next<kConfig.tile_keys()>(item, call, 1, true);
    if (item.sequence == plan::kNone && (kHasTwoLoops || !take_shared())) break;
    attend<FirstLoader>(parameters, shared, item, warp);
  }
  // This loop comes last, since code far from a kernel's start takes microseconds longer to fetch.
  if constexpr (kHasTwoLoops) {
    while (take_shared()) attend<Loader<kStacks>>(parameters, Shared<kStacks>(parameters), item, warp);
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
