// Runs batches on the device: it uploads their inputs, runs the network, and reads back the tokens.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "engine/batch.h"
#include "engine/network.h"

namespace trine {

class Decoder {
 public:
  Decoder(const Context& context, const ModelSpec& spec, Weights weights,
          const DecoderSizes& sizes);

  // Queues a batch of at least one chunk. On the GPU it returns before the batch has run. At most
  // two batches may be uncollected.
  void submit(const Batch& batch);
  // Waits for the oldest uncollected batch, and returns one token for each of its draws.
  std::vector<int32_t> collect();

  // Computes the f32 logits of at most max_batch rows of the latest batch. They lie on the
  // device, and are valid until the next call.
  Tensor logits(int64_t first, int64_t last) { return network_.logits(first, last); }

 private:
  // The number of sequences and the width of the page table, which decide a decode step's plan.
  using StepShape = std::pair<int64_t, int64_t>;

  int64_t table_width(int64_t columns) const;
  Network::Inputs upload_inputs(const Batch& batch);
  void decode(const Network::Inputs& inputs);

  const Context& context_;
  DecoderSizes sizes_;
  Network network_;
  Array inputs_;
  std::vector<int32_t> host_inputs_;

  std::map<StepShape, std::function<void()>> compiled_;

  struct Pending {
    std::unique_ptr<Readback> readback;
    int64_t draws = 0;
  };
  std::array<Pending, 2> pending_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace trine
