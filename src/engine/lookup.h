// Prompt lookup: guesses that a sequence will go on as it did where its last tokens came before.
//
// It follows every token, whether or not that was guessed. So it learns at no cost how often a
// match of each length is right in this sequence, and guesses that would fail are seldom made.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace trine {

class Lookup {
 public:
  // `tokens` must start with those of the last call. It learns only from those after the prompt.
  void follow(std::span<const int32_t> tokens, int64_t prompt_length);

  // The chance that a guess is right, if the `earlier` guesses before it are. It may be 0.
  float chance(int64_t earlier) const;
  // Appends so many guesses, which have a chance, to `draft`.
  void guess(std::span<const int32_t> tokens, int64_t count, std::vector<int32_t>& draft) const;

 private:
  // Recent outcomes, which start as those of usual text.
  struct Record {
    float hits, trials;
  };

  static size_t record_for(int64_t length);
  void find_match(std::span<const int32_t> tokens);

  // For each pair of tokens, the place after its latest occurrence. For each place, that after the
  // occurrence before, or 0.
  std::unordered_map<uint64_t, int32_t> latest_;
  std::vector<int32_t> earlier_{0};
  // The sequence's last length_ tokens are those before source_.
  int64_t source_ = 0;
  int64_t length_ = 0;
  std::array<Record, 5> records_{{{1.2F, 4}, {1.8F, 4}, {2.4F, 4}, {3.1F, 4}, {3.6F, 4}}};
};

// What a decode step costs, in steps of one row.
struct DraftCosts {
  float fixed = 0;  // For having any guesses.
  float per_row = 0;
  int64_t most_rows = 0;  // In a step with guesses. With 0, there are none.
};

// How many tokens each of a step's sequences should guess, for the most tokens in a given time. A
// sequence may guess at most its `room`.
struct Guesser {
  const Lookup* lookup;
  int64_t room;
};
std::vector<int64_t> plan_guesses(std::span<const Guesser> guessers, const DraftCosts& costs);

}  // namespace trine
