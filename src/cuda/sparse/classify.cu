// The two kernels of `classify`. In the first a CTA reads each square. In the second a warp lists each row of
// squares, and one more gives the verdict.
#include "cuda/arch/memory.cuh"
#include "cuda/runtime.hpp"
#include "cuda/sparse/square_entries.cuh"
#include "cuda/tile/score_tensors.cuh"

namespace heedful::sparse {
namespace {

constexpr int kListWarps = 4;
constexpr int kListThreads = kListWarps * arch::kWarpThreads;
// Small CTAs keep the most loads in flight. Where all squares fit the SMs at once, large ones end sooner.
constexpr int kSmallCta = 128;
constexpr int kLargeCta = 512;
constexpr int kSmThreads = 1024;
#if __CUDA_ARCH__ >= 1000
constexpr int kResidentThreads = 640;  // Blackwell's code would spill with fewer registers.
#else
constexpr int kResidentThreads = kSmThreads;
#endif

constexpr int kLaneKeys = 16;
constexpr int kRowLanes = kSquare / kLaneKeys;
constexpr uint32_t kAllKeys = (1U << kLaneKeys) - 1;

struct Shared {
  alignas(16) uint16_t pattern[2 * kSquare][kRowLanes];
};

// A bit for each of a lane's keys.
struct KeyBits {
  uint32_t visible = 0;
  uint32_t usual = 0;  // It is true in a mask, or equal to the square's `first` bias.

  template <class Element>
  HEEDFUL_DEVICE void add(int key, Element value, Element hidden, Element first) {
    visible |= value != hidden ? 1U << key : 0U;
    usual |= (sizeof(Element) == 1 ? value != 0 : value == first) ? 1U << key : 0U;
  }
};

template <class Element>
struct LaneKeys {
  uint4 chunks[sizeof(Element)];

  HEEDFUL_DEVICE KeyBits bits(Element hidden, Element first) const {
    if constexpr (sizeof(Element) == 1) return {tile::nonzero_bytes(chunks[0]), tile::nonzero_bytes(chunks[0])};
    Element values[kLaneKeys];
    __builtin_memcpy(values, chunks, sizeof values);
    KeyBits result;
#pragma unroll
    for (int key = 0; key < kLaneKeys; ++key) result.add(key, values[key], hidden, first);
    return result;
  }
};

// Returns the square's entry among the pattern indices, or kHidden. What lies past the tensor's ends does not count.
template <class Element, int kThreads>
HEEDFUL_DEVICE int32_t classify_square(const DenseSquares& squares, int32_t square, Element hidden) {
  constexpr int kRowsAtOnce = kThreads / kRowLanes;
  constexpr int kAtOnce = core::min<int>(8 / sizeof(Element), kTallSquare / kRowsAtOnce);
  const core::ScoreTensor& tensor = squares.tensor;
  const int32_t row = square / squares.key_blocks();
  const int32_t head = row / squares.query_blocks();
  const int32_t first_query = row % squares.query_blocks() * squares.height;
  const int32_t queries = min(squares.len_q - first_query, squares.height);
  const int32_t first_key = square % squares.key_blocks() * kSquare;
  const int own_key = arch::lane() % kRowLanes * kLaneKeys;
  const int keys = core::clamp(squares.len_k - first_key - own_key, 0, kLaneKeys);
  const auto* const first_row =
      static_cast<const Element*>(tensor.row(head / squares.heads, head % squares.heads, first_query));
  const Element* const corner = first_row + ((int64_t{first_key} + own_key) * tensor.key_stride);
  const auto row_at = [&](int query) { return corner + (min(query, queries - 1) * tensor.query_stride); };
  // L2 is coherent, so it may fetch rows that the previous kernel has yet to write.
#pragma unroll 4
  for (int query = static_cast<int>(threadIdx.x / kRowLanes); keys != 0 && query < queries; query += kRowsAtOnce)
    arch::prefetch_line_to_l2(row_at(query));
  arch::pdl_wait();
  arch::pdl_launch_dependents();
  const Element first_bias = sizeof(Element) == 1 ? 0 : first_row[first_key * tensor.key_stride];
  const bool is_whole = __all_sync(arch::kAllLanes, keys == kLaneKeys && tensor.key_stride == 1 &&
                                                        reinterpret_cast<uintptr_t>(corner) % sizeof(uint4) == 0 &&
                                                        tensor.query_stride * sizeof(Element) % sizeof(uint4) == 0);
  auto& pattern = arch::dynamic_shared<Shared>().pattern;
  uint32_t any = 0;
  uint32_t all = kAllKeys;
  const auto note = [&](int query, KeyBits bits) {
    any |= bits.visible;
    all &= bits.usual | (kAllKeys << keys);
    pattern[query][arch::lane() % kRowLanes] = static_cast<uint16_t>(bits.visible);
  };
  if (arch::comes_first(is_whole)) {
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x / kRowLanes); first < queries; first += kAtOnce * kRowsAtOnce) {
      LaneKeys<Element> loaded[kAtOnce];
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        loaded[step] = *reinterpret_cast<const LaneKeys<Element>*>(row_at(first + (step * kRowsAtOnce)));
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step)
        note(first + (step * kRowsAtOnce), loaded[step].bits(hidden, first_bias));
    }
  } else {
    // A mask's keys straddle two aligned chunks. Those lie between the tensor's ends if its row or the next goes on.
    const bool has_chunks = sizeof(Element) == 1 && tensor.key_stride == 1;
    const int32_t spare_rows = tensor.query_stride >= 2 * kLaneKeys ? 1 : squares.len_q;
    const int begin = first_key + own_key != 0 ? 0 : spare_rows - first_query;
    const int end =
        squares.len_q - first_query - (squares.len_k - first_key - own_key >= 2 * kLaneKeys ? 0 : spare_rows);
    const auto straddles = [&](int query) {
      return has_chunks && query < queries && (keys == 0 || (query >= begin && query < end));
    };
    constexpr int kPairsAtOnce = core::min(kAtOnce, 4);
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x / kRowLanes); has_chunks && first < queries;
         first += kPairsAtOnce * kRowsAtOnce) {
      const auto lead_of = [&](int query) { return reinterpret_cast<uintptr_t>(row_at(query)) % sizeof(uint4); };
      uint4 pairs[kPairsAtOnce][2] = {};
#pragma unroll
      for (int step = 0; step < kPairsAtOnce; ++step) {
        const int query = first + (step * kRowsAtOnce);
        const auto* const chunks = reinterpret_cast<const uint4*>(row_at(query) - lead_of(query));
        if (straddles(query) && keys != 0) pairs[step][0] = chunks[0];
        if (straddles(query) && lead_of(query) + keys > kLaneKeys) pairs[step][1] = chunks[1];
      }
#pragma unroll
      for (int step = 0; step < kPairsAtOnce; ++step) {
        const int query = first + (step * kRowsAtOnce);
        const uint32_t both = tile::nonzero_bytes(pairs[step][0]) | (tile::nonzero_bytes(pairs[step][1]) << kLaneKeys);
        const uint32_t own = (both >> lead_of(query)) & ((1U << keys) - 1);
        if (straddles(query)) note(query, {own, own});
      }
    }
