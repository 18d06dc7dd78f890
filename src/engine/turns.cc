#include "engine/turns.h"

#include <chrono>
#include <new>

namespace trine {

bool Turns::take(std::unique_lock<std::mutex>& lock, const Interrupt& interrupt,
                 const std::function<bool()>& is_needless) {
  constexpr std::chrono::milliseconds kBetweenInterrupts(20);
  const uint64_t ticket = next_ticket_++;
  const auto can_leave = [&] { return is_needless && is_needless(); };
  const auto is_next = [&] { return !is_taken_ && *waiting_.begin() == ticket; };
  while (true) {
    waiting_.insert(ticket);
    const bool is_over =
        changed_.wait_for(lock, kBetweenInterrupts, [&] { return can_leave() || is_next(); });
    // The ticket is withdrawn during an interrupt too, since a signal handler may ask for a turn.
    waiting_.erase(ticket);
    if (is_over && !can_leave()) {
      is_taken_ = true;
      return true;
    }
    if (!is_taken_) changed_.notify_all();
    if (is_over) return false;
    if (!interrupt) continue;
    lock.unlock();
    interrupt();
    lock.lock();
  }
}

void Turns::give_back() {
  is_taken_ = false;
  changed_.notify_all();
}

void Turns::reset() {
  // The old one is not destroyed, since that would wait for its waiters.
  new (&changed_) std::condition_variable;
  waiting_.clear();
  is_taken_ = false;
}

}  // namespace trine
