#include "io/printable.h"

#include <cstdint>

namespace trine {

std::string printable(std::string_view text) {
  constexpr size_t kMaxBytes = 300;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  uint8_t previous = 0;
  for (const char character : text) {
    const auto byte = static_cast<uint8_t>(character);
    const bool continues = (byte & 0xC0U) == 0x80;
    if (result.size() >= kMaxBytes && !continues) return result + "...";
    // The controls U+0080 to U+009F are 0xC2 and then their own number.
    const bool is_high_control = previous == 0xC2 && continues && byte < 0xA0;
    if (is_high_control) result.pop_back();
    if (is_high_control || byte < 0x20 || byte == 0x7F) {
      result += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    } else {
      result += character;
    }
    previous = byte;
  }
  return result;
}

}  // namespace trine
