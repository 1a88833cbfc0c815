// Moves and conversions between registers.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "ptxsim/formats.hpp"
#include "ptxsim/instructions/lanewise.hpp"
#include "ptxsim/program/tokens.hpp"

namespace ptxsim {
namespace {

// A whole register, and those of its equal parts.
Action join_or_split(Decoder& decoder, uint32_t whole_bits, bool joins) {
  const std::vector<Operand> first = decoder.operands();
  const std::vector<Operand> second = decoder.operands();
  const Operand whole = (joins ? first : second)[0];
  const std::vector<Operand> parts = joins ? second : first;
  const uint32_t bits = whole_bits / parts.size();
  if (joins) {
    return [=](Warp& warp) {
      Lanes<uint64_t> joined{};
      for (size_t index = 0; index < parts.size(); ++index) {
        const Words part = warp.read<uint32_t>(parts[index]);
        for (int lane = 0; lane < kLanes; ++lane)
          joined[lane] |= (part[lane] % (uint64_t{1} << bits)) << (index * bits);
      }
      warp.write(whole, joined);
    };
  }
  return [=](Warp& warp) {
    const Lanes<uint64_t> joined = warp.read<uint64_t>(whole);
    for (size_t index = 0; index < parts.size(); ++index)
      warp.write(parts[index],
                 lanes_of([&](int lane) { return static_cast<uint32_t>(joined[lane] >> (index * bits)); }));
  };
}

// The only thing known of simulated time is that it passes.
Action read_timer(Decoder& decoder) {
  static uint64_t nanoseconds = 0;
  const Operand to = decoder.operand();
  decoder.skip_operand();
  return [=](Warp& warp) { warp.write(to, lanes_of([now = ++nanoseconds](int) { return now; })); };
}

Action move(Decoder& decoder) {
  const std::string_view type = decoder.take_next();
  if (decoder.has_name(1, "%globaltimer")) return read_timer(decoder);
  const uint32_t bits = type.ends_with("64") ? 64 : type.ends_with("16") ? 16 : 32;
  if (decoder.has_list(0) || decoder.has_list(1)) return join_or_split(decoder, bits, decoder.has_list(1));
  if (bits == 64) return lanewise<uint64_t, uint64_t>(decoder, std::identity{});
  const Operand to = decoder.operand();
  const Operand from = decoder.operand();
  return [=](Warp& warp) { warp.registers.move(to, from, warp.active()); };
}

struct IntegerType {
  IntegerType(Decoder& decoder, std::string_view name)
      : is_signed(name[0] == 's'), spare_bits(64 - static_cast<int>(parse_number(name.substr(1)).value_or(0))) {
    if (!is_signed && name[0] != 'u') decoder.refuse();
  }

  uint64_t extend(uint64_t value) const {
    const uint64_t top = uint64_t{1} << (63 - spare_bits);
    const uint64_t sign = is_signed ? top : 0;
    return ((value & (top + top - 1)) ^ sign) - sign;
  }

  bool is_signed;
  int spare_bits;
};

template <class Format, bool kSaturates = false>
Action round_pair(Decoder& decoder) {
  return lanewise<uint32_t, float, float>(decoder,
                                          [](float high, float low) { return pack<Format>(low, high, kSaturates); });
}

template <class Format>
Action round_one(Decoder& decoder) {
  return lanewise<uint32_t, float>(decoder, [](float value) { return Format::round(value); });
}

template <class Format>
Action convert_one(Decoder& decoder) {
  return lanewise<float, uint32_t>(decoder, [](uint32_t word) { return unpack<Format>(word, 0); });
}

template <class Format>
Action convert_pair(Decoder& decoder) {
  return lanewise<uint32_t, uint32_t>(
      decoder, [](uint32_t word) { return pack<Float16>(unpack<Format>(word, 0), unpack<Format>(word, 1)); });
}

Action float_of_integer(Decoder& decoder) {
  return with_integer_type(decoder, [&]<class Value>() { return lanewise<float, Value>(decoder, std::identity{}); });
}

Action truncate(Decoder& decoder) {
  decoder.ignore({"ftz"});
  return with_integer_type(decoder, [&]<class Value>() {
    return lanewise<Value, float>(decoder, [](float value) {
      using Limits = std::numeric_limits<Value>;
      if (std::isnan(value)) return Value{0};
      if (value >= static_cast<float>(Limits::max())) return Limits::max();
      return static_cast<Value>(std::max(value, static_cast<float>(Limits::min())));
    });
  });
}

template <float (*kRound)(float)>
Action round_to_whole(Decoder& decoder) {
  decoder.ignore({"ftz"});
  decoder.need({"f32"});
  return lanewise<float, float>(decoder, [](float value) { return kRound(value); });
}

Action saturate(Decoder& decoder) {
  return lanewise<float, float>(decoder, [](float value) { return value > 0 ? std::min(value, 1.0F) : 0.0F; });
}

Action between_integers(Decoder& decoder) {
  const IntegerType to(decoder, decoder.take_next());
  const IntegerType from(decoder, decoder.take_next());
  return lanewise<uint64_t, uint64_t>(decoder, [=](uint64_t value) { return to.extend(from.extend(value)); });
}

}  // namespace

Forms conversion_forms() {
  return {
      {"mov", move},
      {"cvt", between_integers},
      {"cvt.rn.f32", float_of_integer},
      {"cvt.rzi", truncate, "f32"},
      {"cvt.rpi", round_to_whole<ceilf>, "f32"},
      {"cvt.rmi", round_to_whole<floorf>, "f32"},
      {"cvt.rni", round_to_whole<rintf>, "f32"},
      {"cvt.sat.f32.f32", saturate},
      {"cvt.f32.f16", convert_one<Float16>},
      {"cvt.rn.f16.f32", round_one<Float16>},
      {"cvt.rn.f16x2.f32", round_pair<Float16>},
      {"cvt.rn.bf16x2.f32", round_pair<BFloat16>},
      {"cvt.rn.satfinite.e4m3x2.f32", round_pair<E4M3, true>},
      {"cvt.rn.satfinite.e5m2x2.f32", round_pair<E5M2, true>},
      {"cvt.rn.f16x2.e4m3x2", convert_pair<E4M3>},
  };
}

}  // namespace ptxsim
