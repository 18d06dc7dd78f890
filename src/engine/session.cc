#include "engine/session.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <utility>

#include "core/fail.h"
#include "engine/options.h"
#include "io/tensor_source.h"

namespace trine {
namespace {

void check_tokens(const char* op, std::span<const int32_t> tokens, const ModelInfo& info) {
  if (std::ssize(tokens) > info.max_context) {
    fail(op, ": ", tokens.size(), " tokens do not fit the context of ", info.max_context);
  }
  for (const int32_t token : tokens) {
    if (token < 0 || token >= info.vocab) {
      fail(op, ": token ids must be from 0 to ", info.vocab - 1, ", got ", token);
    }
  }
}

uint64_t random_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

// Points the options at copies of their lists, and returns what keeps those alive.
std::shared_ptr<const void> copy_lists(GenerateOptions& options) {
  const auto lists = std::make_shared<std::pair<std::vector<LogitBias>, std::vector<int32_t>>>();
  lists->first.assign(options.logit_bias.begin(), options.logit_bias.end());
  lists->second.assign(options.stop_token_ids.begin(), options.stop_token_ids.end());
  options.logit_bias = lists->first;
  options.stop_token_ids = lists->second;
  return lists;
}

void check_mask(const Mask& mask, const ModelInfo& info) {
  if (std::ssize(*mask) != mask_words(info.vocab)) {
    fail("Model.generate: a mask must have ", mask_words(info.vocab), " words, got ", mask->size());
  }
}

}  // namespace

// Holds the turn and the mutex of every session across a fork.
class Session::ForkHandlers {
 public:
  // It is never destroyed, since threads may still be running while the process exits.
  static ForkHandlers& get() {
    static auto* const kHandlers = new ForkHandlers;
    return *kHandlers;
  }

  void add(Session* session) {
    const std::scoped_lock lock(mutex_);
    sessions_.insert(session);
  }
  void remove(Session* session) {
    const std::scoped_lock lock(mutex_);
    sessions_.erase(session);
  }

 private:
  ForkHandlers() {
    pthread_atfork([] { get().before(); }, [] { get().after(/*in_child=*/false); },
                   [] { get().after(/*in_child=*/true); });
  }

  void before() {
    mutex_.lock();
    for (Session* session : sessions_) {
      Lock lock(session->mutex_);
      session->turns_.take(lock);
      static_cast<void>(lock.release());
    }
  }

