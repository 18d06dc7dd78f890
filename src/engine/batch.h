// One step's work, as the scheduler hands it to the decoder.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/decoder_params.h"

namespace trine {

// Tokens in a page of the KV cache.
inline constexpr int64_t kPageSize = 16;

// The new tokens of one sequence: one token in decode, or part of a prompt in chunked prefill.
struct Chunk {
  std::span<const int32_t> tokens;
  int64_t position = 0;            // The position of the first token in its sequence.
  std::span<const int32_t> pages;  // The sequence's page table, up to its last token.
};

// A token to sample. The rows of a batch are the tokens of all its chunks, in order.
struct Draw {
  int32_t row = 0;
  SampleRow sample;
};

struct Batch {
  std::vector<Chunk> chunks;
  std::vector<Draw> draws;  // In the order of their rows.
  // Set for a decode step that is queued before the host has the previous step's tokens. The input
  // of chunk i is then draw i of that step, which is still on the device, and `tokens` holds a
  // placeholder.
  bool follows = false;
  // With batch invariance, kDecode if the batch has only decode tokens, and kPrefill if it has only
  // the tokens of prompts. It then never has both.
  SumOrder order = SumOrder::kFree;
};

}  // namespace trine
