// Random work on tiny pools, through a decoder whose every draw depends on all that it finds in the
// sequence's pages, and on the order of its sums. Each request must give the tokens and the scores
// that it gives alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>
#include <utility>

#include "engine/scheduler.h"

namespace trine {
namespace {

using Tokens = std::vector<int32_t>;

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9E3779B97F4A7C15U;
  return state ^ (state >> 29U);
}

Mask mask_after(const Tokens& tokens) {
  return std::make_shared<std::vector<uint32_t>>(1, mix(tokens.size(), tokens.back()));
}

struct Engine : Runner {
  // An uncollected batch.
  struct Queued {
    std::vector<uint64_t> states;  // Of its draws.
    bool awaits_adjustments;
  };

  Engine(int64_t pages, const RunLimits& limits, const SchedulerOptions& settings)
      : options(limits),
        cache(pages * kPageSize),
        pool(pages),
        queue(pool, limits),
        scheduler(queue, *this, settings) {}

  // Most tokens are 1, so that guesses are often right.
  static int32_t token_of(uint64_t state) {
    return state % 8 < 6 ? 1 : static_cast<int32_t>(state / 8 % 13);
  }

  // Like a key, a slot depends on its token and on every slot before it.
  void run(const Chunk& chunk, std::span<const int32_t> tokens, SumOrder order) {
    uint64_t state = 1;
    for (int64_t at = 0; at < chunk.position + std::ssize(tokens); ++at) {
      uint64_t& slot = cache.at(chunk.pages[at / kPageSize] * kPageSize + at % kPageSize);
      if (at >= chunk.position)
        slot = mix(mix(state, static_cast<int>(order)), tokens[at - chunk.position]);
      state = mix(state, slot + 1);
      if (at >= chunk.position) rows.push_back(state);
    }
  }

  // The batch in flight may run again after this one has, so this one must spare what it reads.
  void expect_repeatable(const Batch& batch) const {
    for (const Chunk& chunk : batch.chunks) {
      if (chunk.position % kPageSize != 0) continue;
      for (const Tokens& pages : last_pages) {
        EXPECT_EQ(std::ranges::count(pages, chunk.pages[chunk.position / kPageSize]), 0);
      }
    }
  }

  void submit(const Batch& batch) override {
    EXPECT_LT(uncollected.size(), batch.follows ? 2U : 1U);
    EXPECT_FALSE(batch.chunks.empty());
    ASSERT_TRUE(!batch.follows || (batch.chunks.size() == uncollected.back().states.size() &&
                                   !uncollected.back().awaits_adjustments));
    EXPECT_LE(std::ssize(batch.chunks), options.max_batch);
    EXPECT_EQ(batch.order != SumOrder::kFree, options.batch_invariant);
    if (batch.follows) expect_repeatable(batch);
    last_pages.clear();
    rows.clear();
    for (const Chunk& chunk : batch.chunks) {
      EXPECT_TRUE(batch.order != SumOrder::kDecode || chunk.tokens.size() == 1 ||
                  batch.has_guesses);
      const int64_t pages = ceil_div(chunk.position + std::ssize(chunk.tokens), kPageSize);
      last_pages.emplace_back(chunk.pages.begin(), chunk.pages.begin() + pages);
      const Tokens drawn{batch.follows ? token_of(uncollected.back().states[rows.size()]) : 0};
      run(chunk, batch.follows ? drawn : chunk.tokens, batch.order);
    }
    EXPECT_LE(std::ssize(rows), options.step_tokens);
    EXPECT_TRUE(std::ranges::is_sorted(batch.draws, {}, &Draw::row));
    uncollected.push_back({{}, batch.defers_draws});
    for (const Draw& draw : batch.draws) {
      uncollected.back().states.push_back(
          mix(rows.at(draw.row), std::bit_cast<uint32_t>(draw.sample.uniform)));
    }
  }

  void draw(std::span<const Adjustment> adjustments) override {
    Queued& batch = uncollected.back();
    EXPECT_TRUE(std::exchange(batch.awaits_adjustments, false));
    ASSERT_EQ(adjustments.size(), batch.states.size());
    for (size_t draw = 0; draw < adjustments.size(); ++draw) {
      uint64_t& state = batch.states[draw];
      for (const uint32_t word : adjustments[draw].mask) state = mix(state, word);
      for (const TokenEdit& edit : adjustments[draw].edits) state += mix(edit.token, edit.count);
    }
  }

  std::vector<Drawn> collect() override {
    EXPECT_FALSE(uncollected.at(0).awaits_adjustments);
    std::vector<Drawn> drawn;
    for (const uint64_t state : uncollected.at(0).states) drawn.push_back({token_of(state)});
    uncollected.pop_front();
    return drawn;
  }

  float value_at(int64_t row, int32_t token) const {
    EXPECT_TRUE(uncollected.empty());
    return static_cast<float>(mix(rows.at(row), token) % 100000);
  }

  std::vector<Logprobs> score(std::span<const ScoredRow> asked) override {
    std::vector<Logprobs> scores;
    for (const auto [row, token, alternatives] : asked) {
      scores.push_back({{token, value_at(row, token)},
                        std::vector<TokenLogprob>(alternatives, {0, value_at(row, 0)})});
    }
    return scores;
  }

  // The vocabulary has one token.
  void logits(int64_t first_row, int64_t count, float* out) override {
    for (int64_t i = 0; i < count; ++i) out[i] = value_at(first_row + i, 0);
  }

