#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>
#include <string>

#include "core/fail.h"

namespace trine {
namespace {

using Lines = std::vector<std::string>;

class Scheduling : public testing::Test {
 protected:
  static constexpr int64_t kPages = 8;
  static constexpr int64_t kMaxContext = 100;
  static constexpr int64_t kStepTokens = 32;

  // The prompt counts up from 100.
  RequestId add(int64_t length, const GenerateOptions& options) {
    std::vector<int32_t> prompt(length);
    std::iota(prompt.begin(), prompt.end(), 100);
    return scheduler_.add(prompt, options);
  }

  // Runs a step in which every draw gives `token`, and returns its events as text.
  Lines step(int32_t token) {
    const Batch batch = scheduler_.schedule();
    chunks_.clear();
    for (const Chunk& chunk : batch.chunks) {
      const int64_t end = chunk.position + std::ssize(chunk.tokens);
      EXPECT_GE(std::ssize(chunk.pages) * kPageSize, end);
      chunks_.push_back(concat("[", chunk.position, ", ", end, ") from ", chunk.tokens.front()));
    }
    draws_ = batch.draws;
    Lines events;
    for (const Event& event : scheduler_.update(std::vector(draws_.size(), token))) {
      const char* finish = event.finish == FinishReason::kStop ? " stop" : " length";
      events.push_back(concat(event.request, ":", event.token ? concat(" ", *event.token) : "",
                              event.finish ? finish : ""));
    }
    return events;
  }

  PagePool pool_{kPages};
  Scheduler scheduler_{pool_, kMaxContext, kStepTokens, {2, 5}};
  Lines chunks_;
  std::vector<Draw> draws_;
};

TEST_F(Scheduling, AnyStopTokenEndsARequest) {
  add(3, {.max_tokens = 10});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(step(8), Lines{"0: 8"});
  EXPECT_EQ(chunks_, Lines{"[3, 4) from 7"});
  EXPECT_EQ(step(5), Lines{"0: stop"});
  EXPECT_TRUE(scheduler_.idle());
  EXPECT_EQ(pool_.available(), kPages);
  add(3, {.max_tokens = 10});
  EXPECT_EQ(step(2), Lines{"1: stop"});
}

TEST_F(Scheduling, IgnoreEosRunsToMaxTokens) {
  add(3, {.max_tokens = 2, .ignore_eos = true});
  EXPECT_EQ(step(5), Lines{"0: 5"});
  EXPECT_EQ(step(2), Lines{"0: 2 length"});
  EXPECT_TRUE(scheduler_.idle());
}

TEST_F(Scheduling, LongPromptsAreReadInChunksUpToMaxContext) {
  add(kMaxContext - 1, {.max_tokens = 10});
  for (const char* chunk : {"[0, 32) from 100", "[32, 64) from 132", "[64, 96) from 164"}) {
    EXPECT_EQ(step(7), Lines{});
    EXPECT_EQ(chunks_, Lines{chunk});
  }
  EXPECT_EQ(step(7), Lines{"0: 7 length"});
  EXPECT_EQ(chunks_, Lines{"[96, 99) from 196"});
  EXPECT_EQ(draws_.at(0).row, 2);
}

TEST_F(Scheduling, NoRoomForATokenEndsAtOnce) {
  add(3, {.max_tokens = 0});
  add(kMaxContext, {});
  EXPECT_FALSE(scheduler_.idle());
  EXPECT_EQ(step(7), (Lines{"0: length", "1: length"}));
  EXPECT_EQ(chunks_, Lines{});
  EXPECT_TRUE(scheduler_.idle());
}

TEST_F(Scheduling, DecodingNeverWaitsBehindAPrompt) {
  add(4, {.max_tokens = 8});
  add(64, {.max_tokens = 8});
  add(2, {.max_tokens = 8});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(chunks_, (Lines{"[0, 4) from 100", "[0, 28) from 100"}));
  EXPECT_EQ(step(8), Lines{"0: 8"});
  EXPECT_EQ(chunks_, (Lines{"[4, 5) from 7", "[28, 59) from 128"}));
  EXPECT_EQ(step(9), (Lines{"0: 9", "1: 9", "2: 9"}));
  ASSERT_EQ(draws_.size(), 3U);
  EXPECT_EQ(draws_[0].row, 0);
  EXPECT_EQ(draws_[1].row, 5);
  EXPECT_EQ(draws_[2].row, 7);
}

TEST_F(Scheduling, RequestsWaitForPagesInOrder) {
  add(2, {.max_tokens = 78});
  add(2, {.max_tokens = 62});
  add(2, {.max_tokens = 2});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(pool_.available(), 3);
  EXPECT_EQ(step(5), Lines{"0: stop"});
  EXPECT_EQ(step(7), (Lines{"1: 7", "2: 7"}));
}

TEST_F(Scheduling, RunningRequestsShareNoPage) {
  for (int i = 0; i < 4; ++i) add(2, {.max_tokens = 30});
  std::set<int32_t> pages;
  for (const Chunk& chunk : scheduler_.schedule().chunks)
    pages.insert(chunk.pages.begin(), chunk.pages.end());
  EXPECT_EQ(pages, (std::set<int32_t>{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST_F(Scheduling, CancelReturnsPages) {
  const RequestId running = add(2, {});
  const RequestId waiting = add(2, {});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  const RequestId ended = add(2, {.max_tokens = 0});
  EXPECT_LT(pool_.available(), kPages);
  for (const RequestId id : {running, waiting, ended, running}) scheduler_.cancel(id);
  EXPECT_EQ(pool_.available(), kPages);
  EXPECT_TRUE(scheduler_.idle());
}

TEST_F(Scheduling, DrawsCarryTheOptionsAndFollowTheSeed) {
  for (const uint64_t seed : {1, 1, 2}) {
    add(2, {.max_tokens = 4, .temperature = 0.5F, .top_k = 40, .top_p = 0.75F, .seed = seed});
  }
  step(7);
  ASSERT_EQ(draws_.size(), 3U);
  const float uniform = draws_[0].settings[kUniform];
  EXPECT_TRUE(uniform >= 0 && uniform < 1) << uniform;
  EXPECT_EQ(draws_[1].settings, (std::array{0.5F, 40.0F, 0.75F, uniform}));
  EXPECT_NE(draws_[2].settings[kUniform], uniform);
  step(7);
  EXPECT_NE(draws_.at(0).settings[kUniform], uniform);
}

TEST(SchedulerLimits, ABatchHoldsAtMostMaxSequences) {
  PagePool pool(1000);
  Scheduler scheduler(pool, 100, 1000, {});
  for (int i = 0; i < kMaxSequences + 5; ++i) scheduler.add(std::array{1, 2}, {.max_tokens = 1});
  EXPECT_EQ(std::ssize(scheduler.schedule().chunks), kMaxSequences);
}

}  // namespace
}  // namespace trine
