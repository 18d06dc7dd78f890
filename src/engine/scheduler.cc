#include "engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace trine {
namespace {

std::string explain(DrawFailure failure, DType dtype) {
  if (failure == DrawFailure::kNoTokenLeft) {
    return "no token can come next: the logit bias and any constraint rule them all out";
  }
  return std::string("the model's logits are NaN or infinite, ") +
         (dtype == DType::kF16 ? "probably after an overflow in f16; load it with dtype bf16 or f32"
                               : "so its weights are probably damaged");
}

}  // namespace

Scheduler::Scheduler(RunQueue& queue, Runner& runner, SchedulerOptions options)
    : queue_(queue), runner_(runner), options_(std::move(options)) {}

void Scheduler::add(RequestId id, Arrival arrival) {
  if (queue_.add(id, std::move(arrival)).run_length() > 0) return;
  queue_.remove(id);
  events_.push_back({.request = id, .finish = FinishReason::kLength});
}

void Scheduler::allow(RequestId id, Mask mask) {
  if (Request* request = queue_.find(id)) {
    request->mask = std::move(mask);
    request->is_stalled = false;
  }
}

void Scheduler::cancel(RequestId id) {
  queue_.remove(id);
  std::erase_if(events_, [id](const Event& event) { return event.request == id; });
}

std::vector<Event> Scheduler::step() {
  const auto start_batch = [this] {
    queue_.admit(/*may_preempt=*/true);
    submit(/*follows=*/false);
  };
  if (flights_.empty()) start_batch();
  if (flights_.empty()) return std::exchange(events_, {});
  if (flights_.back().awaits_adjustments) draw(flights_.back());
  // A new request ends a run of decode steps that follow each other.
  if (options_.overlap && flights_.back().decodes && !queue_.admit(/*may_preempt=*/false) &&
      can_follow() && !would_guess()) {
    submit(/*follows=*/true);
  }
  collect();
  if (options_.overlap && flights_.empty()) start_batch();
  return std::exchange(events_, {});
}

// Whether the next batch can be built before the one in flight is collected. That needs the same
// requests, all decoding, and free pages for their next tokens. If one of them stops, its extra
// token is discarded. The decoder may have to run both batches again, so the next one must not
// write to a page that the one in flight reads.
bool Scheduler::can_follow() const {
  const std::vector<RequestId>& draws = flights_.back().draws;
  auto drawn = draws.begin();
  int64_t pages = 0;
  for (const auto& [id, request] : queue_.running()) {
    if (request->is_stalled) continue;
    if (drawn == draws.end() || id != *drawn || request->submitted + 1 == request->max_length) {
      return false;
    }
    ++drawn;
    pages += request->lease.missing(request->submitted + 1);
  }
  return drawn == draws.end() &&
         pages <= (flights_.back().reads_freed_pages ? 0 : queue_.pool().available());
}

SumOrder Scheduler::choose_order() {
  if (!queue_.limits().batch_invariant) return SumOrder::kFree;
  for (const auto& [id, request] : queue_.running()) {
    if (!request->is_stalled && request->next_order() != last_order_) {
      return last_order_ = request->next_order();
    }
  }
  return last_order_;
}

int64_t Scheduler::room_for_prompts(int64_t decode_tokens) const {
  bool is_shared = false;
  bool someone_decodes = false;
  for (const auto& [id, request] : queue_.running()) {
    is_shared |= request->caller != queue_.running().begin()->second->caller;
    someone_decodes |= request->submitted >= request->prompt_length && !request->is_stalled;
  }
  const int64_t room = queue_.limits().step_tokens - decode_tokens;
  if (!is_shared || !someone_decodes) return room;
  return std::min(room, std::max(options_.shared_step_tokens, decode_tokens));
}

