// heedful.hpp hands every field to the C ABI, and turns failures into exceptions.
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "step.hpp"

namespace heedful::test {
namespace {

using Floats = std::vector<float>;

template <class Call>
std::string argument_refused_by(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(0, message.find(':'));
  }
  return "none";
}

Tensor column(Floats& values) { return {values.data(), HEEDFUL_FLOAT32, {1, std::ssize(values), 1, 1}}; }

// Two queries of 0 on the values 1, 2, 3, 6: each output is the mean of the values that it sees.
Floats means(const Masking& masking, const Scales& scales = {}) {
  Floats q(2);
  Floats v{1, 2, 3, 6};
  Floats out(2);
  attention({.q = column(q), .k = column(v), .v = column(v), .out = column(out), .masking = masking, .scales = scales});
  for (float& mean : out) mean = std::round(mean * 1e4F) / 1e4F;
  return out;
}

TEST(CppApi, MasksAndScales) {
  EXPECT_EQ(means({}), (Floats{3, 3}));
  EXPECT_EQ(means({.causal = true}), (Floats{2, 3}));
  EXPECT_EQ(means({.causal = true, .align = Align::kStart}), (Floats{1, 1.5}));
  EXPECT_EQ(means({.window_left = 1, .window_right = 0}), (Floats{2.5, 4.5}));
  EXPECT_EQ(means({.causal = true, .window_left = 0, .sink_tokens = 1}), (Floats{2, 3.5}));
  EXPECT_EQ(means({.chunk = 2}), (Floats{4.5, 4.5}));
  const float half = 0.5F;
  EXPECT_EQ(means({}, {.v_scale = 4.0, .out_scale = Tensor(&half, HEEDFUL_FLOAT32, {})}), (Floats{6, 6}));
}

Attention attention_of(const Step& step) {
  return {.q = step.args.q,
          .k = step.args.k,
          .v = step.args.v,
          .out = step.args.out,
          .lse = step.args.lse,
          .batching = {.seqlens_k = step.batching.seqlens_k},
          .append = {.k = step.append.k, .v = step.append.v},
          .rotary = {.cos = step.rotary.cos, .sin = step.rotary.sin}};
}

// A field that went to the wrong place would be refused under another name.
TEST(CppApi, EveryFieldReachesItsNamesake) {
  Step step;
  step.add_rotary();
  Attention call = attention_of(step);
  const auto expect_named = [&](const char* name, auto& field, const auto& bad_value) {
    const auto good_value = field;
    field = bad_value;
    EXPECT_EQ(argument_refused_by([&] { attention(call); }), name);
    field = good_value;
  };
  const Tensor bad(nullptr, /*type=*/99, {});
  expect_named("lse", call.lse, bad);
  expect_named("cu_seqlens_q", call.batching.cu_seqlens_q, bad);
  expect_named("max_seqlen_q", call.batching.max_seqlen_q, -1);
  expect_named("max_seqlen_k", call.batching.max_seqlen_k, -1);
  expect_named("seqlens_q", call.batching.seqlens_q, bad);
  expect_named("leftpad_k", call.batching.leftpad_k, bad);
  expect_named("cache_rows", call.batching.cache_rows, bad);
  expect_named("page_table", call.batching.page_table, bad);
  expect_named("k", call.batching.cu_seqlens_k, bad);  // k then lacks the varlen shape
  expect_named("mask", call.masking.mask, bad);
  expect_named("tree_mask", call.masking.tree_mask, bad);
  expect_named("scale", call.scoring.scale, NAN);
  expect_named("softcap", call.scoring.softcap, 0.0);
  expect_named("alibi_slopes", call.scoring.alibi_slopes, bad);
  expect_named("bias", call.scoring.bias, bad);
  expect_named("sink_logits", call.scoring.sink_logits, bad);
  expect_named("accumulate", call.scoring.accumulate, static_cast<Accumulate>(2));
  expect_named("q_scale", call.scales.q_scale, bad);
  expect_named("k_scale", call.scales.k_scale, bad);
  expect_named("v_scale", call.scales.v_scale, bad);
  expect_named("out_scale", call.scales.out_scale, bad);
  expect_named("append.k", call.append.cu_seqlens_new, bad);  // likewise
  expect_named("rotary.positions_q", call.rotary.positions_q, bad);
  expect_named("rotary.positions_k", call.rotary.positions_k, bad);
  expect_named("splits", call.scheduling.splits, 0);
  expect_named("splits_per_sequence", call.scheduling.splits_per_sequence, bad);
  expect_named("sm_margin", call.scheduling.sm_margin, -1);
  EXPECT_EQ(argument_refused_by([&] { attention(call, {.backend = "tpu"}); }), "backend");
  EXPECT_EQ(argument_refused_by([&] { attention(call, {.stream = &step}); }), "stream");
  EXPECT_EQ(argument_refused_by([&] { attention(call, {.workspace = call.q.data, .workspace_bytes = 16}); }),
            "workspace");
}

TEST(CppApi, APlannedStepWritesWhatTheCAbiDoes) {
  Step in_c;
  in_c.add_rotary();
  in_c.rotary.interleaved = 1;
  in_c.rotary.keys = HEEDFUL_ROTATE_ALL_KEYS;
  in_c.add_plan();
  ASSERT_TRUE(succeeded(in_c.attend()));

  Step step;
  step.add_rotary();
  Attention call = attention_of(step);
  call.rotary.interleaved = true;
  call.rotary.keys = RotateKeys::kAll;
  const size_t plan_bytes = explain(call).plan_bytes;
  Plan plan(step.allocate(plan_bytes), plan_bytes);
  update_plan(plan, call);
  call.scheduling.plan = &plan;
  const ErrorRecord errors(kCpu);
  attention(call, {.errors = &errors});
  errors.check();
  EXPECT_TRUE(step.contents() == in_c.contents());

  call.scheduling.batch_invariant = true;
  EXPECT_EQ(argument_refused_by([&] { attention(call); }), "plan");
}

TEST(CppApi, AppendsToSlots) {
  Floats k_cache(3);
  Floats v_cache(3);
  Floats tokens{2, 4, 6};
  const std::array<int32_t, 3> slots{2, -1, 0};
  append_kv({.k_cache = column(k_cache),
             .v_cache = column(v_cache),
             .append = {.k = column(tokens), .v = column(tokens)},
             .slots = {slots.data(), HEEDFUL_INT32, {1, 3}},
             .scales = {.v_scale = 2.0}});
  EXPECT_EQ(k_cache, (Floats{6, 0, 2}));
  EXPECT_EQ(v_cache, (Floats{3, 0, 1}));
}

TEST(CppApi, RotatesInPlace) {
  Floats pair{3, 4};
  const Floats cos{1, 0};
  const Floats sin{0, 1};
  const int32_t right_angle = 1;
  const Tensor x(pair.data(), HEEDFUL_FLOAT32, {1, 1, 2});
  apply_rotary({.x = x,
                .out = x,
                .rotary = {.cos = {cos.data(), HEEDFUL_FLOAT32, {2, 1}}, .sin = {sin.data(), HEEDFUL_FLOAT32, {2, 1}}},
                .positions = {&right_angle, HEEDFUL_INT32, {1}}});
  EXPECT_EQ(pair, (Floats{-4, 3}));
}

// One block for one head of one channel.
struct PackedColumn {
  Packed holding(int64_t length) {
    return {
        {data.data(), HEEDFUL_FLOAT16, {1, 1, 1, std::ssize(data)}}, {&exponent, HEEDFUL_INT32, {1, 1, 1}}, length, 1};
  }

