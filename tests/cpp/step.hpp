// A small, valid serving step on the CPU, for tests to vary or corrupt.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <heedful/heedful.hpp>
#include <initializer_list>
#include <source_location>
#include <string_view>
#include <vector>

namespace heedful::test {

using Shape = std::initializer_list<int64_t>;

// All the memory of a test, in one block, so that one comparison shows any write.
class Arena {
 public:
  void* allocate(size_t size);
  Tensor zeros(heedful_dtype dtype, Shape shape);
  // FP32 values that differ from each other, and from those of other tensors.
  Tensor floats(Shape shape);
  Tensor integers(std::initializer_list<int32_t> values, Shape shape);
  Tensor integers(std::initializer_list<int32_t> values) { return integers(values, {std::ssize(values)}); }

  const std::vector<std::byte>& contents() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_ = std::vector<std::byte>(size_t{1} << 16U);
  size_t used_ = 0;
};

// Two sequences each append three tokens to a cache and attend to it. The arguments of the other operations share its
// tensors and groups of options, and are valid too (apply_rotary's after add_rotary).
struct Step : Arena {
  static constexpr int64_t kBatch = 2;
  static constexpr int64_t kQueries = 3;
  static constexpr int64_t kSlots = 16;
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kKvHeads = 2;
  static constexpr int64_t kDim = 8;

  Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  // Plain attention over every slot.
  void drop_cache();
  // The same memory as eight pages of four slots.
  void add_pages();
  void add_rotary();
  // Gives `plan` the memory that it needs, fills it, and makes later calls use it.
  void add_plan();

  heedful_status attend() { return heedful_attention(&args, &execution); }
  heedful_status explain() { return heedful_attention_explain(&args, &execution, &explanation); }
  heedful_status update_plan() { return heedful_plan_update(&args, &execution, &plan); }
  heedful_status append_kv() { return heedful_append_kv(&append_args, &execution); }
  heedful_status apply_rotary() { return heedful_apply_rotary(&rotary_args, &execution); }
  heedful_status merge_states() { return heedful_merge_states(&merge_args, &execution); }

  heedful_attention_args args = HEEDFUL_INIT(heedful_attention_args);
  heedful_append_kv_args append_args = HEEDFUL_INIT(heedful_append_kv_args);
  heedful_apply_rotary_args rotary_args = HEEDFUL_INIT(heedful_apply_rotary_args);
  heedful_merge_states_args merge_args = HEEDFUL_INIT(heedful_merge_states_args);
  heedful_tensor outs[2];
  heedful_tensor lses[2];

  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  heedful_masking masking = HEEDFUL_INIT(heedful_masking);
  heedful_scoring scoring = HEEDFUL_INIT(heedful_scoring);
  heedful_scales scales = HEEDFUL_INIT(heedful_scales);
  heedful_append append = HEEDFUL_INIT(heedful_append);
  heedful_rotary rotary = HEEDFUL_INIT(heedful_rotary);
  heedful_scheduling scheduling = HEEDFUL_INIT(heedful_scheduling);
  heedful_execution execution = HEEDFUL_INIT(heedful_execution);
  heedful_plan plan = HEEDFUL_INIT(heedful_plan);
  heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
};

template <class T>
T* elements(const heedful_tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

// The values of a contiguous FP32 tensor.
std::vector<float> values_of(const heedful_tensor& tensor);

testing::AssertionResult succeeded(heedful_status status);
// `beginning` is how the message must begin: the argument's name, and then what came.
testing::AssertionResult failed(heedful_status status, heedful_status expected, std::string_view beginning);

// Expects that, after `corrupt`, the operation fails in this way and writes nothing.
template <class AnyStep>
struct ExpectRefusalOf {
  void operator()(std::string_view beginning, void (*corrupt)(AnyStep&),
                  std::source_location place = std::source_location::current()) const {
    const testing::ScopedTrace trace(place.file_name(), static_cast<int>(place.line()), "this case");
    AnyStep step;
    corrupt(step);
    const Arena before = step;
    EXPECT_TRUE(failed((step.*operation)(), status, beginning));
    EXPECT_TRUE(step.contents() == before.contents()) << "it wrote before it failed";
  }

  heedful_status (AnyStep::*operation)();
  heedful_status status;
};

using ExpectRefusal = ExpectRefusalOf<Step>;

}  // namespace heedful::test
