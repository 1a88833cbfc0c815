// Moves a head's channels through registers, converting their type and applying RoPE on the way.
#pragma once

#include "core/lookups.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"
#include "cuda/layout.hpp"

namespace heedful::tile {

using core::DType;

// A vec of kCount elements as it lies in memory. It moves as one or two aligned loads or stores.
template <DType kType, int kCount>
struct alignas(core::min(kCount* core::element_bytes(kType), gpu::kAlignment)) StoredVec {
  static constexpr int kPairsPerWord = core::is_fp8(kType) ? 2 : 1;

  uint32_t words[kCount * core::element_bytes(kType) / 4];

  HEEDFUL_DEVICE void read(float* values) const {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      float2 both;
      if constexpr (kType == DType::kFloat32) {
        both = {__uint_as_float(words[2 * pair]), __uint_as_float(words[(2 * pair) + 1])};
      } else {
        both = arch::unpack<kType>(words[pair / kPairsPerWord] >> (pair % kPairsPerWord * 16));
      }
      values[2 * pair] = both.x;
      values[(2 * pair) + 1] = both.y;
    }
  }

  static HEEDFUL_DEVICE StoredVec of(const float* values) {
    StoredVec vec{};
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      if constexpr (kType == DType::kFloat32) {
        vec.words[2 * pair] = __float_as_uint(values[2 * pair]);
        vec.words[(2 * pair) + 1] = __float_as_uint(values[(2 * pair) + 1]);
      } else {
        vec.words[pair / kPairsPerWord] |= arch::pack<kType>(values[2 * pair], values[(2 * pair) + 1])
                                           << (pair % kPairsPerWord * 16);
      }
    }
    return vec;
  }
};

template <int kCount>
HEEDFUL_DEVICE void load_vec(float* values, const void* source, DType type) {
  if constexpr (kCount == 1) {
    values[0] = arch::load_float(source, type, 0);
  } else {
    arch::with_float_type(type, [&]<DType kType>() {
      const auto vec = *static_cast<const StoredVec<kType, kCount>*>(source);
      vec.read(values);
    });
  }
}

template <int kCount>
HEEDFUL_DEVICE void store_vec(void* destination, DType type, const float* values) {
  if constexpr (kCount == 1) {
    arch::store_float(destination, type, 0, values[0]);
  } else {
    arch::with_float_type(type, [&]<DType kType>() {
      *static_cast<StoredVec<kType, kCount>*>(destination) = StoredVec<kType, kCount>::of(values);
    });
  }
}

// Calls body<channels in a vec>().
template <class Body>
HEEDFUL_DEVICE void with_vec_length(bool vectorized, Body body) {
  if (vectorized) return body.template operator()<gpu::kVecChannels>();
  return body.template operator()<1>();
}

// Gives the address of each channel of a row in global memory.
struct RowChannels {
  void* row;
  DType type;

  HEEDFUL_DEVICE RowChannels(const core::HeadTensor& tensor, core::CachePlace place, int32_t head)
      : row(tensor.row(place.outer, place.token, head)), type(tensor.dtype) {}
  HEEDFUL_DEVICE void* operator()(int channel) const {
    return static_cast<char*>(row) + (channel * core::element_bytes(type));
  }
};

HEEDFUL_DEVICE const void* table_entry(const core::FloatMatrix& table, int32_t position, int pair) {
  return static_cast<const char*>(table.data) + (table.offset(position, pair) * core::element_bytes(table.dtype));
}

// One position's entries of the RoPE tables, for kVec pairs of channels.
template <int kVec>
struct Angles {
  float cos[kVec];
  float sin[kVec];

  template <DType kType>
  HEEDFUL_DEVICE void load(const core::Rotary& rotary, int32_t position, int first_pair) {
    load_vec<kVec>(cos, table_entry(rotary.cos, position, first_pair), kType);
    load_vec<kVec>(sin, table_entry(rotary.sin, position, first_pair), kType);
  }
};

// One thread's piece of a head: two vecs of kVec channels, chosen to hold both channels of each RoPE pair.
template <int kVec>
class HeadPiece {
 public:
  static HEEDFUL_DEVICE int count(int32_t dim) { return core::ceil_div(dim, 2 * kVec); }

  // With `rotates` false, `rotary` is ignored.
  HEEDFUL_DEVICE HeadPiece(int index, int32_t dim, const core::Rotary& rotary, bool rotates)
      : rotary_(rotary), first_pair_(index * kVec), rotates_(rotates && 2 * first_pair_ < rotary.width) {
    starts_ = {2 * first_pair_, (2 * first_pair_) + kVec};
    if (rotates_ && !rotary.interleaved) starts_ = core::paired_channels(rotary, first_pair_);
    has_second_ = kVec > 1 || starts_.second < dim;
  }

  template <class Channels>
  HEEDFUL_DEVICE void load(Channels channels, DType type) {
    arch::with_float_type(type, [&]<DType kType>() {  // one branch, so that the two loads overlap
      load_vec<kVec>(values_, channels(starts_.first), kType);
      if (has_second_) load_vec<kVec>(values_ + kVec, channels(starts_.second), kType);
    });
  }

