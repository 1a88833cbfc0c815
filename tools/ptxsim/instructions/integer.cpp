// Integer arithmetic, logic and bit fields.
#include <algorithm>
#include <functional>
#include <limits>

#include "ptxsim/instructions/lanewise.hpp"

namespace ptxsim {
namespace {

template <class Value>
constexpr uint32_t kBitsOf = 8 * sizeof(Value);

// Holds any product of two.
template <class Value>
using Wider = std::conditional_t<std::is_signed_v<Value>, std::conditional_t<sizeof(Value) == 8, __int128, int64_t>,
                                 std::conditional_t<sizeof(Value) == 8, unsigned __int128, uint64_t>>;

template <class Operation>
Action modular(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() { return lanewise<Bits, Bits, Bits>(decoder, Operation{}); });
}

template <class Operation>
Action logical(Decoder& decoder) {
  if (!decoder.take("pred")) return modular<Operation>(decoder);
  return lanewise<uint32_t, uint32_t, uint32_t>(decoder, [](auto a, auto b) { return Operation{}(a != 0, b != 0); });
}

template <class Operation>
Action with_sign(Decoder& decoder, Operation operation) {
  return with_integer_type(decoder, [&]<class Value>() { return lanewise<Value, Value, Value>(decoder, operation); });
}

Action invert(Decoder& decoder) {
  if (decoder.take("pred")) return lanewise<uint32_t, uint32_t>(decoder, std::logical_not{});
  return with_bits_type(decoder, [&]<class Bits>() { return lanewise<Bits, Bits>(decoder, std::bit_not{}); });
}

Action negate(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() { return lanewise<Bits, Bits>(decoder, std::negate{}); });
}

Action absolute(Decoder& decoder) {
  return lanewise<uint32_t, int32_t>(decoder, [](int32_t a) { return a < 0 ? 0U - a : 0U + a; });
}

Action multiply_wide(Decoder& decoder) {
  return with_integer_type(decoder, [&]<class Value>() {
    return lanewise<uint64_t, Value, Value>(decoder, [](Value a, Value b) { return Wider<Value>{a} * b; });
  });
}

Action multiply_high(Decoder& decoder) {
  return with_sign(decoder, []<class Value>(Value a, Value b) { return Wider<Value>{a} * b >> kBitsOf<Value>; });
}

Action multiply_add(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() {
    return lanewise<Bits, Bits, Bits, Bits>(decoder, [](Bits a, Bits b, Bits c) { return (a * b) + c; });
  });
}

// Dividing by zero gives all ones, and does not trap: kernels do it in lanes whose result they drop.
template <class Operation>
Action divide(Decoder& decoder) {
  return with_sign(decoder, []<class Value>(Value a, Value b) {
    if (b == 0) return static_cast<Value>(-1);
    const bool overflows = std::is_signed_v<Value> && a == std::numeric_limits<Value>::min() && b + 1 == 0;
    return static_cast<Value>(Operation{}(a, overflows ? 1 : b));
  });
}

Action shift_left(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() {
    return lanewise<Bits, Bits, uint32_t>(decoder,
                                          [](Bits a, uint32_t by) { return by < kBitsOf<Bits> ? a << by : 0; });
  });
}

Action shift_right(Decoder& decoder) {
  return with_integer_type(decoder, [&]<class Value>() {
    return lanewise<Value, Value, uint32_t>(decoder, [](Value a, uint32_t by) {
      return a >> std::min(by, kBitsOf<Value> - 1) >> (by < kBitsOf<Value> ? 0 : 1);
    });
  });
}

Action funnel_shift(Decoder& decoder) {
  const bool left = decoder.take("l");
  const bool clamps = decoder.take("clamp");
  decoder.need({"b32"});
  decoder.ignore({"r", "wrap"});
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(decoder, [=](uint64_t low, uint64_t high, uint32_t by) {
    const uint32_t distance = clamps ? std::min(by, 32U) : by % 32;
    return ((high << 32U) | low) >> (left ? 32 - distance : distance);
  });
}

// Each nibble picks a byte of the two words, or with its high bit that byte's sign.
Action permute_bytes(Decoder& decoder) {
  return lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(decoder, [](uint32_t low, uint32_t high, uint32_t nibbles) {
    const auto pick = [&](uint32_t place) {
      const uint32_t nibble = nibbles >> (4 * place);
      const uint32_t byte = (((nibble & 4U) != 0 ? high : low) >> (8 * (nibble & 3U))) & 0xFFU;
      return ((nibble & 8U) != 0 ? (byte >> 7U) * 0xFFU : byte) << (8 * place);
    };
    return pick(0) | pick(1) | pick(2) | pick(3);
  });
}

template <class Bits>
Bits field_mask(uint32_t length) {
  return length % 256 < kBitsOf<Bits> ? (Bits{1} << (length % 256)) - 1 : ~Bits{0};
}

Action insert_field(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() {
    return lanewise<Bits, Bits, Bits, uint32_t, uint32_t>(decoder, [](Bits field, Bits into, uint8_t at, auto length) {
      return at < kBitsOf<Bits> ? into ^ ((into ^ (field << at)) & (field_mask<Bits>(length) << at)) : into;
    });
  });
}

template <class Bits>
Action extract_field(Decoder& decoder) {
  return lanewise<Bits, Bits, uint32_t, uint32_t>(decoder, [](Bits from, uint8_t at, uint32_t length) {
    return at < kBitsOf<Bits> ? (from >> at) & field_mask<Bits>(length) : 0;
  });
}

template <auto kCount>
Action count_bits(Decoder& decoder) {
  return lanewise<uint32_t, uint32_t>(decoder, [](uint32_t bits) { return kCount(bits); });
}

Action reverse_bits(Decoder& decoder) {
  return lanewise<uint32_t, uint32_t>(decoder, [](uint32_t bits) {
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed = (reversed << 1U) | ((bits >> bit) & 1U);
    return reversed;
  });
}

}  // namespace

Forms integer_forms() {
  return {
      {"add", modular<std::plus<>>},
      {"sub", modular<std::minus<>>},
      {"neg", negate},
      {"abs.s32", absolute},
      {"mul.lo", modular<std::multiplies<>>},
      {"mul.hi", multiply_high},
      {"mul.wide", multiply_wide},
      {"mad.lo", multiply_add},
      {"div", divide<std::divides<>>},
      {"rem", divide<std::modulus<>>},
      {"min", [](Decoder& decoder) { return with_sign(decoder, [](auto a, auto b) { return a < b ? a : b; }); }},
      {"max", [](Decoder& decoder) { return with_sign(decoder, [](auto a, auto b) { return a < b ? b : a; }); }},
      {"and", logical<std::bit_and<>>},
      {"or", logical<std::bit_or<>>},
      {"xor", logical<std::bit_xor<>>},
      {"not", invert},
      {"shl", shift_left},
      {"shr", shift_right},
      {"shf", funnel_shift},
      {"prmt.b32", permute_bytes},
      {"bfi", insert_field},
      {"bfe.u32", extract_field<uint32_t>},
      {"bfe.u64", extract_field<uint64_t>},
      {"popc.b32", count_bits<[](uint32_t bits) { return std::popcount(bits); }>},
      {"bfind.shiftamt.u32", count_bits<[](uint32_t bits) { return bits == 0 ? -1 : std::countl_zero(bits); }>},
      {"brev.b32", reverse_bits},
      {"clz.b32", count_bits<[](uint32_t bits) { return std::countl_zero(bits); }>},
  };
}

}  // namespace ptxsim
