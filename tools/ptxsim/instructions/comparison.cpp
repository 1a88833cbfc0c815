// Comparison and selection.
#include <map>

#include "ptxsim/formats.hpp"
#include "ptxsim/instructions/lanewise.hpp"

namespace ptxsim {
namespace {

// A comparison is the set of outcomes for which it holds.
class Comparison {
 public:
  explicit Comparison(Decoder& decoder) {
    static const std::map<std::string_view, uint32_t> kOrdered{{"lt", kLess},
                                                               {"le", kLess | kEqual},
                                                               {"eq", kEqual},
                                                               {"ne", kLess | kGreater},
                                                               {"ge", kGreater | kEqual},
                                                               {"gt", kGreater},
                                                               {"nan", kUnordered},
                                                               {"num", kLess | kEqual | kGreater}};
    const std::string_view name = decoder.take_next();
    const bool or_unordered = name.ends_with('u');
    const auto found = kOrdered.find(name.substr(0, name.size() - (or_unordered ? 1 : 0)));
    if (found == kOrdered.end()) decoder.refuse();
    outcomes_ = found->second | (or_unordered ? kUnordered : 0);
  }

  template <class Value>
  uint32_t operator()(Value a, Value b) const {
    const uint32_t outcome = (a < b ? kLess : 0) | (a == b ? kEqual : 0) | (a > b ? kGreater : 0);
    return (outcome == 0 ? kUnordered : outcome) & outcomes_;
  }

 private:
  static constexpr uint32_t kLess = 1;
  static constexpr uint32_t kEqual = 2;
  static constexpr uint32_t kGreater = 4;
  static constexpr uint32_t kUnordered = 8;

  uint32_t outcomes_;
};

Action compare_integers(Decoder& decoder) {
  const Comparison holds(decoder);
  return with_integer_type(decoder, [&]<class Value>() { return lanewise<uint32_t, Value, Value>(decoder, holds); });
}

Action compare_floats(Decoder& decoder) {
  const Comparison holds(decoder);
  const Flush flush(decoder);
  return lanewise<uint32_t, float, float>(decoder, [=](float a, float b) { return holds(flush(a), flush(b)); });
}

// Each half of the result is all ones or all zeros.
Action compare_half_pairs(Decoder& decoder) {
  const Comparison holds(decoder);
  decoder.need({"u32"});
  return lanewise<uint32_t, uint32_t, uint32_t>(decoder, [=](uint32_t a, uint32_t b) {
    const auto half = [&](int index) { return holds(unpack<Float16>(a, index), unpack<Float16>(b, index)) != 0; };
    return (half(0) ? 0x0000FFFFU : 0) | (half(1) ? 0xFFFF0000U : 0);
  });
}

template <class Bits>
Action select(Decoder& decoder) {
  return lanewise<Bits, Bits, Bits, uint32_t>(decoder, [](Bits a, Bits b, uint32_t test) { return test != 0 ? a : b; });
}

Action select_bits(Decoder& decoder) {
  return with_bits_type(decoder, [&]<class Bits>() { return select<Bits>(decoder); });
}

}  // namespace

Forms comparison_forms() {
  return {
      {"setp", compare_integers}, {"setp", compare_floats, "f32"},   {"set", compare_half_pairs, "f16x2"},
      {"selp", select_bits},      {"selp", select<uint32_t>, "f32"},
  };
}

}  // namespace ptxsim
