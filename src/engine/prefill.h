// Runs given sequences through the model for the logits of every token, outside the scheduler. It
// goes one batch at a time, so that requests can be served in between.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace trine {

class Prefill {
 public:
  using Sequences = std::vector<std::span<const int32_t>>;
  // Gets the logits of a few tokens on the device, and the index of the first among the tokens of
  // all the sequences.
  using Consumer = std::function<void(int64_t first, const Tensor& logits)>;

  Prefill(Engine& engine, Sequences sequences, Consumer consume);

  // Runs one batch, and preempts requests if it needs their pages. It returns false, and does
  // nothing, while another Prefill holds those pages. `unfinished` keeps the pages of a sequence
  // that spans batches.
  bool step(PagePool::Lease& unfinished);

  // In tokens. Any thread may ask.
  size_t done() const { return done_; }
  size_t total() const { return total_; }

 private:
  Engine& engine_;
  Sequences sequences_;
  Consumer consume_;
  size_t next_ = 0;       // The sequence to go on with,
  int64_t position_ = 0;  // and its first token that has not run.
  std::atomic<int64_t> done_ = 0;
  int64_t total_ = 0;
};

}  // namespace trine
