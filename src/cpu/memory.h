#pragma once

#include <cstddef>

namespace trine::cpu {

// What this process could still keep resident, on the machine and within its control groups. The
// file cache counts as free, because it gives way.
size_t free_memory();

}  // namespace trine::cpu
