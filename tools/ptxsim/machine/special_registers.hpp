// What a thread can ask about itself.
#pragma once

#include <map>
#include <string_view>

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

using SpecialRegister = decltype(Preset::value);

inline uint32_t start_of_shared_memory(const Warp& warp, int /*lane*/) { return warp.cta.rank << kRankShift; }

template <int kAxis>
std::map<std::string_view, SpecialRegister> special_registers_of_axis() {
  static constexpr auto launch = [](const Warp& warp) -> const Launch& { return warp.cluster().grid.launch; };
  return {
      {"%tid",
       [](const Warp& warp, int lane) { return launch(warp).threads.coordinate((warp.index * kLanes) + lane, kAxis); }},
      {"%ntid", [](const Warp& warp, int) { return launch(warp).threads.axes[kAxis]; }},
      {"%ctaid", [](const Warp& warp, int) { return warp.cta.coordinate(kAxis); }},
      {"%nctaid",
       [](const Warp& warp, int) { return launch(warp).clusters.axes[kAxis] * launch(warp).ctas.axes[kAxis]; }},
      {"%cluster_ctaid", [](const Warp& warp, int) { return launch(warp).ctas.coordinate(warp.cta.rank, kAxis); }},
      {"%cluster_nctaid", [](const Warp& warp, int) { return launch(warp).ctas.axes[kAxis]; }},
  };
}

inline SpecialRegister special_register(std::string_view name) {
  if (name == "%laneid") return [](const Warp&, int lane) { return static_cast<uint32_t>(lane); };
  if (name == "%cluster_ctarank") return [](const Warp& warp, int) { return warp.cta.rank; };
  if (name == "%gridid") return [](const Warp& warp, int) { return warp.cluster().grid.id; };
  const auto of_axis = name.ends_with(".x")   ? special_registers_of_axis<0>()
                       : name.ends_with(".y") ? special_registers_of_axis<1>()
                                              : special_registers_of_axis<2>();
  const auto found = of_axis.find(name.substr(0, name.find('.')));
  if (found == of_axis.end()) fail("the operand ", name);
  return found->second;
}

}  // namespace ptxsim
