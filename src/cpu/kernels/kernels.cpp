// Compiled once per instruction set. All that it defines must lie in that set's namespace or be inlined: the linker
// keeps one copy of any other inline function, and might keep this one for a CPU that cannot run it.
#include "cpu/kernels.hpp"

#include "cpu/kernels/few_rows.hpp"
#include "cpu/kernels/many_rows.hpp"
#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/vector_products.hpp"

namespace heedful::cpu::HEEDFUL_ISA {
namespace {

constexpr BlockKernel kForFewRows = block_kernel<FewRows>(HEEDFUL_ISA_NAME " few rows");
constexpr BlockKernel kForManyRows = block_kernel<ManyRows<VectorProducts>>(HEEDFUL_ISA_NAME " many rows");

}  // namespace

constinit const Kernels kKernels{
    .few_rows = kFewRows,
    .for_few_rows = &kForFewRows,
    .for_many_rows = &kForManyRows,
    .load_floats = load_floats,
    .store_floats = store_floats,
    .merge_row = merge_row,
    .transfer_row = transfer_row,
};

}  // namespace heedful::cpu::HEEDFUL_ISA
