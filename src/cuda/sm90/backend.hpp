// The Hopper back end, as the API sees it.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm90 {

const core::Backend& backend();

}  // namespace heedful::sm90
