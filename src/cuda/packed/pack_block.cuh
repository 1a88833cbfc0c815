// Packs one block of one head. Its tokens go to shared memory unscaled, and from there to FP16 fragments, scaled by the
// block's power of two (core/packed.hpp).
#pragma once

#include "core/packed.hpp"
#include "cuda/arch/copy.cuh"
#include "cuda/tile/channels.cuh"
#include "cuda/tile/fragment.cuh"

namespace heedful::packed {

using core::DType;

inline constexpr int kPackWarps = 8;
inline constexpr int kPackThreads = kPackWarps * arch::kWarpThreads;

struct TokenSource {
  enum class Kind : uint8_t { kZeros, kRow, kNaN };

  Kind kind = Kind::kZeros;
  core::CachePlace place;
  int32_t position = 0;
};

struct BlockToPack {
  core::Operand operand;
  const core::HeadTensor& source;
  int32_t head;
  int32_t dim;
  const core::Rotary& rotary;
  bool rotates;
  bool vectorized;
  const core::PackedTensor& packed;
  int64_t index;        // in `packed`
  int32_t kept_tokens;  // the block's leading tokens, which it already holds and keeps
};

// All threads of a CTA run this together.
class BlockPacker {
 public:
  // locate(token of the block) gives a TokenSource.
  template <class Locate>
  static HEEDFUL_DEVICE void run(const BlockToPack& block, Locate locate) {
    __shared__ alignas(Shared) uint8_t storage[sizeof(Shared)];
    Shared& shared = *reinterpret_cast<Shared*>(storage);
    const BlockPacker packer(block, shared);
    __syncthreads();
    if (threadIdx.x < core::kBlockTokens) shared.tokens[threadIdx.x] = locate(static_cast<int32_t>(threadIdx.x));
    __syncthreads();
    block.vectorized && !block.rotates && core::is_16_bit(block.source.dtype) ? packer.copy_rows()
                                                                              : packer.convert_rows();
    __syncthreads();
    // FP16 holds FP8 exactly.
    block.source.dtype == DType::kBFloat16 ? packer.store<DType::kBFloat16>() : packer.store<DType::kFloat16>();
  }

 private:
  static constexpr int kChunkValues = 8;

  struct Shared {
    arch::SwizzledTile<core::kBlockTokens, 2 * core::kMaxPackedDim> rows;
    TokenSource tokens[core::kBlockTokens];
    float largest[kPackWarps];
  };

  HEEDFUL_DEVICE BlockPacker(const BlockToPack& block, Shared& shared) : block_(block), shared_(shared) {}

  // Returns the chunk for a token that is not read: zeros, or all bits set, which is NaN in either type.
  static HEEDFUL_DEVICE uint4 filling(const TokenSource& token) {
    const uint32_t word = token.kind == TokenSource::Kind::kNaN ? ~0U : 0U;
    return {word, word, word, word};
  }

  // Calls visit(row, chunk), with a row's chunks in neighbouring lanes.
  template <class Visit>
  HEEDFUL_DEVICE void each_chunk(Visit visit) const {
    constexpr int kRowThreads = core::kMaxPackedDim / kChunkValues;
    const int chunk = static_cast<int>(threadIdx.x % kRowThreads);
    if (chunk * kChunkValues >= block_.packed.width) return;
#pragma unroll
    for (int first = 0; first < core::kBlockTokens; first += kPackThreads / kRowThreads) {
      visit(first + static_cast<int>(threadIdx.x / kRowThreads), chunk);
    }
  }

  HEEDFUL_DEVICE void copy_rows() const {
    each_chunk([&](int row, int chunk) {
      const TokenSource token = shared_.tokens[row];
      const auto* const source =
          static_cast<const uint4*>(block_.source.row(token.place.outer, token.place.token, block_.head));
      if (token.kind == TokenSource::Kind::kNaN)
        return arch::store_chunk(shared_.rows.address(row, chunk), filling(token));
      arch::cp_async_bytes(
          shared_.rows.address(row, chunk), source + chunk,
          token.kind == TokenSource::Kind::kRow && chunk * kChunkValues < block_.dim ? arch::kChunkBytes : 0);
    });
    arch::cp_async_wait_all();
  }

