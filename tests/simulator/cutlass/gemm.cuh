// One of CUTLASS's SM100 GEMMs, put together by its own builders and launched by its own host code.
#pragma once

#include <algorithm>
#include <stdexcept>

// clang-format off
#include <cutlass/cutlass.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "gemms.hpp"

namespace calibration {

using BFloat16 = cutlass::bfloat16_t;
using Float16 = cutlass::half_t;
using E4M3 = cutlass::float_e4m3_t;
using E5M2 = cutlass::float_e5m2_t;

enum class Major { kK, kMN };

// With kBlocks = 2 a pair shares each kM x kN tile. An A that is narrower than B is widened into tensor memory.
template <int kBlocks, int kM, int kN, int kK, class A, Major kMajorA, class B, Major kMajorB, int kClusterN = 1>
class CutlassGemm {
 public:
  static void multiply(Problem& problem) {
    std::vector<A> a = stored<A>(problem.a, problem.m, problem.k, kMajorA);
    std::vector<B> b = stored<B>(problem.b, problem.n, problem.k, kMajorB);
    const ptxsim::Mapping mappings[] = {ptxsim::Mapping(a), ptxsim::Mapping(b), ptxsim::Mapping(problem.product)};

    typename Device::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {problem.m, problem.n, problem.k, 1};
    arguments.mainloop.ptr_A = a.data();
    arguments.mainloop.ptr_B = b.data();
    arguments.epilogue.ptr_D = problem.product.data();
    set_stride<kMajorA>(arguments.mainloop.dA, problem.m, problem.k);
    set_stride<kMajorB>(arguments.mainloop.dB, problem.n, problem.k);
    set_stride<Major::kK>(arguments.epilogue.dD, problem.m, problem.n);
    arguments.hw_info.sm_count = kMultiprocessors;
    if (Device().run(arguments) != cutlass::Status::kSuccess) throw std::runtime_error("CUTLASS refused the problem");
    ptxsim::synchronize();
  }

 private:
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  using Tile = cute::Shape<cute::Int<kM>, cute::Int<kN>, cute::Int<kK>>;
  using Cluster = cute::Shape<cute::Int<kBlocks>, cute::Int<kClusterN>, cute::_1>;
  template <class One, class Two>
  using ByBlocks = std::conditional_t<kBlocks == 1, One, Two>;
  static constexpr bool kWidens = sizeof(A) < sizeof(B);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 4, float, Rows, 4,
      ByBlocks<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm>>::CollectiveOp;
  using Schedule = std::conditional_t<
      kWidens,
      ByBlocks<cutlass::gemm::KernelTmaWarpSpecialized1SmMixedInputSm100,
               cutlass::gemm::KernelTmaWarpSpecialized2SmMixedInputSm100>,
      ByBlocks<cutlass::gemm::KernelTmaWarpSpecialized1SmSm100, cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, std::conditional_t<kWidens, cute::tuple<A>, A>,
      std::conditional_t<kMajorA == Major::kK, Rows, Columns>, 16 / sizeof(A), B,
      std::conditional_t<kMajorB == Major::kK, Columns, Rows>, 16 / sizeof(B), float, Tile, Cluster,
      cutlass::gemm::collective::StageCount<2>, Schedule>::CollectiveOp;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Mainloop, Epilogue, cutlass::gemm::StaticPersistentScheduler>>;

  template <class Element>
  static std::vector<Element> stored(const std::vector<float>& values, int rows, int depth, Major major) {
    std::vector<Element> elements(values.size());
    for (int row = 0; row < rows; ++row) {
      for (int k = 0; k < depth; ++k)
        elements[major == Major::kK ? (row * depth) + k : (k * rows) + row] = Element(values[(row * depth) + k]);
    }
    return elements;
  }

  template <Major kMajor, class Stride>
  static void set_stride(Stride& stride, int rows, int depth) {
    cute::get<kMajor == Major::kK ? 0 : 1>(stride) = kMajor == Major::kK ? depth : rows;
  }
};

}  // namespace calibration
