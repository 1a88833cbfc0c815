#include "call.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "records.hpp"

namespace heedful::test {
namespace {

constexpr double kMaxBytes = 1 << 23;
constexpr double kMaxCorruptedElements = 1 << 19;

// Quarters are exact in every type, and so are their products in FP32. They repeat after a prime count, to save time.
void fill_randomly(heedful_dtype dtype, std::span<std::byte> bytes, Dice& dice) {
  const int64_t size = element_bytes(dtype);
  std::array<std::array<std::byte, sizeof(int64_t)>, 15> codes{};
  for (int index = 0; index < std::ssize(codes); ++index) encode(dtype, (index - 7) / 4.0, codes[index].data());
  const size_t period = 1009 * size;
  for (size_t offset = 0; offset < std::min(period, bytes.size()); offset += size) {
    std::memcpy(&bytes[offset], codes[dice.between(0, std::ssize(codes) - 1)].data(), size);
  }
  for (size_t offset = period; offset < bytes.size(); offset += period) {
    std::memcpy(&bytes[offset], bytes.data(), std::min(period, bytes.size() - offset));
  }
}

void fill_in_order(const Backing& backing, int axis, std::byte* first, size_t& count) {
  const heedful_tensor& tensor = *backing.tensor;
  if (axis == tensor.rank) return encode(tensor.dtype, backing.contents[count++ % backing.contents.size()], first);
  for (int64_t index = 0; index < tensor.shape[axis]; ++index) {
    fill_in_order(backing, axis + 1, first + (index * tensor.strides[axis] * element_bytes(tensor.dtype)), count);
  }
}

// Returns false if it is too large.
bool allocate_tensor(Backing& backing, Dice& dice, Call::Health health) {
  heedful_tensor& tensor = *backing.tensor;
  if (backing.null || tensor.rank < 0 || tensor.rank > HEEDFUL_MAX_RANK) return true;
  const int64_t size = element_bytes(tensor.dtype);
  double below = 0;
  double above = 0;
  double elements = 1;  // but for empty axes, since the others may still be walked
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const auto length = static_cast<double>(std::max<int64_t>(tensor.shape[axis], 1));
    const double reach = static_cast<double>(tensor.strides[axis]) * (length - 1);
    (reach < 0 ? below : above) += std::abs(reach) * static_cast<double>(size);
    elements *= length;
    empty |= tensor.shape[axis] <= 0;
  }
  if ((health == Call::Health::kCorrupted && elements > kMaxCorruptedElements) ||
      (!empty && below + above > kMaxBytes)) {
    tensor.data = &tensor;  // any address will do for `explain`
    return false;
  }
  if (empty) return true;
  const int skipped = backing.misaligned ? 1 : 0;
  backing.bytes.resize(skipped + static_cast<size_t>(below + above) + size);
  fill_randomly(tensor.dtype, std::span(backing.bytes).subspan(skipped), dice);
  std::byte* origin = &backing.bytes[skipped + static_cast<size_t>(below)];
  tensor.data = origin;
  size_t count = 0;
  if (!backing.contents.empty()) fill_in_order(backing, 0, origin, count);
  return true;
}

// Quarters again, with blocks that differ in scale.
void fill_records(const heedful_tensor& cache, int64_t format, Dice& dice) {
  Row channels(kRecordLatent + kRecordRope);
  for (int64_t slot = 0; slot < cache.shape[0] * cache.shape[1]; ++slot) {
    double factor = 1;
    for (size_t channel = 0; channel < channels.size(); ++channel) {
      if (channel % 64 == 0) factor = dice.among({0.25, 0.125, 0.0625});
      channels[channel] = static_cast<double>(dice.between(-7, 7)) * factor;
    }
    Record(cache, format, {slot / cache.shape[1], slot % cache.shape[1]}).write(channels);
  }
}

template <class Args>
struct Functions {
  heedful_status (*explain)(const Args*, const heedful_execution*, heedful_explanation*);
  heedful_status (*update_plan)(const Args*, const heedful_execution*, heedful_plan*);
  heedful_status (*attend)(const Args*, const heedful_execution*);
};

template <class Args>
heedful_status attend(const Call& call, Args args, Functions<Args> functions) {
  heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
  const heedful_status explained = functions.explain(&args, nullptr, &explanation);
  if (call.too_large) return explained;
  if (!call.planned || explained != HEEDFUL_OK) return functions.attend(&args, nullptr);

  std::vector<std::byte> bytes(explanation.plan_bytes);
  heedful_plan plan = HEEDFUL_INIT(heedful_plan);
  plan.data = bytes.data();
  plan.bytes = bytes.size();
  if (const heedful_status status = functions.update_plan(&args, nullptr, &plan)) return status;
  heedful_scheduling scheduling = call.scheduling;
  scheduling.plan = &plan;
  args.scheduling = &scheduling;
  return functions.attend(&args, nullptr);
}

heedful_status run_mla(const Call& call) {
  const heedful_mla_append append{sizeof append, call.append.v, call.append.k, call.append.cu_seqlens_new};
  heedful_mla_decode_args args = HEEDFUL_INIT(heedful_mla_decode_args);
  args.q_latent = call.q_latent;
  args.q_rope = call.args.q;
  args.kv_latent = call.args.v;
  args.k_rope = call.args.k;
  args.out = call.args.out;
  args.lse = call.args.lse;
  args.scale = call.scoring.scale;
  args.causal = call.masking.causal;
  args.q_scale = call.scales.q_scale;
  args.kv_scale = call.scales.k_scale;
  args.out_scale = call.scales.out_scale;
  args.batching = &call.batching;
  args.append = &append;
  args.rotary = &call.rotary;
  args.scheduling = &call.scheduling;
  args.window_left = call.masking.window_left;
  args.window_right = call.masking.window_right;
  args.sink_logits = call.scoring.sink_logits;
  args.key_lists = &call.key_lists;
  args.extra_cache = &call.extra_cache;
  args.cache_format = call.cache_format;
  return attend(call, args, {heedful_mla_decode_explain, heedful_mla_decode_plan_update, heedful_mla_decode});
}

}  // namespace

