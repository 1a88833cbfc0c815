// Two tensors share a byte if and only if a sum of bounded multiples of their strides equals the distance between them.
// NumPy's shares_memory poses the same problem.
#include "api/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

namespace heedful::api {
namespace {

// The sums of step x count over some terms, each count running from 0 to its term's `max_count`.
class BoundedSums {
 public:
  // The offsets of a tensor's bytes from its lowest.
  void add_offsets(const TensorArgument& tensor) {
    const int64_t element = core::any_element_bytes(tensor.dtype());
    for (int axis = -tensor.rank(); axis < 0; ++axis) {
      add_term(std::abs(tensor.stride(axis)) * element, tensor.size(axis) - 1);
    }
    add_term(1, element - 1);
  }

  bool may_contain(int64_t target) {
    int64_t reach = 0;
    for (int index = 0; index < count_; ++index) reach += terms_[index].step * terms_[index].max_count;
    return search(0, target, reach);
  }

 private:
  struct Term {
    int64_t step;
    int64_t max_count;
  };

  // Views of one array take one or two tries a term; this bounds the rest to about a millisecond.
  static constexpr int kMaxTries = 100000;

  // Keeps the terms in falling order of step.
  void add_term(int64_t step, int64_t max_count) {
    if (step == 0 || max_count == 0) return;
    int place = 0;
    while (place < count_ && terms_[place].step > step) ++place;
    if (place < count_ && terms_[place].step == step) {
      terms_[place].max_count += max_count;
      return;
    }
    for (int index = count_++; index > place; --index) terms_[index] = terms_[index - 1];
    terms_[place] = {step, max_count};
  }

  // `reach` is the largest sum of the terms from `index` on.
  bool search(int index, int64_t target, int64_t reach) {
    if (index == count_) return target == 0;
    const auto [step, max_count] = terms_[index];
    const int64_t reach_of_rest = reach - (step * max_count);
    for (int64_t count = std::min(max_count, target / step); count >= 0; --count) {
      const int64_t remainder = target - (count * step);
      if (remainder > reach_of_rest) break;
      if (++tries_ > kMaxTries || search(index + 1, remainder, reach_of_rest)) return true;
    }
    return false;
  }

  std::array<Term, (2 * HEEDFUL_MAX_RANK) + 1> terms_{};
  int count_ = 0;
  int tries_ = 0;
};

}  // namespace

bool may_overlap_itself(const TensorArgument& tensor) {
  if (tensor.empty()) return false;
  const Axes shape = tensor.shape();
  const Axes strides = tensor.strides();
  // Each axis must step over all that the finer ones reach.
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    const int64_t step = std::abs(strides[axis]);
    int64_t finer_reach = 0;
    for (int other = 0; other < shape.rank(); ++other) {
      if (other == axis || shape[other] == 1) continue;
      const int64_t other_step = std::abs(strides[other]);
      if (other_step <= step) finer_reach += other_step * (shape[other] - 1);
    }
    if (step <= finer_reach) return true;
  }
  return false;
}

bool may_overlap(const TensorArgument& a, const TensorArgument& b) {
  if (a.empty() || b.empty() || a.last_byte() < b.first_byte() || b.last_byte() < a.first_byte()) return false;
  // Offsets are symmetric, so a common byte is a.first_byte + (an offset of a) = b.last_byte - (an offset of b).
  BoundedSums sums;
  sums.add_offsets(a);
  sums.add_offsets(b);
  return sums.may_contain(static_cast<int64_t>(b.last_byte() - a.first_byte()));
}

}  // namespace heedful::api
