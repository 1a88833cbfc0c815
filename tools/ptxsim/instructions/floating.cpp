// Floating-point arithmetic. An approximate instruction gives the exact result, rounded.
#include <cmath>
#include <functional>

#include "ptxsim/formats.hpp"
#include "ptxsim/instructions/lanewise.hpp"

namespace ptxsim {
namespace {

template <int>
using Float = float;

// Whatever NaN goes in, the GPU's one NaN comes out.
float canonical(float value) { return std::isnan(value) ? std::bit_cast<float>(INT32_MAX) : value; }

template <class Function, int... kIndex>
Action arithmetic(Decoder& decoder, Function function, std::integer_sequence<int, kIndex...> /*sources*/) {
  const Flush flush(decoder);
  decoder.ignore({"rn", "approx", "full"});
  return lanewise<float, Float<kIndex>...>(
      decoder, [=](auto... values) { return canonical(flush(function(flush(values)...))); });
}

template <int kSources, auto kFunction>
Action single(Decoder& decoder) {
  return arithmetic(decoder, kFunction, std::make_integer_sequence<int, kSources>{});
}

template <auto kFunction>
Action half_pairs(Decoder& decoder) {
  decoder.ignore({"rn"});
  return lanewise<uint32_t, uint32_t, uint32_t>(decoder, [](uint32_t a, uint32_t b) {
    const auto half = [&](int index) { return kFunction(unpack<Float16>(a, index), unpack<Float16>(b, index)); };
    return pack<Float16>(half(0), half(1));
  });
}

float fused(float a, float b, float c) { return std::fma(a, b, c); }

// The product is exact in double precision, which gives the sign of the rounding error.
float fused_rounding_down(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  const double product = static_cast<double>(a) * b;
  const double error =
      std::fabs(product) < std::fabs(c) ? (static_cast<double>(c) - nearest) + product : (product - nearest) + c;
  return error < 0 ? std::nextafter(nearest, -INFINITY) : nearest;
}

Action multiply_add(Decoder& decoder) {
  return decoder.take("rm") ? single<3, fused_rounding_down>(decoder) : single<3, fused>(decoder);
}

// A number wins over NaN, and +0 is above -0.
float larger(float a, float b) { return std::isnan(b) || a > b || (a == b && std::signbit(b)) ? a : b; }
float smaller(float a, float b) { return -larger(-a, -b); }

}  // namespace

Forms floating_forms() {
  return {
      {"add", single<2, std::plus{}>, "f32"},
      {"sub", single<2, std::minus{}>, "f32"},
      {"mul", single<2, std::multiplies{}>, "f32"},
      {"div", single<2, std::divides{}>, "f32"},
      {"fma", multiply_add, "f32"},
      {"max", single<2, larger>, "f32"},
      {"min", single<2, smaller>, "f32"},
      {"neg", single<1, std::negate{}>, "f32"},
      {"abs", single<1, [](float x) { return std::fabs(x); }>, "f32"},
      {"rcp", single<1, [](float x) { return 1 / x; }>, "f32"},
      {"sqrt", single<1, [](float x) { return std::sqrt(x); }>, "f32"},
      {"ex2", single<1, [](float x) { return std::exp2(x); }>, "f32"},
      {"lg2", single<1, [](float x) { return std::log2(x); }>, "f32"},
      {"tanh", single<1, [](float x) { return std::tanh(x); }>, "f32"},
      {"add", half_pairs<std::plus{}>, "f16x2"},
      {"mul", half_pairs<std::multiplies{}>, "f16x2"},
      {"max", half_pairs<larger>, "f16x2"},
  };
}

}  // namespace ptxsim
