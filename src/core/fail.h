// Building error messages.
#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "trine/error.h"

namespace trine {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  // The program's own locale could write 1024 as "1,024", even in the source of a generated kernel.
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <Error::Kind kKind = Error::Kind::kValue, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(kKind, concat(parts...));
}

}  // namespace trine
