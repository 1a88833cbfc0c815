#include "sparsity_drawing.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace heedful::test {
namespace {

using Int32 = std::numeric_limits<int32_t>;

constexpr int64_t kLastEntries = 300;  // Only these of a far cache's can lie in its window.

int64_t blocks_in(int64_t length, int64_t size) { return (length + size - 1) / size; }

}  // namespace

void SparsityDrawing::key_ranges(int64_t len_k) {
  for (heedful_tensor* ends : {&call_.key_ranges.first_key, &call_.key_ranges.last_key}) {
    if (dice_.one_in(4)) continue;
    const Sizes shape = rows_.size() == 2 && dice_.one_in(4) ? Sizes{1, rows_[1]} : rows_;
    tensor(*ends, HEEDFUL_INT32, shape).contents = several(61, [&] {
      const int64_t near = dice_.between(std::max<int64_t>(len_k - kLastEntries, -2), len_k);
      return dice_.one_in(5) ? dice_.among<int64_t>({Int32::min(), -1, 0, Int32::max()}) : near;
    });
  }
}

void SparsityDrawing::block_mask(int64_t batch, int64_t heads, int64_t len_q, int64_t len_k) {
  heedful_block_mask& mask = call_.block_mask;
  mask.len_q = len_q;
  mask.len_k = len_k;
  mask.block_size = dice_.among({64, 128});
  const int64_t columns = blocks_in(len_k, mask.block_size);
  const int64_t width = columns + dice_.between(0, 1);
  const Sizes rows{dice_.among({batch, {1}}), dice_.among({heads, {1}}), blocks_in(len_q, mask.block_size)};
  Contents indices;
  Contents counts;
  for (int64_t row = 0; row < rows[0] * rows[1] * rows[2]; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      if (!dice_.one_in(4)) indices.push_back(static_cast<double>(column));
    }
    counts.push_back(static_cast<double>(std::ssize(indices) - (row * width)));
    indices.resize((row + 1) * width, Int32::max());
  }
  tensor(mask.indices, HEEDFUL_INT32, rows + Sizes{width}).contents = std::move(indices);
  tensor(mask.counts, HEEDFUL_INT32, rows).contents = std::move(counts);
  if (dice_.one_in(3)) return;
  const int64_t patterns = dice_.between(0, 3);
  integers(mask.pattern_indices, rows + Sizes{width}, -1, patterns - 1);
  tensor(mask.patterns, HEEDFUL_INT32, {patterns, mask.block_size, mask.block_size / 32}, true).contents =
      several(61, [&] { return dice_.between(Int32::min(), Int32::max()); });
}

void SparsityDrawing::key_lists(int64_t kv_heads, int64_t keys) {
  heedful_key_lists& to = call_.key_lists;
  if (dice_.one_in(2)) to.block_size = {1, dice_.among<int64_t>({1, 3, 4, 64})};
  lists(to.indices, to.counts, kv_heads, blocks_in(keys, to.block_size.present != 0 ? to.block_size.value : 1));
}

void SparsityDrawing::extra_lists(int64_t slots) {
  lists(call_.extra_cache.indices, call_.extra_cache.counts, 1, slots);
}

void SparsityDrawing::lists(heedful_tensor& indices, heedful_tensor& counts, int64_t kv_heads, int64_t entries) {
  const int64_t width = dice_.between(0, dice_.one_in(8) ? 70 : 6);
  const Sizes heads = dice_.one_in(2) ? Sizes{} : Sizes{dice_.among({kv_heads, {1}})};
  integers(indices, rows_ + heads + Sizes{width}, std::max<int64_t>(entries - kLastEntries, -1), entries - 1);
  if (dice_.one_in(3)) integers(counts, rows_, 0, width);
}

}  // namespace heedful::test
