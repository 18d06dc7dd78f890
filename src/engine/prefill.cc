#include "engine/prefill.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace trine {

Prefill::Prefill(Engine& engine, Sequences sequences, Consumer consume)
    : engine_(engine), sequences_(std::move(sequences)), consume_(std::move(consume)) {
  std::erase_if(sequences_, [](std::span<const int32_t> tokens) { return tokens.empty(); });
  for (const std::span<const int32_t> tokens : sequences_) total_ += std::ssize(tokens);
}

bool Prefill::step(PagePool::Lease& unfinished) {
  engine_.scheduler.collect_all();
  const int64_t max_batch = engine_.sizes.max_batch;
  Batch batch;
  if (engine_.sizes.batch_invariant) batch.order = SumOrder::kPrefill;
  std::deque<PagePool::Lease> leases;
  int64_t rows = 0;
  while (next_ < sequences_.size() && rows < engine_.sizes.step_tokens &&
         std::ssize(batch.chunks) < max_batch) {
    const std::span<const int32_t> tokens = sequences_[next_];
    const int64_t length = std::ssize(tokens);
    if (position_ == 0) {
      // Only the first sequence of a batch is worth preempting requests for.
      const int64_t pages = unfinished.missing(length);
      if (rows == 0) engine_.scheduler.make_room(pages);
      if (pages > engine_.pool.available()) break;
      unfinished.grow(length);
    }
    const int64_t count = std::min(length - position_, engine_.sizes.step_tokens - rows);
    batch.chunks.push_back({tokens.subspan(position_, count), position_, unfinished.pages()});
    rows += count;
    position_ += count;
    if (position_ < length) break;
    leases.emplace_back(engine_.pool).swap(unfinished);
    position_ = 0;
    ++next_;
  }
  if (rows == 0) return false;

  engine_.decoder.submit(batch);
  engine_.decoder.collect();
  for (int64_t row = 0; row < rows; row += max_batch) {
    consume_(done_ + row, engine_.decoder.logits(row, std::min(row + max_batch, rows)));
  }
  done_ += rows;
  return true;
}

}  // namespace trine