#pragma unroll 2
    for (int query = static_cast<int>(threadIdx.x / kRowLanes); query < queries; query += kRowsAtOnce) {
      if (straddles(query)) continue;
      KeyBits bits;
#pragma unroll
      for (int key = 0; key < kLaneKeys; ++key) {
        if (key < keys) bits.add(key, row_at(query)[key * tensor.key_stride], hidden, first_bias);
      }
      note(query, bits);
    }
  }
  __syncwarp();
  if (__syncthreads_or(any != 0) == 0) return kHidden;
  const bool is_uniform = __syncthreads_or(all != kAllKeys) == 0;
  if (sizeof(Element) > 1) return is_uniform ? bias_entry(first_bias, tensor.dtype) : kVaried;
  if (is_uniform) return core::BlockRow::kFull;
  if (!squares.has_patterns) return square;
  static_assert(sizeof(pattern[0]) == sizeof(uint4));
  const int32_t rows = squares.pattern_rows();
  auto* const target = reinterpret_cast<uint4*>(squares.patterns) + (int64_t{square} * rows);
#pragma unroll 1
  for (auto query = static_cast<int32_t>(threadIdx.x); query < queries; query += kThreads)
    target[(first_query + query) & (rows - 1)] = *reinterpret_cast<const uint4*>(pattern[query]);
  return square;
}

struct Reading {
  DenseSquares squares;
  uint32_t hidden;  // the bits of an element that hides its key
};

template <class Element, int kThreads>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    read_squares_kernel(const __grid_constant__ Reading reading) {
  const auto square = static_cast<int32_t>(blockIdx.x);
  const int32_t pattern =
      classify_square<Element, kThreads>(reading.squares, square, static_cast<Element>(reading.hidden));
  if (threadIdx.x != 0) return;
  reading.squares.pattern_indices[square] = pattern;
  const bool changes_none = sizeof(Element) == 1 ? pattern == core::BlockRow::kFull : __int_as_float(pattern) == 0.0F;
  if (!changes_none) reading.squares.verdict->mark = Verdict::kMarked;
}

// The next kernel may start at once, since it too waits before it reads anything.
__global__ void __launch_bounds__(kListThreads) list_squares_kernel(const __grid_constant__ DenseSquares squares) {
  arch::pdl_launch_dependents();
  arch::pdl_wait();
  const int64_t row = (int64_t{blockIdx.x} * kListWarps) + arch::warp();
  if (row == squares.rows() && arch::lane() == 0)
    *squares.verdict = Verdict::of(squares.verdict->mark != Verdict::kMarked);
  if (row < squares.rows()) list_row(squares, row, squares.pattern_indices);
}

template <class Element, int kThreads>
const gpu::Kernel kRead{reinterpret_cast<const void*>(read_squares_kernel<Element, kThreads>), kThreads,
                        sizeof(Shared)};
const gpu::Kernel kList{reinterpret_cast<const void*>(list_squares_kernel), kListThreads, 0};

}  // namespace

void classify(const DenseSquares& squares, int32_t sms, const core::Execution& execution) {
  const bool all_fit = squares.count() <= sms * (kSmThreads / kLargeCta);
  with_hiding_element(squares.tensor.dtype, [&]<class Element>(Element hidden) {
    gpu::launch(all_fit ? kRead<Element, kLargeCta> : kRead<Element, kSmallCta>,
                {.ctas = static_cast<uint32_t>(squares.count())}, execution, Reading{squares, hidden});
  });
  gpu::launch(kList, {.ctas = static_cast<uint32_t>((squares.rows() / kListWarps) + 1)}, execution, squares);
}

}  // namespace heedful::sparse
