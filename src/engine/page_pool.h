#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace trine {

// The free pages of the cache. The last returned go out first, so that on the CPU the pages that
// were never needed are never touched.
class PagePool {
 public:
  // Pages that go back to the pool with their holder.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { *this = std::move(other); }
    Lease& operator=(Lease&& other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(pages_, other.pages_);
      return *this;
    }
    ~Lease() {
      if (pool_ != nullptr) pool_->free_.insert(pool_->free_.end(), pages_.rbegin(), pages_.rend());
    }

    const std::vector<int32_t>& pages() const { return pages_; }

   private:
    friend class PagePool;
    PagePool* pool_ = nullptr;
    std::vector<int32_t> pages_;
  };

  explicit PagePool(int64_t pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int64_t available() const { return std::ssize(free_); }

  // `count` is at most available().
  Lease take(int64_t count) {
    Lease lease;
    lease.pool_ = this;
    lease.pages_.assign(free_.rbegin(), free_.rbegin() + count);
    free_.resize(free_.size() - count);
    return lease;
  }

 private:
  std::vector<int32_t> free_;
};

}  // namespace trine
