#include "cuda/common/support.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "core/sparsity.hpp"
#include "cuda/layout.hpp"

namespace heedful::gpu {
namespace {

void check_width(const char* name, int32_t width, int32_t max_width) {
  if (width <= max_width && width % kVecChannels == 0) return;
  core::fail(HEEDFUL_UNSUPPORTED, name, ": got a width of ", width, "; a GPU takes multiples of ", kVecChannels,
             " up to ", max_width);
}

// An SM's FLOPs in a cycle, in 16 bits with FP32 sums, from NVIDIA's data sheets. No attribute gives them.
float flops_per_cycle(const Device& device) {
  switch (device.compute_capability) {
    case 80: return 2048;
    case 90: return device.name.ends_with("H20") ? 1024 : 4096;
    case 100:
    case 103: return 8192;
    default: return device.name.find("GeForce") != std::string::npos ? 512 : 1024;
  }
}

}  // namespace

void check_type(const char* name, const core::HeadTensor& tensor) {
  if (tensor.dtype != core::DType::kFloat32) return;
  core::fail(HEEDFUL_INVALID_TYPE, name,
             ": got float32, which only the CPU takes; a GPU needs float16, bfloat16 or FP8");
}

void check_layout(const char* name, const core::HeadTensor& tensor) {
  for (const int64_t stride : {tensor.outer_stride, tensor.token_stride, tensor.head_stride}) {
    if (stride < 0)
      core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got a stride of ", stride, "; on a GPU none may be negative");
  }
  if (constexpr int32_t kMaxPage = 1 << 24; tensor.dtype == core::DType::kDeepSeekV4 && tensor.tokens > kMaxPage) {
    core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got ", tensor.tokens, " records in a page; a GPU takes ", kMaxPage);
  }
  if (!has_aligned_rows(tensor)) {
    core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got the address ", tensor.data, " and strides (", tensor.outer_stride,
               ", ", tensor.token_stride, ", ", tensor.head_stride, ") in ", core::name_of(tensor.dtype),
               "; on a GPU each head's row must start at a multiple of ", kAlignment, " bytes");
  }
}

void check_support(const core::Problem& problem) {
  const bool mla = static_cast<bool>(problem.q_latent);
  check_type(mla ? "q_latent" : "q", problem.q);
  if (mla) {
    check_width("q_latent", problem.shape.dim_v, kMaxLatentChannels);
    check_width("q_rope", problem.shape.dim, kMaxRopeChannels);
    check_layout("q_latent", problem.q_latent);
  }
  check_layout(mla ? "q_rope" : "q", problem.q);
  // `k` repeats a latent cache that has no rope tensor beside it, so that comes first.
  if (mla) check_layout("kv_latent", problem.v);
  check_layout(mla ? "k_rope" : "k", problem.k);
  if (!mla) check_layout("v", problem.v);
  if (problem.sparsity == nullptr) return;
  check_layout("extra_cache.kv_latent", problem.sparsity->extra.v);
  check_layout("extra_cache.k_rope", problem.sparsity->extra.k);
}

int32_t usable_sms(const core::Scheduling& scheduling, const Device& device) {
  const int32_t sms = device.sms;
  if (scheduling.sm_margin >= sms) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "sm_margin: got ", scheduling.sm_margin, "; this GPU has ", sms,
               " SMs, and the call needs one");
  }
  return sms - scheduling.sm_margin;
}

plan::Machine machine_of(const core::Scheduling& scheduling, const Device& device, bool has_pdl) {
  constexpr float kSustainedShare = 0.93F;
  constexpr float kSmBytesPerCycle = 32;
  constexpr float kMmaSyncFlopsPerCycle = 2500;  // no SM gives mma.sync more
  return {.sms = usable_sms(scheduling, device),
          .dram_bytes = kSustainedShare * device.dram_bytes_per_microsecond,
          .l2_capacity = static_cast<float>(device.l2_bytes),
          .sm_bytes = kSmBytesPerCycle * device.megahertz,
          .sm_flops = flops_per_cycle(device) * device.megahertz,
          .mma_sync_share = core::min(kMmaSyncFlopsPerCycle / flops_per_cycle(device), 1.0F),
          // A CTA that starts early would wait on an SM that the margin should leave free.
          .has_pdl = has_pdl && scheduling.sm_margin == 0};
}

size_t shared_budget(const Device& device) {
  constexpr size_t kMinKilobytes = 64;
  const char* const variable = std::getenv("HEEDFUL_SHARED_KB");
  if (variable == nullptr || *variable == '\0') return device.shared_bytes;
  const std::string_view text = variable;
  size_t kilobytes = 0;
  if (std::from_chars(text.begin(), text.end(), kilobytes).ptr != text.end() || kilobytes < kMinKilobytes ||
      kilobytes > device.max_cta_bytes() / 1024) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_SHARED_KB: got \"", text, "\"; expected a number from ",
               kMinKilobytes, " to this GPU's ", device.max_cta_bytes() / 1024);
  }
  return (kilobytes * 1024) + device.reserved_bytes();
}

}  // namespace heedful::gpu
