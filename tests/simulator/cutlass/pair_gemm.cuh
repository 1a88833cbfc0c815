// CUTLASS's SM100 GEMMs, put together by its own builders and launched by its own host code.
#pragma once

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
using AnyFp8 = cutlass::type_erased_dynamic_float8_t;  // one kernel takes both formats, which saves compiling

enum class Major { kK, kMN };

template <class Element>
std::vector<Element> stored(const std::vector<float>& values, int rows, int depth, Major major) {
  std::vector<Element> elements(values.size());
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < depth; ++k)
      elements[major == Major::kK ? (row * depth) + k : (k * rows) + row] = Element(values[(row * depth) + k]);
  }
  return elements;
}

template <class Element>
constexpr auto kFormat =
    std::is_same_v<Element, E4M3> ? cute::UMMA::MXF8F6F4Format::E4M3 : cute::UMMA::MXF8F6F4Format::E5M2;

// A CTA pair shares each tile of 128 x kN, with 128 bytes of K. An A that is narrower than B is converted into
// tensor memory.
template <int kN, class A, class B, Major kMajorB>
class PairGemm {
 public:
  template <class ActualA = A, class ActualB = B>
  static void multiply(Problem& problem) {
    const std::vector<ActualA> a = stored<ActualA>(problem.a, problem.m, problem.k, Major::kK);
    const std::vector<ActualB> b = stored<ActualB>(problem.b, problem.n, problem.k, kMajorB);
    const ptxsim::Mapping mappings[] = {ptxsim::Mapping(a), ptxsim::Mapping(b), ptxsim::Mapping(problem.product)};

    typename Device::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {problem.m, problem.n, problem.k, 1};
    arguments.mainloop.ptr_A = reinterpret_cast<decltype(arguments.mainloop.ptr_A)>(a.data());
    arguments.mainloop.ptr_B = reinterpret_cast<decltype(arguments.mainloop.ptr_B)>(b.data());
    arguments.epilogue.ptr_D = problem.product.data();
    cute::get<0>(arguments.mainloop.dA) = problem.k;
    cute::get<(kMajorB == Major::kK ? 0 : 1)>(arguments.mainloop.dB) = kMajorB == Major::kK ? problem.k : problem.n;
    cute::get<0>(arguments.epilogue.dD) = problem.n;
    if constexpr (std::is_same_v<A, AnyFp8>) {
      arguments.mainloop.runtime_data_type_a = kFormat<ActualA>;
      arguments.mainloop.runtime_data_type_b = kFormat<ActualB>;
    }
    arguments.hw_info.sm_count = kSms;
    if (Device().run(arguments) != cutlass::Status::kSuccess) throw std::runtime_error("CUTLASS could not launch");
    ptxsim::synchronize();
  }

 private:
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  using Tile = cute::Shape<cute::_128, cute::Int<kN>, cute::Int<128 / sizeof(B)>>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  static constexpr bool kConverts = sizeof(A) < sizeof(B);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 4, float, Rows, 4,
      cutlass::epilogue::TmaWarpSpecialized2Sm>::CollectiveOp;
  using Schedule = std::conditional_t<kConverts, cutlass::gemm::KernelTmaWarpSpecialized2SmMixedInputSm100,
                                      cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassTensorOp, std::conditional_t<kConverts, cute::tuple<A>, A>, Rows,
      16 / sizeof(A), B, std::conditional_t<kMajorB == Major::kK, Columns, Rows>, 16 / sizeof(B), float, Tile, Cluster,
      cutlass::gemm::collective::StageCount<2>, Schedule>::CollectiveOp;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Mainloop, Epilogue, cutlass::gemm::StaticPersistentScheduler>>;
};

}  // namespace calibration
