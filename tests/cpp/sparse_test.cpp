// Key ranges, block masks, key lists and records through the C ABI and heedful.hpp.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <ostream>
#include <vector>

#include "step.hpp"

namespace heedful::test {
namespace {

// A step whose sequences have 8 and 12 keys, with the three groups attached and empty.
struct SparseStep : Step {
  SparseStep() {
    args.key_ranges = &key_ranges;
    args.block_mask = &block_mask;
    args.key_lists = &key_lists;
  }

  // Each of these four shows query i the keys 2 + i and 3 + i.
  void add_mask() {
    masking.mask = zeros(HEEDFUL_BOOL, {kQueries, kSlots});
    for (int query = 0; query < kQueries; ++query) {
      std::fill_n(elements<bool>(masking.mask) + (query * kSlots) + 2 + query, 2, true);
    }
  }
  void add_ranges() {
    key_ranges.first_key = integers({2, 3, 4}, {1, kQueries});
    key_ranges.last_key = integers({3, 4, 5}, {1, kQueries});
  }
  void add_block_mask() {
    block_mask.indices = block_mask.pattern_indices = integers({0}, {1, 1, 1, 1});
    block_mask.counts = integers({1}, {1, 1, 1});
    block_mask.len_q = kQueries;
    block_mask.len_k = kSlots;
    block_mask.block_size = 64;
    block_mask.patterns = integers({0b1100, 0, 0b11000, 0, 0b110000}, {1, 64, 2});
  }
  void add_lists() {
    key_lists.indices = integers({3, 2, 99, 3, -1, 4, 5, 4, -1}, {kQueries, 3});
    key_lists.indices = Tensor(key_lists.indices.data, HEEDFUL_INT32, {kBatch, kQueries, 3}).with_strides({0, 3, 1});
    key_lists.counts = integers({2, 3, 3, 2, 3, 2}, {kBatch, kQueries});
  }

  heedful_key_ranges key_ranges = HEEDFUL_INIT(heedful_key_ranges);
  heedful_block_mask block_mask = HEEDFUL_INIT(heedful_block_mask);
  heedful_key_lists key_lists = HEEDFUL_INIT(heedful_key_lists);
};

constexpr int64_t kLatent = 512;
constexpr int64_t kRecordBytes = 584;

// One query lists slot 4 of one cache of records and slot 1 of another. An append to those slots is ready.
struct RecordsStep : Arena {
  RecordsStep() {
    append_args.records = args.kv_latent = zeros(HEEDFUL_UINT8, {2, 3, kRecordBytes});
    append_args.latent = zeros(HEEDFUL_FLOAT32, {1, kLatent});
    append_args.slots = integers({4});
    append_args.cache_format = args.cache_format = HEEDFUL_CACHE_DEEPSEEK_V4;
    args.q_latent = zeros(HEEDFUL_FLOAT32, {1, 1, 1, kLatent});
    args.out = floats({1, 1, 1, kLatent});
    args.scale = {1, 0.25};
    args.sink_logits = zeros(HEEDFUL_FLOAT32, {1});
    key_lists.indices = integers({4, 4}, {1, 1, 2});
    key_lists.slots = 1;
    extra_cache.kv_latent = zeros(HEEDFUL_UINT8, {1, 2, kRecordBytes});
    extra_cache.indices = integers({1, 99}, {1, 1, 2});
    extra_cache.counts = integers({1}, {1, 1});
    args.key_lists = &key_lists;
    args.extra_cache = &extra_cache;
  }
  RecordsStep(const RecordsStep&) = delete;
  RecordsStep& operator=(const RecordsStep&) = delete;

  void fill_latent(float value) const { std::fill_n(elements<float>(append_args.latent), kLatent, value); }

  heedful_status append() { return heedful_append_records(&append_args, nullptr); }
  heedful_status decode() { return heedful_mla_decode(&args, nullptr); }

