// AMX brings one kernel, and takes the rest from AVX-512. The rule at the top of ../kernels.cpp holds here too.
#include "cpu/kernels/amx/tile_products.hpp"
#include "cpu/kernels/many_rows.hpp"

namespace heedful::cpu::amx {
namespace {

struct ManyRowsOnTiles : ManyRows<TileProducts> {
  void attend(const Block& block, core::KeyRange keys, RowStates<float> states) {
    const TileRegisters tiles;
    ManyRows::attend(block, keys, states);
  }
};

}  // namespace

constinit const BlockKernel kManyRows = block_kernel<ManyRowsOnTiles>("amx many rows");

}  // namespace heedful::cpu::amx