  HEEDFUL_DEVICE void convert_rows() const {
    each_chunk(
        [&](int row, int chunk) { arch::store_chunk(shared_.rows.address(row, chunk), filling(shared_.tokens[row])); });
    __syncthreads();
    const DType stored = block_.source.dtype;
    tile::with_vec_length(block_.vectorized, [&]<int kVec>() {
      const int pieces = tile::HeadPiece<kVec>::count(block_.dim);
#pragma unroll 1
      for (int index = threadIdx.x; index < core::kBlockTokens * pieces; index += kPackThreads) {
        const int row = index / pieces;
        const TokenSource token = shared_.tokens[row];
        if (token.kind != TokenSource::Kind::kRow) continue;
        tile::HeadPiece<kVec> piece(index % pieces, block_.dim, block_.rotary, block_.rotates);
        piece.load_rotated(tile::RowChannels(block_.source, token.place, block_.head), stored, token.position);
        if (block_.rotates) piece.round_if_fp8(stored);
        piece.store([&](int channel) { return shared_.rows.at(row, 2 * channel); },
                    stored == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16);
      }
    });
  }

  // A warp takes the fragments of 16 tokens.
  HEEDFUL_DEVICE uint4& own_chunk(int step) const {
    static_assert(kPackWarps == core::kBlockFragments);
    return reinterpret_cast<uint4*>(block_.packed.block(block_.index))[(step * kPackThreads) + threadIdx.x];
  }

  // Reads this lane's unscaled values of a fragment, in the order of core::packed_index.
  template <DType kType>
  HEEDFUL_DEVICE void read(float (&values)[kChunkValues], int step, float kept_factor) const {
    const int first_token = static_cast<int>(threadIdx.x / arch::kWarpThreads) * core::kFragmentSide;
    const bool is_keys = block_.operand == core::Operand::kKeys;
    const int matrix = arch::lane() / 8;
    const uint32_t address =
        shared_.rows.address(first_token + (arch::lane() % 8) + (8 * (is_keys ? matrix / 2 : matrix % 2)),
                             (2 * step) + (is_keys ? matrix % 2 : matrix / 2));
    tile::StoredVec<kType, kChunkValues> vec;
    const bool is_values = block_.operand == core::Operand::kValues;
    is_values ? arch::ldmatrix_transposed(vec.words, address) : arch::ldmatrix(vec.words, address);
    vec.read(values);
    if (first_token >= block_.kept_tokens) return;

    float kept[kChunkValues];
    tile::load_vec<kChunkValues>(kept, &own_chunk(step), DType::kFloat16);
#pragma unroll
    for (int index = 0; index < kChunkValues; ++index) {
      const int half = is_keys ? index / 4 : index / 2 % 2;
      const int token = (8 * half) + (is_values ? tile::lane_column() + (index % 2) : tile::row_in_warp(0));
      if (first_token + token < block_.kept_tokens) values[index] = kept[index] * kept_factor;
    }
  }

  template <DType kType>
  HEEDFUL_DEVICE void store() const {
    const int steps = block_.packed.width / core::kFragmentSide;
    int32_t& exponent = block_.packed.exponents[block_.index];
    const float kept_factor = block_.kept_tokens > 0 ? core::power_of_two(exponent) : 0.0F;
    float values[kChunkValues];
    float largest = 0.0F;
#pragma unroll 2
    for (int step = 0; step < steps; ++step) {
      read<kType>(values, step, kept_factor);
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, core::finite_size(value));
    }
    largest = arch::warp_max(largest);
    if (arch::lane() == 0) shared_.largest[threadIdx.x / arch::kWarpThreads] = largest;
    __syncthreads();

    const int32_t new_exponent = core::range_exponent(arch::warp_max(shared_.largest[arch::lane() % kPackWarps]));
    if (threadIdx.x == 0) exponent = new_exponent;
#pragma unroll 2
    for (int step = 0; step < steps; ++step) {
      read<kType>(values, step, kept_factor);
#pragma unroll
      for (float& value : values) value *= core::power_of_two(-new_exponent);
      tile::store_vec<kChunkValues>(&own_chunk(step), DType::kFloat16, values);
    }
  }

  const BlockToPack& block_;
  Shared& shared_;
};

}  // namespace heedful::packed
