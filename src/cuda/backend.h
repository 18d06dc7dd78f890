// The way in to the CUDA back end. A build without CUDA links stubs.cc in its place.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/backend.h"
#include "runtime/probe.h"

namespace trine::cuda {

int device_count();
std::unique_ptr<Backend> make_backend(int device, void* stream);
Probe make_probe(int device, ProbeKind kind, Scratch memory);

// For each library that is loaded at first use: its path, or why it does not work. Needs no GPU.
std::map<std::string, std::string> describe_libraries();

}  // namespace trine::cuda
