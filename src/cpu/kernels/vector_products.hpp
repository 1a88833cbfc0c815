// The products of ManyRows as FP32 multiply-adds. K and V are only ever broadcast, so they need no transposing, and in
// MLA one converted tile of V serves both products. Each product prefetches as it goes, fast enough for one panel to
// bring in all of the next 16-bit tile.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/float_panels.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Without FMA a product needs a register of its own, which leaves room for two vectors.
class VectorProducts : public FloatPanels<(kLanes == 4 && kVectorRegisters == 16 ? 2 : 3) * kLanes> {
 public:
  static constexpr int kMinRows = 1;
  static constexpr int kTileKeys = kMaxTileKeys;
  static constexpr int kMemoryBoundRows = 0;
  // Keys and channels are written in multiples of at most this.
  static constexpr int kOverrun = 8;

  void set_keys(HeadRows rows, int count, Prefetchers& /*next*/) {
    convert(rows, read_type(*problem_), count, problem_->shape.dim, keys_.data());
  }

  void set_values(HeadRows rows, int count, Prefetchers& /*next*/) {
    convert(rows, read_type(*problem_), count, problem_->shape.dim_v, values_.data());
  }

  template <int Vectors>
  [[gnu::noinline]] void score(const Step& step, Prefetchers& next) {
    const int dim = dim_;
    const int latent_dim = latent_dim_;
    const float* queries = &queries_[panel_offset<kPanelRows>(step.first_row, dim)];
    const float* latent_queries = &latent_queries_[panel_offset<kPanelRows>(step.first_row, latent_dim)];
    for (int key = 0; key < step.keys.size(); key += kHeight<Vectors>) {
      RegisterTile<Vectors> tile{};
      const int first_float = (step.tile_offset + key) * kSubtileDim;
      add_dots<Vectors>(&keys_[first_float], queries, dim, tile, next.keys);
      add_dots<Vectors>(&values_[first_float], latent_queries, latent_dim, tile, next.values);
      const Floats scale = splat(scale_);
      float* scores = step.scores + (key * kPanelRows);
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          store(scores + (i * kPanelRows) + (vector * kLanes), tile[i][vector] * scale);
        }
      }
    }
  }

  // A tile is summed from zero and then added, so that rounding errors grow with the tiles and not with the keys.
  template <int Vectors>
  [[gnu::noinline]] void accumulate(const Step& step, const PerRow<Vectors>& rescale, Prefetchers& next) {
    const int dim_v = problem_->shape.dim_v;
    const int keys = step.keys.size();
    float* acc = step.acc;
    for (int channel = 0; channel < dim_v; channel += kHeight<Vectors>) {
      RegisterTile<Vectors> tile{};
      const float* values = &values_[subtile_offset(channel) + (step.tile_offset * kSubtileDim)];
      for (int key = 0; key < keys; key += kSubtileDim) {
        next.values.fetch();
        multiply<Vectors, 1, kSubtileDim>(values + (key * kSubtileDim), step.scores + (key * kPanelRows),
                                          core::min(kSubtileDim, keys - key), tile);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          float* sum = acc + ((channel + i) * kPanelRows) + (vector * kLanes);
          store(sum, (load(sum) * rescale[vector]) + tile[i][vector]);
        }
      }
    }
  }

 private:
  // A register tile is kHeight keys or channels by a panel's vectors. Eight accumulators or more hide the latency of an
  // FMA.
  template <int Vectors>
  static constexpr int kHeight = kVectorRegisters == 32 || Vectors == 1 ? kOverrun : 4;

  // A converted tile is subtiles of channels, [subtile][key][channel % kSubtileDim], so both products read it at fixed
  // strides. The spare keys take a register tile's overrun, and keep the subtiles off each other's cache sets.
  static constexpr int kSubtileDim = kLineFloats;
  static constexpr int64_t kSubtileFloats = int64_t{kMaxTileKeys + kOverrun + 1} * kSubtileDim;
  using ConvertedTile = std::array<float, kSubtileFloats*(kMaxDim / kSubtileDim)>;
  static constexpr int64_t subtile_offset(int channel) {
    return ((channel / kSubtileDim) * kSubtileFloats) + (channel % kSubtileDim);
  }

  template <int Vectors>
  using RegisterTile = std::array<PerRow<Vectors>, kHeight<Vectors>>;

  [[gnu::noinline]] static void convert(HeadRows rows, DType type, int count, int dim, float* to) {
    with_float_type(type, [=](auto tag) {
      constexpr int64_t kBytes = core::element_bytes(tag());
      for (int key = 0; key < count; ++key) {
        const std::byte* from = rows[key];
        const std::byte* ahead = rows[core::min(key + kRowsAhead, count - 1)];
        float* subtile = to + (key * kSubtileDim);
        for (int channel = 0; channel < dim; channel += kSubtileDim, subtile += kSubtileFloats) {
          __builtin_prefetch(ahead + (channel * kBytes));
          for (int lane = 0; lane < kSubtileDim && channel + lane < dim; lane += kLanes) {
            store(subtile + lane, load_as_floats<tag()>(from + ((channel + lane) * kBytes)));
          }
        }
      }
    });
  }

  // tile[i][row] += scalars[i x Across + n x Along] x panel[n][row], over n < count.
  template <int Vectors, int Across, int Along>
  HEEDFUL_RULE static void multiply(const float* scalars, const float* panel, int count, RegisterTile<Vectors>& tile) {
#pragma GCC unroll 2
    for (int n = 0; n < count; ++n, scalars += Along, panel += kPanelRows) {
      PerRow<Vectors> rows;
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) rows[vector] = load(panel + (vector * kLanes));
#pragma GCC unroll 8
      for (int i = 0; i < kHeight<Vectors>; ++i) {
        const Floats scalar = splat(scalars[i * Across]);
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) tile[i][vector] += scalar * rows[vector];
      }
    }
  }

  // Adds the dot products of a panel's queries with the keys of a converted tile, from the one at `subtile` on.
  template <int Vectors>
  HEEDFUL_RULE static void add_dots(const float* subtile, const float* queries, int dim, RegisterTile<Vectors>& tile,
                                    Prefetcher& next) {
    for (int channel = 0; channel < dim; channel += kSubtileDim, subtile += kSubtileFloats) {
      next.fetch();
      multiply<Vectors, kSubtileDim, 1>(subtile, queries + (channel * kPanelRows),
                                        core::min(kSubtileDim, dim - channel), tile);
    }
  }

  alignas(kLineBytes) ConvertedTile keys_;
  alignas(kLineBytes) ConvertedTile values_;
};

}  // namespace heedful::cpu::HEEDFUL_ISA
