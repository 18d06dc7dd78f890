// Runs batches on the device: it uploads their inputs, runs the network, and reads back the tokens.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "engine/batch.h"
#include "engine/network.h"
#include "engine/sampler.h"

namespace trine {

// What the decoder has to know about compiled steps. Tests give the CPU a GPU's traits.
struct StepTraits {
  static StepTraits of(const Context& context);

  // Whether a step is costly to compile, as a CUDA graph is. Batches are then padded to a few
  // sizes, and every compiled step is kept. Otherwise only the latest one is.
  bool costly = false;
  std::function<bool()> has_given_up;  // As in step_plan.h.
};

class Decoder : public Runner {
 public:
  Decoder(const Context& context, const ModelSpec& spec, Weights weights, const DecoderSizes& sizes,
          StepTraits traits);

  void submit(const Batch& batch) override;
  void draw(std::span<const Adjustment> adjustments) override;
  // If a compiled step has given up, this first runs the uncollected batches again.
  std::vector<Drawn> collect() override;
  std::vector<Logprobs> score(std::span<const ScoredRow> rows) override;
  void logits(int64_t first_row, int64_t rows, float* out) override;

 private:
  // What decides a decode step's plan: the number of rows, the width of the page table, whether the
  // head is screened, whether the draws are deferred, and whether there are guesses.
  using StepShape = std::tuple<int64_t, int64_t, bool, bool, bool>;

  // An uncollected batch, with all that it takes to run it.
  struct Pending {
    std::vector<int32_t> words;  // The host's copy of the inputs.
    int64_t unknown_ids = 0;     // The first words, if only the device has them so far.
    Network::Inputs inputs;
    SumOrder order = SumOrder::kFree;
    bool decodes = false;
    int64_t draws = 0;       // Without the padding.
    Sampler::Draws outputs;  // With it.
    std::unique_ptr<Readback> readback;

    bool defers_draws = false;
    bool has_adjustments = false;
    PackedAdjustments adjustments;
    // What each draw's options ask for, and the most of that.
    std::vector<std::optional<int64_t>> alternatives;
    std::optional<int64_t> most_alternatives;
    std::unique_ptr<Readback> logprobs;
  };

  int64_t table_width(int64_t columns) const;
  int64_t padded_rows(int64_t rows, bool has_guesses) const;
  void lay_out(const Batch& batch, Pending& pending) const;
  void forward(const Launcher& to, const Pending& pending) const;
  void decode(const Pending& pending);
  void launch(const Pending& pending);
  void launch_draws(const Pending& pending);
  Tensor upload_indices(std::span<const int32_t> indices, int64_t place) const;
  Tensor latest_logits(std::span<const int32_t> rows) const;

  const Context& context_;
  DecoderSizes sizes_;
  StepTraits traits_;
  Network network_;
  Sampler sampler_;
  // The draws' failures end where the inputs start. The drawn tokens overwrite the first inputs, so
  // one copy brings both back.
  Array buffer_;
  Tensor inputs_;
  Array indices_;  // Two lists of max_batch, for the rows to read and for their next tokens.

  std::map<StepShape, std::function<void()>> compiled_;
  std::array<Pending, 2> pending_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace trine
