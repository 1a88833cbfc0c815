// The kernel that AVX2 alone has. The rule at the top of ../kernels.cpp holds here too.
#include "cpu/kernels/avx2/subtile_products.hpp"
#include "cpu/kernels/many_rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

constinit const BlockKernel kOnePanel = block_kernel<ManyRows<SubtileProducts>>("avx2 one panel");

}  // namespace heedful::cpu::HEEDFUL_ISA