  RunLimits options;
  std::vector<uint64_t> cache;
  std::deque<Queued> uncollected;
  // Of the latest batch: the state after each row, and the pages of each chunk.
  std::vector<uint64_t> rows;
  std::vector<Tokens> last_pages;
  PagePool pool;
  RunQueue queue;
  Scheduler scheduler;
};

struct Outcome {
  Outcome(Arrival& arrival, bool wants_logits)
      : tokens(arrival.prompt),
        values(wants_logits ? tokens.size() : 0),
        logits{values},
        is_constrained(arrival.mask != nullptr) {
    arrival.logits = wants_logits ? &logits : nullptr;
  }

  void take(const Event& event) {
    EXPECT_FALSE(finish || cancelled);
    EXPECT_FALSE(event.token && owes_mask);
    for (const Logprobs& score : event.prompt_logprobs) {
      values.push_back(score.chosen.logprob);
      for (const TokenLogprob& other : score.top) values.push_back(other.logprob);
    }
    if (event.token) tokens.push_back(*event.token);
    finish = event.finish;
    owes_mask |= is_constrained && event.token;
  }

  void give_mask(Scheduler& scheduler, RequestId id) {
    if (std::exchange(owes_mask, false)) scheduler.allow(id, mask_after(tokens));
  }

  Tokens tokens;              // The prompt's too.
  std::vector<float> values;  // Its logits or its scores.
  LogitsOut logits;
  bool is_constrained;
  std::optional<FinishReason> finish;
  bool cancelled = false;
  bool owes_mask = false;
};

void run_alone(Outcome& outcome, const Arrival& arrival, RunLimits limits) {
  limits.step_tokens = limits.max_context;
  Engine engine(ceil_div(limits.max_context, kPageSize), limits, {.stop_tokens = {0}});
  engine.scheduler.add(0, arrival);
  while (!engine.scheduler.idle()) {
    for (const Event& event : engine.scheduler.step()) outcome.take(event);
    outcome.give_mask(engine.scheduler, 0);
  }
}

void check_random_work(uint64_t seed, int64_t& accepted_guesses) {
  std::mt19937_64 random(seed);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const int64_t pages = 1 + below(14);
  const int64_t max_context = std::min<int64_t>(pages, 6) * kPageSize - below(3);
  const int64_t step_tokens = 1 + below(70);
  Engine engine(pages,
                {.max_context = max_context,
                 .step_tokens = step_tokens,
                 .max_batch = 1 + below(std::min<int64_t>(step_tokens, 12)),
                 .batch_invariant = seed % 4 >= 2},
                {.stop_tokens = {0},
                 .overlap = seed % 2 == 1,
                 .shared_step_tokens = 1 + below(20),
                 .draft = {.per_row = 0.1F, .most_rows = std::min(step_tokens, below(3) * 6)}});
  std::deque<Outcome> actual;
  std::deque<Outcome> expected;
  const auto step = [&] {
    for (RequestId id = 0; id < std::ssize(actual); ++id) {
      if (actual[id].owes_mask && below(4) > 0) actual[id].give_mask(engine.scheduler, id);
    }
    for (const Event& event : engine.scheduler.step()) actual.at(event.request).take(event);
  };

  for (int turn = 0; turn < 300; ++turn) {
    const int64_t action = below(40);
    if (action < 4 || actual.empty()) {
      // Most prompts start as an earlier sequence does, and many are the same.
      Tokens prompt = actual.empty() ? Tokens() : actual[below(std::ssize(actual))].tokens;
      if (below(2) == 0) prompt.resize(below(std::ssize(prompt) + 1));
      for (int64_t count = below(3) * below(12); count > 0; --count) {
        prompt.push_back(static_cast<int32_t>(below(2)));
      }
      prompt.resize(std::clamp<int64_t>(std::ssize(prompt), 1, max_context));
      Arrival arrival{prompt,
                      {.max_tokens = below(80), .seed = below(2), .ignore_eos = below(2) == 0},
                      below(4)};
      const int64_t kind = below(8);
      if (kind < 2) arrival.options.max_tokens = 0;
      if (kind == 1 || kind == 2) arrival.options.prompt_logprobs = below(2);
      if (kind == 3) arrival.options.repetition_penalty = 2;
      if (kind == 4) arrival.mask = mask_after(prompt);
      run_alone(expected.emplace_back(arrival, kind == 0), arrival, engine.options);
      actual.emplace_back(arrival, kind == 0);
      engine.scheduler.add(std::ssize(actual) - 1, arrival);
    } else if (action == 4) {
      const RequestId id = below(std::ssize(actual));
      engine.scheduler.cancel(id);
      actual[id].cancelled = true;
    } else {
      step();
    }
  }
  for (int64_t left = 8 * max_context * std::ssize(actual); !engine.scheduler.idle(); --left) {
    ASSERT_GT(left, 0) << "no progress";
    step();
  }

  accepted_guesses += engine.scheduler.guesses().accepted;
  EXPECT_EQ(engine.pool.available(), pages);
  for (size_t id = 0; id < actual.size(); ++id) {
    if (actual[id].cancelled) {
      expected[id].tokens.resize(actual[id].tokens.size(), -1);
    } else {
      EXPECT_EQ(actual[id].finish, expected[id].finish) << "request " << id;
      EXPECT_EQ(actual[id].values, expected[id].values) << "request " << id;
    }
    EXPECT_EQ(actual[id].tokens, expected[id].tokens) << "request " << id;
  }
}

TEST(SchedulerProperties, EveryRequestGivesWhatItGivesAloneAndEveryPageComesBack) {
  int64_t accepted_guesses = 0;
  for (uint64_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check_random_work(seed, accepted_guesses);
  }
  EXPECT_GT(accepted_guesses, 1000);
}

}  // namespace
}  // namespace trine
