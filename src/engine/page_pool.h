// The cache's pages: who holds each, and which tokens a full one holds the keys and values of.
//
// Full pages form a tree: a page is found by the page before it and its own tokens. Whoever holds a
// page holds those before it, and lets go of the last first. So the page unused for longest, which
// is the one to overwrite, is always a leaf.
#pragma once

#include <array>
#include <cstdint>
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

    // An empty lease takes the full pages that `tokens` start with. Returns how many tokens they
    // hold.
    int64_t reuse(std::span<const int32_t> tokens);
    // The pages that it lacks to hold `length` tokens.
    int64_t missing(int64_t length) const;
    // Takes them. They must be available.
    void grow(int64_t length);
    // Offers the full pages for reuse, once `tokens` are written. One that the pool has already is
    // exchanged for that one.
    void publish(std::span<const int32_t> tokens);
    void clear();

   private:
    PagePool& pool_;
    std::vector<int32_t> pages_;
    int64_t published_ = 0;
  };

  explicit PagePool(int64_t pages);

  // The pages that nobody holds, reusable or not.
  int64_t available() const { return std::ssize(blank_) + std::ssize(unused_); }

 private:
  using Key = std::pair<int32_t, std::array<int32_t, kPageSize>>;
  using Tree = std::map<Key, int32_t>;
  struct Page {
    int64_t holders = 0;
    std::optional<Tree::iterator> node;
    std::list<int32_t>::iterator place;  // In unused_, while it has a node and no holder.
  };

  static Key key_of(std::span<const int32_t> pages, std::span<const int32_t> tokens, int64_t index);
  int32_t take();
  int32_t share(int32_t id);
  void release(int32_t id);

  std::vector<Page> pages_;
  // The last returned go out first, so that on the CPU pages never needed are never touched.
  std::vector<int32_t> blank_;
  std::list<int32_t> unused_;  // Reusable pages with no holder, oldest first.
  Tree tree_;
};

}  // namespace trine
