// The kernel of `find_padding`: one CTA reads a tensor that varies only by sequence and key.
//
// If it shows each sequence one run of keys and leaves their scores alone, the bare kernel takes those runs as it would
// lengths. Otherwise it becomes a block mask.
#include "cuda/arch/memory.cuh"
#include "cuda/common/shown_keys.cuh"
#include "cuda/runtime.hpp"
#include "cuda/sparse/square_entries.cuh"

namespace heedful::sparse {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * arch::kWarpThreads;
constexpr int kSquareWords = kSquare / arch::kWarpThreads;
constexpr int kSquaresAtOnce = 4;  // for each warp

struct Parameters {
  DenseSquares squares;
  plan::Divisor key_blocks;
  int32_t batch;
  uint32_t hidden;  // the bits of an element that hides its key
};

struct Shared {
  int32_t entries[kMaxPaddingSquares];
  gpu::ShownKeys summaries[kMaxPaddingSquares];
};

// A warp's view of a square. A lane has one key of each word, and those past the tensor's end count as hidden.
template <class Element>
class Square {
 public:
  HEEDFUL_DEVICE void load(const Parameters& parameters, int32_t index) {
    const DenseSquares& squares = parameters.squares;
    sequence_ = parameters.key_blocks.quotient(index);
    first_key_ = parameters.key_blocks.remainder(index) * kSquare;
    const auto* const row = static_cast<const Element*>(squares.tensor.row(sequence_, 0, 0));
#pragma unroll
    for (int word = 0; word < kSquareWords; ++word) {
      const int32_t key = first_key_ + (word * arch::kWarpThreads) + arch::lane();
      elements_[word] = key < squares.len_k ? row[key * squares.tensor.key_stride] : parameters.hidden;
    }
  }

  HEEDFUL_DEVICE void note(const Parameters& parameters, Shared& shared, int32_t index) const {
    constexpr bool kIsMask = sizeof(Element) == 1;
    const DenseSquares& squares = parameters.squares;
    const uint32_t first = __shfl_sync(arch::kAllLanes, elements_[0], 0);
    uint32_t pattern[kSquareWords];
    gpu::ShownKeys own;
    int32_t usual = 0;  // the keys that are true in a mask, or equal to the first bias
#pragma unroll
    for (int word = 0; word < kSquareWords; ++word) {
      const int32_t key = first_key_ + (word * arch::kWarpThreads);
      const uint32_t element = elements_[word];
      pattern[word] = __ballot_sync(arch::kAllLanes, element != parameters.hidden);
      const auto count = [&](bool holds) {
        return __popc(kIsMask ? pattern[word] : __ballot_sync(arch::kAllLanes, holds));
      };
      usual += count(element == first && first != parameters.hidden);
      own.unchanged += count(static_cast<Element>(element << 1U) == 0);  // This is a zero of either sign.
      if (pattern[word] == 0) continue;
      own.begin = min(own.begin, key + __ffs(pattern[word]) - 1);
      own.end = key + arch::kWarpThreads - __clz(pattern[word]);
    }
    if (arch::lane() != 0) return;
    const bool is_uniform = usual == min(squares.len_k - first_key_, kSquare);
    const int32_t uniform_entry = kIsMask ? core::BlockRow::kFull : bias_entry(first, squares.tensor.dtype);
    shared.entries[index] = own.end == 0 ? kHidden : is_uniform ? uniform_entry : kIsMask ? index : kVaried;
    if (squares.has_patterns)
      reinterpret_cast<uint4*>(squares.patterns)[index] = {pattern[0], pattern[1], pattern[2], pattern[3]};
    gpu::ShownKeys& summary = shared.summaries[sequence_];
    atomicMin(&summary.begin, own.begin);
    atomicMax(&summary.end, own.end);
    atomicAdd(&summary.unchanged, own.unchanged);
  }

 private:
  int32_t sequence_;
  int32_t first_key_;
  uint32_t elements_[kSquareWords];
};

// Each warp puts its sequences in order, longest first, so that the queue ends with short items.
HEEDFUL_DEVICE void list_padded(const Parameters& parameters, const Shared& shared) {
#pragma unroll 1
  for (int32_t first = arch::warp() * arch::kWarpThreads; first < parameters.batch; first += kThreads) {
    const int32_t index = first + arch::lane();
    const int32_t count = min(parameters.batch - first, arch::kWarpThreads);
    const core::KeyRange shown = shared.summaries[min(index, parameters.squares.sequences - 1)].range();
    int32_t place = first;
#pragma unroll 4
    for (int other = 0; other < count; ++other) {
      const int32_t size = __shfl_sync(arch::kAllLanes, shown.size(), other);
      place += size > shown.size() || (size == shown.size() && other < arch::lane()) ? 1 : 0;
    }
    if (arch::lane() < count) parameters.squares.padded[place] = {index, shown};
  }
}

// The next kernel may start at once, since it too waits before it reads anything.
template <class Element>
__global__ void __launch_bounds__(kThreads, 1) find_padding_kernel(const __grid_constant__ Parameters parameters) {
  const DenseSquares& squares = parameters.squares;
  auto& shared = arch::dynamic_shared<Shared>();
  const auto each_sequence = [&](auto visit) {
#pragma unroll 1
    for (auto sequence = static_cast<int32_t>(threadIdx.x); sequence < squares.sequences; sequence += kThreads)
      visit(shared.summaries[sequence]);
  };
  arch::pdl_launch_dependents();
  each_sequence([](gpu::ShownKeys& summary) { summary = {}; });
  __syncthreads();
  arch::pdl_wait();
  const int32_t count = squares.sequences * parameters.key_blocks.value();
#pragma unroll 1
  for (int32_t first = arch::warp(); first < count; first += kSquaresAtOnce * kWarps) {
    Square<Element> loaded[kSquaresAtOnce];
#pragma unroll
    for (int own = 0; own < kSquaresAtOnce; ++own) loaded[own].load(parameters, min(first + (own * kWarps), count - 1));
#pragma unroll
    for (int own = 0; own < kSquaresAtOnce; ++own) {
      if (first + (own * kWarps) < count) loaded[own].note(parameters, shared, first + (own * kWarps));
    }
  }
  __syncthreads();
  bool needs_squares = false;
  each_sequence([&](const gpu::ShownKeys& summary) { needs_squares |= !summary.is_padding(); });
  needs_squares = __syncthreads_or(needs_squares) != 0;
  if (threadIdx.x == 0) *squares.verdict = Verdict::of(!needs_squares);
  // The bare kernel makes its first item before it learns that it is void.
  list_padded(parameters, shared);
#pragma unroll 1
  for (int32_t row = arch::warp(); needs_squares && row < squares.sequences; row += kWarps)
    list_row(squares, row, shared.entries);
}

template <class Element>
const gpu::Kernel kKernel{reinterpret_cast<const void*>(find_padding_kernel<Element>), kThreads, sizeof(Shared)};

}  // namespace

void find_padding(const DenseSquares& squares, int32_t batch, const core::Execution& execution) {
  with_hiding_element(squares.tensor.dtype, [&]<class Element>(Element hidden) {
    gpu::launch(kKernel<Element>, {}, execution,
                Parameters{squares, plan::Divisor(squares.key_blocks()), batch, hidden});
  });
}

}  // namespace heedful::sparse
