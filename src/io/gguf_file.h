// The header of one GGUF file: its keys, and the name, shape, type and offset of each tensor.
// Nothing is copied out of the mapping, so a header takes little memory however large it is.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/fail.h"
#include "io/mapped_file.h"
#include "io/printable.h"
#include "trine/tensor.h"

namespace trine {

inline constexpr std::string_view kGgufMagic = "GGUF";

// Strings need not be UTF-8. Only a u64 past the range of int64_t stays unsigned.
using GgufItem = std::variant<bool, int64_t, uint64_t, double, std::string_view>;

// One item, or an array of them.
struct GgufValue {
  void for_each(const std::function<void(const GgufItem&)>& visit) const;

  bool is_array = false;
  uint32_t item_type = 0;
  std::string_view bytes;  // Of the items.
};

// As the header has it. Its type and offset are not yet checked.
struct GgufRecord {
  std::string_view name;
  Dims shape;  // With the slowest axis first, which is the reverse of the file's order.
  uint32_t type = 0;
  uint64_t offset = 0;  // From data_start().
};

class GgufFile {
 public:
  explicit GgufFile(const std::filesystem::path& path);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    trine::fail(name(), ": ", printable(concat(parts...)));
  }

  std::string name() const { return mapping_.path().string(); }
  const MappedFile& mapping() const { return mapping_; }
  const std::map<std::string_view, GgufValue>& keys() const { return keys_; }
  const std::vector<GgufRecord>& records() const { return records_; }
  size_t alignment() const { return alignment_; }
  // It lies past the end of a file that is cut off, or has no tensors.
  size_t data_start() const { return data_start_; }

  // A getter with no fallback needs its key. An array whose items are all equal counts as one item,
  // since some sizes may be given once for each layer.
  bool has(const std::string& key) const { return keys_.contains(key); }
  std::string_view text(const std::string& key,
                        std::optional<std::string_view> fallback = {}) const;
  int64_t integer(const std::string& key, int64_t least, int64_t most,
                  std::optional<int64_t> fallback = {}) const;
  // Above 0, and within the range of f32.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;

 private:
  class Cursor;

  void read_keys(Cursor& cursor, uint64_t count);
  void read_records(Cursor& cursor, uint64_t count);
  GgufItem item(const std::string& key) const;
  [[noreturn]] void expected(const std::string& key, const std::string& what) const;

  MappedFile mapping_;
  std::map<std::string_view, GgufValue> keys_;
  std::vector<GgufRecord> records_;
  size_t alignment_ = 0;
  size_t data_start_ = 0;
};

}  // namespace trine
