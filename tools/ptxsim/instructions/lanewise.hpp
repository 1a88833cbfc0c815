// What the families share to turn a function of one lane into an instruction.
#pragma once

#include <utility>

#include "ptxsim/instructions/families.hpp"
#include "ptxsim/machine/warp.hpp"

namespace ptxsim {

// result = function(sources), in each lane. Inactive lanes compute too, so it must be defined for any input.
template <class Result, class... Sources, class Function>
Action lanewise(Decoder& decoder, Function function) {
  const Operand result = decoder.operand();
  std::array<Operand, sizeof...(Sources)> sources;
  for (Operand& source : sources) source = decoder.operand();
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) -> Action {
    return [=](Warp& warp) {
      const auto apply = [&](const Lanes<Sources>&... values) {
        return lanes_of([&](int lane) { return static_cast<Result>(function(values[lane]...)); });
      };
      warp.write(result, apply(warp.read<Sources>(sources[kIndex])...));
    };
  }(std::index_sequence_for<Sources...>{});
}

// These take the next modifier, and call make<Type>(). Bits are unsigned.
template <class Make>
Action with_integer_type(Decoder& decoder, Make make) {
  const std::string_view type = decoder.take_next();
  if (type == "s16") return make.template operator()<int16_t>();
  if (type == "u16" || type == "b16") return make.template operator()<uint16_t>();
  if (type == "s32") return make.template operator()<int32_t>();
  if (type == "u32" || type == "b32") return make.template operator()<uint32_t>();
  if (type == "s64") return make.template operator()<int64_t>();
  if (type == "u64" || type == "b64") return make.template operator()<uint64_t>();
  decoder.refuse();
}

// For operations whose low bits depend on neither the sign nor the high bits.
template <class Make>
Action with_bits_type(Decoder& decoder, Make make) {
  const std::string_view type = decoder.take_next();
  if (type[0] == 'f') decoder.refuse();
  if (type.substr(1) == "64") return make.template operator()<uint64_t>();
  if (type.substr(1) == "32" || type.substr(1) == "16") return make.template operator()<uint32_t>();
  decoder.refuse();
}

// `.ftz`: subnormal inputs and results become zeros.
class Flush {
 public:
  explicit Flush(Decoder& decoder) : min_(decoder.take("ftz") ? 0x00800000 : 0) {}

  float operator()(float value) const {
    constexpr int32_t kSize = INT32_MAX;
    const auto bits = std::bit_cast<int32_t>(value);
    return std::bit_cast<float>((bits & kSize) < min_ ? bits & ~kSize : bits);
  }

 private:
  int32_t min_;
};

inline Action do_nothing(Decoder& decoder) {
  while (decoder.has_operand()) decoder.has_address() ? void(decoder.address()) : void(decoder.operands());
  return [](Warp&) {};
}

}  // namespace ptxsim
