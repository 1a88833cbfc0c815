// The back end for Ampere, Ada and Blackwell.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm80 {

const core::Backend& backend();

}  // namespace heedful::sm80
