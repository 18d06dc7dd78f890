// An engine that threads share, with continuous batching across their requests.
//
// There is no engine thread. Threads take turns with the engine, one batch a turn, and whichever
// has the turn runs a step for everyone and delivers the events. Adding and cancelling requests
// never wait for a turn. No callback runs during one, so a callback may block, throw or use the
// session itself.
//
// A fork waits for the current turn to end, so that the child gets a consistent engine.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "engine/engine.h"
#include "engine/turns.h"

namespace trine {

class Session {
 public:
  // Prompts with the same options.
  struct Group {
    std::vector<std::vector<int32_t>> prompts;
    GenerateOptions options{};
    // By default all of a job's requests count as one caller's.
    bool is_own_caller = false;
    // As in Arrival.
    Mask mask{};
    LogitsOut* logits = nullptr;
  };

  // A job numbers its requests from 0, and must not outlive its session.
  class Job {
   public:
    // In the child of a fork, nobody would read a job that belongs to another thread. Its requests
    // are cancelled there, and poll() throws.
    enum class Owner { kLastThreadToUseIt, kProcess };

    Job(Session& session, Owner owner) : session_(session), owner_(owner) {}
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;
    ~Job() { close(); }

    // Queues all of the requests or none, and returns the number of the first. Each prompt has n in
    // a row, and the group's request j is sampled with seed + j.
    RequestId add(Group group);
    // The session's poll(), for this job alone.
    std::vector<Event> poll(const Interrupt& interrupt = {});
    // Gives a constrained request the mask that follows its latest token.
    void allow(RequestId request, Mask mask);
    // Does nothing if the request has ended, apart from dropping its unread events.
    void cancel(RequestId request);
    // Cancels all of its requests.
    void close();
    bool idle() const;

   private:
    friend class Session;

    Session& session_;
    Owner owner_;
    std::thread::id thread_;
    std::optional<CallerId> caller_;
    RequestId next_number_ = 0;
    std::map<RequestId, RequestId> live_;  // From its own numbers to the scheduler's ids.
    std::vector<Event> events_;
    bool was_lost_ = false;
  };

  struct Load {
    int64_t running = 0;
    int64_t waiting = 0;
    int64_t free_pages = 0;  // Those that no request holds.
    Scheduler::Guesses guesses{};
  };

  // `more_stop_tokens` are end tokens that only a tokenizer can name.
  Session(const std::filesystem::path& folder, const ModelOptions& options,
          std::span<const int64_t> more_stop_tokens = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const ModelInfo& info() const { return engine_.info; }
  const std::vector<int64_t>& stop_tokens() const { return engine_.spec.stop_tokens; }
  // It never waits, so during a step it tells how things stood when that step began.
  Load load();

  // Returns each job's events since the last call. If there are none yet, it first runs one step,
  // or waits until another thread's step has brought some.
  std::vector<std::vector<Event>> poll(std::span<Job* const> jobs, const Interrupt& interrupt = {});

  // As Model's functions of these names. `progress` is also called while they wait for a turn.
  void logits(std::span<const int32_t> tokens, std::span<float> out, const Progress& progress);
  std::vector<std::vector<float>> score(std::span<const std::vector<int32_t>> sequences,
                                        const Progress& progress);

 private:
  using Lock = std::unique_lock<std::mutex>;
  class ForkHandlers;

  struct Reader {
    Job* job;
    RequestId number;
    bool is_constrained;
  };

  // These need mutex_.
  void check_usable() const;
  void drop(RequestId id);
  void drop_all(Job& job);
  void deliver(std::vector<Event> events);
  void continue_in_child();
  // These need the turn too.
  void await_masks(Lock& lock);
  void apply_changes();
  void step(Lock& lock);

  Engine engine_;  // Only the thread that has the turn may use it.

  // Guards the members below and those of every Job. It is held briefly.
  mutable std::mutex mutex_;
  Turns turns_;
  RequestId next_id_ = 0;
  std::map<RequestId, Reader> readers_;  // Of the requests that have not ended.
  // The changes that the next turn will make to the engine.
  std::map<RequestId, Arrival> arrivals_;
  std::vector<std::pair<RequestId, Mask>> masks_;
  std::vector<RequestId> cancellations_;
  // The constrained requests that got a token in the last step, and have had no mask since.
  std::set<RequestId> unmasked_;
  std::condition_variable mask_given_;
  Load load_;
  bool is_in_child_ = false;
};

}  // namespace trine
