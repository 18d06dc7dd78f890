#pragma once

#include <memory>

#include "core/backend.h"

namespace trine::cpu {

// 0 threads takes OpenMP's default.
std::unique_ptr<Backend> make_backend(int threads);

}  // namespace trine::cpu
