#include "models/quantization.h"

#include <algorithm>
#include <string_view>

namespace trine {
namespace {

// Whether the pattern matches the start of the name, up to a dot or the end.
bool matches_leading_modules(std::string_view pattern, std::string_view name) {
  const size_t wildcard = pattern.find(".*");
  const std::string_view head = pattern.substr(0, wildcard);
  if (!name.starts_with(head)) return false;
  name.remove_prefix(head.size());
  if (wildcard == std::string_view::npos) {
    return name.empty() || name[0] == '.' || head.ends_with('.');
  }
  // The pieces in the middle can take their earliest match. Only the last must try every position.
  pattern.remove_prefix(wildcard + 2);
  for (size_t next = pattern.find(".*"); next != std::string_view::npos;
       next = pattern.find(".*")) {
    const size_t found = name.find(pattern.substr(0, next));
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + next);
    pattern.remove_prefix(next + 2);
  }
  for (size_t skipped = 0; skipped <= name.size(); ++skipped) {
    if (matches_leading_modules(pattern, name.substr(skipped))) return true;
  }
  return false;
}

}  // namespace

Quantization Quantization::read(const JsonObject& file) {
  if (const std::string method = file.text("quant_method"); method != "bitnet") {
    file.fail("the quantisation method ", method, " is not supported; trine runs bitnet");
  }
  Quantization quantization;
  if (const std::string layer = file.text("linear_class", "bitlinear"); layer == "autobitlinear") {
    const std::string mode = file.text("quantization_mode", "offline");
    if (mode != "offline" && mode != "online") {
      file.fail("quantization_mode must be offline or online, got ", mode);
    }
    quantization.storage = mode == "online" ? Storage::kMasterWeights : Storage::kMultiplyingScale;
  } else if (layer != "bitlinear") {
    file.fail("linear_class must be bitlinear or autobitlinear, got ", layer);
  }
  if (file.flag("use_rms_norm", false)) {
    quantization.norm_epsilon = static_cast<float>(file.positive("rms_norm_eps", 1e-6));
  }
  quantization.float_modules = file.has("modules_to_not_convert")
                                   ? file.texts("modules_to_not_convert")
                                   : std::vector<std::string>{"lm_head"};
  for (const std::string& pattern : quantization.float_modules) {
    for (size_t i = 0; i < pattern.size(); ++i) {
      if (std::string_view("\\^$|?+()[]{}").find(pattern[i]) != std::string_view::npos ||
          (pattern[i] == '*' && (i == 0 || pattern[i - 1] != '.'))) {
        file.fail("modules_to_not_convert may hold names and the wildcard .* only, got ", pattern);
      }
    }
  }
  return quantization;
}

bool Quantization::converts(const std::string& module) const {
  return std::ranges::none_of(float_modules, [&](const std::string& pattern) {
    return module.ends_with(pattern) || matches_leading_modules(pattern, module);
  });
}

}  // namespace trine
