#include "step.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>

namespace heedful::test {
namespace {

size_t count_of(std::span<const int64_t> shape) {
  return static_cast<size_t>(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()));
}

}  // namespace

void* Arena::allocate(size_t size) {
  constexpr size_t kAlignment = 16;
  const size_t start = used_;
  used_ += (size + kAlignment - 1) / kAlignment * kAlignment;
  if (used_ > bytes_.size()) throw std::length_error("the arena is full");
  return bytes_.data() + start;
}

Tensor Arena::zeros(heedful_dtype dtype, Shape shape) {
  return {allocate(count_of(shape) * sizeof(float)), dtype, shape};  // no type is wider
}

Tensor Arena::floats(Shape shape) {
  const Tensor tensor = zeros(HEEDFUL_FLOAT32, shape);
  std::generate_n(elements<float>(tensor), count_of(shape),
                  [angle = static_cast<float>(used_)]() mutable { return std::sin(++angle); });
  return tensor;
}

Tensor Arena::integers(std::initializer_list<int32_t> values, Shape shape) {
  const Tensor tensor = zeros(HEEDFUL_INT32, shape);
  std::ranges::copy(values, elements<int32_t>(tensor));
  return tensor;
}

Step::Step() {
  const auto queries = [&] { return floats({kBatch, kQueries, kHeads, kDim}); };
  const auto lse = [&] { return floats({kBatch, kQueries, kHeads}); };
  rotary_args.x = args.q = queries();
  append_args.k_cache = args.k = floats({kBatch, kSlots, kKvHeads, kDim});
  append_args.v_cache = args.v = floats({kBatch, kSlots, kKvHeads, kDim});
  merge_args.out = rotary_args.out = args.out = queries();
  merge_args.lse = args.lse = lse();
  append.k = floats({kBatch, kQueries, kKvHeads, kDim});
  append.v = floats({kBatch, kQueries, kKvHeads, kDim});
  batching.seqlens_k = integers({5, 9});

  append_args.batching = args.batching = &batching;
  append_args.scales = args.scales = &scales;
  append_args.append = args.append = &append;
  rotary_args.rotary = append_args.rotary = args.rotary = &rotary;
  args.masking = &masking;
  args.scoring = &scoring;
  args.scheduling = &scheduling;

  std::ranges::generate(outs, queries);
  std::ranges::generate(lses, lse);
  merge_args.count = std::ssize(outs);
  merge_args.outs = outs;
  merge_args.lses = lses;
}

void Step::drop_cache() { append.k = append.v = batching.seqlens_k = {}; }

void Step::add_pages() {
  append_args.k_cache = args.k = Tensor(args.k.data, HEEDFUL_FLOAT32, {8, 4, kKvHeads, kDim});
  append_args.v_cache = args.v = Tensor(args.v.data, HEEDFUL_FLOAT32, {8, 4, kKvHeads, kDim});
  batching.page_table = integers({0, 1, 2, 3, 4, 5, 6, 7}, {kBatch, 4});
}

void Step::add_rotary() {
  rotary.cos = floats({kSlots, kDim / 2});
  rotary.sin = floats({kSlots, kDim / 2});
}

void Step::add_plan() {
  check(explain());
  plan.bytes = explanation.plan_bytes;
  plan.data = allocate(plan.bytes);
  check(update_plan());
  scheduling.plan = &plan;
}

std::vector<float> values_of(const heedful_tensor& tensor) {
  const float* first = elements<float>(tensor);
  return {first, first + count_of({tensor.shape, static_cast<size_t>(tensor.rank)})};
}

testing::AssertionResult succeeded(heedful_status status) {
  if (status == HEEDFUL_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ", " << heedful_last_error();
}

testing::AssertionResult failed(heedful_status status, heedful_status expected, std::string_view beginning) {
  if (status == HEEDFUL_OK) return testing::AssertionFailure() << "it succeeded; expected " << beginning;
  if (status == expected && std::string_view(heedful_last_error()).starts_with(beginning)) {
    return testing::AssertionSuccess();
  }
  return succeeded(status) << "\nexpected status " << expected << ", " << beginning;
}

}  // namespace heedful::test
