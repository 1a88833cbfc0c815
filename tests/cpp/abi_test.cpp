// The conventions of the C ABI: versioned structs, status and message, queries, and what describes the machine.
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <thread>

#include "step.hpp"

namespace {
thread_local int allocations = 0;
}  // namespace

// These replace the library's too.
[[gnu::visibility("default")]] void* operator new(size_t size) {
  ++allocations;
  void* memory = std::malloc(size + 1);  // never 0 bytes, for which malloc may return null
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::visibility("default")]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::visibility("default")]] void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

namespace heedful::test {
namespace {

// A struct as a later header might define it.
template <class Known>
struct Newer {
  explicit Newer(const Known& fields) : known(fields) { known.struct_size = sizeof(Newer); }

  Known known;
  std::array<int64_t, 2> added{};
};

std::vector<float> causal_output() {
  Step step;
  step.masking.causal = 1;
  check(step.attend());
  return values_of(step.args.out);
}

TEST(Versions, FieldsPastAnOlderStructAreNotRead) {
  Step step;
  std::memset(&step.masking, 0xFF, sizeof step.masking);
  step.masking.struct_size = offsetof(heedful_masking, window_left);
  step.masking.causal = 1;
  step.masking.align = HEEDFUL_ALIGN_END;
  std::memset(static_cast<void*>(&step.args.scheduling), 0xFF, sizeof(void*));
  step.args.struct_size = offsetof(heedful_attention_args, scheduling);
  step.execution.stream = &step;
  step.execution.struct_size = offsetof(heedful_execution, stream);
  ASSERT_TRUE(succeeded(step.attend()));
  EXPECT_EQ(values_of(step.args.out), causal_output());
}

TEST(Versions, ANewerStructWorksUntilItSetsAnUnknownField) {
  Step step;
  step.masking.causal = 1;
  Newer masking(step.masking);
  step.args.masking = &masking.known;
  Newer args(step.args);
  Newer execution(step.execution);
  const auto attend = [&] { return heedful_attention(&args.known, &execution.known); };
  ASSERT_TRUE(succeeded(attend()));
  EXPECT_EQ(values_of(step.args.out), causal_output());

  masking.added.back() = 1;
  EXPECT_TRUE(failed(attend(), HEEDFUL_UNSUPPORTED, "masking: sets an option at byte"));
  execution.added.back() = 1;
  EXPECT_TRUE(failed(attend(), HEEDFUL_UNSUPPORTED, "execution: sets an option at byte"));
  args.added.front() = 1;
  EXPECT_TRUE(failed(attend(), HEEDFUL_UNSUPPORTED, "args: sets an option at byte"));
}

TEST(Interrupt, ItStopsAttentionAfterTheAppendAndTheCallCanBeRepeated) {
  Step whole;
  ASSERT_TRUE(succeeded(whole.attend()));

  Step step;
  const std::vector<float> before = values_of(step.args.out);
  int32_t interrupt = 1;
  step.execution.interrupt = &interrupt;
  EXPECT_TRUE(failed(step.attend(), HEEDFUL_INTERRUPTED, "interrupt: "));
  EXPECT_EQ(values_of(step.args.k), values_of(whole.args.k));
  EXPECT_EQ(values_of(step.args.out), before);

  interrupt = 0;
  ASSERT_TRUE(succeeded(step.attend()));
  EXPECT_TRUE(step.contents() == whole.contents());
}

TEST(Versions, EveryStructNeedsItsSize) {
  constexpr ExpectRefusal invalid{&Step::attend, HEEDFUL_INVALID_ARGUMENT};
  invalid("args: got struct_size 0", [](Step& s) { s.args.struct_size = 0; });
  invalid("execution: got struct_size 0", [](Step& s) { s.execution.struct_size = 0; });
  invalid("batching: got struct_size 8", [](Step& s) { s.batching.struct_size = sizeof(void*); });
  invalid("masking: got struct_size 20", [](Step& s) { s.masking.struct_size = 20; });
  invalid("scoring: got struct_size 1048576", [](Step& s) { s.scoring.struct_size = 1 << 20; });
  invalid("scales: got struct_size 0", [](Step& s) { s.scales.struct_size = 0; });
  invalid("append: got struct_size 0", [](Step& s) { s.append.struct_size = 0; });
  invalid("rotary: got struct_size 0", [](Step& s) { s.rotary.struct_size = 0; });
  invalid("scheduling: got struct_size 0", [](Step& s) { s.scheduling.struct_size = 0; });
  ExpectRefusal{&Step::merge_states, HEEDFUL_INVALID_ARGUMENT}("args: got struct_size 0",
                                                               [](Step& s) { s.merge_args.struct_size = 0; });
  ExpectRefusal{&Step::explain, HEEDFUL_INVALID_ARGUMENT}("explanation: got struct_size 0",
                                                          [](Step& s) { s.explanation.struct_size = 0; });
}

TEST(Versions, AResultFillsJustTheCallersStruct) {
  Step step;
  step.explanation.struct_size = offsetof(heedful_explanation, workspace_bytes);
  step.explanation.workspace_bytes = 77;
  ASSERT_TRUE(succeeded(step.explain()));
  EXPECT_STREQ(step.explanation.backend, "cpu");
  EXPECT_EQ(step.explanation.struct_size, offsetof(heedful_explanation, workspace_bytes));
  EXPECT_EQ(step.explanation.workspace_bytes, 77U);

  Newer newer(step.explanation);
  newer.added.fill(77);
  ASSERT_TRUE(succeeded(heedful_attention_explain(&step.args, nullptr, &newer.known)));
  EXPECT_STREQ(newer.known.backend, "cpu");
  EXPECT_EQ(newer.known.struct_size, sizeof newer);
  EXPECT_EQ(newer.added, (std::array<int64_t, 2>{}));
}

TEST(Null, MeansDefaultsForOptionsAndExecution) {
  Step with_groups;
  with_groups.drop_cache();
  ASSERT_TRUE(succeeded(with_groups.attend()));
  Step step;
  heedful_attention_args args = HEEDFUL_INIT(heedful_attention_args);
  args.q = step.args.q;
  args.k = step.args.k;
  args.v = step.args.v;
  args.out = step.args.out;
  ASSERT_TRUE(succeeded(heedful_attention(&args, nullptr)));
  EXPECT_EQ(values_of(args.out), values_of(with_groups.args.out));
}

TEST(Null, IsRefusedForAllElse) {
  const Step step;
  const auto refused = [](heedful_status status, const std::string& name) {
    return failed(status, HEEDFUL_INVALID_ARGUMENT, name + ": got NULL");
  };
  EXPECT_TRUE(refused(heedful_attention(nullptr, nullptr), "args"));
  EXPECT_TRUE(refused(heedful_append_kv(nullptr, nullptr), "args"));
  EXPECT_TRUE(refused(heedful_apply_rotary(nullptr, nullptr), "args"));
  EXPECT_TRUE(refused(heedful_merge_states(nullptr, nullptr), "args"));
  EXPECT_TRUE(refused(heedful_attention_explain(&step.args, nullptr, nullptr), "explanation"));
  EXPECT_TRUE(refused(heedful_attention_workspace(&step.args, nullptr, nullptr), "bytes"));
  EXPECT_TRUE(refused(heedful_plan_update(&step.args, nullptr, nullptr), "plan"));
  EXPECT_TRUE(refused(heedful_error_record_create(kCpu, nullptr), "record"));
  EXPECT_TRUE(refused(heedful_backend_describe(0, nullptr), "info"));
  EXPECT_TRUE(refused(heedful_device_describe(0, nullptr), "info"));
}

TEST(LastError, BelongsToItsThreadAndOutlastsSuccess) {
  EXPECT_TRUE(failed(heedful_set_cpu_threads(-1), HEEDFUL_INVALID_ARGUMENT, "threads: got -1"));
  const std::string message = heedful_last_error();
  std::thread([] {
    EXPECT_STREQ(heedful_last_error(), "");
    EXPECT_TRUE(failed(heedful_attention(nullptr, nullptr), HEEDFUL_INVALID_ARGUMENT, "args: "));
  }).join();
  EXPECT_TRUE(succeeded(Step().attend()));
  EXPECT_EQ(heedful_last_error(), message);
}

TEST(LastError, IsCutToFit) {
  Step step;
  const std::string name(5000, 'x');
  step.execution.backend = name.c_str();
  EXPECT_TRUE(failed(step.attend(), HEEDFUL_INVALID_ARGUMENT, "backend: got \"xxx"));
  EXPECT_LT(std::strlen(heedful_last_error()), name.size());
}

TEST(Workspace, IsKnownWithoutDataAndIsEnough) {
  Step shapes;
  for (heedful_tensor* tensor : {&shapes.args.q, &shapes.args.k, &shapes.args.v, &shapes.args.out, &shapes.args.lse,
                                 &shapes.append.k, &shapes.append.v, &shapes.batching.seqlens_k}) {
    tensor->data = nullptr;
  }
  Step step;
  step.execution.workspace_bytes = SIZE_MAX;
  ASSERT_TRUE(succeeded(heedful_attention_workspace(&shapes.args, nullptr, &step.execution.workspace_bytes)));
  ASSERT_TRUE(succeeded(shapes.explain()));
  EXPECT_EQ(step.execution.workspace_bytes, shapes.explanation.workspace_bytes);
  step.execution.workspace = step.allocate(step.execution.workspace_bytes);
  EXPECT_TRUE(succeeded(step.attend()));
}

TEST(Validation, AllocatesOnlyToReportAFault) {
  Step step;
  step.add_pages();
  step.add_rotary();
  step.masking.mask = step.zeros(HEEDFUL_BOOL, {Step::kQueries, Step::kSlots});
  step.scoring.alibi_slopes = step.scoring.sink_logits = step.floats({Step::kHeads});
  step.scales.k_scale.tensor = step.floats({Step::kKvHeads});
  step.add_plan();

  allocations = 0;
  const heedful_status status = step.explain();
  EXPECT_EQ(allocations, 0);
  EXPECT_TRUE(succeeded(status));

  step.masking.sink_tokens = -1;
  allocations = 0;
  step.explain();
  EXPECT_GT(allocations, 0);
}

TEST(Backend, TheOptionOverridesTheEnvironment) {
  Step step;
  setenv("HEEDFUL_BACKEND", "tpu", 1);
  EXPECT_TRUE(failed(step.attend(), HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_BACKEND: got \"tpu\""));
  step.execution.backend = "cpu";
  EXPECT_TRUE(succeeded(step.attend()));
  unsetenv("HEEDFUL_BACKEND");
}

TEST(Machine, AGpuThatIsNotThereIsRefused) {
  const heedful_device missing = cuda_device(heedful_device_count() - 1);
  heedful_attention_args args = HEEDFUL_INIT(heedful_attention_args);
  args.q = args.k = args.v = args.out = Tensor(nullptr, HEEDFUL_BFLOAT16, {1, 1, 1, 64}, missing);
  size_t bytes = 0;
  heedful_error_record* record = nullptr;
  EXPECT_TRUE(failed(heedful_attention_workspace(&args, nullptr, &bytes), HEEDFUL_UNSUPPORTED, "device: got cuda:"));
  EXPECT_TRUE(failed(heedful_error_record_create(missing, &record), HEEDFUL_UNSUPPORTED, "device: got cuda:"));
  EXPECT_TRUE(failed(heedful_check_errors(missing, record), HEEDFUL_UNSUPPORTED, "device: got cuda:"));
  EXPECT_TRUE(failed(heedful_context_record(missing, &record), HEEDFUL_UNSUPPORTED, "device: got cuda:"));
  EXPECT_TRUE(failed(heedful_check_context_records(missing), HEEDFUL_UNSUPPORTED, "device: got cuda:"));
}

TEST(Machine, IndicesPastItsListsAreRefused) {
  heedful_backend_info backend = HEEDFUL_INIT(heedful_backend_info);
  heedful_device_info device = HEEDFUL_INIT(heedful_device_info);
  const auto refused = [](heedful_status status) { return failed(status, HEEDFUL_INVALID_ARGUMENT, "index: got "); };
  EXPECT_TRUE(refused(heedful_backend_describe(-1, &backend)));
  EXPECT_TRUE(refused(heedful_backend_describe(heedful_backend_count(), &backend)));
  EXPECT_TRUE(refused(heedful_device_describe(-1, &device)));
  EXPECT_TRUE(refused(heedful_device_describe(heedful_device_count(), &device)));
}

}  // namespace
}  // namespace heedful::test
