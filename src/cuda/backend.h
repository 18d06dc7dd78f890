// The way in to the CUDA back end. A build without CUDA links stubs.cc in its place.
#pragma once

#include <memory>

#include "core/backend.h"

namespace trine::cuda {

int device_count();
std::unique_ptr<Backend> make_backend(int device, void* stream);

}  // namespace trine::cuda
