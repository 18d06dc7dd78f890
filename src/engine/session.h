// An engine that threads share, with continuous batching across their requests.
//
// There is no engine thread. Threads take turns with the engine, one batch a turn, and whichever
// has the turn runs a step for everyone and delivers the events. Adding and cancelling requests
// never wait for a turn. No callback runs during one, so a callback may block, throw or use the
// session itself.
//
// A fork waits for the current turn to end, so that the child gets a consistent engine.
#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "engine/engine.h"
#include "engine/prefill.h"
#include "engine/turns.h"

namespace trine {

class Session {
 public:
  // One caller's requests. A job numbers its requests from 0, and must not outlive its session.
  class Job {
   public:
    // In the child of a fork, nobody would read a job that belongs to another thread. Its requests
    // are cancelled there, and poll() throws.
    enum class Owner { kLastThreadToUseIt, kProcess };

    Job(Session& session, Owner owner) : session_(session), owner_(owner) {}
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;
    ~Job() { close(); }

    // Queues all of the prompts or none, and returns the number of the first. Prompt i is sampled
    // with seed + i.
    RequestId add(std::vector<std::vector<int32_t>> prompts, GenerateOptions options);
    // Returns the job's events since the last call. If there are none yet, it first runs one step,
    // or waits until another thread's step has brought some.
    std::vector<Event> poll(const Interrupt& interrupt = {});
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
    RequestId next_number_ = 0;
    std::map<RequestId, RequestId> live_;  // From its own numbers to the scheduler's ids.
    std::vector<Event> events_;
    bool was_lost_ = false;
  };

  // `more_stop_tokens` are end tokens that only a tokenizer can name.
  Session(const std::filesystem::path& folder, const ModelOptions& options,
          std::span<const int64_t> more_stop_tokens = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const ModelInfo& info() const { return engine_.info; }

  // As Model's functions of these names. `progress` is also called while they wait for a turn.
  void logits(std::span<const int32_t> tokens, std::span<float> out, const Progress& progress);
  std::vector<std::vector<float>> score(std::span<const std::vector<int32_t>> sequences,
                                        const Progress& progress);

 private:
  using Lock = std::unique_lock<std::mutex>;
  class Turn;
  class ForkHandlers;

  struct Arrival {
    std::vector<int32_t> prompt;
    GenerateOptions options;
  };
  struct Reader {
    Job* job;
    RequestId number;
  };
  // A call of logits or score, with the pages of the sequence that it has read only in part.
  struct Loan {
    Loan(Prefill& call, PagePool& pool) : prefill(call), lease(pool) {}

    Prefill& prefill;
    PagePool::Lease lease;
    std::thread::id thread = std::this_thread::get_id();
    std::exception_ptr error;
    bool is_running = false;
    bool has_ended = false;
  };

  void read(Prefill& prefill, const Progress& progress);
  // These need mutex_.
  void check_usable() const;
  void drop(RequestId id);
  void drop_all(Job& job);
  void deliver(const std::vector<Event>& events);
  void continue_in_child();
  // This needs the turn too.
  void apply_changes();

  Engine engine_;  // Only the thread that has the turn may use it.

  // Guards the members below and those of every Job. It is held briefly.
  mutable std::mutex mutex_;
  Turns turns_;
  RequestId next_id_ = 0;
  std::map<RequestId, Reader> readers_;  // Of the requests that have not ended.
  // The changes that the next turn will make to the engine.
  std::map<RequestId, Arrival> arrivals_;
  std::vector<RequestId> cancellations_;
  std::list<Loan> loans_;
  bool is_in_child_ = false;
};

}  // namespace trine