  void after(bool in_child) {
    for (Session* session : sessions_) {
      in_child ? session->continue_in_child() : session->turns_.give_back();
      session->mutex_.unlock();
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<Session*> sessions_;
};

Session::Session(const std::filesystem::path& folder, const ModelOptions& options,
                 std::span<const int64_t> more_stop_tokens)
    : engine_(*open_tensor_source(folder), options, more_stop_tokens) {
  ForkHandlers::get().add(this);
}

Session::~Session() { ForkHandlers::get().remove(this); }

void Session::continue_in_child() {
  turns_.reset();
  is_in_child_ = true;
  const std::thread::id self = std::this_thread::get_id();
  std::set<Job*> orphans;
  for (const auto& [id, reader] : readers_) {
    Job* job = reader.job;
    if (job->owner_ == Job::Owner::kLastThreadToUseIt && job->thread_ != self) orphans.insert(job);
  }
  for (Job* job : orphans) {
    drop_all(*job);
    job->was_lost_ = true;
  }
}

void Session::check_usable() const {
  if (is_in_child_ && info().device.is_cuda()) {
    fail<Error::Kind::kDevice>(
        "a model on the GPU cannot be used in a forked process, because CUDA does not survive a "
        "fork; start the process with spawn, and load the model there");
  }
}

void Session::drop(RequestId id) {
  readers_.erase(id);
  if (unmasked_.erase(id) > 0) mask_given_.notify_one();
  if (arrivals_.erase(id) == 0) cancellations_.push_back(id);
}

void Session::drop_all(Job& job) {
  for (const auto& [number, id] : std::exchange(job.live_, {})) drop(id);
  job.events_.clear();
}

// Other threads compute the masks of their own requests, and a request whose mask is late misses
// the step. So this waits for them while they keep coming. A stream that nobody is reading costs
// one such wait.
void Session::await_masks(Lock& lock) {
  constexpr std::chrono::milliseconds kPatience(2);
  std::erase_if(unmasked_, [this](RequestId id) {
    return readers_.at(id).job->thread_ == std::this_thread::get_id();
  });
  for (size_t left = unmasked_.size(); left > 0; left = unmasked_.size()) {
    if (!mask_given_.wait_for(lock, kPatience, [&] { return unmasked_.size() < left; })) break;
  }
  unmasked_.clear();
}

void Session::apply_changes() {
  Scheduler& scheduler = engine_.scheduler;
  for (const RequestId id : std::exchange(cancellations_, {})) scheduler.cancel(id);
  for (auto next = arrivals_.begin(); next != arrivals_.end(); next = arrivals_.erase(next)) {
    scheduler.add(next->first, std::move(next->second));
  }
  for (auto& [id, mask] : std::exchange(masks_, {})) scheduler.allow(id, std::move(mask));
  load_ = {std::ssize(engine_.queue.running()), engine_.queue.waiting(), engine_.pool.available(),
           scheduler.guesses()};
}

void Session::deliver(std::vector<Event> events) {
  for (Event& event : events) {
    const auto found = readers_.find(event.request);
    if (found == readers_.end()) continue;  // It was cancelled during the step.
    const auto [job, number, is_constrained] = found->second;
    if (event.finish) {
      job->live_.erase(number);
      readers_.erase(found);
    } else if (is_constrained && event.token) {
      unmasked_.insert(event.request);
    }
    event.request = number;
    job->events_.push_back(std::move(event));
  }
}

// The mutex is unlocked while the engine works. This gives the turn back, even if it throws.
void Session::step(Lock& lock) {
  try {
    await_masks(lock);
    apply_changes();
    lock.unlock();
    std::vector<Event> events = engine_.scheduler.step();
    lock.lock();
    deliver(std::move(events));
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    turns_.give_back();
    throw;
  }
  turns_.give_back();
}

Session::Load Session::load() {
  const Lock lock(mutex_);
  if (!turns_.is_taken()) apply_changes();
  return {load_.running, load_.waiting + std::ssize(arrivals_), load_.free_pages, load_.guesses};
}

std::vector<std::vector<Event>> Session::poll(std::span<Job* const> jobs,
                                              const Interrupt& interrupt) {
  Lock lock(mutex_);
  check_usable();
  for (Job* job : jobs) {
    if (job->was_lost_) {
      fail<Error::Kind::kDevice>(
          "Model.generate: another thread was using this request when the "
          "process forked, so it goes on only in the parent");
    }
    job->thread_ = std::this_thread::get_id();
  }
  const auto is_needless = [jobs] {
    return std::ranges::any_of(jobs, [](const Job* job) { return !job->events_.empty(); }) ||
           std::ranges::all_of(jobs, [](const Job* job) { return job->live_.empty(); });
  };
  if (turns_.take(lock, interrupt, is_needless)) step(lock);
  std::vector<std::vector<Event>> events;
  for (Job* job : jobs) events.push_back(std::exchange(job->events_, {}));
  return events;
}

void Session::logits(std::span<const int32_t> tokens, std::span<float> out,
                     const Progress& progress) {
  check_tokens("Model.logits", tokens, info());
  const int64_t count = std::ssize(tokens);
  if (std::ssize(out) != count * info().vocab) {
    fail("Model.logits: out must hold [tokens, vocab] = ", Dims{count, info().vocab},
         " floats, got ", out.size());
  }
  if (count == 0) return;
  LogitsOut logits{out};
  const Interrupt report = [&] {
    if (progress) progress(logits.tokens_done, count);
  };
  Job job(*this, Job::Owner::kLastThreadToUseIt);
  job.add({.prompts = {{tokens.begin(), tokens.end()}},
           .options = {.max_tokens = 0},
           .logits = &logits});
  try {
    while (!job.idle()) {
      job.poll(report);
      report();
    }
  } catch (...) {
    // Another thread's step may be writing to `out`.
    job.close();
    Lock lock(mutex_);
    turns_.take(lock);
    turns_.give_back();
    throw;
  }
}

std::vector<std::vector<float>> Session::score(std::span<const std::vector<int32_t>> sequences,
                                               const Progress& progress) {
  Group group{.prompts = {}, .options = {.max_tokens = 0, .prompt_logprobs = 0}};
  std::vector<std::vector<float>> scores(sequences.size());
  std::vector<size_t> places;  // Of each request's sequence.
  size_t done = 0;
  size_t total = 0;
  for (size_t place = 0; place < sequences.size(); ++place) {
    check_tokens("Model.score", sequences[place], info());
    if (sequences[place].size() < 2) continue;
    group.prompts.push_back(sequences[place]);
    places.push_back(place);
    total += sequences[place].size() - 1;
  }
  const Interrupt report = [&] {
    if (progress) progress(done, total);
  };
  Job job(*this, Job::Owner::kLastThreadToUseIt);
  job.add(std::move(group));
  while (!job.idle()) {
    for (const Event& event : job.poll(report)) {
      const size_t place = places[event.request];
      std::vector<float>& row = scores[place];
      done -= row.size();
      for (const Logprobs& score : event.prompt_logprobs) row.push_back(score.chosen.logprob);
      // A request that meets NaN ends early.
      if (event.finish) row.resize(sequences[place].size() - 1, NAN);
      done += row.size();
    }
    report();
  }
  return scores;
}

RequestId Session::Job::add(Group group) {
  GenerateOptions& options = group.options;
  check_options(options, session_.info().vocab);
  for (const std::vector<int32_t>& prompt : group.prompts) {
    if (prompt.empty()) fail("Model.generate: a prompt must have at least one token");
    check_tokens("Model.generate", prompt, session_.info());
  }
  if (group.mask) check_mask(group.mask, session_.info());
  uint64_t seed = options.seed.value_or(0);
  if (!options.seed && options.temperature > 0) seed = random_seed();
  const std::shared_ptr<const void> lists = copy_lists(options);

  const Lock lock(session_.mutex_);
  session_.check_usable();
  thread_ = std::this_thread::get_id();
  if (!caller_ || group.is_own_caller) caller_ = session_.next_id_++;
  const RequestId first = next_number_;
  for (std::vector<int32_t>& prompt : group.prompts) {
    for (int64_t sample = 0; sample < options.n; ++sample) {
      const RequestId id = session_.next_id_++;
      options.seed = seed++;
      live_[next_number_] = id;
      session_.readers_[id] = {this, next_number_++, group.mask != nullptr};
      session_.arrivals_[id] = {prompt, options, *caller_, lists, group.mask, group.logits};
    }
    prompt = std::vector<int32_t>();
  }
  return first;
}

std::vector<Event> Session::Job::poll(const Interrupt& interrupt) {
  Job* const self = this;
  return std::move(session_.poll({&self, 1}, interrupt).front());
}

void Session::Job::allow(RequestId request, Mask mask) {
  check_mask(mask, session_.info());
  const Lock lock(session_.mutex_);
  const auto found = live_.find(request);
  if (found == live_.end()) return;
  session_.masks_.emplace_back(found->second, std::move(mask));
  if (session_.unmasked_.erase(found->second) > 0) session_.mask_given_.notify_one();
}

void Session::Job::cancel(RequestId request) {
  const Lock lock(session_.mutex_);
  if (const auto node = live_.extract(request)) session_.drop(node.mapped());
  std::erase_if(events_, [request](const Event& event) { return event.request == request; });
}

void Session::Job::close() {
  const Lock lock(session_.mutex_);
  session_.drop_all(*this);
}

bool Session::Job::idle() const {
  const Lock lock(session_.mutex_);
  return live_.empty() && events_.empty();
}

}  // namespace trine
