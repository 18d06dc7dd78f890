#include "engine/lookup.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace trine {
namespace {

constexpr int64_t kLongestMatch = 32;  // Longer ones count as this long.

}  // namespace

// The lengths are 2, 3 and 4, 5 to 8, 9 to 16, and more.
size_t Lookup::record_for(int64_t length) {
  return std::bit_width(static_cast<uint64_t>(std::min(length, kLongestMatch) - 1)) - 1;
}

// Takes the longest match among the latest few places of the last pair, and of equals the latest.
void Lookup::find_match(std::span<const int32_t> tokens) {
  constexpr int kMostPlaces = 32;
  const int64_t end = std::ssize(tokens);
  int64_t place = earlier_[end];
  for (int tries = 0; place > 0 && tries < kMostPlaces; ++tries, place = earlier_[place]) {
    int64_t length = 2;
    while (length < std::min(place, kLongestMatch) &&
           tokens[place - length - 1] == tokens[end - length - 1]) {
      ++length;
    }
    if (length > length_) std::tie(source_, length_) = std::pair(place, length);
  }
}

void Lookup::follow(std::span<const int32_t> tokens, int64_t prompt_length) {
  constexpr float kMemory = 0.98F;
  for (int64_t end = std::ssize(earlier_); end <= std::ssize(tokens); ++end) {
    const int32_t token = tokens[end - 1];
    if (length_ > 0) {
      const bool is_hit = tokens[source_++] == token;
      Record& record = records_[record_for(length_)];
      record = {record.hits * kMemory + (is_hit ? 1.0F : 0.0F), record.trials * kMemory + 1};
      length_ = is_hit ? length_ + 1 : 0;
    }
    int32_t before = 0;
    if (end >= 2) {
      const uint64_t pair =
          static_cast<uint64_t>(tokens[end - 2]) << 32U | static_cast<uint32_t>(token);
      before = std::exchange(latest_[pair], static_cast<int32_t>(end));
    }
    earlier_.push_back(before);
    if (length_ == 0 && end >= prompt_length) find_match(tokens.first(end));
  }
}

float Lookup::chance(int64_t earlier) const {
  if (length_ == 0) return 0;
  const Record& record = records_[record_for(length_ + earlier)];
  return record.hits / record.trials;
}

// A match that reaches the end of the sequence repeats.
void Lookup::guess(std::span<const int32_t> tokens, int64_t count,
                   std::vector<int32_t>& draft) const {
  const std::span source = tokens.subspan(source_);
  for (int64_t i = 0; i < count; ++i) draft.push_back(source[i % source.size()]);
}

// Adds the likeliest next guess of any sequence, one by one, and keeps the best plan on the way.
std::vector<int64_t> plan_guesses(std::span<const Guesser> guessers, const DraftCosts& costs) {
  constexpr float kLeastGain = 1.05F;  // The costs and the chances are only estimates.
  const auto cost_of = [&](int64_t rows) {
    return 1 + costs.per_row * static_cast<float>(rows - 1);
  };
  std::vector<int64_t> counts(guessers.size());
  std::vector<int64_t> best = counts;
  std::vector<float> chances;  // Of each sequence's next guess being accepted.
  for (const auto [lookup, room] : guessers) chances.push_back(room > 0 ? lookup->chance(0) : 0);
  auto tokens = static_cast<float>(guessers.size());
  float best_rate = kLeastGain * tokens / cost_of(std::ssize(guessers));
  for (int64_t rows = std::ssize(guessers) + 1; rows <= costs.most_rows; ++rows) {
    const auto likeliest = std::ranges::max_element(chances);
    if (likeliest == chances.end() || *likeliest == 0) break;
    const auto index = likeliest - chances.begin();
    tokens += *likeliest;
    *likeliest *=
        ++counts[index] < guessers[index].room ? guessers[index].lookup->chance(counts[index]) : 0;
    if (const float rate = tokens / (cost_of(rows) + costs.fixed); rate > best_rate) {
      best_rate = rate;
      best = counts;
    }
  }
  return best;
}

}  // namespace trine
