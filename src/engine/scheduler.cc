#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace trine {
namespace {

// SplitMix64's output for a position. It keeps no state, so preemption and discarded draws do not
// change a request's random numbers.
uint64_t random_bits(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + (position + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

Draw draw_at(int64_t row, const GenerateOptions& options, uint64_t seed, int64_t position) {
  const float uniform = static_cast<float>(random_bits(seed, position) >> 40U) * 0x1p-24F;
  return {static_cast<int32_t>(row), {options, uniform}};
}

}  // namespace

Scheduler::Scheduler(PagePool& pool, Runner runner, SchedulerOptions options)
    : pool_(pool), runner_(std::move(runner)), options_(std::move(options)) {}

void Scheduler::add(RequestId id, std::span<const int32_t> prompt, const GenerateOptions& options) {
  const int64_t room = std::min(options.max_tokens, options_.max_context - std::ssize(prompt));
  if (room == 0) {
    events_.push_back({.request = id, .finish = FinishReason::kLength});
    return;
  }
  Request& request = waiting_.try_emplace(id, pool_).first->second;
  request.options = options;
  request.seed = random_bits(options.seed.value_or(0), 0);
  request.tokens.assign(prompt.begin(), prompt.end());
  request.max_length = std::ssize(prompt) + room;
  request.prefill_length = options_.batch_invariant ? std::ssize(prompt) : request.max_length;
}

std::vector<Event> Scheduler::step() {
  const auto start_batch = [this] {
    admit();
    if (!running_.empty()) submit(/*follows=*/false);
  };
  if (flights_.empty()) {
    start_batch();
  } else if (flights_.back().decodes) {
    admit();  // A new request ends a run of decode steps that follow each other.
  }
  if (options_.overlap && can_follow()) submit(/*follows=*/true);
  if (flights_.empty()) return std::exchange(events_, {});
  collect();
  if (options_.overlap && flights_.empty()) start_batch();
  return std::exchange(events_, {});
}

void Scheduler::cancel(RequestId id) {
  waiting_.erase(id);
  running_.erase(id);
  std::erase_if(events_, [id](const Event& event) { return event.request == id; });
}

void Scheduler::collect_all() {
  while (!flights_.empty()) collect();
}

void Scheduler::make_room(int64_t pages) {
  collect_all();
  while (pool_.available() < pages && !running_.empty()) preempt_youngest();
}

// A request is admitted only when the next batch has room for its tokens. By then the prefix cache
// holds what the requests before it have prefilled.
void Scheduler::admit() {
  int64_t rows = 0;
  for (const auto& [id, request] : running_) rows += request.next_tokens();
  while (!waiting_.empty() && rows < options_.step_tokens &&
         std::ssize(running_) < options_.max_batch) {
    Request& request = waiting_.begin()->second;
    const int64_t length = std::ssize(request.tokens);
    // The last token always runs, for its logits.
    const int64_t shared = std::min(length - 1, request.prefill_length);
    request.submitted = request.lease.reuse(std::span(request.tokens).first(shared));
    // Each running request must keep a page to grow into, or this one would be preempted at once.
    if (request.lease.missing(length) + std::ssize(running_) > pool_.available()) {
      return request.lease.clear();
    }
    request.lease.grow(length);
    rows += request.next_tokens();
    running_.insert(waiting_.extract(waiting_.begin()));
  }
}

// The last to be admitted leaves a spare page for each of the others.
int64_t Scheduler::sequences_held(int64_t pages, int64_t length) {
  return (pages + 1) / (ceil_div(length, kPageSize) + 1);
}

void Scheduler::preempt_youngest() {
  auto node = running_.extract(std::prev(running_.end()));
  node.mapped().lease.clear();
  waiting_.insert(std::move(node));
}

// Preempts younger requests if it must. Returns false if there are none left, and this one has to
// wait.
bool Scheduler::grow(RequestId id, int64_t length) {
  PagePool::Lease& lease = running_.at(id).lease;
  while (lease.missing(length) > pool_.available()) {
    if (running_.rbegin()->first == id) return false;
    preempt_youngest();
  }
  lease.grow(length);
  return true;
}

// Whether the next batch can be built before the one in flight is collected. That needs the same
// requests, all decoding, and free pages for their next tokens. If one of them stops, its extra
// token is discarded. The decoder may have to run both batches again, so the next one must not
// write to a page that the one in flight reads.
bool Scheduler::can_follow() const {
  if (flights_.empty() || !flights_.back().decodes) return false;
  const std::vector<RequestId>& draws = flights_.back().draws;
  if (draws.size() != running_.size()) return false;
  auto drawn = draws.begin();
  int64_t pages = 0;
  for (const auto& [id, request] : running_) {
    if (id != *drawn++ || request.submitted + 1 == request.max_length) return false;
    pages += request.lease.missing(request.submitted + 1);
  }
  return pages <= (flights_.back().reads_freed_pages ? 0 : pool_.available());
}

SumOrder Scheduler::choose_order() {
  if (!options_.batch_invariant) return SumOrder::kFree;
  for (const auto& [id, request] : running_) {
    if (request.next_order() != last_order_) return last_order_ = request.next_order();
  }
  return last_order_;
}

// Older requests come first, so those that are decoding never wait behind a prefill.
void Scheduler::submit(bool follows) {
  Batch batch{.chunks = {}, .draws = {}, .follows = follows, .order = choose_order()};
  std::vector<Request*> members;
  Flight flight;
  int64_t rows = 0;
  for (auto& [id, request] : running_) {
    if (batch.order != SumOrder::kFree && batch.order != request.next_order()) continue;
    const std::span<const int32_t> tokens = request.tokens;
    const auto unread =
        follows ? tokens.last(1) : tokens.subspan(request.submitted, request.next_tokens());
    const int64_t count = std::min<int64_t>(std::ssize(unread), options_.step_tokens - rows);
    if (count == 0 || !grow(id, request.submitted + count)) break;
    batch.chunks.push_back({unread.first(count), request.submitted, request.lease.pages()});
    members.push_back(&request);
    rows += count;
    if (count < std::ssize(unread)) break;
    batch.draws.push_back(
        draw_at(rows - 1, request.options, request.seed, request.submitted + count));
    flight.draws.push_back(request.submitted + count < std::ssize(tokens) ? kNobody : id);
  }
  if (rows == 0) return;  // Other work holds the pages that the oldest request needs.
  runner_.submit(batch);  // If this throws, no request has advanced.
  auto member = members.begin();
  for (const Chunk& chunk : batch.chunks) (*member++)->submitted += std::ssize(chunk.tokens);
  flight.decodes = std::ssize(flight.draws) == rows;
  flights_.push_back(std::move(flight));
}

void Scheduler::collect() {
  const std::vector<int32_t> tokens = runner_.collect();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  for (auto& [id, request] : running_) {
    const int64_t known =
        std::min({request.submitted, std::ssize(request.tokens), request.prefill_length});
    const bool has_freed = request.lease.publish(std::span(request.tokens).first(known));
    if (has_freed && !flights_.empty()) flights_.back().reads_freed_pages = true;
  }
  for (size_t draw = 0; draw < tokens.size(); ++draw) {
    const auto entry = running_.find(flight.draws[draw]);
    if (entry == running_.end()) continue;  // Nobody wants it, or its request has ended since.
    events_.push_back(append(entry->first, entry->second, tokens[draw]));
    if (events_.back().finish) running_.erase(entry);
  }
}

Event Scheduler::append(RequestId id, Request& request, int32_t token) const {
  if (!request.options.ignore_eos && std::ranges::count(options_.stop_tokens, token) > 0) {
    return {.request = id, .finish = FinishReason::kStop};
  }
  request.tokens.push_back(token);
  Event event{.request = id, .token = token};
  if (std::ssize(request.tokens) == request.max_length) event.finish = FinishReason::kLength;
  return event;
}

}  // namespace trine
