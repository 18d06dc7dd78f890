// Allocates the pages of the KV cache, with prefix caching: a full page is kept, and reused by any
// later sequence that starts with the same tokens.
//
// Full pages form a tree, in which a page is found by the page before it and its own tokens.
// Whoever holds a page also holds those before it, and releases the last one first. So the least
// recently used page, which is the one to evict, is always a leaf.
//
// A cached page also keeps any scores that were computed with it: the log-probabilities of the
// token after each of its own. A request that wants those can then reuse it too.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/batch.h"

namespace trine {

class PagePool {
 public:
  // The pages of one sequence, which go back to the pool with it.
  class Lease {
   public:
    explicit Lease(PagePool& pool) : pool_(pool) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { clear(); }

    const std::vector<int32_t>& pages() const { return pages_; }
    int64_t published_tokens() const { return published_ * kPageSize; }

    // Gives an empty lease the cached pages that `tokens` start with, and returns how many tokens
    // they hold. It stops at a page that does not suit, given where it ends and its scores.
    int64_t reuse(std::span<const int32_t> tokens,
                  const std::function<bool(int64_t, std::span<const Logprobs>)>& suits);
    // A score of a reused page.
    const Logprobs& score_after(int64_t position) const;
    // How many more pages it needs to hold `length` tokens.
    int64_t missing(int64_t length) const;
    // Takes those pages, which must be available.
    void grow(int64_t length);
    // Adds its full pages to the prefix cache, once the keys and values of `tokens` are written. If
    // the cache already has such a page, the lease takes that one and frees its own.
    // Returns whether that happened. `scores` start at the first token, and may end anywhere.
    bool publish(std::span<const int32_t> tokens, std::span<const Logprobs> scores);
    // Takes those of its pages out of the prefix cache that no other sequence builds on, and then
    // clears it.
    void unpublish();
    void clear();

   private:
    PagePool& pool_;
    std::vector<int32_t> pages_;
    int64_t published_ = 0;
  };

  explicit PagePool(int64_t pages);

  // The number of pages that nobody holds, whether they are cached or blank.
  int64_t available() const { return std::ssize(blank_) + std::ssize(unused_); }

 private:
  using Key = std::pair<int32_t, std::array<int32_t, kPageSize>>;
  using Tree = std::map<Key, int32_t>;
  struct Page {
    int64_t holders = 0;
    std::optional<Tree::iterator> node;
    std::vector<Logprobs> scores;        // None, or one for each token.
    std::list<int32_t>::iterator place;  // In unused_, while it has a node and no holder.
  };

  static Key key_of(std::span<const int32_t> pages, std::span<const int32_t> tokens, int64_t index);
  void forget(int32_t id);
  int32_t take();
  int32_t share(int32_t id);
  void release(int32_t id);

  std::vector<Page> pages_;
  // This is a stack, so that on the CPU a page that is never needed is never touched.
  std::vector<int32_t> blank_;
  std::list<int32_t> unused_;  // Cached pages with no holder, least recently used first.
  Tree tree_;
};

}  // namespace trine
