// JSON objects from files that strangers wrote, with errors that name the file and the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "io/printable.h"

namespace trine {

// A key whose value is null counts as missing. A getter with no fallback needs its key.
class JsonObject {
 public:
  // What a key that comes twice in the outermost object means.
  enum class Keys { kLastWins, kUnique };

  // `source` names the text in errors. The caller has limited the text's size.
  static JsonObject parse(std::string_view text, std::string source, Keys keys = Keys::kLastWins);
  // Like Python, this also takes Infinity, -Infinity and NaN. It is an error to get one.
  static JsonObject read(const std::filesystem::path& path);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    trine::fail(source_, ": ", printable(concat(parts...)));
  }

  bool has(const std::string& key) const;
  // Whether the key is there, with the value null.
  bool is_null(const std::string& key) const;
  bool is_list(const std::string& key) const;
  std::vector<std::string> keys() const;
  JsonObject object(const std::string& key) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  // Numbers within the range of f32.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  double non_negative(const std::string& key, double fallback = 0) const;
  // A whole number from 1 to `most`.
  int64_t count(const std::string& key, int64_t most, std::optional<int64_t> fallback = {}) const;
  // A list, or a lone value as a list of one. Empty if the key is missing.
  std::vector<int64_t> integers(const std::string& key) const;
  std::vector<std::string> texts(const std::string& key) const;

 private:
  JsonObject(std::shared_ptr<const nlohmann::json> value, std::string source)
      : value_(std::move(value)), source_(std::move(source)) {}

  const nlohmann::json& at(const std::string& key) const;
  [[noreturn]] void expected(const std::string& key, const std::string& what) const;
  template <class T, class IsValid>
  std::vector<T> list(const std::string& key, const char* what, IsValid is_valid) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string source_;
};

}  // namespace trine
