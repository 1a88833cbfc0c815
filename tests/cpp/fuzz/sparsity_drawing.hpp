// Valid key ranges, block masks and key lists.
#pragma once

#include <cstdint>
#include <utility>

#include "tensor_drawing.hpp"

namespace heedful::test {

// `rows` are the token axes of the queries.
class SparsityDrawing : TensorDrawing {
 public:
  SparsityDrawing(Call& call, Dice& dice, Sizes rows) : TensorDrawing(call, dice), rows_(std::move(rows)) {}

  void key_ranges(int64_t len_k);
  void block_mask(int64_t batch, int64_t heads, int64_t len_q, int64_t len_k);
  // At least `keys` exist for each query.
  void key_lists(int64_t kv_heads, int64_t keys);
  void extra_lists(int64_t slots);

 private:
  void lists(heedful_tensor& indices, heedful_tensor& counts, int64_t kv_heads, int64_t entries);

  Sizes rows_;
};

}  // namespace heedful::test
