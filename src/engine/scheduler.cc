#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace trine {

Scheduler::Scheduler(PagePool& pool, int64_t max_context, int64_t step_tokens,
                     std::vector<int64_t> stop_tokens)
    : pool_(pool),
      max_context_(max_context),
      step_tokens_(step_tokens),
      stop_tokens_(std::move(stop_tokens)) {}

RequestId Scheduler::add(std::span<const int32_t> prompt, const GenerateOptions& options) {
  const RequestId id = next_id_++;
  const int64_t room = std::min(options.max_tokens, max_context_ - std::ssize(prompt));
  if (room == 0) {
    ended_early_.push_back({.request = id, .finish = FinishReason::kLength});
    return id;
  }
  waiting_.push_back(
      {.id = id,
       .options = options,
       .tokens = {prompt.begin(), prompt.end()},
       .max_length = std::ssize(prompt) + room,
       .random = std::mt19937_64(options.seed ? *options.seed : std::random_device()()),
       .lease = {}});
  return id;
}

void Scheduler::cancel(RequestId id) {
  const auto named = [id](const Request& request) { return request.id == id; };
  waiting_.remove_if(named);
  running_.remove_if(named);
  std::erase_if(ended_early_, [id](const Event& event) { return event.request == id; });
}

void Scheduler::admit() {
  while (!waiting_.empty() && std::ssize(running_) < kMaxSequences) {
    const int64_t pages = ceil_div(waiting_.front().max_length, kPageSize);
    if (pages > pool_.available()) return;
    waiting_.front().lease = pool_.take(pages);
    running_.splice(running_.end(), waiting_, waiting_.begin());
  }
}

Batch Scheduler::schedule() {
  admit();
  Batch batch;
  int64_t rows = 0;
  // Older requests come first, so those that are decoding never wait behind a prompt.
  for (Request& request : running_) {
    const int64_t unread = std::ssize(request.tokens) - request.cached;
    request.scheduled = std::min(unread, step_tokens_ - rows);
    if (request.scheduled == 0) continue;
    rows += request.scheduled;
    batch.chunks.push_back({std::span(request.tokens).subspan(request.cached, request.scheduled),
                            request.cached, request.lease.pages()});
    if (request.scheduled < unread) continue;
    const GenerateOptions& options = request.options;
    const float uniform = static_cast<float>(request.random() >> 40U) * 0x1p-24F;
    batch.draws.push_back(
        {static_cast<int32_t>(rows - 1),
         {options.temperature, static_cast<float>(options.top_k), options.top_p, uniform}});
  }
  return batch;
}

Event Scheduler::append(Request& request, int32_t token) const {
  if (!request.options.ignore_eos && std::ranges::count(stop_tokens_, token) > 0) {
    return {.request = request.id, .finish = FinishReason::kStop};
  }
  request.tokens.push_back(token);
  Event event{.request = request.id, .token = token};
  if (std::ssize(request.tokens) == request.max_length) event.finish = FinishReason::kLength;
  return event;
}

std::vector<Event> Scheduler::update(std::span<const int32_t> drawn) {
  std::vector<Event> events = std::exchange(ended_early_, {});
  auto token = drawn.begin();
  for (auto request = running_.begin(); request != running_.end();) {
    request->cached += request->scheduled;
    const bool drew = request->cached == std::ssize(request->tokens);
    if (drew) events.push_back(append(*request, *token++));
    request = drew && events.back().finish ? running_.erase(request) : std::next(request);
  }
  return events;
}

}  // namespace trine
