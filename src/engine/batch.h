// One step's work, as the scheduler hands it to the decoder.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/decoder_params.h"

namespace trine {

inline constexpr int64_t kPageSize = 16;
// The most sequences in a batch, and the most rows of logits at a time.
inline constexpr int64_t kMaxSequences = 128;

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
  std::vector<Draw> draws;  // In the order of their rows.
  // Chunk i is one token, the one that draw i of the batch before gave, which the host need not
  // know yet: `tokens` holds any one id.
  bool follows = false;
};

}  // namespace trine
