#include "engine/page_pool.h"

#include <algorithm>
#include <numeric>

namespace trine {

PagePool::PagePool(int64_t pages) : pages_(pages), blank_(pages) {
  std::iota(blank_.rbegin(), blank_.rend(), 0);
}

PagePool::Key PagePool::key_of(std::span<const int32_t> pages, std::span<const int32_t> tokens,
                               int64_t index) {
  Key key{index == 0 ? -1 : pages[index - 1], {}};
  std::ranges::copy(tokens.subspan(index * kPageSize, kPageSize), key.second.begin());
  return key;
}

void PagePool::forget(int32_t id) {
  if (const auto node = std::exchange(pages_[id].node, std::nullopt)) tree_.erase(*node);
  pages_[id].scores = std::vector<Logprobs>();
}

int32_t PagePool::take() {
  if (blank_.empty()) {
    blank_.push_back(unused_.front());
    unused_.pop_front();
  }
  const int32_t id = blank_.back();
  blank_.pop_back();
  forget(id);
  pages_[id].holders = 1;
  return id;
}

int32_t PagePool::share(int32_t id) {
  if (pages_[id].holders++ == 0) unused_.erase(pages_[id].place);
  return id;
}

void PagePool::release(int32_t id) {
  Page& page = pages_[id];
  if (--page.holders > 0) return;
  if (page.node) {
    page.place = unused_.insert(unused_.end(), id);
  } else {
    blank_.push_back(id);
  }
}

int64_t PagePool::Lease::reuse(
    std::span<const int32_t> tokens,
    const std::function<bool(int64_t, std::span<const Logprobs>)>& suits) {
  for (; published_ < std::ssize(tokens) / kPageSize; ++published_) {
    const auto node = pool_.tree_.find(key_of(pages_, tokens, published_));
    if (node == pool_.tree_.end()) break;
    if (!suits(published_tokens() + kPageSize, pool_.pages_[node->second].scores)) break;
    pages_.push_back(pool_.share(node->second));
  }
  return published_tokens();
}

const Logprobs& PagePool::Lease::score_after(int64_t position) const {
  return pool_.pages_[pages_[position / kPageSize]].scores[position % kPageSize];
}

int64_t PagePool::Lease::missing(int64_t length) const {
  return std::max<int64_t>(ceil_div(length, kPageSize) - std::ssize(pages_), 0);
}

void PagePool::Lease::grow(int64_t length) {
  while (missing(length) > 0) pages_.push_back(pool_.take());
}

bool PagePool::Lease::publish(std::span<const int32_t> tokens, std::span<const Logprobs> scores) {
  bool has_freed = false;
  for (; published_ < std::ssize(tokens) / kPageSize; ++published_) {
    int32_t& id = pages_[published_];
    const auto [node, is_new] = pool_.tree_.try_emplace(key_of(pages_, tokens, published_), id);
    if (is_new) {
      pool_.pages_[id].node = node;
    } else {
      pool_.release(std::exchange(id, pool_.share(node->second)));
      has_freed = true;
    }
    if (published_tokens() + kPageSize <= std::ssize(scores)) {
      const std::span its = scores.subspan(published_tokens(), kPageSize);
      pool_.pages_[id].scores.assign(its.begin(), its.end());
    }
  }
  return has_freed;
}

void PagePool::Lease::unpublish() {
  for (; published_ > 0; --published_) {
    const int32_t id = pages_[published_ - 1];
    const auto next = pool_.tree_.lower_bound({id, {}});
    const bool has_child = next != pool_.tree_.end() && next->first.first == id;
    if (has_child || pool_.pages_[id].holders > 1) break;
    pool_.forget(id);
  }
  clear();
}

void PagePool::Lease::clear() {
  for (; !pages_.empty(); pages_.pop_back()) pool_.release(pages_.back());
  published_ = 0;
}

}  // namespace trine
