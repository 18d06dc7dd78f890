// The entry points of the two back ends. Each back end defines its own, so no code outside a back
// end includes its headers. A build without CUDA links cuda/stubs.cc for the second half.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/gpu_survey.h"
#include "runtime/probe.h"
#include "trine/context.h"

namespace trine::cpu {

// With 0 threads it takes default_threads().
std::unique_ptr<detail::Backend> make_backend(int threads);
// Uses the threads and the target of a default context. `memory` must outlive the probe.
Probe make_probe(ProbeKind kind, Scratch memory);

}  // namespace trine::cpu

namespace trine::cuda {

int device_count();
// Makes no CUDA context, and reports failures in its result.
GpuSurvey survey_gpus();
std::unique_ptr<detail::Backend> make_backend(int device, void* stream);
Probe make_probe(int device, ProbeKind kind, Scratch memory);

// For each of NVIDIA's libraries that is loaded at first use, gives its path or the reason that it
// does not work. It needs no GPU.
std::map<std::string, std::string> describe_libraries();

}  // namespace trine::cuda
