// One step's work, as the scheduler hands it to the decoder.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/logit_params.h"

namespace trine {

// Tokens in a page of the KV cache.
inline constexpr int64_t kPageSize = 16;

// The new tokens of one sequence: one token in decode with any guesses, or part of a prompt in
// chunked prefill.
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
  // Set if a draw needs an Adjustment or log-probabilities. The batch then stops at its exact
  // logits, so that the host can prepare the adjustments while the layers run.
  bool defers_draws = false;
  // Set for a decode step in which a chunk has guesses after its token. Each of them has a draw.
  bool has_guesses = false;
};

// What changes the logits of one draw. An empty mask allows every token.
struct Adjustment {
  std::span<const TokenEdit> edits{};
  std::span<const uint32_t> mask{};
};

struct Drawn {
  int32_t token = 0;
  DrawFailure failure = DrawFailure::kNone;
  std::optional<Logprobs> logprobs{};  // If the draw's options ask for them.
};

// A row whose next token is known, and whose log-probabilities are wanted.
struct ScoredRow {
  int32_t row = 0;
  int32_t next_token = 0;
  int64_t alternatives = 0;
};

// What runs batches. In tests it is not the Decoder.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  // Queues a batch of at least one chunk. On the GPU it returns before the batch has run. At most
  // two batches may be uncollected.
  virtual void submit(const Batch& batch) = 0;
  // Queues the draws that the latest batch deferred, with an adjustment for each. This must come
  // before that batch is collected, and before another is submitted.
  virtual void draw(std::span<const Adjustment> adjustments) = 0;
  // Waits for the oldest uncollected batch, and returns its draws.
  virtual std::vector<Drawn> collect() = 0;

  // These two read rows of the latest batch, once it has been collected. `out` is on the host.
  virtual std::vector<Logprobs> score(std::span<const ScoredRow> rows) = 0;
  virtual void logits(int64_t first_row, int64_t rows, float* out) = 0;
};

}  // namespace trine
