#include "engine/run_queue.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <tuple>
#include <utility>

namespace trine {

// The last to be admitted leaves a spare page for each of the others.
int64_t RunQueue::sequences_held(int64_t pages, int64_t length) {
  return (pages + 1) / (ceil_div(length, kPageSize) + 1);
}

Request* RunQueue::find(RequestId id) {
  const auto found = requests_.find(id);
  return found == requests_.end() ? nullptr : &found->second;
}

Request& RunQueue::add(RequestId id, Arrival&& arrival) {
  const auto [caller, is_new] = callers_.try_emplace(arrival.caller);
  if (is_new) caller->second.ticket = next_ticket_++;
  caller->second.waiting.insert(id);
  return requests_
      .try_emplace(id, id, std::move(arrival), pool_, limits_.max_context, limits_.batch_invariant)
      .first->second;
}

void RunQueue::remove(RequestId id) {
  Request* request = find(id);
  if (request == nullptr) return;
  Caller& caller = callers_.at(request->caller);
  if (caller.waiting.erase(id) == 0) stop(*request);
  if (caller.waiting.empty() && caller.running == 0) callers_.erase(request->caller);
  requests_.erase(id);
}

bool RunQueue::try_start(Request& request) {
  if (std::ssize(running_) == limits_.max_batch) return false;
  const int64_t position = request.reuse_pages();
  // Each running request must keep a page to grow into, or this one would be preempted at once.
  if (request.lease.missing(request.run_length()) + std::ssize(running_) > pool_.available()) {
    request.lease.clear();
    return false;
  }
  request.lease.grow(request.run_length());
  request.start_at(position);
  running_[request.id] = &request;
  Caller& caller = callers_.at(request.caller);
  caller.waiting.erase(request.id);
  ++caller.running;
  caller.old_tickets[request.id] = std::exchange(caller.ticket, next_ticket_++);
  return true;
}

void RunQueue::stop(Request& request) {
  Caller& caller = callers_.at(request.caller);
  --caller.running;
  caller.old_tickets.erase(request.id);
  running_.erase(request.id);
  request.lease.clear();
}

void RunQueue::preempt(Request& request) {
  Caller& caller = callers_.at(request.caller);
  caller.ticket = std::min(caller.ticket, caller.old_tickets.at(request.id));
  caller.waiting.insert(request.id);
  stop(request);
}

// A stalled request goes first, because its caller may never come back for it.
Request* RunQueue::first_to_give_way() const {
  const auto last = std::ranges::max_element(running_, {}, [this](const auto& entry) {
    const Request& request = *entry.second;
    return std::tuple(request.is_stalled, callers_.at(request.caller).running, request.id);
  });
  return last == running_.end() ? nullptr : last->second;
}

// A request that only reads its prompt ends soon, so it need not wait for a long answer.
bool RunQueue::outranks(const Request& waiting, const Request& running) const {
  const int64_t own = callers_.at(waiting.caller).running;
  return running.is_stalled || callers_.at(running.caller).running > own + 1 ||
         (own == 0 && !waiting.generates() && running.generates());
}

bool RunQueue::grow(Request& request, int64_t length) {
  while (request.lease.missing(length) > pool_.available()) {
    Request* other = first_to_give_way();
    if (other == &request) return false;
    preempt(*other);
  }
  request.lease.grow(length);
  return true;
}

bool RunQueue::admit(bool may_preempt) {
  if (waiting() == 0) return false;
  // A caller's requests are admitted only while one step could take all their tokens. By then the
  // prefix cache holds what those before them have prefilled.
  std::map<CallerId, int64_t> rows;
  std::vector<RequestId> prefilling;
  const auto count = [&](const Request& request) {
    rows[request.caller] += request.next_tokens();
    if (request.lease.published_tokens() + kPageSize <= request.shared_length()) {
      prefilling.push_back(request.id);
    }
  };
  for (const auto& [id, request] : running_) {
    if (!request->is_stalled) count(*request);
  }
  const auto is_ready = [&](RequestId id) {
    const Request& request = requests_.at(id);
    return !request.is_stalled && std::ranges::none_of(prefilling, [&](RequestId other) {
      return request.gains_by_waiting_for(requests_.at(other)) && running_.contains(other);
    });
  };

  // The line holds each caller's number of running requests, its ticket, its id, and the first of
  // its requests that has not been looked at.
  using Place = std::tuple<int64_t, int64_t, CallerId, RequestId>;
  std::priority_queue<Place, std::vector<Place>, std::greater<>> line;
  for (const auto& [id, caller] : callers_) {
    if (!caller.waiting.empty()) line.emplace(caller.running, caller.ticket, id, 0);
  }
  bool has_admitted = false;
  while (!line.empty()) {
    const auto [its_running, ticket, id, first] = line.top();
    line.pop();
    const Caller& caller = callers_.at(id);
    if (rows[id] >= limits_.step_tokens) continue;
    const auto next =
        std::find_if(caller.waiting.lower_bound(first), caller.waiting.end(), is_ready);
    if (next == caller.waiting.end()) continue;
    Request& request = requests_.at(*next);
    while (!try_start(request)) {
      Request* other = first_to_give_way();
      const bool is_fair = other != nullptr && outranks(request, *other);
      if (!is_fair || !may_preempt) return has_admitted || is_fair;
      preempt(*other);
    }
    has_admitted = true;
    count(request);
    line.emplace(caller.running, caller.ticket, id, request.id + 1);
  }
  return has_admitted;
}

}  // namespace trine
