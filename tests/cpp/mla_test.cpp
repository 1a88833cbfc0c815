// MLA through the C ABI and heedful.hpp: views of one buffer, plans, and refusals in its own arguments' names.
#include <cmath>
#include <vector>

#include "step.hpp"

namespace heedful::test {
namespace {

constexpr int64_t kLatent = 16;
constexpr int64_t kRope = 8;

// Two sequences each append three tokens. Each latent and its rope part lie side by side in one buffer.
struct MlaStep : Arena {
  MlaStep() {
    split(floats({2, 3, 4, kLatent + kRope}), args.q_latent, args.q_rope);
    split(floats({2, 16, kLatent + kRope}), args.kv_latent, args.k_rope);
    split(floats({2, 3, kLatent + kRope}), append.latent, append.rope);
    args.out = floats({2, 3, 4, kLatent});
    args.lse = floats({2, 3, 4});
    args.scale = {1, 0.25};
    args.causal = 1;
    batching.seqlens_k = integers({5, 9});
    rotary.cos = floats({16, kRope / 2});
    rotary.sin = floats({16, kRope / 2});
    args.batching = &batching;
    args.append = &append;
    args.rotary = &rotary;
    args.scheduling = &scheduling;
  }
  MlaStep(const MlaStep&) = delete;
  MlaStep& operator=(const MlaStep&) = delete;

  static void split(const heedful_tensor& whole, heedful_tensor& latent, heedful_tensor& rope) {
    latent = rope = whole;
    latent.shape[whole.rank - 1] = kLatent;
    rope.shape[whole.rank - 1] = kRope;
    rope.data = elements<float>(whole) + kLatent;
  }

  void add_plan() {
    heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
    check(heedful_mla_decode_explain(&args, nullptr, &explanation));
    plan.bytes = explanation.plan_bytes;
    plan.data = allocate(plan.bytes);
    check(heedful_mla_decode_plan_update(&args, nullptr, &plan));
    scheduling.plan = &plan;
  }

  heedful_status decode() { return heedful_mla_decode(&args, nullptr); }

