// The back end of Blackwell's MLA kernel, as the API sees it.
#pragma once

#include "core/backend.hpp"

namespace heedful::sm100 {

const core::Backend& backend();

}  // namespace heedful::sm100
