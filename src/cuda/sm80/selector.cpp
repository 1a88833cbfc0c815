#include "cuda/sm80/selector.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"

namespace heedful::sm80 {
namespace {

// Returns the device's limits. HEEDFUL_SHARED_KB lowers the shared memory that a CTA may have.
gpu::Device budget_of(int32_t device) {
  constexpr size_t kMinKilobytes = 64;
  const gpu::Device& card = gpu::devices().list[device];
  gpu::Device budget{.name = {}, .compute_capability = card.compute_capability, .shared_bytes = card.shared_bytes};
  const char* const variable = std::getenv("HEEDFUL_SHARED_KB");
  if (variable == nullptr || *variable == '\0') return budget;
  const std::string_view text = variable;
  size_t kilobytes = 0;
  if (std::from_chars(text.begin(), text.end(), kilobytes).ptr != text.end() || kilobytes < kMinKilobytes ||
      kilobytes > card.max_cta_bytes() / 1024) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_SHARED_KB: got \"", text, "\"; expected a number from ",
               kMinKilobytes, " to this GPU's ", card.max_cta_bytes() / 1024);
  }
  budget.shared_bytes = (kilobytes * 1024) + card.reserved_bytes();
  return budget;
}

}  // namespace

std::string name_of(const Config& config) {
  constexpr std::array kRoles{"prefill", "decode", "mla"};
  return core::concat(kRoles.at(static_cast<size_t>(config.role)), " ", core::name_of(config.type), " dim ", config.dim,
                      " tile ", config.rows(), "x", config.tile_keys(), config.fp8_cache ? " fp8 cache" : "",
                      config.role == Role::kPrefill && config.general() ? " general" : "",
                      config.is_plain_step() ? " plain step" : "");
}

bool stores_in_chunks(const core::Problem& problem) {
  return problem.out.dtype == problem.q.dtype && gpu::has_output_in_chunks(problem);
}

Selector::Selector(const core::Problem& problem, std::span<const Instance> instances, int32_t device)
    : problem_(problem), instances_(instances), budget_(budget_of(device)) {}

std::span<const Instance> Selector::narrowest(Role role) const {
  const auto suits = [&](const Instance& instance) {
    const Config& config = instance.config;
    return config.role == role && config.fp8_cache == core::is_fp8(problem_.v.dtype) &&
           config.dim >= core::max(problem_.shape.dim, problem_.shape.dim_v);
  };
  const auto first = std::ranges::find_if(instances_, suits);
  return {first, std::find_if_not(first, instances_.end(), [&](const Instance& instance) {
            return suits(instance) && instance.config.dim == first->config.dim;
          })};
}

// While one CTA starts or ends an item, another must keep the SM busy, so more CTAs matter more than more stages.
Fit Selector::fit(const Instance& instance) const {
  const auto with_stages = [&](int32_t stages) {
    Fit fit{.instance = &instance, .stages = stages, .ctas = 0};
    fit.ctas = core::min(static_cast<int32_t>(budget_.shared_bytes / (fit.shared_bytes() + budget_.reserved_bytes())),
                         kMaxCtas);
    return fit;
  };
  Fit fit = with_stages(1);
  while (fit.stages < instance.config.max_stages() && with_stages(fit.stages + 1).ctas == fit.ctas) ++fit.stages;
  return fit;
}

std::optional<Fit> Selector::find(Role role, int32_t max_m_tiles) const {
  const bool general = core::needs_general_kernel(problem_) || !stores_in_chunks(problem_);
  std::optional<Fit> best;
  for (const Instance& instance : narrowest(role)) {
    const Config& config = instance.config;
    if (config.is_plain_step()) {
      if (best && best->instance + 1 == &instance) best->plain_step = &instance;
      continue;
    }
    // Two M tiles share the loads of K and V, which is worth more to a decode than a second CTA is.
    if (best && role != Role::kPrefill) break;
    // A prefill instance is rejected for too many M tiles only where one with fewer can stand in.
    const bool has_rival = role != Role::kPrefill || (!config.general() && config.generation == Generation::kAmpere);
    if ((general && !config.general()) || (has_rival && config.m_tiles > max_m_tiles)) continue;
    const Fit candidate = fit(instance);
    if (candidate.ctas > (best ? best->ctas : 0)) best = candidate;
  }
  return best;
}

}  // namespace heedful::sm80
