// A warp's registers.
#pragma once

#include <type_traits>
#include <vector>

#include "ptxsim/fault.hpp"
#include "ptxsim/machine/work.hpp"
#include "ptxsim/program/kernel.hpp"

namespace ptxsim {

class Registers {
 public:
  Registers(uint32_t slots, const WorkQueue& products)
      : slots_(slots, lanes_of([](int) { return ~0U; })), products_(products) {}

  // A narrower type takes the low bits, and a wider one zeros.
  template <class Value>
  Lanes<Value> read(Operand operand) const {
    const Words* const words = locate(operand);
    if constexpr (sizeof(Value) == sizeof(uint64_t)) {
      static constexpr Words kZeros{};
      const Words& high = operand.is_wide ? words[1] : kZeros;
      return lanes_of([&](int lane) { return static_cast<Value>(words[0][lane] | (uint64_t{high[lane]} << 32U)); });
    } else if constexpr (std::is_same_v<Value, float>) {
      return std::bit_cast<Lanes<float>>(*words);
    } else {
      return lanes_of([&](int lane) { return static_cast<Value>((*words)[lane]); });
    }
  }

  LaneMask read_predicate(Operand operand) const {
    const Words& words = *locate(operand);
    return lanes_where([&](int lane) { return words[lane] != 0; });
  }

  // A wider register is filled according to the type's sign.
  template <class Value>
  void write(Operand operand, const Lanes<Value>& values, LaneMask lanes) {
    if constexpr (std::is_same_v<Value, float>) {
      store(operand.slot, std::bit_cast<Words>(values), lanes);
    } else {
      store(operand.slot, lanes_of([&](int lane) { return static_cast<uint32_t>(values[lane]); }), lanes);
      const auto high = [&](int lane) { return static_cast<uint32_t>(static_cast<uint64_t>(values[lane]) >> 32U); };
      if (operand.is_wide) store(operand.slot + 1, lanes_of(high), lanes);
    }
  }

  // A wgmma's accumulator may be used only once the warp has waited for it. Until then it can be moved, since ptxas
  // removes such moves, or be added to by another wgmma.
  void await_product(Operand acc) {
    product_of_.resize(slots_.size());
    product_of_[acc.slot] = latest_product_ = products_.issued();
  }

  Lanes<float> read_acc(Operand acc) const { return std::bit_cast<Lanes<float>>(slots_[acc.slot]); }

  void move(Operand to, Operand from, LaneMask lanes) {
    const Words* const words = from.constant != nullptr ? from.constant : &slots_[from.slot];
    const uint64_t product = awaits_products() && from.constant == nullptr ? product_of_[from.slot] : 0;
    store(to.slot, *words, lanes);
    if (product != 0) product_of_[to.slot] = product;
  }

 private:
  bool awaits_products() const { return latest_product_ > products_.awaited(); }

  const Words* locate(Operand operand) const {
    if (operand.constant != nullptr) return operand.constant;
    if (awaits_products() && product_of_[operand.slot] > products_.awaited())
      fail("read too early: the warp has not waited for the wgmma that writes this register");
    return &slots_[operand.slot];
  }

  void store(uint32_t slot, const Words& words, LaneMask lanes) {
    if (awaits_products()) product_of_[slot] = 0;
    if (lanes == kAllLanes) {
      slots_[slot] = words;
    } else {
      store_some(slots_[slot], words, lanes);
    }
  }

  [[gnu::noinline]] static void store_some(Words& slot, const Words& words, LaneMask lanes) {
    each_lane(lanes, [&](int lane) { slot[lane] = words[lane]; });
  }

  std::vector<Words> slots_;
  const WorkQueue& products_;
  std::vector<uint64_t> product_of_;
  uint64_t latest_product_ = 0;
};

}  // namespace ptxsim
