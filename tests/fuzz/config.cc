// An input is config.json, and perhaps generation_config.json after it.
#include <algorithm>
#include <cmath>

#include "folder.h"
#include "io/file_limits.h"
#include "io/tensor_source.h"
#include "models/spec.h"

namespace trine::fuzz {
namespace {

// What the loader and the kernels rely on.
void check_config(const std::filesystem::path& folder) {
  const ModelSpec config = read_spec(*open_tensor_source(folder));
  const auto is_within = [](int64_t size, int64_t most) { return size >= 1 && size <= most; };
  require(is_within(config.vocab, kMaxVocab) && is_within(config.hidden, kMaxLayerWidth) &&
              is_within(std::ssize(config.layers), kMaxLayers) &&
              is_within(config.heads, kMaxQueryHeads) && is_within(config.kv_heads, config.heads) &&
              is_within(config.dim, kMaxHeadDim) && is_within(config.max_positions, kMaxPositions),
          "sizes are within their limits");
  require(config.heads % config.kv_heads == 0, "heads form whole groups");
  require(2 * std::ssize(config.rope_frequencies) == config.dim, "each pair has a frequency");
  const auto is_finite = [](float value) { return std::isfinite(value); };
  require(
      std::ranges::all_of(config.rope_frequencies, is_finite) && is_finite(config.rope_magnitude),
      "numbers are finite");
  for (const LayerSpec& layer : config.layers) {
    require(is_within(layer.down.columns, kMaxLayerWidth) && layer.window.value_or(1) >= 1 &&
                std::isnormal(layer.qkv.norm->epsilon),
            "each layer has a width, a window and an epsilon that the kernels take");
  }
  if (!config.quantization) return;
  for (const char* module : {"lm_head", "model.layers.11.self_attn.q_proj"}) {
    const bool is_named = std::ranges::count(config.quantization->float_modules, module) > 0;
    require(!config.quantization->converts(module) || !is_named, "a named module stays float");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::vector<std::string_view> files = split_files(data, size);
  const Folder folder;
  folder.write("config.json", files[0]);
  if (files.size() > 1) folder.write("generation_config.json", files[1]);
  folder.read(check_config);
  return 0;
}

}  // namespace trine::fuzz
