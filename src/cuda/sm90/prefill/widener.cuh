// The warpgroup that turns FP8 tiles of K and V into 16-bit ones.
#pragma once

#include "cuda/arch/numbers.cuh"
#include "cuda/sm90/prefill/shared.cuh"

namespace heedful::sm90::prefill {

// Neighbouring threads take the same chunk of neighbouring rows, which the swizzle puts in different banks.
template <DType kFrom, DType kTo, int kRows, class Narrow, class Wide>
HEEDFUL_DEVICE void widen_tile(Narrow& narrow, Wide& wide) {
  constexpr int kChunksAtOnce = arch::kWarpgroupThreads / kRows;
  const int thread = static_cast<int>(threadIdx.x % arch::kWarpgroupThreads);
  const int row = thread % kRows;
#pragma unroll 2
  for (int step = 0; step < Wide::kRowChunks / 2 / kChunksAtOnce; ++step) {
    const int byte = ((step * kChunksAtOnce) + (thread / kRows)) * arch::kChunkBytes;
    const uint4 chunk = *static_cast<const uint4*>(narrow.at(row, byte));
    const auto widen = [](uint32_t first, uint32_t second) {
      constexpr auto kPair = arch::widen_fp8_pair<kFrom, kTo>;
      return uint4{kPair(first), kPair(first >> 16U), kPair(second), kPair(second >> 16U)};
    };
    *static_cast<uint4*>(wide.at(row, 2 * byte)) = widen(chunk.x, chunk.y);
    *static_cast<uint4*>(wide.at(row, (2 * byte) + arch::kChunkBytes)) = widen(chunk.z, chunk.w);
  }
}

template <Config kConfig>
class Widener {
 public:
  HEEDFUL_DEVICE Widener(const Parameters& parameters, Shared<kConfig>& shared)
      : shared_(shared), is_e4m3_(kConfig.inputs == Inputs::kE4M3 || parameters.problem.v.dtype == DType::kE4M3) {}

  HEEDFUL_DEVICE void run() {
    ItemReader reader;
    RingCursor<kConfig.key_stages> keys;
    RingCursor<kConfig.value_stages> values;
    for (const Item* item = reader.next(shared_); item != nullptr; item = reader.next(shared_)) {
      for (int left = item->tiles; left > 0; --left, narrow_.advance(), keys.advance(), values.advance()) {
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
    if (is_e4m3_) {
      widen_tile<DType::kE4M3, kTo, kConfig.tile_keys>(from.at[narrow_.slot()], to[cursor.slot()]);
    } else {
      widen_tile<DType::kE5M2, kTo, kConfig.tile_keys>(from.at[narrow_.slot()], to[cursor.slot()]);
    }
    arch::fence_async_proxy();
    __syncwarp();
    if (arch::lane() == 0) {
      destination.loaded.arrive();
      source.consumed.arrive();
    }
  }

  Shared<kConfig>& shared_;
  const bool is_e4m3_;
  RingCursor<Shared<kConfig>::kNarrowStages> narrow_;
};

}  // namespace heedful::sm90::prefill
