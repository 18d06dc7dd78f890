// The format: a magic word, a version, two counts, the keys, a record for each tensor, and then the
// tensors' bytes. Numbers are little-endian and unaligned. A string is a u64 length and its bytes.
#include "io/gguf_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "io/file_limits.h"

namespace trine {
namespace {

static_assert(std::endian::native == std::endian::little);

// The caller has checked that the bytes are there.
template <class T>
T pop(std::string_view& bytes) {
  T value;
  std::memcpy(&value, &bytes.front(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

template <class T>
GgufItem pop_number(std::string_view& bytes) {
  const T value = pop<T>(bytes);
  if constexpr (std::is_floating_point_v<T>) {
    return double{value};
  } else if (std::in_range<int64_t>(value)) {
    return static_cast<int64_t>(value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

GgufItem pop_flag(std::string_view& bytes) { return pop<uint8_t>(bytes) != 0; }

GgufItem pop_string(std::string_view& bytes) {
  const auto length = pop<uint64_t>(bytes);
  const std::string_view text = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return text;
}

struct ItemType {
  size_t bytes;  // 0 if it varies.
  GgufItem (*pop)(std::string_view& bytes);
};

template <class T>
constexpr ItemType kNumber{sizeof(T), pop_number<T>};

// By their ids.
constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;
constexpr std::array<ItemType, 13> kItemTypes{
    kNumber<uint8_t>,        kNumber<int8_t>,      kNumber<uint16_t>, kNumber<int16_t>,
    kNumber<uint32_t>,       kNumber<int32_t>,     kNumber<float>,    ItemType{1, pop_flag},
    ItemType{0, pop_string}, ItemType{0, nullptr}, kNumber<uint64_t>, kNumber<int64_t>,
    kNumber<double>};

}  // namespace

void GgufValue::for_each(const std::function<void(const GgufItem&)>& visit) const {
  for (std::string_view rest = bytes; !rest.empty();) visit(kItemTypes[item_type].pop(rest));
}

// Walks through a header, and never past the file's end or the limit.
class GgufFile::Cursor {
 public:
  explicit Cursor(const GgufFile& file) : file_(file), bytes_(file.mapping().bytes()) {}

  size_t position() const { return position_; }
  std::string_view since(size_t start) const { return bytes_.substr(start, position_ - start); }

  std::string_view take(uint64_t size) {
    if (size > kMaxGgufHeaderBytes - position_) {
      file_.fail("a field of ", size, " bytes at byte ", position_,
                 " takes the header past the limit of ", kMaxGgufHeaderBytes, " bytes");
    }
    if (size > bytes_.size() - position_) {
      trine::fail<Error::Kind::kFile>(file_.name(), " is cut off: its ", bytes_.size(),
                                      " bytes do not hold its header");
    }
    position_ += size;
    return since(position_ - size);
  }

  template <class T>
  T number() {
    std::string_view bytes = take(sizeof(T));
    return pop<T>(bytes);
  }

  uint64_t count(const char* what, size_t most) {
    const auto value = number<uint64_t>();
    if (value > most) file_.fail(value, " ", what, " is past the limit of ", most);
    return value;
  }

  std::string_view name() { return take(count("bytes in a name", kMaxNameBytes)); }

 private:
  const GgufFile& file_;
  std::string_view bytes_;
  size_t position_ = 0;
};

GgufFile::GgufFile(const std::filesystem::path& path) : mapping_(path) {
  refuse_lfs_pointer(mapping_);
  Cursor cursor(*this);
  if (const std::string_view magic = cursor.take(kGgufMagic.size()); magic != kGgufMagic) {
    fail("not a GGUF file: it starts with ", magic);
  }
  if (const auto version = cursor.number<uint32_t>(); version != 2 && version != 3) {
    if (version != 0 && version % 0x10000 == 0) fail("big-endian GGUF files are not supported");
    fail("GGUF version ", version, " is not supported; trine reads versions 2 and 3");
  }
  const uint64_t tensors = cursor.count("tensors", kMaxTensors);
  read_keys(cursor, cursor.count("keys", kMaxGgufKeys));
  read_records(cursor, tensors);
  alignment_ = integer("general.alignment", 1, int64_t{1} << 30, 32);
  if (!std::has_single_bit(alignment_)) expected("general.alignment", "a power of two");
  data_start_ = (cursor.position() + alignment_ - 1) / alignment_ * alignment_;
}

void GgufFile::read_keys(Cursor& cursor, uint64_t count) {
  uint64_t items_left = kMaxGgufItems;
  for (uint64_t index = 0; index < count; ++index) {
    const std::string_view key = cursor.name();
    if (key.empty()) fail("key ", index, " has no name");
    auto type = cursor.number<uint32_t>();
    const bool is_array = type == kArray;
    uint64_t items = 1;
    if (is_array) {
      type = cursor.number<uint32_t>();
      items = cursor.number<uint64_t>();
      if (items > items_left) {
        fail("the ", items, " items of ", key, " take the arrays past the limit of ",
             kMaxGgufItems);
      }
      items_left -= items;
    }
    if (type == kArray) fail(key, " is an array of arrays, which is not supported");
    if (type >= kItemTypes.size()) fail(key, " has the unknown value type ", type);
    const size_t start = cursor.position();
    if (type == kString) {
      for (uint64_t item = 0; item < items; ++item) cursor.take(cursor.number<uint64_t>());
    } else {
      cursor.take(items * kItemTypes[type].bytes);
    }
    if (!keys_.emplace(key, GgufValue{is_array, type, cursor.since(start)}).second) {
      fail("the key ", key, " comes twice");
    }
  }
}

void GgufFile::read_records(Cursor& cursor, uint64_t count) {
  constexpr uint32_t kMaxAxes = 4;
  // Far more than a file can hold, and few enough that no size in bytes overflows.
  constexpr uint64_t kMaxElements = uint64_t{1} << 48U;
  for (uint64_t index = 0; index < count; ++index) {
    const std::string_view tensor = cursor.name();
    const auto axes = cursor.number<uint32_t>();
    if (axes > kMaxAxes) {
      fail("the tensor ", tensor, " has ", axes, " axes, past the limit of ", kMaxAxes);
    }
    std::vector<int64_t> shape(axes);
    uint64_t elements = 1;
    for (uint32_t axis = axes; axis-- > 0;) {
      const auto size = cursor.number<uint64_t>();
      if (size == 0 || size > kMaxElements / elements) {
        fail("the tensor ", tensor, " must have from 1 to 2^48 elements, but has an axis of ",
             size);
      }
      elements *= size;
      shape[axis] = static_cast<int64_t>(size);
    }
    const auto type = cursor.number<uint32_t>();
    records_.push_back({tensor, Dims(shape), type, cursor.number<uint64_t>()});
  }
}

GgufItem GgufFile::item(const std::string& key) const {
  if (!has(key)) fail(key, " is missing");
  std::optional<GgufItem> first;
  keys_.at(key).for_each([&](const GgufItem& next) {
    if (first && next != *first) fail(key, " has several values, which is not supported");
    first = next;
  });
  if (!first) fail(key, " is an empty array");
  return *first;
}

void GgufFile::expected(const std::string& key, const std::string& what) const {
  const auto show = [](auto value) {
    if constexpr (std::is_same_v<decltype(value), std::string_view>) {
      return concat('"', value.substr(0, 60), '"');
    } else {
      return concat(std::boolalpha, value);
    }
  };
  fail(key, " must be ", what, ", got ", std::visit(show, item(key)));
}

std::string_view GgufFile::text(const std::string& key,
                                std::optional<std::string_view> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const GgufItem value = item(key);
  if (!std::holds_alternative<std::string_view>(value)) expected(key, "a string");
  return std::get<std::string_view>(value);
}

int64_t GgufFile::integer(const std::string& key, int64_t least, int64_t most,
                          std::optional<int64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const GgufItem value = item(key);
  const auto* number = std::get_if<int64_t>(&value);
  if (number == nullptr || *number < least || *number > most) {
    expected(key, concat("a whole number from ", least, " to ", most));
  }
  return *number;
}

double GgufFile::positive(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const GgufItem value = item(key);
  double number = 0;
  if (const auto* real = std::get_if<double>(&value)) number = *real;
  if (const auto* whole = std::get_if<int64_t>(&value)) number = static_cast<double>(*whole);
  using Limits = std::numeric_limits<float>;
  if (number >= Limits::min() && number <= Limits::max()) return number;
  expected(key, "a number above 0, within the range of f32");
}

}  // namespace trine
