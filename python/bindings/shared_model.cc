#include "shared_model.h"

namespace trine::python {

SharedModel::Job::Job(SharedModel& shared, const std::vector<std::vector<int32_t>>& prompts,
                      GenerateOptions options, uint64_t seed)
    : shared_(shared) {
  const auto turn = shared_.take_turn();
  try {
    for (const std::vector<int32_t>& prompt : prompts) {
      options.seed = seed + ids_.size();
      ids_.push_back(shared_.model_.add(prompt, options));
      shared_.owners_[ids_.back()] = {this, std::ssize(ids_) - 1};
    }
  } catch (...) {
    for (const RequestId id : ids_) drop(id);
    throw;
  }
}

std::vector<Event> SharedModel::Job::poll() {
  const auto turn = shared_.take_turn();
  if (inbox_.empty()) {
    for (const Event& event : shared_.model_.step()) {
      const auto [job, prompt] = shared_.owners_.at(event.request);
      job->inbox_.push_back({prompt, event.token, event.finish});
      if (event.finish) shared_.owners_.erase(event.request);
    }
  }
  return std::exchange(inbox_, {});
}

void SharedModel::Job::cancel(const std::vector<int64_t>& prompts) {
  const auto turn = shared_.take_turn();
  for (const int64_t prompt : prompts) drop(ids_.at(prompt));
}

void SharedModel::Job::close() {
  if (ids_.empty()) return;
  const auto turn = shared_.take_turn();
  for (const RequestId id : std::exchange(ids_, {})) drop(id);
}

void SharedModel::Job::drop(RequestId id) {
  if (shared_.owners_.erase(id) > 0) shared_.model_.cancel(id);
}

}  // namespace trine::python