// Half of the room for prompts is kept for the oldest one, so that it cannot starve. The rest goes
// first to the callers that have the least to prefill.
std::vector<Scheduler::Share> Scheduler::choose_shares(SumOrder order, bool follows) {
  std::vector<Request*> ready;
  for (const auto& [id, request] : queue_.running()) {
    if (request->is_stalled) continue;
    if (order == SumOrder::kFree || order == request->next_order()) ready.push_back(request);
  }
  // Only a running request holds pages.
  const auto was_preempted = [](const Request* request) { return request->lease.pages().empty(); };
  for (Request*& request : ready) {
    if (!was_preempted(request) && !queue_.grow(*request, request->submitted + 1))
      request = nullptr;
  }

  std::vector<Share> shares;
  std::vector<Request*> prompts;
  std::map<CallerId, int64_t> backlogs;
  for (Request* request : ready) {
    if (request == nullptr || was_preempted(request)) continue;
    if (follows || request->next_tokens() == 1) {
      shares.push_back({request, 1});
    } else {
      prompts.push_back(request);
      backlogs[request->caller] += request->next_tokens();
    }
  }
  if (prompts.empty()) return shares;

  const Request* oldest = prompts.front();
  int64_t room = room_for_prompts(std::ssize(shares));
  const int64_t kept = std::min(oldest->next_tokens(), room / 2);
  room -= kept;
  std::ranges::stable_sort(prompts, {},
                           [&](Request* request) { return backlogs[request->caller]; });
  for (Request* request : prompts) {
    if (request == oldest) room += kept;
    const int64_t tokens = std::min(request->next_tokens(), room);
    if (tokens > 0) shares.push_back({request, tokens});
    room -= tokens;
  }
  return shares;
}

// It is empty if the step is too large for guesses, or is not one of plain decode.
std::vector<int64_t> Scheduler::plan_guesses_for(std::span<const Share> shares) const {
  if (2 * std::ssize(shares) > options_.draft.most_rows) return {};
  std::vector<Guesser> guessers;
  for (const auto [request, tokens] : shares) {
    if (tokens > 1 || request->submitted < request->prompt_length) return {};
    const int64_t room = request->room_to_guess();
    if (room > 0) request->lookup.follow(request->tokens, request->prompt_length);
    guessers.push_back({&request->lookup, room});
  }
  return plan_guesses(guessers, options_.draft);
}

// Guesses need the token that is in flight, so a step that has them cannot follow. This judges by
// the tokens before that one.
bool Scheduler::would_guess() const {
  if (2 * std::ssize(queue_.running()) > options_.draft.most_rows) return false;
  std::vector<Share> shares;
  for (const auto& [id, request] : queue_.running()) shares.push_back({request, 1});
  return std::ranges::any_of(plan_guesses_for(shares), [](int64_t count) { return count > 0; });
}

// A guess is not worth another request's pages. Returns whether there are any.
bool Scheduler::add_guesses(std::vector<Share>& shares) {
  bool has_guesses = false;
  auto share = shares.begin();
  for (const int64_t count : plan_guesses_for(shares)) {
    auto& [request, tokens] = *share++;
    const int64_t length = request->submitted + 1 + count;
    if (count == 0 || request->lease.missing(length) > queue_.pool().available()) continue;
    request->lease.grow(length);
    request->draft = {request->tokens.back()};
    request->lookup.guess(request->tokens, count, request->draft);
    tokens += count;
    has_guesses = true;
  }
  return has_guesses;
}

void Scheduler::submit(bool follows) {
  Batch batch{.chunks = {}, .draws = {}, .follows = follows, .order = choose_order()};
  std::vector<Share> shares = choose_shares(batch.order, follows);
  if (shares.empty()) return;
  batch.has_guesses = !follows && add_guesses(shares);
  Flight flight;
  int64_t rows = 0;
  for (const auto [request, count] : shares) {
    const std::span<const int32_t> tokens = request->tokens;
    const int64_t end = request->submitted + count;
    const int64_t draws = batch.has_guesses ? count : 1;
    batch.chunks.push_back({draws > 1 ? request->draft
                            : follows ? tokens.last(1)
                                      : tokens.subspan(request->submitted, count),
                            request->submitted, request->lease.pages()});
    if (const int64_t unread = std::min(end, request->read_length) - request->read; unread > 0) {
      flight.reads.push_back({request->id, rows + request->read - request->submitted, unread});
    }
    rows += count;
    if (!request->generates() || count < request->next_tokens()) continue;
    for (int64_t back = draws - 1; back >= 0; --back) {
      batch.draws.push_back(request->draw_after(end - back, rows - 1 - back));
    }
    batch.defers_draws |= request->defers_draws();
    // A preempted request may be recomputing a token that it already has.
    flight.draws.resize(batch.draws.size(), end < std::ssize(tokens) ? kNobody : request->id);
  }
  runner_.submit(batch);  // If this throws, no request has advanced.
  for (const auto [request, count] : shares) request->submitted += count;
  flight.awaits_adjustments = batch.defers_draws;
  flight.decodes = std::ssize(flight.draws) == rows && !batch.has_guesses;
  flights_.push_back(std::move(flight));
}

