// The CPU back end, as the API sees it.
#pragma once

#include <cstdint>

#include "core/backend.hpp"

namespace heedful::cpu {

const core::Backend& backend();

int32_t thread_count();
// 0 restores OpenMP's default.
void set_thread_count(int32_t threads);

}  // namespace heedful::cpu
