// Runs batches on the device: it uploads their inputs, runs the network, and reads back the tokens.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "engine/batch.h"
#include "engine/network.h"

namespace trine {

// What the decoder has to know about compiled steps. Tests give the CPU a GPU's traits.
struct StepTraits {
  static StepTraits of(const Context& context);

  // Whether a step is costly to compile, as a CUDA graph is. Batches are then padded to a few
  // sizes, and every compiled step is kept. Otherwise only the latest one is.
  bool costly = false;
  std::function<bool()> has_given_up;  // As in step_plan.h.
};

class Decoder {
 public:
  Decoder(const Context& context, const ModelSpec& spec, Weights weights, const DecoderSizes& sizes,
          StepTraits traits);

  // Queues a batch of at least one chunk. On the GPU it returns before the batch has run. At most
  // two batches may be uncollected.
  void submit(const Batch& batch);
  // Waits for the oldest uncollected batch, and returns one token for each of its draws. If a
  // compiled step has given up, it first runs the uncollected batches again.
  std::vector<int32_t> collect();

  // Computes the f32 logits of at most max_batch rows of the latest batch. They lie on the device,
  // and are valid until the next call.
  Tensor logits(int64_t first, int64_t last) { return network_.logits(first, last); }

 private:
  // What decides a decode step's plan: the number of rows, the width of the page table, and
  // whether the head is screened.
  using StepShape = std::tuple<int64_t, int64_t, bool>;

  // An uncollected batch, with all that it takes to run it.
  struct Pending {
    std::vector<int32_t> words;  // The host's copy of the inputs.
    int64_t unknown_ids = 0;     // The first words, if only the device has them so far.
    Network::Inputs inputs;
    SumOrder order = SumOrder::kFree;
    bool decodes = false;
    int64_t draws = 0;  // Without the padding.
    std::unique_ptr<Readback> readback;
  };

  int64_t table_width(int64_t columns) const;
  int64_t padded_rows(int64_t rows) const;
  void lay_out(const Batch& batch, Pending& pending) const;
  void decode(const Pending& pending);
  void launch(const Pending& pending);

  const Context& context_;
  DecoderSizes sizes_;
  StepTraits traits_;
  Network network_;
  Array inputs_;

  std::map<StepShape, std::function<void()>> compiled_;
  std::array<Pending, 2> pending_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace trine