  std::vector<uint16_t> data = std::vector<uint16_t>(size_t{128} * 64);
  int32_t exponent = 0;
};

TEST(CppApi, PacksInTwoStepsAndAttends) {
  PackedColumn q;
  PackedColumn k;
  PackedColumn v;
  Floats queries{0, std::log(2.0F)};
  Floats keys{0, 1};
  Floats values{1, 4};
  pack_q({.q = column(queries), .packed = q.holding(0)});
  pack_kv({.k = column(keys), .v = column(values), .packed_k = k.holding(0), .packed_v = v.holding(0)});
  values = {102400, NAN};  // one too large for FP16, and one not to be read
  const int32_t one = 1;
  pack_kv({.k = column(keys),
           .v = column(values),
           .packed_k = k.holding(2),
           .packed_v = v.holding(2),
           .seqlens = {&one, HEEDFUL_INT32, {1}}});
  EXPECT_EQ(v.exponent, 15);

  Floats out(2);
  Floats lse(2);
  attention_packed({.q = q.holding(2),
                    .k = k.holding(4),
                    .v = v.holding(4),
                    .out = column(out),
                    .lse = {lse.data(), HEEDFUL_FLOAT32, {1, 2, 1}},
                    .out_scale = 2.0,
                    .masking = {.causal = true, .align = Align::kStart}});
  EXPECT_EQ(out[0], 2);
  EXPECT_NEAR(out[1], 2 * (1 + (2 * 4)) / 3.0, 1e-2);
  EXPECT_NEAR(lse[1], std::log(3), 1e-3);
  attention_packed({.q = q.holding(2), .k = k.holding(4), .v = v.holding(4), .out = column(out)});
  EXPECT_NEAR(out[0], (1 + 4 + 102400 + 0) / 4.0, 1e-2);
}

TEST(CppApi, EveryFieldOfPackingReachesItsNamesake) {
  std::array<PackedColumn, 3> columns;
  Floats source(2);
  Floats out(2);
  const Tensor bad(nullptr, /*type=*/99, {});
  const auto expect_named = [](const char* name, auto function, auto& call, auto& field, const auto& bad_value) {
    const auto good_value = field;
    field = bad_value;
    EXPECT_EQ(argument_refused_by([&] { function(call, {}); }), name);
    field = good_value;
  };

  PackQ q{.q = column(source), .packed = columns[0].holding(0)};
  expect_named("q", pack_q, q, q.packed.length, 127);  // which leaves no room for it
  expect_named("packed", pack_q, q, q.packed.dim, 65);
  expect_named("packed.data", pack_q, q, q.packed.data, bad);
  expect_named("packed.exponents", pack_q, q, q.packed.exponents, bad);
  expect_named("seqlens", pack_q, q, q.seqlens, bad);
  expect_named("rotary.cos", pack_q, q, q.rotary.cos, bad);

  PackKv kv{
      .k = column(source), .v = column(source), .packed_k = columns[1].holding(0), .packed_v = columns[2].holding(0)};
  expect_named("k", pack_kv, kv, kv.k, bad);
  expect_named("v", pack_kv, kv, kv.v, bad);
  expect_named("packed_k", pack_kv, kv, kv.packed_k.length, -1);
  expect_named("packed_v", pack_kv, kv, kv.packed_v.length, 1);
  expect_named("packed_k.data", pack_kv, kv, kv.packed_v, kv.packed_k);  // they overlap
  expect_named("seqlens", pack_kv, kv, kv.seqlens, bad);
  expect_named("rotary.cos", pack_kv, kv, kv.rotary.cos, bad);

  AttentionPacked call{
      .q = columns[0].holding(2), .k = columns[1].holding(2), .v = columns[2].holding(2), .out = column(out)};
  expect_named("q", attention_packed, call, call.q.length, 129);
  expect_named("k.data", attention_packed, call, call.k.data, bad);
  expect_named("v.exponents", attention_packed, call, call.v.exponents, bad);
  expect_named("out", attention_packed, call, call.out, bad);
  expect_named("lse", attention_packed, call, call.lse, bad);
  expect_named("seqlens_q", attention_packed, call, call.seqlens_q, bad);
  expect_named("seqlens_k", attention_packed, call, call.seqlens_k, bad);
  expect_named("out_scale", attention_packed, call, call.out_scale, bad);
  expect_named("sm_margin", attention_packed, call, call.sm_margin, -1);
  expect_named("mask", attention_packed, call, call.masking.mask, bad);
  expect_named("softcap", attention_packed, call, call.scoring.softcap, 0.0);
}

TEST(CppApi, MergesAnyNumberOfStates) {
  for (const int count : {1, 2, 16, 17, 100}) {
    Floats outs(count);
    Floats lses(count);
    std::vector<State> states;
    for (int index = 0; index < count; ++index) {
      outs[index] = static_cast<float>(index);
      states.push_back({{&outs[index], HEEDFUL_FLOAT32, {1, 1, 1}}, {&lses[index], HEEDFUL_FLOAT32, {1, 1}}});
    }
    merge_states(states, states[0]);
    EXPECT_NEAR(outs[0], (count - 1) / 2.0, 1e-4);
    EXPECT_NEAR(lses[0], std::log(count), 1e-5);
  }
}

TEST(CppApi, AnErrorCarriesItsStatus) {
  try {
    attention({.q = {nullptr, HEEDFUL_UINT8 + 1, {}}});
    FAIL() << "it did not throw";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), HEEDFUL_INVALID_TYPE);
  }
  EXPECT_EQ(argument_refused_by([] { return Tensor(nullptr, HEEDFUL_BOOL, {1, 1, 1, 1, 1, 1}); }), "shape");
  EXPECT_EQ(argument_refused_by([] { return Tensor(nullptr, HEEDFUL_BOOL, {1, 1}).with_strides({1}); }), "strides");
}

TEST(CppApi, DescribesTheMachine) {
  EXPECT_EQ(version(), std::to_string(HEEDFUL_VERSION_MAJOR) + '.' + std::to_string(HEEDFUL_VERSION_MINOR) + '.' +
                           std::to_string(HEEDFUL_VERSION_PATCH));
  EXPECT_STREQ(backends().at(0).name, "cpu");
  EXPECT_TRUE(backends().at(0).usable);
  for (const heedful_backend_info& backend : backends()) EXPECT_STRNE(backend.detail, "") << backend.name;

  const int32_t usual = devices().at(0).processors;
  set_cpu_threads(usual + 1);
  EXPECT_EQ(devices().at(0).processors, usual + 1);
  set_cpu_threads(0);
  EXPECT_EQ(devices().at(0).processors, usual);
}

}  // namespace
}  // namespace heedful::test
