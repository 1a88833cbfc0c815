// What is written overlaps nothing else, and sizes past a limit are refused, not wrapped.
#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <set>

#include "step.hpp"

namespace heedful::test {
namespace {

constexpr ExpectRefusal invalid{&Step::attend, HEEDFUL_INVALID_ARGUMENT};
constexpr int64_t kMaxTokens = std::numeric_limits<int32_t>::max();

TEST(Overlap, IsRefusedForWhateverIsWritten) {
  invalid("out: is written, but overlaps q", [](Step& s) { s.args.out = s.args.q; });
  invalid("out: is written, but overlaps lse", [](Step& s) { s.args.lse.data = s.args.out.data; });
  invalid("out: is written, but overlaps itself", [](Step& s) { s.args.out.strides[0] = 0; });
  invalid("out: is written, but overlaps itself", [](Step& s) { s.args.out.strides[2] = Step::kDim - 1; });
  invalid("k: is written, but overlaps v", [](Step& s) { s.args.v = s.args.k; });
  invalid("v: is written, but overlaps append.k", [](Step& s) { s.append.k.data = s.args.v.data; });
  invalid("k: is written, but overlaps seqlens_k", [](Step& s) { s.batching.seqlens_k.data = s.args.k.data; });
  invalid("workspace: is written, but overlaps q", [](Step& s) {
    s.execution.workspace = s.args.q.data;
    s.execution.workspace_bytes = 16;
  });
}

TEST(Overlap, IsFoundToTheByte) {
  Step step;
  char* const end = elements<char>(step.args.lse) + (values_of(step.args.lse).size() * sizeof(float));
  step.masking.mask = Tensor(end - 1, HEEDFUL_BOOL, {1});
  EXPECT_TRUE(failed(step.explain(), HEEDFUL_INVALID_ARGUMENT, "lse: is written, but overlaps mask"));
  step.masking.mask.data = end;
  EXPECT_TRUE(succeeded(step.explain()));
}

TEST(Overlap, IsAllowedAmongInputs) {
  Step step;
  step.drop_cache();
  step.args.v = step.args.k;
  step.args.q.data = step.args.k.data;
  EXPECT_TRUE(succeeded(step.attend()));
}

TEST(Overlap, IsNotMistakenForCachesThatInterleave) {
  Step step;
  const Tensor both = step.floats({Step::kBatch, Step::kSlots, 2, Step::kKvHeads, Step::kDim});
  step.args.k.data = both.data;
  step.args.v.data = elements<float>(both) + both.strides[2];
  for (heedful_tensor* cache : {&step.args.k, &step.args.v}) std::copy_n(both.strides, 2, cache->strides);
  EXPECT_TRUE(succeeded(step.attend()));
}

TEST(Overlap, OfAMergeMustBeTheVerySameView) {
  Step step;
  step.merge_args.out = step.outs[1];
  step.merge_args.lse = step.lses[1];
  EXPECT_TRUE(succeeded(step.merge_states()));
  step.merge_args.out.data = elements<float>(step.outs[0]) + Step::kDim;
  EXPECT_TRUE(failed(step.merge_states(), HEEDFUL_INVALID_ARGUMENT, "out: is written, but overlaps outs[0]"));
}

std::multiset<const float*> addresses_of(const Tensor& view) {
  std::multiset<const float*> addresses;
  for (int64_t token = 0; token < view.shape[0]; ++token) {
    for (int64_t head = 0; head < view.shape[1]; ++head) {
      const float* row = elements<float>(view) + (token * view.strides[0]) + (head * view.strides[1]);
      addresses.insert({row, row + 1});
    }
  }
  return addresses;
}

TEST(Overlap, AgreesWithListingEveryAddress) {
  std::mt19937 generator(1);
  const auto between = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(generator); };
  const auto sign = [&] { return (2 * between(0, 1)) - 1; };
  Step step;
  step.rotary.cos = step.rotary.sin = step.floats({4, 1});
  const float* const middle = elements<float>(step.zeros(HEEDFUL_FLOAT32, {400})) + 200;

