// Random work on tiny pools, through a decoder whose every draw depends on all that it finds in the
// sequence's pages, and on the order of its sums. Each request must give the tokens that it gives
// alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>

#include "engine/scheduler.h"

namespace trine {
namespace {

using Tokens = std::vector<int32_t>;

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9E3779B97F4A7C15U;
  return state ^ (state >> 29U);
}

struct Engine {
  Engine(int64_t pages, const SchedulerOptions& limits)
      : options(limits),
        cache(pages * kPageSize),
        pool(pages),
        scheduler(pool,
                  {[this](const Batch& batch) { submit(batch); }, [this] { return collect(); }},
                  limits) {}

  // Like a key, a slot depends on its token and on every slot before it.
  uint64_t run(const Chunk& chunk, std::span<const int32_t> tokens, SumOrder order = {}) {
    uint64_t state = 1;
    for (int64_t at = 0; at < chunk.position + std::ssize(tokens); ++at) {
      uint64_t& slot = cache.at(chunk.pages[at / kPageSize] * kPageSize + at % kPageSize);
      if (at >= chunk.position)
        slot = mix(mix(state, static_cast<int>(order)), tokens[at - chunk.position]);
      state = mix(state, slot + 1);
    }
    return state;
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

  void submit(const Batch& batch) {
    EXPECT_LT(uncollected.size(), batch.follows ? 2U : 1U);
    EXPECT_FALSE(batch.chunks.empty());
    ASSERT_TRUE(!batch.follows || batch.chunks.size() == uncollected.back().size());
    EXPECT_LE(std::ssize(batch.chunks), options.max_batch);
    EXPECT_EQ(batch.order != SumOrder::kFree, options.batch_invariant);
    if (batch.follows) expect_repeatable(batch);
    last_pages.clear();
    Tokens drawn;
    int64_t rows = 0;
    for (const Chunk& chunk : batch.chunks) {
      EXPECT_TRUE(batch.order != SumOrder::kDecode || chunk.tokens.size() == 1);
      last_pages.emplace_back(chunk.pages.begin(), chunk.pages.end());
      const uint64_t state =
          run(chunk, batch.follows ? std::span(uncollected.back()).subspan(rows, 1) : chunk.tokens,
              batch.order);
      rows += std::ssize(chunk.tokens);
      if (drawn.size() == batch.draws.size()) continue;
      const Draw& draw = batch.draws[drawn.size()];
      EXPECT_EQ(draw.row, rows - 1);
      drawn.push_back(
          static_cast<int32_t>(mix(state, std::bit_cast<uint32_t>(draw.sample.uniform)) % 50));
    }
    EXPECT_LE(rows, options.step_tokens);
    uncollected.push_back(drawn);
  }

  Tokens collect() {
    Tokens drawn = uncollected.at(0);
    uncollected.pop_front();
    return drawn;
  }

  // As logits and score do.
  void borrow(int64_t pages) {
    scheduler.make_room(pages);
    EXPECT_TRUE(uncollected.empty());
    PagePool::Lease lease(pool);
    lease.grow(pages * kPageSize);
    run({{}, 0, lease.pages()}, Tokens(pages * kPageSize, -1));
  }

  SchedulerOptions options;
  std::vector<uint64_t> cache;
  std::deque<Tokens> uncollected;
  std::vector<Tokens> last_pages;  // Of each chunk of the latest batch.
  PagePool pool;
  Scheduler scheduler;
};

struct Outcome {
  void take(const Event& event) {
    EXPECT_FALSE(finish || cancelled);
    if (event.token) tokens.push_back(*event.token);
    finish = event.finish;
  }

  Tokens tokens;  // The prompt's too.
  std::optional<FinishReason> finish{};
  bool cancelled = false;
};

Outcome run_alone(const Tokens& prompt, const GenerateOptions& options, SchedulerOptions limits) {
  limits.step_tokens = limits.max_context;
  limits.overlap = false;
  Engine engine(ceil_div(limits.max_context, kPageSize), limits);
  Outcome outcome{prompt};
  engine.scheduler.add(0, prompt, options);
  while (!engine.scheduler.idle()) {
    for (const Event& event : engine.scheduler.step()) outcome.take(event);
  }
  return outcome;
}

void check_random_work(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const int64_t pages = 1 + below(14);
  const int64_t max_context = std::min<int64_t>(pages, 6) * kPageSize - below(3);
  const int64_t step_tokens = 1 + below(70);
  Engine engine(pages, {.max_context = max_context,
                        .step_tokens = step_tokens,
                        .stop_tokens = {0},
                        .overlap = seed % 2 == 1,
                        .max_batch = 1 + below(std::min<int64_t>(step_tokens, 12)),
                        .batch_invariant = seed % 4 >= 2});
  std::vector<Outcome> actual;
  std::vector<Outcome> expected;
  const auto step = [&] {
    for (const Event& event : engine.scheduler.step()) actual.at(event.request).take(event);
  };

  for (int turn = 0; turn < 300; ++turn) {
    const int64_t action = below(40);
    if (action < 3 || actual.empty()) {
      // Most prompts start as an earlier sequence does, and many are the same.
      Tokens prompt = actual.empty() ? Tokens() : actual[below(std::ssize(actual))].tokens;
      if (below(2) == 0) prompt.resize(below(std::ssize(prompt) + 1));
      for (int64_t count = below(3) * below(12); count > 0; --count) {
        prompt.push_back(static_cast<int32_t>(below(2)));
      }
      prompt.resize(std::clamp<int64_t>(std::ssize(prompt), 1, max_context));
      const GenerateOptions options{
          .max_tokens = below(80), .seed = below(2), .ignore_eos = below(2) == 0};
      engine.scheduler.add(std::ssize(actual), prompt, options);
      actual.push_back({prompt});
      expected.push_back(run_alone(prompt, options, engine.options));
    } else if (action == 3) {
      const RequestId id = below(std::ssize(actual));
      engine.scheduler.cancel(id);
      actual[id].cancelled = true;
    } else if (action == 4) {
      engine.borrow(below(pages + 1));
    } else {
      step();
    }
  }
  for (int64_t left = 4 * max_context * std::ssize(actual); !engine.scheduler.idle(); --left) {
    ASSERT_GT(left, 0) << "no progress";
    step();
  }

  EXPECT_EQ(engine.pool.available(), pages);
  for (size_t id = 0; id < actual.size(); ++id) {
    if (actual[id].cancelled) {
      expected[id].tokens.resize(actual[id].tokens.size(), -1);
    } else {
      EXPECT_EQ(actual[id].finish, expected[id].finish) << "request " << id;
    }
    EXPECT_EQ(actual[id].tokens, expected[id].tokens) << "request " << id;
  }
}

TEST(SchedulerProperties, EveryRequestGivesWhatItGivesAloneAndEveryPageComesBack) {
  for (uint64_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check_random_work(seed);
  }
}

}  // namespace
}  // namespace trine