  heedful_mla_decode_args args = HEEDFUL_INIT(heedful_mla_decode_args);
  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  heedful_mla_append append = HEEDFUL_INIT(heedful_mla_append);
  heedful_rotary rotary = HEEDFUL_INIT(heedful_rotary);
  heedful_scheduling scheduling = HEEDFUL_INIT(heedful_scheduling);
  heedful_plan plan = HEEDFUL_INIT(heedful_plan);
};

constexpr ExpectRefusalOf<MlaStep> invalid{&MlaStep::decode, HEEDFUL_INVALID_ARGUMENT};
constexpr ExpectRefusalOf<MlaStep> wrong_type{&MlaStep::decode, HEEDFUL_INVALID_TYPE};
constexpr ExpectRefusalOf<MlaStep> wrong_layout{&MlaStep::decode, HEEDFUL_INVALID_LAYOUT};
constexpr ExpectRefusalOf<MlaStep> bad_index{&MlaStep::decode, HEEDFUL_BAD_INDEX_DATA};

TEST(Mla, AppendsToViewsOfOneBuffer) {
  MlaStep step;
  step.args.rotary = nullptr;
  ASSERT_TRUE(succeeded(step.decode()));
  const auto three_tokens = [](const heedful_tensor& buffer, int64_t first) {
    const float* start = elements<float>(buffer) + (first * (kLatent + kRope));
    return std::vector<float>(start, start + (3 * (kLatent + kRope)));
  };
  EXPECT_EQ(three_tokens(step.args.kv_latent, 5), three_tokens(step.append.latent, 0));
  EXPECT_EQ(three_tokens(step.args.kv_latent, 16 + 9), three_tokens(step.append.latent, 3));
}

TEST(Mla, TheWorkspaceQueryNeedsNoData) {
  MlaStep step;
  for (heedful_tensor* tensor : {&step.args.q_latent, &step.args.q_rope, &step.args.kv_latent, &step.args.k_rope,
                                 &step.args.out, &step.append.latent, &step.batching.seqlens_k}) {
    tensor->data = nullptr;
  }
  size_t bytes = 1;
  EXPECT_TRUE(succeeded(heedful_mla_decode_workspace(&step.args, nullptr, &bytes)));
  EXPECT_EQ(bytes, 0U);
  EXPECT_TRUE(failed(heedful_mla_decode_workspace(nullptr, nullptr, &bytes), HEEDFUL_INVALID_ARGUMENT, "args: "));
}

TEST(Mla, TheCppApiGivesTheSameBits) {
  MlaStep in_c;
  in_c.args.q_scale = Factor(0.5);
  in_c.args.kv_scale = Factor(2.0);
  in_c.args.out_scale = Factor(3.0);
  in_c.add_plan();
  ASSERT_TRUE(succeeded(in_c.decode()));

  MlaStep step;
  MlaDecode call{.q_latent = step.args.q_latent,
                 .q_rope = step.args.q_rope,
                 .kv_latent = step.args.kv_latent,
                 .k_rope = step.args.k_rope,
                 .out = step.args.out,
                 .lse = step.args.lse,
                 .scale = 0.25,
                 .causal = true,
                 .q_scale = 0.5,
                 .kv_scale = 2.0,
                 .out_scale = 3.0,
                 .batching = {.seqlens_k = step.batching.seqlens_k},
                 .append = {.latent = step.append.latent, .rope = step.append.rope},
                 .rotary = {.cos = step.rotary.cos, .sin = step.rotary.sin}};
  const size_t plan_bytes = explain(call).plan_bytes;
  Plan plan(step.allocate(plan_bytes), plan_bytes);
  update_plan(plan, call);
  call.scheduling.plan = &plan;
  mla_decode(call);
  EXPECT_TRUE(step.contents() == in_c.contents());
  call.causal = false;
  EXPECT_THROW(mla_decode(call), Error);  // which shows that the plan was passed on
}

TEST(Mla, PlansAreNotSharedWithAttention) {
  Step attention;
  attention.add_plan();
  MlaStep mla;
  mla.add_plan();
  attention.scheduling.plan = &mla.plan;
  mla.scheduling.plan = &attention.plan;
  EXPECT_TRUE(failed(attention.attend(), HEEDFUL_INVALID_ARGUMENT,
                     "plan: was made for other options: operation was mla_decode, and here is attention"));
  EXPECT_TRUE(failed(mla.decode(), HEEDFUL_INVALID_ARGUMENT,
                     "plan: was made for other options: operation was attention, and here is mla_decode"));
  invalid("plan: is empty; fill it with heedful_mla_decode_plan_update",
          [](MlaStep& s) { s.scheduling.plan = &s.plan; });
}

TEST(MlaRefusal, ShapesAndTypes) {
  invalid("q_latent: is absent", [](MlaStep& s) { s.args.q_latent = {}; });
  invalid("k_rope: is absent", [](MlaStep& s) { s.args.k_rope = {}; });
  invalid("q_latent: got NULL data", [](MlaStep& s) { s.args.q_latent.data = nullptr; });
  invalid("q_latent: is on cuda:1", [](MlaStep& s) { s.args.q_latent.device = cuda_device(1); });
  wrong_type("q_rope: got float16", [](MlaStep& s) { s.args.q_rope.dtype = HEEDFUL_FLOAT16; });
  wrong_type("kv_latent: got float16", [](MlaStep& s) { s.args.kv_latent.dtype = HEEDFUL_FLOAT16; });
  wrong_type("k_rope: got float16", [](MlaStep& s) { s.args.k_rope.dtype = HEEDFUL_FLOAT16; });
  wrong_layout("q_latent: got strides", [](MlaStep& s) { s.args.q_latent.strides[3] = 0; });
  invalid("q_rope: got shape [2, 3, 2, 8]", [](MlaStep& s) { s.args.q_rope.shape[2] = 2; });
  invalid("kv_latent: got shape [2, 16, 1, 16]", [](MlaStep& s) { s.args.kv_latent = s.floats({2, 16, 1, kLatent}); });
  invalid("kv_latent: got shape [2, 16, 12]", [](MlaStep& s) { s.args.kv_latent.shape[2] = 12; });
  invalid("k_rope: got shape [2, 15, 8]", [](MlaStep& s) { s.args.k_rope.shape[1] = 15; });
  invalid("k_rope: got shape [2, 16, 4]", [](MlaStep& s) { s.args.k_rope.shape[2] = 4; });
  invalid("out: got shape [2, 3, 4, 8]; expected [2, 3, 4, 16]", [](MlaStep& s) { s.args.out.shape[3] = kRope; });
  invalid("kv_latent: got shape [1, 16, 16]",
          [](MlaStep& s) { s.args.kv_latent.shape[0] = s.args.k_rope.shape[0] = 1; });
  ExpectRefusalOf<MlaStep>{&MlaStep::decode, HEEDFUL_UNSUPPORTED}("q_latent: got a head dim of 576",
                                                                  [](MlaStep& s) { s.args.q_latent.shape[3] = 576; });
}

TEST(MlaRefusal, Options) {
  invalid("scale: is absent", [](MlaStep& s) { s.args.scale = {}; });
  invalid("scale: got nan", [](MlaStep& s) { s.args.scale = {1, NAN}; });
  invalid("q_scale: got shape [2]", [](MlaStep& s) { s.args.q_scale.tensor = s.floats({2}); });
  invalid("kv_scale: got shape [2, 1]", [](MlaStep& s) { s.args.kv_scale.tensor = s.floats({2, 1}); });
  invalid("kv_scale: got 0", [](MlaStep& s) { s.args.kv_scale = Factor(0.0); });
  invalid("cu_seqlens_k: ", [](MlaStep& s) { s.batching.cu_seqlens_k = s.integers({0, 16, 32}); });
  invalid("q_latent: got shape [2, 3, 4, 16]", [](MlaStep& s) { s.batching.cu_seqlens_q = s.integers({0, 3, 6}); });
  invalid("rotary.cos: got shape [16, 5]", [](MlaStep& s) { s.rotary.cos = s.rotary.sin = s.floats({16, 5}); });
  invalid("rotary.positions_k: got shape [2]", [](MlaStep& s) { s.rotary.positions_k = s.integers({0, 0}); });
  bad_index("append: sequence 1 would fill 17", [](MlaStep& s) { s.batching.seqlens_k = s.integers({5, 14}); });
}

TEST(MlaRefusal, Append) {
  invalid("append.rope: is absent", [](MlaStep& s) { s.append.rope = {}; });
  invalid("seqlens_k: is absent", [](MlaStep& s) { s.batching.seqlens_k = {}; });
  invalid("append.latent: got shape [2, 3, 12]", [](MlaStep& s) { s.append.latent.shape[2] = 12; });
  invalid("append.rope: got shape [2, 2, 8]", [](MlaStep& s) { s.append.rope.shape[1] = 2; });
  invalid("append.rope: got shape [2, 3, 8]; expected [tokens, dim]",
          [](MlaStep& s) { s.append.cu_seqlens_new = s.integers({0, 3, 6}); });
}

TEST(MlaRefusal, Overlap) {
  invalid("k_rope: is written, but overlaps kv_latent",
          [](MlaStep& s) { s.args.k_rope.data = elements<float>(s.args.k_rope) - 1; });
  invalid("out: is written, but overlaps q_latent", [](MlaStep& s) { s.args.out = s.args.q_latent; });
  invalid("kv_latent: is written, but overlaps append.latent", [](MlaStep& s) {
    s.append.latent.data = s.args.kv_latent.data;
    s.append.latent.strides[0] = 0;
  });
}

}  // namespace
}  // namespace heedful::test
