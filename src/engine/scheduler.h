// Which tokens run in each step. Requests start in order, each once the pool can hold all that it
// may grow to, so none ever runs out of pages. Long prompts are read in chunks.
#pragma once

#include <cstdint>
#include <list>
#include <random>
#include <span>
#include <vector>

#include "engine/batch.h"
#include "engine/page_pool.h"
#include "trine/model.h"

namespace trine {

class Scheduler {
 public:
  Scheduler(PagePool& pool, int64_t max_context, int64_t step_tokens,
            std::vector<int64_t> stop_tokens);

  // The prompt and the options have been checked.
  RequestId add(std::span<const int32_t> prompt, const GenerateOptions& options);
  void cancel(RequestId id);
  bool idle() const { return waiting_.empty() && running_.empty() && ended_early_.empty(); }

  // The batch borrows from the scheduler until the next call.
  Batch schedule();
  // Takes one token for each draw of that batch.
  std::vector<Event> update(std::span<const int32_t> drawn);

 private:
  struct Request {
    RequestId id = 0;
    GenerateOptions options;
    std::vector<int32_t> tokens;
    int64_t max_length = 0;
    int64_t cached = 0;     // Tokens whose keys and values are in the cache.
    int64_t scheduled = 0;  // Tokens in the current batch.
    std::mt19937_64 random;
    PagePool::Lease lease;
  };

  void admit();
  Event append(Request& request, int32_t token) const;

  PagePool& pool_;
  int64_t max_context_;
  int64_t step_tokens_;
  std::vector<int64_t> stop_tokens_;
  RequestId next_id_ = 0;
  std::list<Request> waiting_;
  std::list<Request> running_;
  std::vector<Event> ended_early_;  // Requests with no room for even one token.
};

}  // namespace trine
