// What a machine offers: its ceilings and its libraries.
#pragma once

#include <map>
#include <string>

#include "runtime/probe.h"
#include "trine/context.h"

namespace trine {

// With the threads and the target of a default context. `memory` must outlive the probe.
Probe make_probe(Device device, ProbeKind kind, Scratch memory);

// The path of each of NVIDIA's libraries, or why it does not work. Empty without CUDA.
std::map<std::string, std::string> describe_libraries();

}  // namespace trine
