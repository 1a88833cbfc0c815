// The general decode kernel's loader. Under a mask or bias that varies only by sequence and key, it first trims the
// hidden keys off both ends of its item. A kernel that did that beforehand would take much of a step's time.
#pragma once

#include "cuda/common/shown_keys.cuh"
#include "cuda/decode/loads.cuh"

namespace heedful::decode {

template <Config kConfig>
class TrimmingLoader : public Loader<kConfig> {
 public:
  // All of the CTA's threads call this.
  HEEDFUL_DEVICE TrimmingLoader(const Parameters& parameters, const Shared<kConfig>& shared, core::WorkItem& item,
                                int warp)
      : Loader<kConfig>(parameters, shared, item, warp) {
    const core::Scoring& scoring = problem_.scoring;
    const core::ScoreTensor& tensor = scoring.mask ? scoring.mask : scoring.bias;
    if (!tensor || tensor.head_stride != 0 || (tensor.query_stride != 0 && item.len_q > 1) ||
        item.tiles.sinks.tiles != 0) {
      return;
    }
    const gpu::ShownKeys shown = sum_over_cta(survey(tensor));
    is_padding_ = shown.is_padding();
    core::narrow_window(item, shown.range(), kConfig.tile_keys());
  }

  HEEDFUL_DEVICE void add_tile(Attention<kConfig>& attention, int index, int stage) const {
    const bool is_inner = item_.inner.contains(index);
    const float uniform_bias = is_padding_ && !problem_.scoring.mask ? 0.0F : core::kNaN;
    attention.add_tile(this->tile_at(item_, index), stage,
                       [&](auto& scores, const tile::WarpRows& rows, const core::KeyTile& subtile, int) {
                         attention.finish_scores(scores, rows, subtile, is_inner, {uniform_bias, is_padding_});
                       });
  }

 private:
  using Loader<kConfig>::problem_;
  using Loader<kConfig>::item_;

  // Returns what the tensor does to this thread's share of the item's keys.
  HEEDFUL_DEVICE gpu::ShownKeys survey(const core::ScoreTensor& tensor) const {
    const core::KeyRange keys = item_.tiles.window.held(kConfig.tile_keys());
    const void* const row = tensor.row(item_.sequence, 0, 0);
    gpu::ShownKeys own;
    const auto read = [&](auto term_at) {
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (uint32_t first = keys.begin + threadIdx.x; first < keys.end; first += kAtOnce * kThreads) {
        float terms[kAtOnce];
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step)
          terms[step] = term_at(min(first + (step * kThreads), keys.end - 1) * tensor.key_stride);
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) {
          const uint32_t key = first + (step * kThreads);
          if (key < keys.end && terms[step] != -core::kInfinity)
            own.add({static_cast<int32_t>(key), static_cast<int32_t>(key + 1), terms[step] == 0.0F ? 1 : 0});
        }
      }
    };
    if (tensor.dtype == DType::kBool) {
      read([&](int64_t index) { return static_cast<const uint8_t*>(row)[index] != 0 ? 0.0F : -core::kInfinity; });
    } else if (tensor.dtype == DType::kFloat32) {
      read([&](int64_t index) { return static_cast<const float*>(row)[index]; });
    } else {
      read([&](int64_t index) {
        const uint32_t bits = static_cast<const uint16_t*>(row)[index];
        return tensor.dtype == DType::kFloat16 ? arch::unpack<DType::kFloat16>(bits).x
                                               : arch::unpack<DType::kBFloat16>(bits).x;
      });
    }
    __syncwarp();
    return own;
  }

  HEEDFUL_DEVICE gpu::ShownKeys sum_over_cta(const gpu::ShownKeys& own) const {
    static_assert(kNotesOffset + (kWarps * sizeof(gpu::ShownKeys)) <= kHeaderBytes);
    auto* const of_warps = reinterpret_cast<gpu::ShownKeys*>(this->shared_.key_notes(0));
    const gpu::ShownKeys of_warp{-arch::warp_max(-own.begin), arch::warp_max(own.end), arch::warp_sum(own.unchanged)};
    if (arch::lane() == 0) of_warps[this->warp_] = of_warp;
    __syncthreads();
    gpu::ShownKeys all;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) all.add(of_warps[warp]);
    return all;
  }

  bool is_padding_ = false;  // The tensor changes no score of the keys that are left.
};

}  // namespace heedful::decode
