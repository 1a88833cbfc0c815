// The mma.sync back ends, for GPUs without wgmma. Each is defined only if its family is built.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm80 {

// This one serves Ampere, Ada and Blackwell.
const core::Backend& backend();
const core::Backend& turing_backend();

}  // namespace heedful::sm80
