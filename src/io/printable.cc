#include "io/printable.h"

#include <cstdint>

namespace trine {
namespace {

// The bytes of the first character, or 0 if it is a control or is not valid UTF-8.
size_t printable_bytes(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const size_t size = 2 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
  if (lead < 0xC0 || lead > 0xF4 || text.size() < size) return 0;
  uint32_t code = lead & (0x7FU >> size);
  for (const char next : text.substr(1, size - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6U | (next & 0x3F);
  }
  // Below these lie the controls U+0080 to U+009F, and codes that have a shorter form.
  constexpr uint32_t kLeast[] = {0xA0, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return code >= kLeast[size - 2] && code <= 0x10FFFF && !is_surrogate ? size : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr size_t kMaxBytes = 300;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    if (result.size() >= kMaxBytes) return result + "...";
    if (const size_t size = printable_bytes(text); size > 0) {
      result += text.substr(0, size);
      text.remove_prefix(size);
      continue;
    }
    // A control from U+0080 to U+009F is 0xC2 and then its own number.
    if (text.size() > 1 && text[0] == '\xC2' && (text[1] & 0xE0) == 0x80) text.remove_prefix(1);
    const auto byte = static_cast<uint8_t>(text[0]);
    result += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    text.remove_prefix(1);
  }
  return result;
}

}  // namespace trine