  template <class Channels>
  HEEDFUL_DEVICE void store(Channels channels, DType type) const {
    store_vec<kVec>(channels(starts_.first), type, values_);
    if (has_second_) store_vec<kVec>(channels(starts_.second), type, values_ + kVec);
  }

  // A position outside the tables leaves the channels unrotated; core::check_lookups reports it.
  template <class Channels>
  HEEDFUL_DEVICE void load_rotated(Channels channels, DType type, int32_t position) {
    const bool rotates = rotates_ && !core::check_position(rotary_, 0, position);
    // Each load is converted at once, and so waited for. Prefetching the angles overlaps their latency with that.
    if (rotates) {
      arch::prefetch_line(table_entry(rotary_.cos, position, first_pair_));
      arch::prefetch_line(table_entry(rotary_.sin, position, first_pair_));
    }
    load(channels, type);
    if (!rotates) return;
    Angles<kVec> angles;
    arch::with_16_or_32_bit_type(rotary_.cos.dtype,
                                 [&]<DType kType>() { angles.template load<kType>(rotary_, position, first_pair_); });
    rotate(angles);
  }

  HEEDFUL_DEVICE void rotate(const Angles<kVec>& angles) {
    const auto rotate_pair = [&](int pair, int first, int second) {
      const auto rotated = core::rotate<float>({values_[first], values_[second]}, angles.cos[pair], angles.sin[pair]);
      values_[first] = rotated.first;
      values_[second] = rotated.second;
    };
    if (rotary_.interleaved) {
#pragma unroll
      for (int pair = 0; pair < kVec; ++pair) rotate_pair(pair, 2 * pair, (2 * pair) + 1);
    } else {
#pragma unroll
      for (int pair = 0; pair < kVec; ++pair) rotate_pair(pair, pair, kVec + pair);
    }
  }

  HEEDFUL_DEVICE void divide(float divisor) {
#pragma unroll
    for (int index = 0; index < 2 * kVec; ++index) values_[index] = __fdiv_rn(values_[index], divisor);
  }

  // Rounds a rotated piece to the FP8 that it came in, for callers that go on to store it in a wider type.
  HEEDFUL_DEVICE void round_if_fp8(DType type) {
    if (!core::is_fp8(type)) return;
    arch::with_fp8_type(type, [&]<DType kType>() {
#pragma unroll
      for (float& value : values_) value = arch::unpack<kType>(arch::pack<kType>(value, 0.0F)).x;
    });
  }

 private:
  const core::Rotary& rotary_;
  const int first_pair_;
  const bool rotates_;
  core::Pair<int32_t> starts_;
  bool has_second_;  // an odd dim ends in half a piece
  float values_[2 * kVec] = {};
};

HEEDFUL_DEVICE void prefetch_tables(const core::Rotary& rotary, int32_t position) {
  if (core::check_position(rotary, 0, position)) return;
#pragma unroll 1
  for (int pair = 0; pair < rotary.width / 2; pair += arch::kLineBytes / core::element_bytes(rotary.cos.dtype)) {
    arch::prefetch_line(table_entry(rotary.cos, position, pair));
    arch::prefetch_line(table_entry(rotary.sin, position, pair));
  }
}

// Applies RoPE to a warp's 16 rows in place. Lane r has the position of row r, or -1 to leave it. kRowLanes lanes share
// a row, and each loads the angles of kAtOnce rows together.
template <int kRowLanes, int kAtOnce, class ChannelsOf>
HEEDFUL_DEVICE void rotate_rows(ChannelsOf channels_of, DType type, const core::Rotary& rotary, int32_t own_position,
                                bool vectorized) {
  constexpr int kRowStep = arch::kWarpThreads / kRowLanes;
  if (core::check_position(rotary, 0, own_position)) own_position = -1;
#pragma unroll 1
  for (int first_row = arch::lane() / kRowLanes; first_row < 16; first_row += kAtOnce * kRowStep) {
    int32_t positions[kAtOnce];
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      positions[step] = __shfl_sync(arch::kAllLanes, own_position, first_row + (step * kRowStep));
    }
    with_vec_length(vectorized, [&]<int kVec>() {
#pragma unroll 1
      for (int index = arch::lane() % kRowLanes; index < HeadPiece<kVec>::count(rotary.width); index += kRowLanes) {
        Angles<kVec> angles[kAtOnce] = {};
        arch::with_16_or_32_bit_type(rotary.cos.dtype, [&]<DType kType>() {
#pragma unroll
          for (int step = 0; step < kAtOnce; ++step) {
            if (positions[step] >= 0) angles[step].template load<kType>(rotary, positions[step], index * kVec);
          }
        });
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) {
          const auto channels = channels_of(first_row + (step * kRowStep));
          HeadPiece<kVec> piece(index, rotary.width, rotary, true);
          piece.load(channels, type);
          piece.rotate(angles[step]);
          if (positions[step] >= 0) piece.store(channels, type);
        }
      }
    });
  }
}

}  // namespace heedful::tile
