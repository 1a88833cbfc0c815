// Attention whose output is gated by a sigmoid, as in Qwen3-Next, in an epilogue of our own. It is checked against the
// library's plain output, gated on the host.
//
//   cmake -S examples/cuda -B build/example -DCMAKE_PREFIX_PATH=$HOME/.local && cmake --build build/example
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <heedful/experimental/epilogue.cuh>
#include <random>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace {

namespace experimental = heedful::experimental;

constexpr int64_t kTokens = 300;
constexpr int64_t kHeads = 4;
constexpr int kDim = 64;
constexpr int64_t kElements = kTokens * kHeads * kDim;
constexpr heedful_device kGpu{HEEDFUL_DEVICE_CUDA, 0};
constexpr float kAccuracy = 3e-3F;  // of FP16 sums
constexpr int kSkipped = 77;

struct SigmoidGate {
  const __half* logits;  // [tokens, heads, dim]

  template <int kWidth>
  __device__ void operator()(experimental::OutputTile<kWidth>& tile) const {
    tile.each([&](float& value, experimental::Place at) {
      value /= 1.0F + __expf(-__half2float(logits[(((at.token * kHeads) + at.head) * kDim) + at.channel]));
    });
    experimental::PlainStore{}(tile);
  }
};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// All of it lasts until the program ends.
template <class Element>
Element* allocate(int64_t count) {
  Element* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(Element)));
  return memory;
}

heedful::Tensor random_tokens(std::mt19937& generator) {
  std::normal_distribution<float> normal;
  std::vector<__half> values(kElements);
  for (__half& value : values) value = __float2half(normal(generator));
  __half* const memory = allocate<__half>(kElements);
  check(cudaMemcpy(memory, values.data(), kElements * sizeof(__half), cudaMemcpyHostToDevice));
  return {memory, HEEDFUL_FLOAT16, {1, kTokens, kHeads, kDim}, kGpu};
}

std::vector<float> download(const heedful::Tensor& tensor) {
  std::vector<__half> values(kElements);
  check(cudaMemcpy(values.data(), tensor.data, kElements * sizeof(__half), cudaMemcpyDeviceToHost));
  return {values.begin(), values.end()};
}

heedful::Packed empty_packed() {
  constexpr int64_t kBlocks = (kTokens + 127) / 128;
  return {.data = {allocate<__half>(kHeads * kBlocks * 128 * kDim),
                   HEEDFUL_FLOAT16,
                   {1, kHeads, kBlocks, 128 * kDim},
                   kGpu},
          .exponents = {allocate<int32_t>(kHeads * kBlocks), HEEDFUL_INT32, {1, kHeads, kBlocks}, kGpu},
          .dim = kDim};
}

// The relative L2 difference from gating afterwards.
float run() {
  std::mt19937 generator;
  heedful::AttentionPacked call{
      .q = empty_packed(), .k = empty_packed(), .v = empty_packed(), .out = random_tokens(generator)};
  heedful::pack_q({.q = random_tokens(generator), .packed = call.q});
  heedful::pack_kv(
      {.k = random_tokens(generator), .v = random_tokens(generator), .packed_k = call.k, .packed_v = call.v});
  call.q.length = call.k.length = call.v.length = kTokens;

  heedful::attention_packed(call);
  const std::vector<float> plain = download(call.out);
  const heedful::Tensor gate = random_tokens(generator);
  experimental::attention_packed<kDim>(call, SigmoidGate{static_cast<const __half*>(gate.data)});
  const std::vector<float> gated = download(call.out);

  const std::vector<float> logits = download(gate);
  float error = 0.0F;
  float norm = 0.0F;
  for (int64_t index = 0; index < kElements; ++index) {
    const float expected = plain[index] / (1.0F + std::exp(-logits[index]));
    error = std::hypot(error, gated[index] - expected);
    norm = std::hypot(norm, expected);
  }
  return error / norm;
}

}  // namespace

int main() {
  if (std::ranges::none_of(heedful::backends(),
                           [](const auto& info) { return info.usable && info.name != std::string_view("cpu"); })) {
    std::puts("Skipped: this example needs a GPU");
    return kSkipped;
  }
  try {
    const float difference = run();
    std::printf("The gated output is within %.1e of gating afterwards\n", difference);
    return difference < kAccuracy ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
