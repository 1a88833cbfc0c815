// How an MLA kernel with many rows packs heads and queries into an item's rows, and divides the keys among CTAs.
#pragma once

#include <cstddef>

#include "cuda/layout.hpp"
#include "plan/decode_schedule.hpp"

namespace heedful::gpu {

struct MlaTile {
  int32_t rows;
  int32_t keys;
  int32_t latent;  // channels
  bool fp16_partials = false;

  constexpr int32_t bytes(int32_t element_bytes) const { return keys * (latent + kMaxRopeChannels) * element_bytes; }
};

struct MlaLayout {
  plan::DecodeLayout layout;
  size_t partials_bytes;  // includes the PartialList; also enough for fewer or shorter sequences
};

MlaLayout lay_out_mla(const core::Problem& problem, MlaTile tile, int32_t ctas);

}  // namespace heedful::gpu
