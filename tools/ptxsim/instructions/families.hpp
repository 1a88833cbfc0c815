// The instruction families, each in the file of its name.
#pragma once

#include <array>

#include "ptxsim/program/decoder.hpp"

namespace ptxsim {

Forms integer_forms();
Forms floating_forms();
Forms conversion_forms();
Forms comparison_forms();
Forms memory_forms();
Forms control_forms();
Forms collective_forms();
Forms mbarrier_forms();
Forms copy_forms();
Forms mma_forms();
Forms wgmma_forms();
Forms tcgen05_forms();
Forms tcgen05_mma_forms();

inline constexpr std::array kFamilies{integer_forms, floating_forms,   conversion_forms, comparison_forms, memory_forms,
                                      control_forms, collective_forms, mbarrier_forms,   copy_forms,       mma_forms,
                                      wgmma_forms,   tcgen05_forms,    tcgen05_mma_forms};

}  // namespace ptxsim
