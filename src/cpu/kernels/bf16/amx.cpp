// AMX brings two kernels, and takes the rest from AVX-512. The rule at the top of ../kernels.cpp holds here too.
#include "cpu/kernels/bf16/one_tile_products.hpp"
#include "cpu/kernels/bf16/products.hpp"
#include "cpu/kernels/bf16/tiles.hpp"
#include "cpu/kernels/many_rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {
namespace {

template <class Products>
class ManyRowsOnTiles {
  using Kernel = ManyRows<Products>;

 public:
  static constexpr int kPanelRows = Kernel::kPanelRows;
  static constexpr int kRowMultiple = Kernel::kRowMultiple;
  static constexpr int kBlockRows = Kernel::kBlockRows;
  static constexpr int kHeldKeys = Kernel::kHeldKeys;
  static constexpr int kMemoryBoundRows = Kernel::kMemoryBoundRows;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const TileRegisters tiles;
    kernel_.attend(block, keys, states);
  }

 private:
  Kernel kernel_;
};

}  // namespace

constinit const BlockKernel kBf16ManyRows = block_kernel<ManyRowsOnTiles<Bf16Products<OnTiles>>>("amx many rows");
constinit const BlockKernel kOneTile = block_kernel<ManyRowsOnTiles<OneTileProducts>>("amx one tile");

}  // namespace heedful::cpu::HEEDFUL_ISA