void allocate(Call& call, Dice& dice, Call::Health health) {
  for (Backing& backing : call.backings) call.too_large |= !allocate_tensor(backing, dice, health);
  for (const Backing& backing : call.backings) {
    if (backing.alias_of != nullptr) *backing.tensor = *backing.alias_of;
  }
  if (health != Call::Health::kValid || call.cache_format == HEEDFUL_CACHE_PLAIN) return;
  for (const heedful_tensor* cache : {&call.args.v, &call.extra_cache.kv_latent}) {
    if (given(*cache)) fill_records(*cache, call.cache_format, dice);
  }
}

Call::Call(uint64_t seed, Health health) {
  args.batching = &batching;
  args.masking = &masking;
  args.scoring = &scoring;
  args.scales = &scales;
  args.append = &append;
  args.rotary = &rotary;
  args.scheduling = &scheduling;
  args.key_ranges = &key_ranges;
  args.block_mask = &block_mask;
  args.key_lists = &key_lists;
  Dice dice(seed);
  draw(*this, dice, health);
  if (health == Health::kCorrupted) corrupt(*this, dice);
  allocate(*this, dice, health);
}

heedful_status Call::run() {
  if (operation == Operation::kAttention) {
    return attend(*this, args, {heedful_attention_explain, heedful_plan_update, heedful_attention});
  }
  if (operation == Operation::kMla) return run_mla(*this);
  if (too_large) return HEEDFUL_OK;
  if (operation == Operation::kAppendKv) {
    const heedful_append_kv_args own{sizeof own, args.k, args.v, &append, slots, &batching, &scales, &rotary};
    return heedful_append_kv(&own, nullptr);
  }
  if (operation == Operation::kAppendRecords) {
    const heedful_append_records_args own{sizeof own, args.v, append.v, append.k, slots, cache_format};
    return heedful_append_records(&own, nullptr);
  }
  if (operation == Operation::kApplyRotary) {
    const heedful_apply_rotary_args own{sizeof own, args.q, args.out, &rotary, positions};
    return heedful_apply_rotary(&own, nullptr);
  }
  if (operation == Operation::kPackQ) {
    const heedful_pack_q_args own{sizeof own, args.q, packed[kQ], batching.seqlens_q, &rotary};
    return heedful_pack_q(&own, nullptr);
  }
  if (operation == Operation::kPackKv) {
    const heedful_pack_kv_args own{sizeof own, args.k, args.v, packed[kK], packed[kV], batching.seqlens_k, &rotary};
    return heedful_pack_kv(&own, nullptr);
  }
  if (operation == Operation::kAttentionPacked) {
    const heedful_attention_packed_args own{
        sizeof own,         packed[kQ],         packed[kK],       packed[kV],           args.out, args.lse,
        batching.seqlens_q, batching.seqlens_k, scales.out_scale, scheduling.sm_margin, &masking, &scoring};
    return heedful_attention_packed(&own, nullptr);
  }
  const heedful_merge_states_args own{sizeof own, states, outs.data(), lses.data(), args.out, args.lse};
  return heedful_merge_states(&own, nullptr);
}

bool Call::same_bytes(const Call& other) const {
  return std::ranges::equal(backings, other.backings, [](const Backing& a, const Backing& b) {
    return a.bytes.size() == b.bytes.size() &&
           (a.bytes.empty() || std::memcmp(a.bytes.data(), b.bytes.data(), a.bytes.size()) == 0);
  });
}

}  // namespace heedful::test
