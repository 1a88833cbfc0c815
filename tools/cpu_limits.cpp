// Measures the two limits on decode speed: how fast OpenMP's threads read memory, and how fast they multiply in FP32.
//   g++ -std=c++20 -O3 -march=native -ffp-contract=fast -fopenmp tools/cpu_limits.cpp -o cpu_limits && ./cpu_limits
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));

constexpr int kRounds = 9;

// Makes the compiler compute `x`.
void keep(Floats x) { asm volatile("" : : "m"(x)); }

// The median of the rounds, where `work` returns how much it did.
template <class Work>
double per_second(Work work) {
  std::array<double, kRounds> rates{};
  for (double& rate : rates) {
    const auto start = std::chrono::steady_clock::now();
    const double done = work();
    rate = done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(rates);
  return rates[kRounds / 2];
}

// A core draws more from memory in several streams than in one.
template <int Streams>
double read_rate(const std::vector<Floats>& memory) {
  constexpr int64_t kPiece = (1 << 20) / kVectorBytes;
  return per_second([&] {
#pragma omp parallel for schedule(dynamic)
    for (int64_t first = 0; first < std::ssize(memory); first += kPiece) {
      std::array<Floats, Streams> sums{};
      for (int64_t index = first; index < first + (kPiece / Streams); ++index) {
        for (int stream = 0; stream < Streams; ++stream) sums[stream] += memory[index + (stream * kPiece / Streams)];
      }
      for (const Floats sum : sums) keep(sum);
    }
    return static_cast<double>(memory.size()) * kVectorBytes;
  });
}

double flop_rate() {
  constexpr int kChains = 12;  // enough to hide an FMA's latency
  constexpr int kSteps = 1 << 21;
  return per_second([] {
    double flops = 0;
#pragma omp parallel reduction(+ : flops)
    {
      std::array<Floats, kChains> chains{};
      for (int chain = 0; chain < kChains; ++chain) chains[chain] += static_cast<float>(chain);
      for (int step = 0; step < kSteps; ++step) {
        for (Floats& x : chains) x = (x * 0.999F) + 0.37F;
      }
      for (const Floats x : chains) keep(x);
      flops = 2.0 * kSteps * kChains * (kVectorBytes / static_cast<double>(sizeof(float)));
    }
    return flops;
  });
}

}  // namespace

int main() {
  const std::vector<Floats> memory((1 << 30) / kVectorBytes, Floats{} + 1.0F);  // far larger than any cache
  std::printf("Reading in 1, 2, 4 and 8 streams a thread: %.1f, %.1f, %.1f and %.1f GB/s\n", read_rate<1>(memory) / 1e9,
              read_rate<2>(memory) / 1e9, read_rate<4>(memory) / 1e9, read_rate<8>(memory) / 1e9);
  std::printf("FP32 multiply-adds: %.0f GFLOP/s\n", flop_rate() / 1e9);
}
