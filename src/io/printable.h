#pragma once

#include <string>
#include <string_view>

namespace trine {

// Text from a stranger's file, fit for an error message: short, and with control characters and
// bytes that are not UTF-8 written as \xNN, so that it cannot drive a terminal.
std::string printable(std::string_view text);

}  // namespace trine
