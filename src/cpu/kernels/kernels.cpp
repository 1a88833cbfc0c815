// Compiled once per instruction set. All that it defines must lie in that set's namespace or be inlined: the linker
// keeps one copy of any other inline function, and might keep this one for a CPU that cannot run it.
#include "cpu/kernels.hpp"

#include "cpu/kernels/few_rows.hpp"
#include "cpu/kernels/many_rows.hpp"
#include "cpu/kernels/rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {
namespace {

struct Scratch {
  FewRows few_rows;
  ManyRows many_rows;
};

void attend_few_rows(const Block& block, core::KeyRange keys, void* scratch, RowStates<float> states) {
  static_cast<Scratch*>(scratch)->few_rows.attend(block, keys, states);
}

void attend_many_rows(const Block& block, core::KeyRange keys, void* scratch, RowStates<float> states) {
  static_cast<Scratch*>(scratch)->many_rows.attend(block, keys, states);
}

}  // namespace

constinit const Kernels kKernels{
    .few_rows = kFewRows,
    .panel_rows = kPanelRows,
    .scratch_bytes = sizeof(Scratch),
    .attend_few_rows = attend_few_rows,
    .attend_many_rows = attend_many_rows,
    .load_floats = load_floats,
    .store_floats = store_floats,
    .transfer_row = transfer_row,
};

}  // namespace heedful::cpu::HEEDFUL_ISA
