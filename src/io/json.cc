#include "io/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "io/file_limits.h"
#include "io/mapped_file.h"

namespace trine {
namespace {

using nlohmann::json;

// A pass over the text before anything is built from it. The parser's own callback would do the
// same in one pass, but takes time quadratic in the members of an object.
class Screen : public json::json_sax_t {
 public:
  explicit Screen(JsonObject::Keys keys) : keys_(keys) {}

  // Why the pass stopped.
  const std::string& fault() const { return fault_; }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return nest(1); }
  bool end_object() override { return nest(-1); }
  bool start_array(size_t /*size*/) override { return nest(1); }
  bool end_array() override { return nest(-1); }

  bool key(std::string& name) override {
    if (keys_ == JsonObject::Keys::kLastWins || depth_ > 1) return true;
    return seen_.insert(name).second || stop("the key ", name, " comes twice");
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    // Without the library's tag, or its quotation of bytes that need not be UTF-8.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    return stop("not valid JSON: ", message.substr(0, message.find("; last read")));
  }

 private:
  bool nest(int levels) {
    depth_ += levels;
    return depth_ <= kMaxJsonDepth ||
           stop("JSON nests past the limit of ", kMaxJsonDepth, " levels");
  }

  template <class... Parts>
  bool stop(const Parts&... parts) {
    fault_ = printable(concat(parts...));
    return false;
  }

  JsonObject::Keys keys_;
  std::set<std::string> seen_;
  int depth_ = 0;
  std::string fault_;
};

// Python writes these words for floats that JSON cannot hold, and the parser refuses them. So each
// is swapped for a number past the range of f32, which no getter accepts.
constexpr std::pair<std::string_view, std::string_view> kNonFinite[] = {
    {"-Infinity", "-9.87e+299"}, {"Infinity", "9.87e+299"}, {"NaN", "9.86e+299"}};

bool is_separator(char c) { return std::string_view(" \t\r\n,:[]}").find(c) != std::string::npos; }

// Swaps the words for their numbers, or the numbers back for their words, outside strings.
std::string swap_non_finite(std::string_view text, bool to_numbers) {
  std::string swapped;
  for (bool quoted = false; !text.empty();) {
    std::string_view from = text.substr(0, quoted && text[0] == '\\' ? 2 : 1);
    std::string_view to = from;
    quoted ^= from == "\"";
    // A word in the middle of another token is left for the parser to refuse.
    if (!quoted && (swapped.empty() || is_separator(swapped.back()))) {
      for (auto [word, number] : kNonFinite) {
        if (!to_numbers) std::swap(word, number);
        if (text.starts_with(word) && (text == word || is_separator(text[word.size()]))) {
          from = word;
          to = number;
        }
      }
    }
    swapped += to;
    text.remove_prefix(from.size());
  }
  return swapped;
}

bool is_int64(const json& value) {
  return value.is_number_integer() && (!value.is_number_unsigned() || value.get<int64_t>() >= 0);
}

bool is_f32_from(const json& value, double least) {
  return value.is_number() && value.get<double>() >= least &&
         value.get<double>() <= std::numeric_limits<float>::max();
}

}  // namespace

JsonObject JsonObject::parse(std::string_view text, std::string source, Keys keys) {
  // The parser would take one for the end of the text. UTF-16 is full of them.
  if (text.find('\0') != std::string_view::npos) {
    trine::fail(source, ": not JSON in UTF-8: it has a zero byte");
  }
  Screen screen(keys);
  if (!json::sax_parse(text, &screen)) trine::fail(source, ": ", screen.fault());
  auto value = std::make_shared<const json>(json::parse(text));
  if (!value->is_object()) {
    trine::fail(source, ": expected a JSON object, got ", value->type_name());
  }
  return {std::move(value), std::move(source)};
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  const MappedFile file(path, kMaxJsonBytes);
  return parse(swap_non_finite(file.bytes(), /*to_numbers=*/true), path.string());
}

bool JsonObject::has(const std::string& key) const {
  const auto found = value_->find(key);
  return found != value_->end() && !found->is_null();
}

bool JsonObject::is_null(const std::string& key) const {
  return value_->contains(key) && !has(key);
}

bool JsonObject::is_list(const std::string& key) const { return at(key).is_array(); }

const json& JsonObject::at(const std::string& key) const {
  if (!has(key)) fail(key, " is missing");
  return (*value_)[key];
}

void JsonObject::expected(const std::string& key, const std::string& what) const {
  const std::string value = swap_non_finite(at(key).dump(-1, ' ', true), /*to_numbers=*/false);
  fail(key, " must be ", what, ", got ", value.substr(0, 60));
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : value_->items()) keys.push_back(item.key());
  return keys;
}

JsonObject JsonObject::object(const std::string& key) const {
  if (!at(key).is_object()) expected(key, "an object");
  return {std::shared_ptr<const json>(value_, &at(key)), source_ + ": " + printable(key)};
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
  if (!is_f32_from(at(key), std::numeric_limits<float>::min())) {
    expected(key, "a number above 0, within the range of f32");
  }
  return at(key).get<double>();
}

double JsonObject::non_negative(const std::string& key, double fallback) const {
  if (!has(key)) return fallback;
  if (!is_f32_from(at(key), 0)) expected(key, "a number of at least 0, within the range of f32");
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
  if (at(key).size() > kMaxListLength) fail(key, " is longer than the limit of ", kMaxListLength);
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
