// A plan serves every layer of a step, and no call with other options or lengths.
#include <cstdint>
#include <string>

#include "step.hpp"

namespace heedful::test {
namespace {

constexpr ExpectRefusal invalid{&Step::attend, HEEDFUL_INVALID_ARGUMENT};
constexpr ExpectRefusal not_updated{&Step::update_plan, HEEDFUL_INVALID_ARGUMENT};

TEST(Plan, ChangesNoResultAndIsOnlyRead) {
  Step planned;
  planned.add_plan();
  Step unplanned;
  unplanned.add_plan();
  unplanned.scheduling.plan = nullptr;
  ASSERT_TRUE(succeeded(planned.attend()));
  ASSERT_TRUE(succeeded(unplanned.attend()));
  EXPECT_TRUE(planned.contents() == unplanned.contents());
}

TEST(Plan, ServesALayerWithOtherTensorsAndScoring) {
  Step first;
  first.add_plan();
  Step second;
  second.scheduling.plan = &first.plan;
  second.scoring.scale = {1, 0.5};
  second.scales.v_scale = Factor(2.0);
  second.args.lse = {};
  EXPECT_TRUE(succeeded(second.attend()));
}

TEST(Plan, NeedsTheDataOfTheLengthsAlone) {
  Step step;
  step.add_plan();
  for (heedful_tensor* tensor : {&step.args.q, &step.args.k, &step.args.v, &step.args.out, &step.append.k}) {
    tensor->data = nullptr;
  }
  EXPECT_TRUE(succeeded(step.update_plan()));
  step.batching.seqlens_k.data = nullptr;
  EXPECT_TRUE(failed(step.update_plan(), HEEDFUL_INVALID_ARGUMENT, "seqlens_k: got NULL data"));
}

TEST(Plan, NamesTheOptionThatDiffers) {
  struct Change {
    const char* difference;
    void (*apply)(Step&);
  };
  const Change changes[] = {
      {"causal (a right window bound of 0) was not set", [](Step& s) { s.masking.causal = 1; }},
      {"left window bound was none, and here is 4", [](Step& s) { s.masking.window_left = {1, 4}; }},
      {"right window bound was none, and here is 1", [](Step& s) { s.masking.window_right = {1, 1}; }},
      {"left window bound was none, and here is 0", [](Step& s) { s.masking.window_left = {1, 0}; }},
      {"seqlens_q was not set", [](Step& s) { s.batching.seqlens_q = s.integers({3, 3}); }},
      {"splits_per_sequence was not set", [](Step& s) { s.scheduling.splits_per_sequence = s.integers({1, 2}); }},
      {"chunk was none, and here is 8", [](Step& s) { s.masking.chunk = {1, 8}; }},
      {"align was end, and here is start", [](Step& s) { s.masking.align = HEEDFUL_ALIGN_START; }},
      {"splits was none, and here is 2", [](Step& s) { s.scheduling.splits = {1, 2}; }},
      {"batch_invariant was not set", [](Step& s) { s.scheduling.batch_invariant = 1; }},
      {"sm_margin was 0, and here is 8", [](Step& s) { s.scheduling.sm_margin = 8; }},
      {"leftpad_k was not set", [](Step& s) { s.batching.leftpad_k = s.integers({0, 0}); }},
      {"max_seqlen_k (by default from the shapes) was 16", [](Step& s) { s.batching.max_seqlen_k = {1, 12}; }},
      {"tokens to append was 3, and here is none", [](Step& s) { s.args.append = nullptr; }},
      {"heads was 4, and here is 2",
       [](Step& s) { s.args.q.shape[2] = s.args.out.shape[2] = s.args.lse.shape[2] = 2; }},
  };
  for (const auto& [difference, apply] : changes) {
    Step step;
    step.add_plan();
    apply(step);
    const Arena before = step;
    EXPECT_TRUE(failed(step.attend(), HEEDFUL_INVALID_ARGUMENT,
                       std::string("plan: was made for other options: ") + difference));
    EXPECT_TRUE(step.contents() == before.contents()) << difference;

    EXPECT_TRUE(succeeded(step.update_plan()));
    EXPECT_TRUE(succeeded(step.attend()));
  }
}

TEST(Plan, DependsOnTheSinkTokensOfAWindow) {
  invalid("plan: was made for other options: sink_tokens was 0, and here is 2", [](Step& s) {
    s.masking.window_left = {1, 4};
    s.add_plan();
    s.masking.sink_tokens = 2;
  });
}

TEST(Plan, ForOtherLengthsIsBadIndexDataUntilUpdated) {
  Step step;
  step.add_plan();
  ++elements<int32_t>(step.batching.seqlens_k)[1];
  EXPECT_TRUE(failed(step.attend(), HEEDFUL_BAD_INDEX_DATA, "plan: sequence 1 has length 13"));
  EXPECT_TRUE(succeeded(step.update_plan()));
  EXPECT_TRUE(succeeded(step.attend()));
}

TEST(Plan, SurvivesAFailedUpdate) {
  Step step;
  step.add_plan();
  const heedful_batching good = step.batching;
  step.batching.seqlens_k = step.integers({1, 99});
  step.batching.max_seqlen_k = {1, 12};
  EXPECT_TRUE(failed(step.update_plan(), HEEDFUL_BAD_INDEX_DATA, "seqlens_k: sequence 1"));
  step.batching = good;
  EXPECT_TRUE(succeeded(step.attend()));
}

TEST(Plan, NeedsSoundMemoryOfItsOwn) {
  invalid("plan: is empty", [](Step& s) { s.scheduling.plan = &s.plan; });
  invalid("plan: got struct_size 24", [](Step& s) {
    s.add_plan();
    s.plan.struct_size = offsetof(heedful_plan, made_for);
  });
  invalid("plan: got 1 bytes; this call needs ", [](Step& s) {
    s.add_plan();
    s.plan.bytes = 1;
  });
  invalid("out: is written, but overlaps plan", [](Step& s) {
    s.add_plan();
    s.plan.data = s.args.out.data;
  });
  not_updated("plan: got 0 bytes; this call needs ", [](Step& s) { s.plan.bytes = 1024; });
  not_updated("plan: got the address", [](Step& s) { s.plan = Plan(static_cast<char*>(s.allocate(1032)) + 8, 1024); });
  not_updated("plan: is written, but overlaps seqlens_k",
              [](Step& s) { s.plan = Plan(s.batching.seqlens_k.data, 16); });
  not_updated("plan: is written, but overlaps k", [](Step& s) { s.plan = Plan(s.args.k.data, 1024); });
}

}  // namespace
}  // namespace heedful::test
