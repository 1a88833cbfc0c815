// A call of any operation, made from a seed: the same seed gives the same call, in memory of its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "elements.hpp"
#include "packed.hpp"

namespace heedful::test {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  // Not by the standard's distributions, which differ between libraries.
  int64_t between(int64_t lower, int64_t upper) {
    return lower + static_cast<int64_t>(engine_() % (upper - lower + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

enum class Operation : uint8_t {
  kAttention,
  kMla,
  kAppendKv,
  kAppendRecords,
  kApplyRotary,
  kMergeStates,
  kPackQ,
  kPackKv,
  kAttentionPacked
};

// What lies behind a tensor. It gets exactly the bytes that its description spans, so that a sanitizer sees any other.
struct Backing {
  heedful_tensor* tensor = nullptr;
  std::vector<double> contents = {};  // repeated in row-major order; if there are none, small random numbers
  const heedful_tensor* alias_of = nullptr;
  bool misaligned = false;
  bool null = false;
  std::vector<std::byte> bytes = {};
};

// The other operations borrow attention's fields: MLA's rope parts are q and k, and its latents or records v;
// apply_rotary's x is q.
struct Call {
  enum class Health : uint8_t { kValid, kCorrupted };

  Call(uint64_t seed, Health health);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Only explains a call that is too large to run.
  heedful_status run();
  bool same_bytes(const Call& other) const;
  bool has_latents() const { return operation == Operation::kMla || operation == Operation::kAppendRecords; }

  Operation operation = Operation::kAttention;
  heedful_attention_args args = HEEDFUL_INIT(heedful_attention_args);
  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  heedful_masking masking = HEEDFUL_INIT(heedful_masking);
  heedful_scoring scoring = HEEDFUL_INIT(heedful_scoring);
  heedful_scales scales = HEEDFUL_INIT(heedful_scales);
  heedful_append append = HEEDFUL_INIT(heedful_append);
  heedful_rotary rotary = HEEDFUL_INIT(heedful_rotary);
  heedful_scheduling scheduling = HEEDFUL_INIT(heedful_scheduling);
  heedful_key_ranges key_ranges = HEEDFUL_INIT(heedful_key_ranges);
  heedful_block_mask block_mask = HEEDFUL_INIT(heedful_block_mask);
  heedful_key_lists key_lists = HEEDFUL_INIT(heedful_key_lists);
  heedful_extra_cache extra_cache = HEEDFUL_INIT(heedful_extra_cache);
  int64_t cache_format = HEEDFUL_CACHE_PLAIN;
  heedful_tensor q_latent{};
  heedful_tensor slots{};
  heedful_tensor positions{};
  std::array<heedful_tensor, 3> outs{};
  std::array<heedful_tensor, 3> lses{};
  std::array<heedful_packed, 3> packed{};  // by Operand
  int64_t states = 0;
  bool planned = false;

  std::vector<Backing> backings;
  bool too_large = false;
  bool extreme_factor = false;  // FP32 may then overflow, so the result is not judged
};

// The three stages of making one.
void draw(Call& call, Dice& dice, Call::Health health);
void corrupt(Call& call, Dice& dice);
void allocate(Call& call, Dice& dice, Call::Health health);

// Throws unless `done` holds what `fresh`, of the same seed, should become. Uses `fresh` up.
void check_result(const Call& done, Call& fresh);

}  // namespace heedful::test
