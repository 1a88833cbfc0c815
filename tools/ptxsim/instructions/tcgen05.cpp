// Blackwell's tensor memory: its allocation, and moves between it and registers.
#include <cstring>

#include "ptxsim/instructions/lanewise.hpp"
#include "ptxsim/instructions/queues.hpp"
#include "ptxsim/instructions/spaces.hpp"

namespace ptxsim {
namespace {

constexpr uint32_t kQuarters = TensorMemory::kRows / kLanes;

// The CTAs of a pair allocate alike, so each keeps its own books. Neither goes on until both have allocated.
Action allocate(Decoder& decoder) {
  const Space space = take_space(decoder);
  const Address result = decoder.address();
  return perhaps_aligned(decoder, [=, columns = decoder.operand()](Warp& warp) {
    Rendezvous& pair = warp.cluster().cta(warp.cta.rank / kPairCtas * kPairCtas).pair_barrier;
    if (!pair.has_arrived(warp)) {
      const std::optional<uint32_t> first = warp.cta.tensor.allocate(warp.read_uniform(columns));
      if (!first) return warp.wait([] { return std::string("free tensor memory"); });
      const uint64_t address = warp.read(result)[first_lane(warp.active())];
      std::memcpy(locate(warp, space, address, sizeof(*first), Access::kWrite), &*first, sizeof(*first));
      pair.arrive(warp, kPairCtas, true);
    }
    pair.wait(warp);
  });
}

Action deallocate(Decoder& decoder) {
  const Operand first = decoder.operand();
  return perhaps_aligned(decoder, [=, columns = decoder.operand()](Warp& warp) {
    warp.cta.tensor.free(warp.read_uniform(first), warp.read_uniform(columns));
    warp.cta.wake();
  });
}

Action give_up_permit(Decoder& decoder) {
  return perhaps_aligned(decoder, [](Warp& warp) { warp.cta.tensor.may_allocate = false; });
}

// Each lane has a row of its warp's quarter, and each register a column.
template <Access kAccess>
Action move_columns(Decoder& decoder) {
  decoder.need({"32x32b"});
  const int count = decoder.take_number("x");
  std::vector<Operand> registers;
  if (kAccess == Access::kRead) registers = decoder.operands(count);
  const Address address = decoder.address();
  if (kAccess == Access::kWrite) registers = decoder.operands(count);
  return perhaps_aligned(decoder, [=](Warp& warp) {
    const TensorMemory::Address corner(warp.read_uniform(address.base) + address.offset);
    const uint32_t own_row = warp.index % kQuarters * kLanes;
    if (corner.row != own_row)
      fail("out of bounds: the warp reaches tensor memory from lane ", own_row, ", and this names lane ", corner.row);
    Work& work = (kAccess == Access::kRead ? warp.tensor_loads : warp.tensor_stores).issue();
    for (int index = 0; index < count; ++index) {
      // A store may overwrite what the warp has just loaded, since it depends on those registers.
      std::byte* const rows =
          warp.cta.tensor.hold_rows(work, corner.column + index, own_row, kAccess, &warp.tensor_loads);
      Words words;
      if constexpr (kAccess == Access::kRead) {
        std::memcpy(words.data(), rows, sizeof(words));
        warp.write(registers[index], words);
      } else {
        words = warp.read<uint32_t>(registers[index]);
        std::memcpy(rows, words.data(), sizeof(words));
      }
    }
  });
}

}  // namespace

Forms tcgen05_forms() {
  return {
      {"tcgen05.alloc.cta_group::2", allocate, "b32"},
      {"tcgen05.dealloc.cta_group::2", deallocate, "b32"},
      {"tcgen05.relinquish_alloc_permit.cta_group::2", give_up_permit},
      {"tcgen05.ld", move_columns<Access::kRead>, "b32"},
      {"tcgen05.st", move_columns<Access::kWrite>, "b32"},
      {"tcgen05.wait::ld", wait_for_all<&Warp::tensor_loads>},
      {"tcgen05.wait::st", wait_for_all<&Warp::tensor_stores>},
      {"tcgen05.fence::before_thread_sync", do_nothing},
      {"tcgen05.fence::after_thread_sync", do_nothing},
  };
}

}  // namespace ptxsim
