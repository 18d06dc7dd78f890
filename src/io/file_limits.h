// The most that a model's files may ask for. These bound the time and memory spent on a file that
// is then refused. docs/engine.md and docs/gguf.md list them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trine {

// Of one JSON file, and of all the safetensors headers of a model together.
inline constexpr size_t kMaxJsonBytes = size_t{4} << 20U;
inline constexpr int kMaxJsonDepth = 32;
// Of a list that is read, such as the stop tokens.
inline constexpr size_t kMaxListLength = 1024;

// Of all the headers of a GGUF model together. They hold the vocabulary, which takes about 8 MB.
inline constexpr size_t kMaxGgufHeaderBytes = size_t{64} << 20U;
inline constexpr size_t kMaxGgufKeys = 4096;
// Of all the arrays of one header together.
inline constexpr size_t kMaxGgufItems = size_t{1} << 22U;

inline constexpr size_t kMaxShards = 1024;
inline constexpr size_t kMaxTensors = 32768;
// Of a tensor, a shard or a GGUF key.
inline constexpr size_t kMaxNameBytes = 255;

inline constexpr int64_t kMaxVocab = 1 << 24;
inline constexpr int64_t kMaxLayerWidth = 1 << 20;
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxQueryHeads = 4096;
// RoPE takes positions as f32, which holds every whole number up to this one.
inline constexpr int64_t kMaxPositions = 1 << 24;

}  // namespace trine
