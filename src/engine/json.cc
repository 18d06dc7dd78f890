#include "engine/json.h"

#include <nlohmann/json.hpp>

#include "engine/mapped_file.h"

namespace trine {
namespace {

using nlohmann::json;

constexpr size_t kMaxBytes = size_t{16} << 20U;
constexpr int kMaxDepth = 32;

bool is_int64(const json& value) {
  return value.is_number_integer() && (!value.is_number_unsigned() || value.get<int64_t>() >= 0);
}

}  // namespace

JsonObject JsonObject::parse(std::string_view text, std::string source) {
  if (text.size() > kMaxBytes) {
    trine::fail(source, ": ", text.size(), " bytes of JSON is past the limit of ", kMaxBytes);
  }
  const auto limit_depth = [&](int depth, json::parse_event_t, json&) {
    if (depth > kMaxDepth) trine::fail(source, ": JSON nests deeper than ", kMaxDepth, " levels");
    return true;
  };
  try {
    auto value = std::make_shared<const json>(json::parse(text, limit_depth));
    if (!value->is_object())
      trine::fail(source, ": expected a JSON object, got ", value->type_name());
    return {std::move(value), std::move(source)};
  } catch (const json::exception& error) {
    const std::string_view message = error.what();
    trine::fail(source, " is not valid JSON: ", message.substr(message.find("] ") + 2, 200));
  }
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  return parse(MappedFile(path).bytes(), path.string());
}

bool JsonObject::has(const std::string& key) const {
  const auto found = value_->find(key);
  return found != value_->end() && !found->is_null();
}

bool JsonObject::is_null(const std::string& key) const {
  return value_->contains(key) && !has(key);
}

const json& JsonObject::at(const std::string& key) const {
  if (!has(key)) fail(key, " is missing");
  return (*value_)[key];
}

void JsonObject::expected(const std::string& key, const std::string& what) const {
  fail(key, " must be ", what, ", got ", at(key).dump(-1, ' ', true).substr(0, 60));
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : value_->items()) keys.push_back(item.key());
  return keys;
}

JsonObject JsonObject::object(const std::string& key) const {
  if (!at(key).is_object()) expected(key, "an object");
  return {std::shared_ptr<const json>(value_, &at(key)), concat(source_, ": ", key)};
}

bool JsonObject::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_boolean()) expected(key, "true or false");
  return at(key).get<bool>();
}

std::string JsonObject::text(const std::string& key,
                             const std::optional<std::string>& fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!at(key).is_string()) expected(key, "a string");
  return at(key).get<std::string>();
}

double JsonObject::positive(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!at(key).is_number() || at(key).get<double>() <= 0) expected(key, "a number above 0");
  return at(key).get<double>();
}

double JsonObject::non_negative(const std::string& key, double fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_number() || at(key).get<double>() < 0) expected(key, "a number of at least 0");
  return at(key).get<double>();
}

int64_t JsonObject::count(const std::string& key, int64_t most,
                          std::optional<int64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const int64_t value = is_int64(at(key)) ? at(key).get<int64_t>() : 0;
  if (value < 1 || value > most) expected(key, concat("a whole number from 1 to ", most));
  return value;
}

template <class T, class IsValid>
std::vector<T> JsonObject::list(const std::string& key, const char* what, IsValid is_valid) const {
  std::vector<T> values;
  if (!has(key)) return values;
  if (at(key).is_object()) expected(key, what);
  // A lone value iterates over itself.
  for (const json& value : at(key)) {
    if (!is_valid(value)) expected(key, what);
    values.push_back(value.get<T>());
  }
  return values;
}

std::vector<int64_t> JsonObject::integers(const std::string& key) const {
  return list<int64_t>(key, "whole numbers", is_int64);
}

std::vector<std::string> JsonObject::texts(const std::string& key) const {
  return list<std::string>(key, "strings", [](const json& value) { return value.is_string(); });
}

}  // namespace trine
