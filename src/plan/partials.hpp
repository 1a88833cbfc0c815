// The partials that splits leave in the workspace, and the combine kernel's list of them.
//
// The partials are one tensor, [token, head], in which each split has a token for each of its queries. A row holds its
// accumulator in pieces of 128 channels, as FP16 times a scale, which halves the traffic of FP32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/softmax_state.hpp"

namespace heedful::plan {

inline constexpr int32_t kPieceChannels = 128;

// Each piece repeats the row's state, so that warps that divide the channels need not wait for each other.
struct alignas(16) PieceHeader {
  core::SoftmaxState state;
  float scale;
  float unused;
};

// A row is its pieces' headers, then its channels. Both fill whole sectors, since L2 would fetch the rest of one from
// DRAM.
struct Partials {
  static constexpr int32_t kSectorBytes = 32;
  static constexpr int32_t kChannelMultiple = 16;

  // Of every 16 channels, an MMA gives lane i of a quad 2i, 2i + 1, 2i + 8 and 2i + 9. They are stored side by side, so
  // that no lane has to trade with another. Returns the place of channel `index` of 16.
  static HEEDFUL_RULE constexpr int place_of(int index) { return (index % 8 / 2 * 4) + (index / 8 * 2) + (index % 2); }

  std::byte* data;
  int32_t heads;
  int32_t header_bytes;
  int32_t row_bytes;

  static Partials at(std::byte* data, const core::Shape& shape) {
    const int32_t header_bytes = core::ceil_div(shape.dim_v, kPieceChannels) * kSectorBytes;
    return {data, shape.heads, header_bytes, header_bytes + (2 * core::round_up(shape.dim_v, kChannelMultiple))};
  }

  HEEDFUL_RULE int64_t token_bytes() const { return int64_t{heads} * row_bytes; }
  HEEDFUL_RULE std::byte* row(int32_t token, int32_t head) const {
    return data + (((int64_t{token} * heads) + head) * row_bytes);
  }
  static HEEDFUL_RULE int32_t header_offset(uint32_t channel) {
    return static_cast<int32_t>(channel / kPieceChannels * kSectorBytes);
  }
  HEEDFUL_RULE int32_t channel_offset(int32_t channel) const { return header_bytes + (2 * channel); }
};

// Each split brings one slice of its block's combine, so all slices read about as much. A sequence with a shared
// prefix has only one. Rows with no query are a combine of no splits.
struct alignas(16) CombineSlice {
  int32_t sequence;
  int32_t first_row;  // on the output's token axis
  int32_t queries;
  int32_t first_token;  // of the first split's partial; the others follow it
  int32_t splits;
  int32_t own;
  int32_t slices;
};

}  // namespace heedful::plan
