#pragma once

#include <memory>

#include "cpu/isa/target.h"
#include "runtime/backend.h"
#include "runtime/probe.h"

namespace trine::cpu {

// The best one, or that of TRINE_CPU_TARGET.
Target default_target();

// 0 threads takes OpenMP's default.
std::unique_ptr<Backend> make_backend(int threads);
Probe make_probe(ProbeKind kind, Scratch memory);

}  // namespace trine::cpu
