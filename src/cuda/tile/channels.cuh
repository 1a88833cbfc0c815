// Moving a head's channels through registers: converted, and turned by the rotary embedding.
#pragma once

#include "core/lookups.hpp"
#include "cuda/arch/memory.cuh"
#include "cuda/arch/numbers.cuh"
#include "cuda/layout.hpp"

namespace heedful::tile {

using core::DType;

// kCount elements, which move as one or two aligned loads or stores.
template <DType kType, int kCount>
struct alignas(core::min(kCount* core::element_bytes(kType), gpu::kAlignment)) StoredRun {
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

  static HEEDFUL_DEVICE StoredRun of(const float* values) {
    StoredRun run{};
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      if constexpr (kType == DType::kFloat32) {
        run.words[2 * pair] = __float_as_uint(values[2 * pair]);
        run.words[(2 * pair) + 1] = __float_as_uint(values[(2 * pair) + 1]);
      } else {
        run.words[pair / kPairsPerWord] |= arch::pack<kType>(values[2 * pair], values[(2 * pair) + 1])
                                           << (pair % kPairsPerWord * 16);
      }
    }
    return run;
  }
};

template <int kCount>
HEEDFUL_DEVICE void load_run(float* values, const void* source, DType type) {
  if constexpr (kCount == 1) {
    values[0] = arch::load_float(source, type, 0);
  } else {
    arch::with_float_type(type, [&]<DType kType>() {
      const auto run = *static_cast<const StoredRun<kType, kCount>*>(source);
      run.read(values);
    });
  }
}

template <int kCount>
HEEDFUL_DEVICE void store_run(void* destination, DType type, const float* values) {
  if constexpr (kCount == 1) {
    arch::store_float(destination, type, 0, values[0]);
  } else {
    arch::with_float_type(type, [&]<DType kType>() {
      *static_cast<StoredRun<kType, kCount>*>(destination) = StoredRun<kType, kCount>::of(values);
    });
  }
}

// Calls body<run length>().
template <class Body>
HEEDFUL_DEVICE void with_run_length(bool in_runs, Body body) {
  if (in_runs) return body.template operator()<gpu::kRunChannels>();
  return body.template operator()<1>();
}

// The address of each channel of a row in global memory.
struct RowChannels {
  void* row;
  DType type;

  HEEDFUL_DEVICE RowChannels(const core::HeadTensor& tensor, core::CachePlace place, int32_t head)
      : row(tensor.row(place.outer, place.token, head)), type(tensor.dtype) {}
  HEEDFUL_DEVICE void* operator()(int channel) const {
    return static_cast<char*>(row) + (channel * core::element_bytes(type));
  }
};

// One thread's piece of a head: two runs of kRun channels, which hold whole rotary pairs.
template <int kRun>
class HeadPiece {
 public:
  static HEEDFUL_DEVICE int count(int32_t dim) { return core::ceil_div(dim, 2 * kRun); }

  // With `turns` false, the rotary is ignored.
  HEEDFUL_DEVICE HeadPiece(int index, int32_t dim, const core::Rotary& rotary, bool turns)
      : rotary_(rotary), first_pair_(index * kRun), turns_(turns && 2 * first_pair_ < rotary.width) {
    starts_ = {2 * first_pair_, (2 * first_pair_) + kRun};
    if (turns_ && !rotary.interleaved) starts_ = core::paired_channels(rotary, first_pair_);
    has_second_ = kRun > 1 || starts_.second < dim;
  }

  template <class Channels>
  HEEDFUL_DEVICE void load(Channels channels, DType type) {
    load_run<kRun>(values_, channels(starts_.first), type);
    if (has_second_) load_run<kRun>(values_ + kRun, channels(starts_.second), type);
  }

  template <class Channels>
  HEEDFUL_DEVICE void store(Channels channels, DType type) const {
    store_run<kRun>(channels(starts_.first), type, values_);
    if (has_second_) store_run<kRun>(channels(starts_.second), type, values_ + kRun);
  }

  // A position outside the tables turns nothing; core::check_lookups reports it.
  HEEDFUL_DEVICE void turn(int32_t position) {
    if (!turns_ || core::check_position(rotary_, 0, position)) return;
    float cos[kRun];
    float sin[kRun];
    arch::with_wide_type(rotary_.cos.dtype, [&]<DType kType>() {
      load_table<kType>(cos, rotary_.cos, position);
      load_table<kType>(sin, rotary_.sin, position);
    });
    const auto turn_pair = [&](int pair, int first, int second) {
      const core::Pair<float> turned = core::rotate<float>({values_[first], values_[second]}, cos[pair], sin[pair]);
      values_[first] = turned.first;
      values_[second] = turned.second;
    };
    if (rotary_.interleaved) {
#pragma unroll
      for (int pair = 0; pair < kRun; ++pair) turn_pair(pair, 2 * pair, (2 * pair) + 1);
    } else {
#pragma unroll
      for (int pair = 0; pair < kRun; ++pair) turn_pair(pair, pair, kRun + pair);
    }
  }

  HEEDFUL_DEVICE void divide(float divisor) {
#pragma unroll
    for (int index = 0; index < 2 * kRun; ++index) values_[index] /= divisor;
  }

  template <DType kType>
  HEEDFUL_DEVICE void round_to() {
#pragma unroll
    for (int index = 0; index < 2 * kRun; ++index) {
      values_[index] = arch::unpack<kType>(arch::pack<kType>(values_[index], 0.0F)).x;
    }
  }

 private:
  template <DType kType>
  HEEDFUL_DEVICE void load_table(float* values, const core::FloatMatrix& table, int32_t position) const {
    const int64_t offset = table.offset(position, first_pair_) * core::element_bytes(kType);
    load_run<kRun>(values, static_cast<const char*>(table.data) + offset, kType);
  }

  const core::Rotary& rotary_;
  const int first_pair_;
  const bool turns_;
  core::Pair<int32_t> starts_;
  bool has_second_;  // an odd dim ends in half a piece
  float values_[2 * kRun] = {};
};

HEEDFUL_DEVICE void prefetch_tables(const core::Rotary& rotary, int32_t position) {
  constexpr int kLineBytes = 128;
  if (core::check_position(rotary, 0, position)) return;
  const int element_bytes = core::element_bytes(rotary.cos.dtype);
#pragma unroll 1
  for (int pair = 0; pair < rotary.width / 2; pair += kLineBytes / element_bytes) {
    arch::prefetch_line(static_cast<const char*>(rotary.cos.data) +
                        (rotary.cos.offset(position, pair) * element_bytes));
    arch::prefetch_line(static_cast<const char*>(rotary.sin.data) +
                        (rotary.sin.offset(position, pair) * element_bytes));
  }
}

template <class Channels>
HEEDFUL_DEVICE void rotate_in_place(Channels channels, DType type, const core::Rotary& rotary, int32_t position,
                                    core::Share share, bool in_runs) {
  with_run_length(in_runs, [&]<int kRun>() {
#pragma unroll 1
    for (int index = share.index; index < HeadPiece<kRun>::count(rotary.width); index += share.count) {
      HeadPiece<kRun> piece(index, rotary.width, rotary, true);
      piece.load(channels, type);
      piece.turn(position);
      piece.store(channels, type);
    }
  });
}

}  // namespace heedful::tile
