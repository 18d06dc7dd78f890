// One step's work, as the scheduler hands it to the decoder.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/params.h"

namespace trine {

inline constexpr int64_t kPageSize = 16;
// The most sequences in a batch, and the most rows of logits at a time.
inline constexpr int64_t kMaxSequences = 64;

// New tokens of one sequence.
struct Chunk {
  std::span<const int32_t> tokens;
  int64_t position = 0;            // Of the first token.
  std::span<const int32_t> pages;  // Enough to reach the last token.
};

// A token to draw from the logits of one of the batch's rows.
struct Draw {
  int32_t row = 0;
  std::array<float, kSampleSettings> settings{};
};

struct Batch {
  std::vector<Chunk> chunks;
  std::vector<Draw> draws;
};

}  // namespace trine
