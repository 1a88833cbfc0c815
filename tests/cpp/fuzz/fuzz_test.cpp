// Random calls of the C API, valid and corrupted: each gives a clear error or a right answer. They matter most under
// the sanitizers. HEEDFUL_SEEDS=FIRST:END in the environment picks other calls.
#include <gtest/gtest.h>

#include <cstdlib>
#include <deque>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "call.hpp"

namespace heedful::test {
namespace {

using Health = Call::Health;

std::pair<uint64_t, uint64_t> seeds(uint64_t usual_count) {
  const char* variable = std::getenv("HEEDFUL_SEEDS");
  if (variable == nullptr) return {0, usual_count};
  const std::string range = variable;
  return {std::stoull(range), std::stoull(range.substr(range.find(':') + 1))};
}

// Returns the call's status.
heedful_status run_and_check(uint64_t seed, Health health) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  Call call(seed, health);
  Call fresh(seed, health);
  const heedful_status status = call.run();
  if (status != HEEDFUL_OK) {
    const std::string_view message = heedful_last_error();
    EXPECT_TRUE(health == Health::kCorrupted && status != HEEDFUL_RUNTIME_ERROR) << message;
    EXPECT_LT(message.find(": "), message.find(' ')) << "no argument is named: " << message;
    EXPECT_TRUE(call.same_bytes(fresh)) << "it wrote before it failed: " << message;
  } else if (!call.too_large && !call.extreme_factor) {
    EXPECT_NO_THROW(check_result(call, fresh));
  }
  return status;
}

class ValidCalls : public testing::TestWithParam<const char*> {
  void SetUp() override {
    setenv("HEEDFUL_CPU_ISA", GetParam(), 1);
    const bool refused = Call(0, Health::kValid).run() != HEEDFUL_OK;
    if (refused && std::string_view(heedful_last_error()).starts_with("HEEDFUL_CPU_ISA")) {
      GTEST_SKIP() << heedful_last_error();
    }
  }
  void TearDown() override { unsetenv("HEEDFUL_CPU_ISA"); }
};

TEST_P(ValidCalls, GiveRightAnswers) {
  for (auto [seed, end] = seeds(600); seed < end; ++seed) run_and_check(seed, Health::kValid);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, ValidCalls, testing::Values("amx", "avx512_bf16", "avx512", "avx2", "baseline"),
                         [](const auto& set) { return set.param; });

TEST(Fuzz, CorruptedCallsGiveClearErrorsOrRightAnswers) {
  const auto [first, end] = seeds(5000);
  std::array<uint64_t, HEEDFUL_RUNTIME_ERROR + 1> outcomes{};
  for (uint64_t seed = first; seed < end; ++seed) ++outcomes.at(run_and_check(seed, Health::kCorrupted));
  for (heedful_status status = HEEDFUL_OK; status < HEEDFUL_RUNTIME_ERROR; ++status) {
    EXPECT_GE(outcomes[status], (end - first) / 2000) << "too few calls reach status " << status;
  }
}

// Each caller leads a team of its own, and changes the size of everyone's. The calls made alone come last, so that the
// library's first uses race too.
TEST(Fuzz, ConcurrentCallsGiveTheBitsOfLoneOnes) {
  const auto [first, end] = seeds(800);
  const auto health = [](uint64_t seed) { return seed % 3 == 0 ? Health::kCorrupted : Health::kValid; };
  std::deque<Call> calls;
  for (uint64_t seed = first; seed < end; ++seed) calls.emplace_back(seed, health(seed));
  std::vector<std::string> errors(calls.size());
  const auto error_of = [](Call& call) { return call.run() == HEEDFUL_OK ? "" : heedful_last_error(); };
  {
    std::array<std::jthread, 4> callers;
    for (size_t caller = 0; caller < callers.size(); ++caller) {
      callers[caller] = std::jthread([&, caller] {
        for (size_t index = caller; index < calls.size(); index += callers.size()) {
          heedful_set_cpu_threads(static_cast<int32_t>(2 + (index % 3)));
          errors[index] = error_of(calls[index]);
        }
      });
    }
  }
  heedful_set_cpu_threads(1);
  for (uint64_t seed = first; seed < end; ++seed) {
    Call alone(seed, health(seed));
    if (alone.too_large) continue;  // its addresses are made up, and may overlap by chance
    const auto argument = [](const std::string& error) { return error.substr(0, error.find(':')); };
    EXPECT_EQ(argument(error_of(alone)), argument(errors[seed - first])) << "seed " << seed;
    EXPECT_TRUE(alone.same_bytes(calls[seed - first])) << "seed " << seed;
  }
  heedful_set_cpu_threads(0);
}

}  // namespace
}  // namespace heedful::test
