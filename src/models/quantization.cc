#include "models/quantization.h"

#include <fnmatch.h>

#include <algorithm>

// A repeat such as {1000} multiplies the states of an automaton, and they bound both the time and
// the stack of a match.
#define _GLIBCXX_REGEX_STATE_LIMIT 4096  // NOLINT(bugprone-reserved-identifier)
#include <regex>

#include "io/file_limits.h"

namespace trine {
namespace {

constexpr size_t kMaxExpressionBytes = 2048;  // Of all the regular expressions together.

// With traits of this file's own, the linker cannot swap in an instance that has another limit.
struct Traits : std::regex_traits<char> {};
using Regex = std::basic_regex<char, Traits>;

// libstdc++'s polynomial mode does not backtrack.
Regex compile(const std::string& expression) {
  return Regex(expression, Regex::ECMAScript | Regex::nosubs | std::regex_constants::__polynomial);
}

// Whether a pattern keeps to the syntax that means the same in Python and in ECMAScript. Lookaheads
// are left out too, since nested ones take exponential time.
bool is_portable(const std::string& pattern) {
  static const Regex kOtherSyntax =
      compile(R"([^ -~])"                 // Python's characters are not bytes.
              R"(|\\[^-._dDsSwW])"        // Back-references, \b, \A and other escapes.
              R"(|\(\?[^:])"              // Lookarounds, flags and named groups.
              R"(|[*+?}]\+)"              // Possessive repeats.
              R"(|\[\^?\]|\[[^\]]*\[)");  // A bracket inside a class.
  return !std::regex_search(pattern, kOtherSyntax);
}

// Returns the pattern as fnmatch takes it, if it has only names and the wildcard .* in it. Lists of
// these can be long, and fnmatch is much quicker than std::regex.
std::optional<std::string> as_glob(std::string_view pattern) {
  std::string glob;
  for (; !pattern.empty(); pattern.remove_prefix(1)) {
    if (pattern.starts_with(".*")) {
      if (!glob.ends_with('*')) glob += '*';
      pattern.remove_prefix(1);
    } else if (std::string_view("\\^$|?*+()[]{}").find(pattern[0]) == std::string_view::npos) {
      glob += pattern[0];
    } else {
      return std::nullopt;
    }
  }
  return glob;
}

constexpr const char* kFloatModules = "modules_to_not_convert";

[[noreturn]] void refuse(const JsonObject& file, const std::string& expression,
                         const std::string& cause) {
  file.fail(kFloatModules, ": the regular expression ", expression.substr(0, 60), " ", cause);
}

Regex compile_or_refuse(const JsonObject& file, const std::string& expression) {
  try {
    return compile(expression);
  } catch (const std::regex_error& error) {
    const bool too_large = error.code() == std::regex_constants::error_space;
    refuse(file, expression, too_large ? "repeats too much" : "is not valid");
  }
}

void read_float_modules(const JsonObject& file, Quantization& quantization) {
  if (!file.has(kFloatModules)) quantization.float_modules = {"lm_head"};
  std::string expressions;  // As alternatives, so that they share the limits.
  for (const std::string& pattern : file.texts(kFloatModules)) {
    if (const std::optional<std::string> glob = as_glob(pattern)) {
      const bool may_match =
          glob->size() <= 2 * kMaxNameBytes + 1 && glob->find('\0') == std::string::npos;
      if (may_match) quantization.float_modules.push_back(*glob);
      continue;
    }
    expressions += (expressions.empty() ? "" : "|") + pattern;
    if (expressions.size() > kMaxExpressionBytes) {
      refuse(file, pattern,
             concat("goes past the limit of ", kMaxExpressionBytes, " bytes for all of them"));
    }
    if (!is_portable(pattern)) {
      refuse(file, pattern,
             "is not supported; trine takes groups, alternatives, classes, repeats, ^ and $");
    }
    compile_or_refuse(file, pattern);
  }
  if (expressions.empty()) return;
  const Regex regex = compile_or_refuse(file, expressions);
  quantization.float_expressions = [regex](std::string_view module, size_t length) {
    return std::regex_match(module.begin(), module.begin() + length, regex,
                            length < module.size() ? std::regex_constants::match_not_eol
                                                   : std::regex_constants::match_default);
  };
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
  read_float_modules(file, quantization);
  return quantization;
}

// As in transformers, a module stays float if its name ends with a pattern's text, or if a pattern
// matches from the start of the name up to its end or to either side of a dot.
bool Quantization::converts(const std::string& module) const {
  if (std::ranges::any_of(float_modules, [&](auto& name) { return module.ends_with(name); })) {
    return false;
  }
  for (size_t length = 1; length <= module.size(); ++length) {
    if (length < module.size() && module[length] != '.' && module[length - 1] != '.') continue;
    const std::string start = module.substr(0, length);
    for (const std::string& glob : float_modules) {
      if (fnmatch(glob.c_str(), start.c_str(), 0) == 0) return false;
    }
    if (float_expressions && float_expressions(module, length)) return false;
  }
  return true;
}

}  // namespace trine
