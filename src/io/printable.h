#pragma once

#include <string>
#include <string_view>

namespace trine {

// UTF-8 from a stranger's file, fit for an error message: short, and with its control characters
// written as \xNN, so that it cannot drive a terminal.
std::string printable(std::string_view text);

}  // namespace trine
