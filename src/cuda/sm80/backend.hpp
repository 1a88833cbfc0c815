// The back ends of GPUs without wgmma. Each is there only if its family is built.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm80 {

// Ampere, Ada and Blackwell.
const core::Backend& backend();
const core::Backend& turing_backend();

}  // namespace heedful::sm80
