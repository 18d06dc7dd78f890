#pragma once

#include "cpu/isa/target.h"
#include "runtime/devices.h"

namespace trine::cpu {

// The best target that this processor runs, or the one that TRINE_CPU_TARGET names.
Target default_target();

}  // namespace trine::cpu
