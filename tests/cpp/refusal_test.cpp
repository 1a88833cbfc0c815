// A call that cannot be honoured fails before any write, naming the argument and what came.
#include <cmath>
#include <cstdint>

#include "step.hpp"

namespace heedful::test {
namespace {

constexpr ExpectRefusal invalid{&Step::attend, HEEDFUL_INVALID_ARGUMENT};
constexpr ExpectRefusal wrong_type{&Step::attend, HEEDFUL_INVALID_TYPE};
constexpr ExpectRefusal wrong_layout{&Step::attend, HEEDFUL_INVALID_LAYOUT};
constexpr ExpectRefusal unsupported{&Step::attend, HEEDFUL_UNSUPPORTED};
constexpr ExpectRefusal bad_index{&Step::attend, HEEDFUL_BAD_INDEX_DATA};

// Each refusal below is thus due to its own change, and a write would show.
TEST(Refusal, TheUnspoiltStepRunsAndWrites) {
  for (const auto operation : {&Step::attend, &Step::append_kv, &Step::apply_rotary, &Step::merge_states}) {
    Step step;
    step.add_pages();
    step.add_rotary();
    const Arena before = step;
    EXPECT_TRUE(succeeded((step.*operation)()));
    EXPECT_FALSE(step.contents() == before.contents());
  }
}

TEST(Refusal, MalformedTensors) {
  invalid("q: is absent", [](Step& s) { s.args.q = {}; });
  invalid("out: is absent", [](Step& s) { s.args.out = {}; });
  wrong_type("lse: got dtype 0", [](Step& s) { s.args.lse.dtype = 0; });
  wrong_type("k: got dtype 99", [](Step& s) { s.args.k.dtype = 99; });
  invalid("v: got rank 6", [](Step& s) { s.args.v.rank = 6; });
  invalid("v: got rank -1", [](Step& s) { s.args.v.rank = -1; });
  invalid("q: got shape [2, -3, 4, 8]", [](Step& s) { s.args.q.shape[1] = -3; });
  invalid("q: got NULL data", [](Step& s) { s.args.q.data = nullptr; });
  invalid("lse: got NULL data", [](Step& s) { s.args.lse.data = nullptr; });
  invalid("seqlens_k: got NULL data", [](Step& s) { s.batching.seqlens_k.data = nullptr; });
  wrong_layout("q: got the address", [](Step& s) { s.args.q.data = elements<char>(s.args.q) + 1; });
  wrong_layout("v: got strides [256, 16, 8, 0]", [](Step& s) { s.args.v.strides[3] = 0; });
  invalid("q: is on a device of kind 7", [](Step& s) { s.args.q.device.kind = 7; });
  invalid("append.v: is on cuda:1, but q is on the CPU", [](Step& s) { s.append.v.device = cuda_device(1); });
}

TEST(Refusal, ShapesAndTypesThatDoNotFit) {
  wrong_type("q: got int32", [](Step& s) { s.args.q.dtype = HEEDFUL_INT32; });
  wrong_type("k: got float16", [](Step& s) { s.args.k.dtype = HEEDFUL_FLOAT16; });
  wrong_type("k: got float8_e5m2", [](Step& s) { s.args.k.dtype = s.args.v.dtype = HEEDFUL_FLOAT8_E5M2; });
  wrong_type("v: got bfloat16", [](Step& s) { s.args.v.dtype = HEEDFUL_BFLOAT16; });
  wrong_type("out: got float16", [](Step& s) { s.args.out.dtype = HEEDFUL_FLOAT16; });
  wrong_type("lse: got float16", [](Step& s) { s.args.lse.dtype = HEEDFUL_FLOAT16; });
  invalid("q: got shape [2, 3]", [](Step& s) { s.args.q.rank = 2; });
  invalid("k: got shape [2, 16, 0, 8]", [](Step& s) { s.args.k.shape[2] = 0; });
  invalid("k: got shape [2, 16, 2, 4]", [](Step& s) { s.args.k.shape[3] = 4; });
  invalid("k: got 2 KV heads; the 3 heads", [](Step& s) { s.args.q.shape[2] = 3; });
  invalid("v: got shape [2, 15, 2, 8]", [](Step& s) { s.args.v.shape[1] = 15; });
  invalid("out: got shape [2, 3, 4, 8]; expected [2, 3, 4, 4]", [](Step& s) { s.args.v.shape[3] = 4; });
  invalid("lse: got shape [2, 3, 2]", [](Step& s) { s.args.lse.shape[2] = 2; });
}

TEST(Refusal, Batching) {
  invalid("k: got shape [1, 16, 2, 8]", [](Step& s) { s.args.k.shape[0] = s.args.v.shape[0] = 1; });
  invalid("q: got shape [2, 3, 4, 8]", [](Step& s) { s.batching.cu_seqlens_q = s.integers({0, 3, 6}); });
  invalid("cu_seqlens_q: got shape [0]", [](Step& s) { s.batching.cu_seqlens_q = s.integers({}); });
  invalid("k: got shape [2, 16, 2, 8]", [](Step& s) { s.batching.cu_seqlens_k = s.integers({0, 16, 32}); });
  invalid("seqlens_q: got shape [3]", [](Step& s) { s.batching.seqlens_q = s.integers({1, 1, 1}); });
  wrong_type("leftpad_k: got float32", [](Step& s) { s.batching.leftpad_k = s.floats({2}); });
  invalid("cache_rows: got shape [2, 1]", [](Step& s) { s.batching.cache_rows = s.integers({0, 1}, {2, 1}); });
  invalid("page_table: got shape [2]", [](Step& s) { s.batching.page_table = s.integers({0, 1}); });
  invalid("page_table: got shape [1, 2]", [](Step& s) { s.batching.page_table = s.integers({0, 1}, {1, 2}); });
  invalid("page_table: cannot go with cu_seqlens_k", [](Step& s) {
    s.add_pages();
    s.batching.cu_seqlens_k = s.integers({0, 16, 32});
  });
  invalid("max_seqlen_q: got 2", [](Step& s) { s.batching.max_seqlen_q = {1, 2}; });
  invalid("max_seqlen_k: got -1", [](Step& s) { s.batching.max_seqlen_k = {1, -1}; });
}

TEST(Refusal, Masking) {
  invalid("align: got 2", [](Step& s) { s.masking.align = 2; });
  invalid("window_left: got -1", [](Step& s) { s.masking.window_left = {1, -1}; });
  invalid("window_right: got -1", [](Step& s) { s.masking.window_right = {1, -1}; });
  invalid("sink_tokens: got -4", [](Step& s) { s.masking.sink_tokens = -4; });
  invalid("chunk: got 0", [](Step& s) { s.masking.chunk = {1, 0}; });
  wrong_type("mask: got float32", [](Step& s) { s.masking.mask = s.floats({3, 16}); });
  invalid("mask: got shape [2, 16]", [](Step& s) { s.masking.mask = s.zeros(HEEDFUL_BOOL, {2, 16}); });
  invalid("tree_mask: got shape [2, 3, 2]", [](Step& s) { s.masking.tree_mask = s.zeros(HEEDFUL_BOOL, {2, 3, 2}); });
}

TEST(Refusal, ScoringAndScales) {
  invalid("scale: got nan", [](Step& s) { s.scoring.scale = {1, NAN}; });
  invalid("scale: got 1e+39", [](Step& s) { s.scoring.scale = {1, 1e39}; });
  invalid("softcap: got 0", [](Step& s) { s.scoring.softcap = {1, 0}; });
  invalid("softcap: got 1e-60", [](Step& s) { s.scoring.softcap = {1, 1e-60}; });
  invalid("alibi_slopes: got shape [2]", [](Step& s) { s.scoring.alibi_slopes = s.floats({2}); });
  invalid("sink_logits: got shape [2, 4]", [](Step& s) { s.scoring.sink_logits = s.floats({2, 4}); });
  wrong_type("bias: got bool", [](Step& s) { s.scoring.bias = s.zeros(HEEDFUL_BOOL, {3, 16}); });
  invalid("bias: got shape [3, 15]", [](Step& s) {
    s.drop_cache();
    s.scoring.bias = s.floats({3, 15});
  });
  invalid("accumulate: got 2", [](Step& s) { s.scoring.accumulate = 2; });
  invalid("q_scale: got shape [4]", [](Step& s) { s.scales.q_scale.tensor = s.floats({4}); });
  invalid("k_scale: got both", [](Step& s) { s.scales.k_scale = {{1, 2.0}, s.floats({2})}; });
  invalid("v_scale: got 0", [](Step& s) { s.scales.v_scale = Factor(0.0); });
  invalid("out_scale: got shape [2]", [](Step& s) { s.scales.out_scale.tensor = s.floats({2}); });
}

TEST(Refusal, AppendAndRotary) {
  invalid("append.v: is absent", [](Step& s) { s.append.v = {}; });
  invalid("seqlens_k: is absent", [](Step& s) { s.batching.seqlens_k = {}; });
  wrong_type("append.k: got float16", [](Step& s) { s.append.k.dtype = s.append.v.dtype = HEEDFUL_FLOAT16; });
  invalid("append.v: got shape [2, 3, 2, 4]", [](Step& s) { s.append.v.shape[3] = 4; });
  invalid("append.k: got shape [1, 3, 2, 8]", [](Step& s) { s.append.k.shape[0] = s.append.v.shape[0] = 1; });
  invalid("rotary.sin: is absent", [](Step& s) { s.rotary.cos = s.floats({16, 4}); });
  invalid("rotary.cos: got shape [16, 5]", [](Step& s) { s.rotary.cos = s.rotary.sin = s.floats({16, 5}); });
  wrong_type("rotary.cos: got float16",
             [](Step& s) { s.rotary.cos = s.rotary.sin = s.zeros(HEEDFUL_FLOAT16, {9, 4}); });
  invalid("rotary.keys: got 9", [](Step& s) {
    s.add_rotary();
    s.rotary.keys = 9;
  });
  invalid("rotary.keys: is required", [](Step& s) {
    s.add_rotary();
    s.append.k = s.append.v = {};
  });
  invalid("rotary.positions_q: got shape [6]", [](Step& s) {
    s.add_rotary();
    s.rotary.positions_q = s.zeros(HEEDFUL_INT32, {6});
  });
}

TEST(Refusal, SchedulingAndExecution) {
  invalid("splits: got 0", [](Step& s) { s.scheduling.splits = {1, 0}; });
  invalid("sm_margin: got -1", [](Step& s) { s.scheduling.sm_margin = -1; });
  invalid("backend: got \"tpu\"", [](Step& s) { s.execution.backend = "tpu"; });
  unsupported("backend: got sm90, but the tensors are on the CPU", [](Step& s) { s.execution.backend = "sm90"; });
}

TEST(Refusal, OptionsThatWouldBeIgnored) {
  invalid("window_left: got the value 8 with `present` 0", [](Step& s) { s.masking.window_left.value = 8; });
  invalid("softcap: got the value 30 with `present` 0", [](Step& s) { s.scoring.softcap.value = 30; });
  invalid("rotary.cos: is absent", [](Step& s) { s.rotary.interleaved = 1; });
  invalid("stream: got one", [](Step& s) { s.execution.stream = &s; });
  invalid("splits: got both", [](Step& s) {
    s.scheduling.splits = {1, 2};
    s.scheduling.splits_per_sequence = s.integers({1, 1});
  });
  invalid("cu_seqlens_new: has no use", [](Step& s) {
    s.drop_cache();
    s.append.cu_seqlens_new = s.integers({0, 3, 6});
  });
  invalid("rotary.keys: got \"new\", but nothing is appended", [](Step& s) {
    s.drop_cache();
    s.add_rotary();
    s.rotary.keys = HEEDFUL_ROTATE_NEW_KEYS;
  });
  invalid("rotary.positions_k: has no use", [](Step& s) {
    s.add_rotary();
    s.rotary.keys = HEEDFUL_ROTATE_NO_KEYS;
    s.rotary.positions_k = s.zeros(HEEDFUL_INT32, {2, 3});
  });
}

// The fault is in the last sequence, so that a check made too late would let the first one append.
TEST(Refusal, BadIndexData) {
  bad_index("seqlens_q: sequence 1 has length 4", [](Step& s) { s.batching.seqlens_q = s.integers({3, 4}); });
  bad_index("seqlens_k: sequence 1 has length -1", [](Step& s) { s.batching.seqlens_k = s.integers({5, -1}); });
  bad_index("append: sequence 1 would fill 17", [](Step& s) { s.batching.seqlens_k = s.integers({5, 14}); });
  bad_index("leftpad_k: sequence 1 has padding 13", [](Step& s) { s.batching.leftpad_k = s.integers({0, 13}); });
  bad_index("cache_rows: sequence 1 has row 2", [](Step& s) { s.batching.cache_rows = s.integers({0, 2}); });
  bad_index("max_seqlen_k: sequence 1 has key length 12", [](Step& s) { s.batching.max_seqlen_k = {1, 11}; });
  bad_index("max_seqlen_k: sequence 1 has key length 12", [](Step& s) { s.scoring.bias = s.floats({3, 11}); });
  bad_index("splits: sequence 1 has 0", [](Step& s) { s.scheduling.splits_per_sequence = s.integers({1, 0}); });
  bad_index("page_table: sequence 1 has page 8", [](Step& s) {
    s.add_pages();
    elements<int32_t>(s.batching.page_table)[4] = 8;
  });
  bad_index("rotary: sequence 1 has position 11", [](Step& s) { s.rotary.cos = s.rotary.sin = s.floats({11, 4}); });
  bad_index("cu_seqlens_new: entry 2 is 7", [](Step& s) {
    s.append.k = s.append.v = s.floats({6, 2, 8});
    s.append.cu_seqlens_new = s.integers({0, 3, 7});
  });
}

TEST(Refusal, AppendKv) {
  constexpr ExpectRefusal refused{&Step::append_kv, HEEDFUL_INVALID_ARGUMENT};
  refused("v_cache: is absent", [](Step& s) { s.append_args.v_cache = {}; });
  refused("append.k: is absent", [](Step& s) { s.append_args.append = nullptr; });
  refused("seqlens_k: is absent", [](Step& s) { s.append_args.batching = nullptr; });
  refused("seqlens_q: has no use", [](Step& s) { s.batching.seqlens_q = s.integers({3, 3}); });
  refused("leftpad_k: has no use", [](Step& s) { s.batching.leftpad_k = s.integers({0, 0}); });
  refused("max_seqlen_q: has no use", [](Step& s) { s.batching.max_seqlen_q = {1, 3}; });
  refused("q_scale: has no use", [](Step& s) { s.scales.q_scale = Factor(2.0); });
  refused("out_scale: has no use", [](Step& s) { s.scales.out_scale = Factor(2.0); });
  refused("k_scale: got 0", [](Step& s) { s.scales.k_scale = Factor(0.0); });
  refused("rotary.keys: ", [](Step& s) { s.rotary.keys = HEEDFUL_ROTATE_ALL_KEYS; });
  refused("seqlens_k: has no use with slots", [](Step& s) { s.append_args.slots = s.zeros(HEEDFUL_INT32, {2, 3}); });
  refused("rotary.positions_k: is required with slots", [](Step& s) {
    s.append_args.batching = nullptr;
    s.append_args.slots = s.integers({0, 1, 2, 3, 4, 5}, {2, 3});
    s.add_rotary();
  });
  ExpectRefusal{&Step::append_kv, HEEDFUL_BAD_INDEX_DATA}("slots: token 5 has slot 32", [](Step& s) {
    s.append_args.batching = nullptr;
    s.append_args.slots = s.integers({0, 1, 2, 3, 4, 32}, {2, 3});
  });
}

TEST(Refusal, ApplyRotary) {
  constexpr ExpectRefusal refused{&Step::apply_rotary, HEEDFUL_INVALID_ARGUMENT};
  refused("rotary.cos: is absent", [](Step& s) { s.rotary_args.rotary = nullptr; });
  refused("out: got shape [2, 2, 4, 8]", [](Step& s) { s.rotary_args.out.shape[1] = 2; });
  refused("rotary.keys: has no use", [](Step& s) { s.rotary.keys = HEEDFUL_ROTATE_ALL_KEYS; });
  refused("rotary.positions_q: has no use", [](Step& s) { s.rotary.positions_q = s.zeros(HEEDFUL_INT32, {2, 3}); });
  ExpectRefusal{&Step::apply_rotary, HEEDFUL_BAD_INDEX_DATA}("rotary: sequence 1 has position 16", [](Step& s) {
    s.add_rotary();
    s.rotary_args.positions = s.integers({0, 1, 2, 3, 4, 16}, {2, 3});
  });
}

TEST(Refusal, MergeStates) {
  constexpr ExpectRefusal refused{&Step::merge_states, HEEDFUL_INVALID_ARGUMENT};
  refused("outs: got a count of 0", [](Step& s) { s.merge_args.count = 0; });
  refused("outs: got NULL", [](Step& s) { s.merge_args.outs = nullptr; });
  refused("lses: got NULL", [](Step& s) { s.merge_args.lses = nullptr; });
  refused("outs[1]: got shape [2, 3, 4, 4]", [](Step& s) { s.outs[1].shape[3] = 4; });
  refused("lses[1]: is absent", [](Step& s) { s.lses[1] = {}; });
  ExpectRefusal{&Step::merge_states, HEEDFUL_INVALID_TYPE}("outs[1]: got float16",
                                                           [](Step& s) { s.outs[1].dtype = HEEDFUL_FLOAT16; });
}

}  // namespace
}  // namespace heedful::test
