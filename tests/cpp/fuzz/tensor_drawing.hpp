// Gives a call its tensors, in random layouts.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "call.hpp"

namespace heedful::test {

using Sizes = std::vector<int64_t>;
using Contents = std::vector<double>;

inline Sizes operator+(Sizes sizes, const Sizes& more) {
  for (const int64_t size : more) sizes.push_back(size);
  return sizes;
}

class TensorDrawing {
 public:
  TensorDrawing(Call& call, Dice& dice) : call_(call), dice_(dice) {}

 protected:
  template <class Make>
  static Contents several(int64_t count, Make make) {
    Contents contents(count);
    std::ranges::generate(contents, make);
    return contents;
  }

  // The last axis is dense. Unless it is contiguous, the others lie in any order, some with gaps and some backwards.
  Backing& tensor(heedful_tensor& tensor, heedful_dtype dtype, const Sizes& shape, bool contiguous = false) {
    const auto sometimes = [&](int64_t rarity) { return !contiguous && dice_.one_in(rarity); };
    tensor.dtype = dtype;
    tensor.rank = static_cast<int32_t>(shape.size());
    std::ranges::copy(shape, tensor.shape);
    std::array order{0, 1, 2, 3};
    if (tensor.rank > 2 && sometimes(4)) std::swap(order[dice_.between(0, tensor.rank - 3)], order[tensor.rank - 2]);
    int64_t stride = 1;
    for (int place = tensor.rank - 1; place >= 0; --place) {
      tensor.strides[order[place]] = place < tensor.rank - 1 && sometimes(12) ? -stride : stride;
      stride = (stride * shape[order[place]]) + (sometimes(8) ? 3 : 0);
    }
    return call_.backings.emplace_back(Backing{&tensor});
  }

  void integers(heedful_tensor& to, const Sizes& shape, int64_t lower, int64_t upper) {
    tensor(to, HEEDFUL_INT32, shape).contents = several(61, [&] { return dice_.between(lower, upper); });
  }

  // They count down from some start, around 0 .. `count` - 1.
  void distinct_integers(heedful_tensor& to, const Sizes& shape, int64_t count) {
    int64_t next = count + dice_.between(0, count - 1);
    tensor(to, HEEDFUL_INT32, shape, true).contents = several(count, [&] { return next-- % count; });
  }

  Call& call_;
  Dice& dice_;
};

}  // namespace heedful::test
