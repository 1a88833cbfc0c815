// The records of docs/semantics.md, worked out with none of the library's code.
#pragma once

#include <cstddef>
#include <cstdint>

#include "elements.hpp"

namespace heedful::test {

inline constexpr int64_t kRecordLatent = 512;
inline constexpr int64_t kRecordRope = 64;

inline int64_t record_bytes(int64_t format) { return format == HEEDFUL_CACHE_DEEPSEEK_V4 ? 584 : 656; }

// One slot of a cache. Its channels are the latent's, and then the rope key's if it has one.
class Record {
 public:
  Record(const heedful_tensor& cache, int64_t format, Token slot);

  Row read(heedful_dtype query_type) const;
  void write(const Row& channels) const;
  // An append may leave anything in the pad.
  void take_pad_from(const Record& other) const;

 private:
  double scale(int64_t block) const;
  void set_scale(int64_t block, int exponent) const;

  bool is_v4_;
  int64_t fp8_channels_ = is_v4_ ? 448 : 512;
  int64_t block_channels_ = is_v4_ ? 64 : 128;
  std::byte* fp8_;
  std::byte* scales_;
  std::byte* bf16_;
};

}  // namespace heedful::test
