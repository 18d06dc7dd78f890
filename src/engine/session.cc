#include "engine/session.h"

#include <pthread.h>

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "core/fail.h"
#include "engine/options.h"
#include "engine/scorer.h"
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

}  // namespace

// Holds a turn that has been taken. The session's mutex is unlocked during the turn.
class Session::Turn {
 public:
  Turn(Session& session, Lock& lock) : session_(session), lock_(lock) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (!lock_.owns_lock()) lock_.lock();
    session_.turns_.give_back();
  }

  template <class Work>
  void run(Work work) {
    session_.apply_changes();
    lock_.unlock();
    work();
    lock_.lock();
  }

  // Runs a batch of the loan's call, and returns false if there were too few pages for one. An
  // error is kept for the thread that made the call.
  bool advance(Loan& loan) {
    bool has_run = true;
    loan.is_running = true;
    try {
      run([&] { has_run = loan.prefill.step(loan.lease); });
    } catch (...) {
      if (!lock_.owns_lock()) lock_.lock();
      loan.error = std::current_exception();
      loan.lease.clear();
    }
    loan.is_running = false;
    return has_run;
  }

  // Work that lacks pages spends its turn on the call that holds them. To wait for that call would
  // be a deadlock if the work was started by the call's own callback.
  void advance_oldest_loan() {
    const auto holder = std::ranges::find_if(session_.loans_, [](const Loan& loan) {
      return !loan.has_ended && !loan.lease.pages().empty();
    });
    if (holder != session_.loans_.end()) advance(*holder);
  }

 private:
  Session& session_;
  Lock& lock_;
};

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
  for (Loan& loan : loans_) loan.has_ended |= loan.thread != self;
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
  if (arrivals_.erase(id) == 0) cancellations_.push_back(id);
}

void Session::drop_all(Job& job) {
  for (const auto& [number, id] : std::exchange(job.live_, {})) drop(id);
  job.events_.clear();
}

void Session::apply_changes() {
  for (const RequestId id : std::exchange(cancellations_, {})) engine_.scheduler.cancel(id);
  for (auto next = arrivals_.begin(); next != arrivals_.end(); next = arrivals_.erase(next)) {
    engine_.scheduler.add(next->first, next->second.prompt, next->second.options);
  }
  std::erase_if(loans_, [](const Loan& loan) { return loan.has_ended; });
}

void Session::deliver(const std::vector<Event>& events) {
  for (const Event& event : events) {
    const auto found = readers_.find(event.request);
    if (found == readers_.end()) continue;  // It was cancelled during the step.
    const auto [job, number] = found->second;
    job->events_.push_back({number, event.token, event.finish});
    if (!event.finish) continue;
    job->live_.erase(number);
    readers_.erase(found);
  }
}

void Session::read(Prefill& prefill, const Progress& progress) {
  const Interrupt report = [&] {
    if (progress) progress(prefill.done(), prefill.total());
  };
  Lock lock(mutex_);
  check_usable();
  Loan& loan = loans_.emplace_back(prefill, engine_.pool);
  std::exception_ptr error;
  try {
    const auto is_over = [&] { return loan.error || prefill.done() == prefill.total(); };
    while (!is_over()) {
      if (turns_.take(lock, report, is_over)) {
        Turn turn(*this, lock);
        if (!turn.advance(loan)) turn.advance_oldest_loan();
      }
      lock.unlock();
      report();
      lock.lock();
    }
    error = loan.error;
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    error = std::current_exception();
  }
  // Another thread may be running a batch of this call.
  if (turns_.take(lock, {}, [&] { return !loan.is_running; })) turns_.give_back();
  loan.has_ended = true;
  if (error) std::rethrow_exception(error);
}

void Session::logits(std::span<const int32_t> tokens, std::span<float> out,
                     const Progress& progress) {
  check_tokens("Model.logits", tokens, info());
  const int64_t count = std::ssize(tokens);
  if (std::ssize(out) != count * info().vocab) {
    fail("Model.logits: out must hold [tokens, vocab] = ", Dims{count, info().vocab},
         " floats, got ", out.size());
  }
  Prefill prefill(engine_, {tokens}, [&](int64_t first, const Tensor& rows) {
    download(engine_.context, rows, out.data() + first * info().vocab);
  });
  read(prefill, progress);
}

std::vector<std::vector<float>> Session::score(std::span<const std::vector<int32_t>> sequences,
                                               const Progress& progress) {
  for (const std::vector<int32_t>& tokens : sequences) check_tokens("Model.score", tokens, info());
  Scorer scorer(engine_.context, sequences, engine_.sizes.max_batch);
  Prefill prefill(engine_, scorer.inputs(),
                  [&](int64_t first, const Tensor& rows) { scorer.take(first, rows); });
  read(prefill, progress);
  return scorer.results();
}

RequestId Session::Job::add(std::vector<std::vector<int32_t>> prompts, GenerateOptions options) {
  check_options(options);
  for (const std::vector<int32_t>& prompt : prompts) {
    if (prompt.empty()) fail("Model.generate: a prompt must have at least one token");
    check_tokens("Model.generate", prompt, session_.info());
  }
  uint64_t seed = options.seed.value_or(0);
  if (!options.seed && options.temperature > 0) seed = random_seed();

  const Lock lock(session_.mutex_);
  session_.check_usable();
  thread_ = std::this_thread::get_id();
  const RequestId first = next_number_;
  for (std::vector<int32_t>& prompt : prompts) {
    const RequestId id = session_.next_id_++;
    options.seed = seed++;
    live_[next_number_] = id;
    session_.readers_[id] = {this, next_number_++};
    session_.arrivals_[id] = {std::move(prompt), options};
  }
  return first;
}

std::vector<Event> Session::Job::poll(const Interrupt& interrupt) {
  Lock lock(session_.mutex_);
  session_.check_usable();
  if (was_lost_) {
    fail<Error::Kind::kDevice>(
        "Model.generate: another thread was using this request when the "
        "process forked, so it goes on only in the parent");
  }
  thread_ = std::this_thread::get_id();
  if (session_.turns_.take(lock, interrupt, [this] { return !events_.empty() || live_.empty(); })) {
    Turn turn(session_, lock);
    std::vector<Event> events;
    turn.run([&] { events = session_.engine_.scheduler.step(); });
    session_.deliver(events);
    if (events.empty() && session_.engine_.scheduler.lacks_pages()) turn.advance_oldest_loan();
  }
  return std::exchange(events_, {});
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
