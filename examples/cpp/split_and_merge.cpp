// Causal attention on the CPU in one call; then the same from a shared prefix and the rest, merged.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <heedful/heedful.hpp>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kPrefix = 384;
constexpr int64_t kQueries = 128;
constexpr int64_t kKeys = kPrefix + kQueries;
constexpr int64_t kHeads = 8;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kDim = 64;

// [1, tokens, heads, dim] in FP32.
struct Heads {
  Heads(int64_t tokens, int64_t count) : heads(count), values(tokens * count * kDim) {}

  heedful::Tensor view(int64_t first_token, int64_t tokens) {
    return {&values[first_token * heads * kDim], HEEDFUL_FLOAT32, {1, tokens, heads, kDim}};
  }

  int64_t heads;
  std::vector<float> values;
};

struct Result {
  heedful::State view() { return {out.view(0, kQueries), {lse.data(), HEEDFUL_FLOAT32, {1, kQueries, kHeads}}}; }

  Heads out{kQueries, kHeads};
  std::vector<float> lse = std::vector<float>(kQueries * kHeads);
};

Result attend(const heedful::Tensor& q, const heedful::Tensor& k, const heedful::Tensor& v, bool causal) {
  Result result;
  const auto [out, lse] = result.view();
  const heedful::Attention call{.q = q, .k = k, .v = v, .out = out, .lse = lse, .masking = {.causal = causal}};

  const heedful_explanation explanation = heedful::explain(call);
  std::vector<std::byte> workspace(explanation.workspace_bytes);
  heedful::attention(call, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  std::cout << k.shape[1] << " keys on " << explanation.backend << ": " << explanation.kernel << '\n';
  return result;
}

float compare_whole_with_merged() {
  Heads q(kQueries, kHeads);
  Heads k(kKeys, kKvHeads);
  Heads v(kKeys, kKvHeads);
  std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  for (Heads* tensor : {&q, &k, &v}) std::ranges::generate(tensor->values, [&] { return normal(generator); });

  const heedful::Tensor queries = q.view(0, kQueries);
  const Result whole = attend(queries, k.view(0, kKeys), v.view(0, kKeys), true);
  Result merged = attend(queries, k.view(0, kPrefix), v.view(0, kPrefix), false);
  Result rest = attend(queries, k.view(kPrefix, kQueries), v.view(kPrefix, kQueries), true);
  heedful::merge_states(std::array{merged.view(), rest.view()}, merged.view());

  float squares = 0;
  for (size_t index = 0; index < whole.out.values.size(); ++index) {
    const float difference = whole.out.values[index] - merged.out.values[index];
    squares += difference * difference;
  }
  return std::sqrt(squares / static_cast<float>(whole.out.values.size()));
}

}  // namespace

int main() try {
  const float difference = compare_whole_with_merged();
  std::cout << "heedful " << heedful::version() << ": merged and whole differ by " << difference << " (RMS)\n";
  return difference < 1e-6F ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
