// A warpgroup's QK and PV GEMMs with wgmma, for kernels that wait for each one to end.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::tile {

// queries_of(step) gives a step of Q, in shared memory or in registers.
template <DType kType, int kChannels, int kKeys, class QueriesOf, class Keys>
HEEDFUL_DEVICE void wgmma_qk(Fragment<kKeys>& scores, QueriesOf queries_of, const Keys& keys) {
  const auto k = arch::SharedOperand::at(keys.address());
  arch::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2 * kChannels / arch::kStepBytes; ++step) {
    arch::wgmma<kType, arch::Along::kK>(scores.values, queries_of(step), k.advanced(arch::step_along_rows<Keys>(step)),
                                        step > 0);
  }
  arch::wgmma_commit();
  arch::wgmma_wait<0>(scores.values);
}

// Adds PV to the accumulator.
template <DType kType, int kChannels, int kKeys, class Values>
HEEDFUL_DEVICE void wgmma_pv(Fragment<kChannels>& acc, const OperandA<kKeys>& probs, const Values& values) {
  const auto v = arch::SharedOperand::at(values.address(), Values::kPanelBytes);
  arch::wgmma_fence();
#pragma unroll
  for (int step = 0; step < probs.kSteps; ++step)
    arch::wgmma<kType, arch::Along::kN>(acc.values, probs.steps[step], v.advanced(arch::step_down_rows(step)), true);
  arch::wgmma_commit();
  arch::wgmma_wait<0>(acc.values);
}

}  // namespace heedful::tile