// Every earlier batch has been collected, so the requests know all their tokens.
void Scheduler::draw(Flight& flight) {
  std::vector<Adjustment> adjustments;
  for (RequestId& id : flight.draws) {
    Adjustment& adjustment = adjustments.emplace_back();
    Request* request = queue_.find(id);
    if (request == nullptr) continue;
    if (request->is_constrained && !request->mask) {
      request->is_stalled = true;
      --request->submitted;
      id = kNobody;
      continue;
    }
    adjustment.edits =
        request->edits.after(request->tokens, request->prompt_length, request->options);
    if (request->mask) adjustment.mask = *request->mask;
  }
  runner_.draw(adjustments);
  flight.awaits_adjustments = false;
}

void Scheduler::collect() {
  std::vector<Drawn> drawn = runner_.collect();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  read(flight);
  for (const auto& [id, request] : queue_.running()) {
    if (request->publish() && !flights_.empty()) flights_.back().reads_freed_pages = true;
  }
  for (size_t first = 0, end = 0; first < drawn.size(); first = end) {
    while (end < drawn.size() && flight.draws[end] == flight.draws[first]) ++end;
    if (Request* request = queue_.find(flight.draws[first])) {
      accept(*request, std::span(drawn).subspan(first, end - first));
    }
  }
  for (const Read& part : flight.reads) {
    Request* request = queue_.find(part.id);
    if (request == nullptr) continue;
    Event event = request->next_event();
    if (!request->generates() && request->read == request->read_length) {
      event.finish = FinishReason::kLength;
      queue_.remove(part.id);
    }
    if (event.finish || !event.prompt_logprobs.empty()) events_.push_back(std::move(event));
  }
}

// A batch with reads has rows that draw nothing, so no other batch follows it.
void Scheduler::read(const Flight& flight) {
  std::vector<ScoredRow> rows;
  std::vector<RequestId> owners;
  for (const auto [id, first_row, count] : flight.reads) {
    Request* request = queue_.find(id);
    if (request == nullptr) continue;
    if (LogitsOut* out = request->logits) {
      const int64_t vocab = std::ssize(out->values) / request->read_length;
      runner_.logits(first_row, count, &out->values[request->read * vocab]);
      out->tokens_done = request->read += count;
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      rows.push_back({static_cast<int32_t>(first_row + i), request->tokens[request->read + i + 1],
                      request->options.prompt_logprobs.value_or(0)});
      owners.push_back(id);
    }
  }
  if (rows.empty()) return;
  auto owner = owners.begin();
  for (Logprobs& score : runner_.score(rows)) {
    Request* request = queue_.find(*owner++);
    if (request == nullptr) continue;
    if (std::isnan(score.chosen.logprob)) {
      end_with_error(*request, DrawFailure::kNotFinite);
      continue;
    }
    request->scores.push_back(std::move(score));
    ++request->read;
  }
}

// Takes a request's first draw, and each later one whose guess was right.
void Scheduler::accept(Request& request, std::span<Drawn> drawn) {
  const int64_t guessed = std::ssize(drawn) - 1;
  int64_t right = 0;
  while (right < guessed && drawn[right].token == request.draft[right + 1]) ++right;
  guesses_.made += guessed;
  guesses_.accepted += right;
  request.submitted -= guessed - right;
  for (Drawn& draw : drawn.first(right + 1)) {
    if (!append(request, std::move(draw))) break;
  }
}

// Returns whether the request goes on.
bool Scheduler::append(Request& request, Drawn drawn) {
  if (drawn.failure != DrawFailure::kNone) {
    end_with_error(request, drawn.failure);
    return false;
  }
  const GenerateOptions& options = request.options;
  Event& event = events_.emplace_back(request.next_event());
  if (std::ranges::count(options.stop_token_ids, drawn.token) > 0 ||
      (!options.ignore_eos && std::ranges::count(options_.stop_tokens, drawn.token) > 0)) {
    event.finish = FinishReason::kStop;
  } else {
    request.tokens.push_back(drawn.token);
    request.mask = nullptr;
    event.token = drawn.token;
    event.logprobs = std::move(drawn.logprobs);
    if (std::ssize(request.tokens) == request.max_length) event.finish = FinishReason::kLength;
  }
  if (event.finish) queue_.remove(request.id);
  return !event.finish;
}

void Scheduler::end_with_error(Request& request, DrawFailure failure) {
  Event& event = events_.emplace_back(request.next_event());
  event.finish = FinishReason::kError;
  event.error = explain(failure, options_.dtype);
  // NaN can spread to the earlier tokens of a chunk, which other requests might share.
  if (failure == DrawFailure::kNotFinite) request.lease.unpublish();
  queue_.remove(request.id);
}

}  // namespace trine
