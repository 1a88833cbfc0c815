// The register layouts of a warp's 16 rows of an accumulator or an A operand, in mma.sync and wgmma alike.
//
// Four neighbouring lanes (a quad) share two rows, 8 apart. Of every 8 columns, each lane holds an adjacent pair.
#pragma once

#include <cstdint>

#include "cuda/arch/numbers.cuh"

namespace heedful::tile {

using core::DType;

inline constexpr int kWarpRows = 16;
inline constexpr int kLaneRows = 2;
inline constexpr int kQuadLanes = 4;

HEEDFUL_DEVICE int quad_lane() { return arch::lane() % kQuadLanes; }
HEEDFUL_DEVICE int row_in_warp(int lane_row) { return (arch::lane() / kQuadLanes) + (8 * lane_row); }
// Returns this lane's offset, which is added to Fragment::column.
HEEDFUL_DEVICE int lane_column() { return 2 * quad_lane(); }

// One lane's registers of a 16 x kColumns FP32 accumulator.
template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / kQuadLanes;

  float values[kLaneRows * kPerRow];

  // These give this lane's `index`th element of a row, and its column less lane_column().
  HEEDFUL_DEVICE float& at(int row, int index) { return values[(index / 2 * 4) + (row * 2) + (index % 2)]; }
  static HEEDFUL_DEVICE constexpr int column(int index) { return (index / 2 * 8) + (index % 2); }

  // Calls visit(element, column less lane_column()) along a row.
  template <class Visit>
  HEEDFUL_DEVICE void each_in_row(int row, Visit visit) {
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) visit(at(row, index), column(index));
  }

  // Calls visit(element, row).
  template <class Visit>
  HEEDFUL_DEVICE void each(Visit visit) {
#pragma unroll
    for (int index = 0; index < kLaneRows * kPerRow; ++index) visit(values[index], index / 2 % 2);
  }

  HEEDFUL_DEVICE void clear() {
    each([](float& value, int) { value = 0.0F; });
  }

  HEEDFUL_DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    each([&](float& value, int row) { value *= factors[row]; });
  }
};

// One lane's registers of an MMA's 16-bit A operand. A step is the 16 x 16 matrix that one instruction takes.
template <int kColumns>
struct OperandA {
  static constexpr int kSteps = kColumns / 16;

  uint32_t steps[kSteps][4];

  // ptxas would remove a plain copy by merging the two sets of registers, then serialise the wgmma that reads them.
  HEEDFUL_DEVICE void copy_from(const OperandA& source) {
#pragma unroll
    for (int word = 0; word < 4 * kSteps; ++word)
      steps[word / 4][word % 4] = source.steps[word / 4][word % 4] + arch::opaque_zero();
  }

  // Accumulators and A operands have the same layout, so QK's result feeds PV with no shuffle.
  template <DType kType>
  HEEDFUL_DEVICE void round_from(const Fragment<kColumns>& source) {
#pragma unroll
    for (int word = 0; word < 4 * kSteps; ++word) {
      steps[word / 4][word % 4] = arch::pack<kType>(source.values[2 * word], source.values[(2 * word) + 1]);
    }
  }
};

HEEDFUL_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(arch::kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(arch::kAllLanes, value, 2));
}

HEEDFUL_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(arch::kAllLanes, value, 1);
  return value + __shfl_xor_sync(arch::kAllLanes, value, 2);
}

// Lane i's word j trades places with lane j's word i: four pairs of columns become eight adjacent columns, and back.
HEEDFUL_DEVICE void transpose_in_quad(uint32_t (&words)[kQuadLanes]) {
#pragma unroll
  for (int distance = 1; distance < kQuadLanes; distance *= 2) {
    const bool is_upper_lane = (arch::lane() & distance) != 0;
#pragma unroll
    for (int low = 0; low < kQuadLanes; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const uint32_t received = __shfl_xor_sync(arch::kAllLanes, is_upper_lane ? words[low] : words[high], distance);
      words[low] = is_upper_lane ? received : words[low];
      words[high] = is_upper_lane ? words[high] : received;
    }
  }
}

}  // namespace heedful::tile