  std::array<int, 2> verdicts{};
  for (int trial = 0; trial < 5000; ++trial) {
    const Shape shape = {between(2, 4), between(2, 3), 2};
    const int64_t head_step = between(2, 9);
    const Tensor out = Tensor(middle, HEEDFUL_FLOAT32, shape)
                           .with_strides({sign() * ((3 * head_step) + between(0, 5)), sign() * head_step, 1});
    const Tensor x = Tensor(middle + (sign() * between(1, 30)), HEEDFUL_FLOAT32, shape)
                         .with_strides({between(-30, 30), between(-9, 9), 1});
    const auto written = addresses_of(out);
    const bool shared = std::ranges::any_of(addresses_of(x), [&](const float* at) { return written.contains(at); });

    step.rotary_args.x = x;
    step.rotary_args.out = out;
    const heedful_status status = step.apply_rotary();
    ASSERT_TRUE(shared ? failed(status, HEEDFUL_INVALID_ARGUMENT, "out: is written, but overlaps x")
                       : succeeded(status))
        << "trial " << trial;
    ++verdicts.at(shared ? 1 : 0);
  }
  EXPECT_GT(std::ranges::min(verdicts), 1000);
}

// heedful_attention_explain needs no data, so these shapes cost no memory.
struct Limit : testing::Test {
  heedful_status explain(Shape queries, Shape keys) {
    step.drop_cache();
    step.args.q = step.args.out = Tensor(nullptr, HEEDFUL_FLOAT32, queries);
    step.args.k = step.args.v = Tensor(nullptr, HEEDFUL_FLOAT32, keys);
    step.args.lse = {};
    return step.explain();
  }

  Step step;
};

TEST_F(Limit, OfTokens) {
  EXPECT_TRUE(succeeded(explain({1, kMaxTokens, 1, 8}, {1, kMaxTokens, 1, 8})));
  EXPECT_TRUE(failed(explain({1, 1, 1, 8}, {1, kMaxTokens + 1, 1, 8}), HEEDFUL_INVALID_ARGUMENT, "k: got shape"));
  EXPECT_TRUE(failed(explain({1 << 16, 1 << 15, 1, 8}, {1 << 16, 1, 1, 8}), HEEDFUL_INVALID_ARGUMENT, "q: got shape"));
}

TEST_F(Limit, OfTheHeadDim) {
  EXPECT_TRUE(succeeded(explain({1, 1, 1, 512}, {1, 1, 1, 512})));
  EXPECT_TRUE(failed(explain({1, 1, 1, 513}, {1, 1, 1, 513}), HEEDFUL_UNSUPPORTED, "q: got a head dim of 513"));
}

TEST_F(Limit, OfAPageTableCountsOnlyTheSlotsInUse) {
  step.batching.page_table = Tensor(nullptr, HEEDFUL_INT32, {1, 1 << 21});
  EXPECT_TRUE(failed(explain({1, 1, 1, 8}, {4, 1 << 10, 1, 8}), HEEDFUL_INVALID_ARGUMENT,
                     "page_table: got rows of 2147483648 slots"));
  step.batching.seqlens_k = step.integers({7});
  EXPECT_TRUE(succeeded(step.explain()));
}

TEST_F(Limit, OfStrides) {
  invalid("k: got shape [2, 16, 2, 8] with strides", [](Step& s) { s.args.k.strides[1] = int64_t{1} << 62; });
  invalid("k: got shape [2, 16, 2, 8] with strides", [](Step& s) { s.args.k.strides[0] = INT64_MIN; });
}

TEST_F(Limit, OfCountsMeansNoBound) {
  step.masking.window_left = step.masking.window_right = step.masking.chunk = {1, INT64_MAX};
  step.batching.max_seqlen_q = step.batching.max_seqlen_k = {1, int64_t{1} << 32};
  step.masking.sink_tokens = INT64_MAX;
  Step plain;
  ASSERT_TRUE(succeeded(step.attend()));
  ASSERT_TRUE(succeeded(plain.attend()));
  EXPECT_EQ(values_of(step.args.out), values_of(plain.args.out));
}

}  // namespace
}  // namespace heedful::test
