// The warpgroup that turns FP8 tiles of K and V into 16-bit ones.
#pragma once

#include "cuda/sm90/prefill/shared.cuh"
#include "cuda/tile/widen.cuh"

namespace heedful::sm90::prefill {

template <Config kConfig>
class Widener {
 public:
  HEEDFUL_DEVICE Widener(const Parameters& parameters, Shared<kConfig>& shared)
      : shared_(shared), cache_type_(parameters.problem.v.dtype) {}

  HEEDFUL_DEVICE void run() {
    ItemReader<kConfig> reader;
    RingCursor<kConfig.key_stages> keys;
    RingCursor<kConfig.value_stages> values;
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      for (int left = arch::uniform(item->tiles); left > 0;
           --left, narrow_.advance(), keys.advance(), values.advance()) {
        if constexpr (kConfig.widens_keys()) {
          pass_on<kConfig.score_type()>(shared_.narrow_k, shared_.narrow_k_handover, shared_.k, shared_.k_handover,
                                        keys);
        }
        pass_on<kConfig.value_type()>(shared_.narrow_v, shared_.narrow_v_handover, shared_.v, shared_.v_handover,
                                      values);
      }
    }
  }

 private:
  template <DType kTo, class Narrow, class Wide, int kStages>
  HEEDFUL_DEVICE void pass_on(Narrow& from, Handover* from_handovers, Wide* to, Handover* to_handovers,
                              RingCursor<kStages> cursor) {
    Handover& source = from_handovers[narrow_.slot()];
    Handover& destination = to_handovers[cursor.slot()];
    source.loaded.wait(narrow_.parity());
    destination.consumed.wait(cursor.parity() ^ 1U);
    arch::with_fp8_type(kConfig.inputs == Inputs::kE4M3 ? DType::kE4M3 : cache_type_, [&]<DType kFrom>() {
      constexpr int kRows = kConfig.tile_keys;
      const auto thread = static_cast<int>(threadIdx.x % arch::kWarpgroupThreads);
      tile::widen_row<kFrom, kTo, arch::kWarpgroupThreads / kRows, 4>(
          from.at[narrow_.slot()], thread % kRows, to[cursor.slot()], thread % kRows, thread / kRows);
    });
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) {
      destination.loaded.arrive();
      source.consumed.arrive();
    }
  }

  Shared<kConfig>& shared_;
  const DType cache_type_;
  RingCursor<Shared<kConfig>::kNarrowStages> narrow_;
};

}  // namespace heedful::sm90::prefill
