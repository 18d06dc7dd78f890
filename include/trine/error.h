#pragma once

#include <stdexcept>
#include <string>

#include "trine/export.h"

namespace trine {

// The exception that trine throws for every error that it detects. The message names the op and the
// argument, and says what was expected and what was given.
class TRINE_API Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,   // A wrong shape, device, index or option, or a file with wrong contents.
    kType,    // A wrong dtype.
    kFile,    // A file that is missing, unreadable or cut off.
    kMemory,  // The device has too little memory.
    kDevice,  // The GPU, its driver or one of its libraries failed or is absent.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace trine