  heedful_mla_decode_args args = HEEDFUL_INIT(heedful_mla_decode_args);
  heedful_append_records_args append_args = HEEDFUL_INIT(heedful_append_records_args);
  heedful_key_lists key_lists = HEEDFUL_INIT(heedful_key_lists);
  heedful_extra_cache extra_cache = HEEDFUL_INIT(heedful_extra_cache);
};

struct Form {
  friend std::ostream& operator<<(std::ostream& stream, const Form& form) { return stream << form.name; }

  const char* name;
  void (SparseStep::*add)();
};

class EachForm : public testing::TestWithParam<Form> {};

TEST_P(EachForm, ShowsWhatADenseMaskShows) {
  SparseStep dense;
  dense.add_mask();
  ASSERT_TRUE(succeeded(dense.attend()));
  SparseStep step;
  (step.*GetParam().add)();
  ASSERT_TRUE(succeeded(step.attend()));
  const std::vector<float> expected = values_of(dense.args.out);
  const std::vector<float> got = values_of(step.args.out);
  for (size_t index = 0; index < got.size(); ++index) EXPECT_NEAR(got[index], expected[index], 1e-6) << index;
}

TEST_P(EachForm, GivesTheSameBitsThroughTheCppApi) {
  SparseStep in_c;
  (in_c.*GetParam().add)();
  ASSERT_TRUE(succeeded(in_c.attend()));
  SparseStep step;
  (step.*GetParam().add)();
  const heedful_block_mask& mask = step.block_mask;
  attention({.q = step.args.q,
             .k = step.args.k,
             .v = step.args.v,
             .out = step.args.out,
             .lse = step.args.lse,
             .batching = {.seqlens_k = step.batching.seqlens_k},
             .append = {.k = step.append.k, .v = step.append.v},
             .key_ranges = {.first_key = step.key_ranges.first_key, .last_key = step.key_ranges.last_key},
             .block_mask = {.indices = mask.indices,
                            .counts = mask.counts,
                            .len_q = mask.len_q,
                            .len_k = mask.len_k,
                            .block_size = mask.block_size,
                            .pattern_indices = mask.pattern_indices,
                            .patterns = mask.patterns},
             .key_lists = {.indices = step.key_lists.indices, .counts = step.key_lists.counts}});
  EXPECT_TRUE(step.contents() == in_c.contents());
}

TEST_P(EachForm, IsExplainedAndPlannedWithoutItsData) {
  SparseStep step;
  (step.*GetParam().add)();
  for (heedful_tensor* tensor :
       {&step.key_ranges.first_key, &step.key_ranges.last_key, &step.block_mask.indices, &step.block_mask.counts,
        &step.block_mask.pattern_indices, &step.block_mask.patterns, &step.key_lists.indices, &step.key_lists.counts}) {
    tensor->data = nullptr;
  }
  EXPECT_NO_THROW(step.add_plan());
  EXPECT_EQ(step.attend(), HEEDFUL_INVALID_ARGUMENT);
}

INSTANTIATE_TEST_SUITE_P(Sparse, EachForm,
                         testing::Values(Form{"KeyRanges", &SparseStep::add_ranges},
                                         Form{"BlockMask", &SparseStep::add_block_mask},
                                         Form{"KeyLists", &SparseStep::add_lists}),
                         testing::PrintToStringParamName());

TEST(Records, TwoCachesShareASoftmaxWithASink) {
  RecordsStep step;
  step.fill_latent(3);
  ASSERT_TRUE(succeeded(step.append()));
  step.fill_latent(10);
  step.append_args.records = step.extra_cache.kv_latent;
  step.append_args.slots = step.integers({1});
  ASSERT_TRUE(succeeded(step.append()));
  ASSERT_TRUE(succeeded(step.decode()));
  EXPECT_EQ(values_of(step.args.out), std::vector<float>(kLatent, (3 + 3 + 10) / 4.0F));
}

TEST(Records, TheCppApiGivesTheSameBits) {
  RecordsStep in_c;
  in_c.fill_latent(3);
  in_c.key_lists.block_size = {1, 2};
  in_c.key_lists.indices = in_c.integers({2}, {1, 1, 1});
  ASSERT_TRUE(succeeded(in_c.append()));
  ASSERT_TRUE(succeeded(in_c.decode()));

  RecordsStep step;
  step.fill_latent(3);
  append_records({.records = step.args.kv_latent,
                  .latent = step.append_args.latent,
                  .slots = step.append_args.slots,
                  .cache_format = CacheFormat::kDeepSeekV4});
  const heedful_extra_cache& extra = step.extra_cache;
  mla_decode({.q_latent = step.args.q_latent,
              .kv_latent = step.args.kv_latent,
              .out = step.args.out,
              .scale = 0.25,
              .sink_logits = step.args.sink_logits,
              .key_lists = {.indices = step.integers({2}, {1, 1, 1}), .block_size = 2, .slots = true},
              .extra_cache = {.kv_latent = extra.kv_latent, .indices = extra.indices, .counts = extra.counts},
              .cache_format = CacheFormat::kDeepSeekV4});
  EXPECT_TRUE(step.contents() == in_c.contents());
}

TEST(Mla, TheCppApiPassesBothBoundsOfAWindow) {
  Arena arena;
  const Tensor out = arena.floats({1, 2, 1, 1});
  const Tensor latents = arena.zeros(HEEDFUL_FLOAT32, {1, 4, 1});
  std::ranges::copy(std::array{1.0F, 2.0F, 4.0F, 8.0F}, elements<float>(latents));
  const Tensor q = arena.zeros(HEEDFUL_FLOAT32, {1, 2, 1, 1});
  mla_decode({.q_latent = q, .kv_latent = latents, .out = out, .scale = 1.0, .window_left = 1, .window_right = 0});
  EXPECT_EQ(values_of(out), (std::vector<float>{3, 6}));
}

// Sets the size of a struct that ends before `offset`, and spoils what follows.
template <class Struct>
void cut_at(Struct& fields, size_t offset) {
  std::memset(reinterpret_cast<std::byte*>(&fields) + offset, 0xFF, sizeof fields - offset);
  fields.struct_size = offset;
}

TEST(Versions, AttentionsArgumentsFromBeforeTheSparseOptionsStillWork) {
  Step current;
  ASSERT_TRUE(succeeded(current.attend()));
  Step older;
  cut_at(older.args, offsetof(heedful_attention_args, key_ranges));
  ASSERT_TRUE(succeeded(older.attend()));
  EXPECT_TRUE(older.contents() == current.contents());
}

TEST(Versions, MlasArgumentsFromBeforeTheSparseOptionsStillWork) {
  const auto decode = [](size_t size) {
    Arena arena;
    heedful_mla_decode_args args = HEEDFUL_INIT(heedful_mla_decode_args);
    args.q_latent = arena.floats({1, 2, 4, 16});
    args.q_rope = arena.floats({1, 2, 4, 8});
    args.kv_latent = arena.floats({1, 9, 16});
    args.k_rope = arena.floats({1, 9, 8});
    args.out = arena.floats({1, 2, 4, 16});
    args.scale = {1, 0.25};
    cut_at(args, size);
    check(heedful_mla_decode(&args, nullptr));
    return values_of(args.out);
  };
  EXPECT_EQ(decode(offsetof(heedful_mla_decode_args, window_left)), decode(sizeof(heedful_mla_decode_args)));
}

TEST(SparseRefusal, Structs) {
  constexpr ExpectRefusalOf<SparseStep> invalid{&SparseStep::attend, HEEDFUL_INVALID_ARGUMENT};
  invalid("key_ranges: got struct_size 0", [](SparseStep& s) { s.key_ranges.struct_size = 0; });
  invalid("block_mask: got struct_size 0", [](SparseStep& s) { s.block_mask.struct_size = 0; });
  invalid("key_lists: got struct_size 0", [](SparseStep& s) { s.key_lists.struct_size = 0; });
  invalid("block_mask.indices: is absent", [](SparseStep& s) {
    s.add_block_mask();
    s.block_mask.indices = {};
  });
  invalid("block_mask.block_size: got 0", [](SparseStep& s) { s.block_mask.len_q = 3; });
  invalid("key_lists.indices: is absent", [](SparseStep& s) { s.key_lists.slots = 1; });
  invalid("key_lists.indices: is absent", [](SparseStep& s) { s.key_lists.block_size = {1, 4}; });
}

TEST(SparseRefusal, Tensors) {
  constexpr ExpectRefusalOf<SparseStep> invalid{&SparseStep::attend, HEEDFUL_INVALID_ARGUMENT};
  constexpr ExpectRefusalOf<SparseStep> wrong_type{&SparseStep::attend, HEEDFUL_INVALID_TYPE};
  wrong_type("last_key: got int64", [](SparseStep& s) { s.key_ranges.last_key = s.zeros(HEEDFUL_INT64, {2, 3}); });
  wrong_type("key_lists.indices: got int64",
             [](SparseStep& s) { s.key_lists.indices = s.zeros(HEEDFUL_INT64, {2, 3, 1}); });
  invalid("key_lists.indices: is on cuda:1", [](SparseStep& s) {
    s.add_lists();
    s.key_lists.indices.device = cuda_device(1);
  });
  invalid("out: is written, but overlaps key_lists.indices", [](SparseStep& s) {
    s.add_lists();
    s.key_lists.indices.data = s.args.out.data;
  });
  ExpectRefusalOf<SparseStep>{&SparseStep::attend, HEEDFUL_BAD_INDEX_DATA}(
      "key_lists.indices: sequence 1 has entry 99; expected -1 for no key, or 0 to 11", [](SparseStep& s) {
        s.add_lists();
        elements<int32_t>(s.key_lists.counts)[3] = 3;
      });
}

TEST(RecordsRefusal, Decode) {
  constexpr ExpectRefusalOf<RecordsStep> invalid{&RecordsStep::decode, HEEDFUL_INVALID_ARGUMENT};
  invalid("cache_format: got 3", [](RecordsStep& s) { s.args.cache_format = 3; });
  invalid("extra_cache: got struct_size 0", [](RecordsStep& s) { s.extra_cache.struct_size = 0; });
  invalid("extra_cache.kv_latent: is absent", [](RecordsStep& s) { s.extra_cache.kv_latent = {}; });
  invalid("out: is written, but overlaps extra_cache.kv_latent",
          [](RecordsStep& s) { s.extra_cache.kv_latent.data = s.args.out.data; });
}

TEST(RecordsRefusal, Append) {
  constexpr ExpectRefusalOf<RecordsStep> invalid{&RecordsStep::append, HEEDFUL_INVALID_ARGUMENT};
  EXPECT_TRUE(failed(heedful_append_records(nullptr, nullptr), HEEDFUL_INVALID_ARGUMENT, "args: got NULL"));
  invalid("args: got struct_size 0", [](RecordsStep& s) { s.append_args.struct_size = 0; });
  invalid("cache_format: names no records", [](RecordsStep& s) { s.append_args.cache_format = HEEDFUL_CACHE_PLAIN; });
  invalid("records: is written, but overlaps latent",
          [](RecordsStep& s) { s.append_args.latent.data = s.append_args.records.data; });
  ExpectRefusalOf<RecordsStep>{&RecordsStep::append, HEEDFUL_BAD_INDEX_DATA}(
      "slots: token 0 has slot 6", [](RecordsStep& s) { s.append_args.slots = s.integers({6}); });
}

}  // namespace
}  // namespace heedful::test
