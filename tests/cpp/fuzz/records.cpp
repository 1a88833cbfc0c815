#include "records.hpp"

#include <algorithm>
#include <cmath>

namespace heedful::test {
namespace {

constexpr int64_t kBf16Channels = 64;
constexpr int kE8M0Bias = 127;

}  // namespace

Record::Record(const heedful_tensor& cache, int64_t format, Token slot) : is_v4_(format == HEEDFUL_CACHE_DEEPSEEK_V4) {
  fp8_ = address(cache, {slot.outer, slot.index, 0});
  scales_ = fp8_ + fp8_channels_;
  bf16_ = scales_ + 16;
  if (!is_v4_) return;
  std::byte* page = address(cache, {slot.outer, 0, 0});
  fp8_ = page + (576 * slot.index);
  bf16_ = fp8_ + fp8_channels_;
  scales_ = page + (576 * axis_size(cache, -2)) + (8 * slot.index);
}

Row Record::read(heedful_dtype query_type) const {
  Row channels(fp8_channels_ + kBf16Channels);
  for (int64_t channel = 0; channel < std::ssize(channels); ++channel) {
    const double real = channel < fp8_channels_
                            ? decode(HEEDFUL_FLOAT8_E4M3, fp8_ + channel) * scale(channel / block_channels_)
                            : decode(HEEDFUL_BFLOAT16, bf16_ + (2 * (channel - fp8_channels_)));
    channels[channel] = rounded(query_type, real);
  }
  return channels;
}

void Record::write(const Row& channels) const {
  for (int64_t first = 0; first < fp8_channels_; first += block_channels_) {
    const int64_t end = first + block_channels_;
    double largest = 0;
    for (int64_t channel = first; channel < end; ++channel) largest = std::max(largest, std::abs(channels[channel]));
    int exponent = -126;
    while (largest > std::ldexp(448.0, exponent)) ++exponent;
    set_scale(first / block_channels_, exponent);
    for (int64_t channel = first; channel < end; ++channel) {
      encode(HEEDFUL_FLOAT8_E4M3, std::ldexp(channels[channel], -exponent), fp8_ + channel);
    }
  }
  for (int64_t channel = 0; channel < kBf16Channels; ++channel) {
    encode(HEEDFUL_BFLOAT16, channels[fp8_channels_ + channel], bf16_ + (2 * channel));
  }
}

void Record::take_pad_from(const Record& other) const {
  if (is_v4_) scales_[7] = other.scales_[7];
}

double Record::scale(int64_t block) const {
  return is_v4_ ? std::exp2(decode(HEEDFUL_UINT8, scales_ + block) - kE8M0Bias)
                : decode(HEEDFUL_FLOAT32, scales_ + (4 * block));
}

void Record::set_scale(int64_t block, int exponent) const {
  is_v4_ ? encode(HEEDFUL_UINT8, exponent + kE8M0Bias, scales_ + block)
         : encode(HEEDFUL_FLOAT32, std::exp2(exponent), scales_ + (4 * block));
}

}  // namespace heedful::test
