// Writes new keys and values into a cache.
#include "core/append.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "core/records.hpp"
#include "core/rotary.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

struct NewToken {
  int32_t sequence;
  core::CachePlace from;
  core::CachePlace to;
  int32_t position;  // if keys are rotated
};

// Magnitudes are ordered as their bits are, and a maximum of integers vectorises.
float largest_magnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(largest);
}

// Writes all of a record but its rope key.
void write_latent(const Kernels& kernels, const core::AppendProblem& problem, const NewToken& token) {
  const core::RecordFormat format = core::RecordFormat::of(problem.v.dtype);
  const core::Record record(problem.v, token.to);
  alignas(kLineBytes) std::array<float, core::kRecordLatent> latent{};
  kernels.load_floats(problem.v_new.row(token.from.outer, token.from.token, 0), problem.v_new.dtype, 1, latent.size(),
                      latent.data());
  for (int32_t block = 0, first = 0; block < format.blocks(); ++block, first += format.block_channels) {
    const float scale = core::record_scale(largest_magnitude(std::span(latent).subspan(first, format.block_channels)));
    record.set_scale(block, scale);
    kernels.store_floats(&latent[first], 1.0F / scale, format.block_channels, record.fp8() + first, core::DType::kE4M3);
  }
  kernels.store_floats(latent.data() + format.fp8_channels, 1.0F, core::kRecordLatent - format.fp8_channels,
                       record.bf16(), core::DType::kBFloat16);
  if (format.has_scales_apart()) record.scales()[format.blocks()] = std::byte{};  // the pad
}

void write_row(const Kernels& kernels, const core::AppendProblem& problem, const NewToken& token, bool key,
               int32_t head) {
  const core::HeadTensor& from = key ? problem.k_new : problem.v_new;
  const core::HeadTensor& cache = key ? problem.k : problem.v;
  const core::Factor& scale = key ? problem.k_scale : problem.v_scale;
  const bool is_record = core::is_records(cache.dtype);
  if (is_record && !key) return write_latent(kernels, problem, token);
  kernels.transfer_row(
      {.from = from.row(token.from.outer, token.from.token, head),
       .to = is_record ? core::Record(cache, token.to).bf16() : cache.row(token.to.outer, token.to.token, head),
       .from_type = from.dtype,
       .to_type = is_record ? core::DType::kBFloat16 : cache.dtype,
       .dim = key ? problem.shape.dim : problem.shape.dim_v,
       .rotary = key && problem.rotary ? &problem.rotary : nullptr,
       .position = token.position,
       .divisor = scale.at(token.sequence, head)});
}

void check_scales(const core::AppendProblem& problem, int32_t sequence) {
  for (int32_t head = 0; head < problem.shape.kv_heads; ++head) {
    reject(core::check_divisors(problem.k_scale, problem.v_scale, problem.is_mla, sequence, head));
  }
}

// `for_each_token` calls its argument with every NewToken. A task takes them in order for one head of K or V, so that
// of two entries of `slots` for one slot the later stays, whole.
template <class ForEachToken>
void append(const Kernels& kernels, const core::AppendProblem& problem, const ForEachToken& for_each_token) {
  double tokens = 0;
  int32_t sequence = -1;
  for_each_token([&](const NewToken& token) {
    if (problem.rotary) reject(core::check_position(problem.rotary, token.sequence, token.position));
    if (std::exchange(sequence, token.sequence) != token.sequence) check_scales(problem, sequence);
    ++tokens;
  });
  const core::Shape& shape = problem.shape;
  const int32_t threads = threads_for(tokens * shape.kv_heads * (shape.dim + shape.dim_v) * kElementCost);
  run_tasks(int64_t{2} * shape.kv_heads, threads, [&](int64_t task) {
    const auto head = static_cast<int32_t>(task % shape.kv_heads);
    for_each_token([&](const NewToken& token) { write_row(kernels, problem, token, task < shape.kv_heads, head); });
  });
}

}  // namespace

void append_to_sequences(const Kernels& kernels, const core::AppendProblem& problem, Sequences sequences) {
  check_appended_slots(problem.batching, sequences);
  append(kernels, problem, [&](const auto& visit) {
    for (int32_t index = 0; index < problem.batching.batch; ++index) {
      const core::Sequence& sequence = sequences[index];
      for (int32_t token = 0; token < sequence.appended.count; ++token) {
        const core::CachePlace to = core::locate_slot(problem.batching, sequence.slots, sequence.used_slots + token);
        visit({index,
               {sequence.appended.outer, sequence.appended.start + token},
               to,
               core::new_key_rotary_position(problem.rotary, sequence, token)});
      }
    }
  });
}

void append_to_slots(const Kernels& kernels, const core::AppendProblem& problem) {
  const int32_t row_slots = problem.k.tokens;
  append(kernels, problem, [&](const auto& visit) {
    for (int32_t outer = 0; outer < problem.k_new.outers; ++outer) {
      for (int32_t token = 0; token < problem.k_new.tokens; ++token) {
        const int32_t slot = problem.slots.at(outer, token);
        if (slot == -1) continue;
        reject(core::check_slot(problem, {outer, token}, slot));
        const int32_t position = problem.rotary ? problem.rotary.positions_k.at(outer, token) : 0;
        visit({outer, {outer, token}, {slot / row_slots, slot % row_slots}, position});
      }
    }
  });
}

}  // namespace heedful::cpu
