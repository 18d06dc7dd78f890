// An input is model.safetensors alone, or an index and then the shards a.safetensors and
// b.safetensors.
#include "io/safetensors.h"

#include <algorithm>
#include <string>

#include "folder.h"
#include "io/shards.h"

namespace trine::fuzz {
namespace {

// A file that starts with a brace gets the length of its first line in front, so that a header can
// grow and shrink under mutation. Any other is taken as it is.
std::string with_length(std::string_view file) {
  if (!file.starts_with('{')) return std::string(file);
  const size_t newline = file.find('\n');
  const uint64_t length = newline == std::string_view::npos ? file.size() : newline + 1;
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(file);
}

// AddressSanitizer does not watch mapped files, so the bounds are checked here.
void check_shards(const std::filesystem::path& folder) {
  const Shards shards = read_shards(folder);
  std::vector<std::string_view> tensors;
  for (const auto& [name, array] : shards.tensors) {
    const size_t size = array.view.elements() * size_of(array.view.dtype());
    if (size > 0) tensors.emplace_back(static_cast<const char*>(array.view.data()), size);
  }
  for (const MappedFile& file : shards.files) {
    require(file.path().lexically_normal().parent_path() == folder, "a shard is in the folder");
    std::string_view rest = file.bytes().substr(8 + safetensors_header(file).size());
    while (!rest.empty()) {
      const auto next = std::ranges::find(tensors, rest.data(), &std::string_view::data);
      require(next != tensors.end() && next->size() <= rest.size(), "tensors tile their file");
      rest.remove_prefix(next->size());
      tensors.erase(next);
    }
  }
  require(tensors.empty(), "every tensor lies in a file");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::vector<std::string_view> files = split_files(data, size);
  const Folder folder;
  if (files.size() == 1) {
    folder.write(kWholeFile, with_length(files[0]));
  } else {
    folder.write(kIndexFile, files[0]);
    folder.write("a.safetensors", with_length(files[1]));
    if (files.size() > 2) folder.write("b.safetensors", with_length(files[2]));
  }
  folder.read(check_shards);
  return 0;
}

}  // namespace trine::fuzz
