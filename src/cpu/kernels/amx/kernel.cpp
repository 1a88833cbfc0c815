// AMX brings one kernel, and takes the rest from AVX-512. The rule at the top of ../kernels.cpp holds here too.
#include "cpu/kernels/amx/tile_products.hpp"
#include "cpu/kernels/many_rows.hpp"

namespace heedful::cpu::amx {
namespace {

class ManyRowsOnTiles {
 public:
  static constexpr int kPanelRows = ManyRows<TileProducts>::kPanelRows;
  static constexpr int kBlockRows = ManyRows<TileProducts>::kBlockRows;
  static constexpr int kHeldKeys = ManyRows<TileProducts>::kHeldKeys;
  static constexpr int kMemoryBoundRows = ManyRows<TileProducts>::kMemoryBoundRows;

  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const TileRegisters tiles;
    kernel_.attend(block, keys, states);
  }

 private:
  ManyRows<TileProducts> kernel_;
};

}  // namespace

constinit const BlockKernel kManyRows = block_kernel<ManyRowsOnTiles>("amx many rows");

}  // namespace heedful::cpu::amx
