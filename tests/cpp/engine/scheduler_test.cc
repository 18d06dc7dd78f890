#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <numeric>
#include <string>

#include "core/fail.h"

namespace trine {
namespace {

using Lines = std::vector<std::string>;

class Scheduling : public testing::Test, public Runner {
 protected:
  static constexpr int64_t kPages = 8;
  static constexpr int64_t kMaxContext = 100;
  static constexpr int64_t kStepTokens = 32;
  static constexpr int64_t kSharedStepTokens = 8;
  static constexpr int64_t kMaxBatch = 30;

  explicit Scheduling(bool overlap = false, int64_t pages = kPages, int64_t rows = kStepTokens,
                      bool invariant = false)
      : pool_(pages),
        queue_(pool_, {kMaxContext, rows, kMaxBatch, invariant}),
        scheduler_(queue_, *this, {{2, 5}, overlap, kSharedStepTokens}) {}

  // The prompt counts up from `first`. The request has the fixture's caller and mask.
  RequestId add(int64_t length, const GenerateOptions& options, int32_t first = 100) {
    std::vector<int32_t> prompt(length);
    std::iota(prompt.begin(), prompt.end(), first);
    scheduler_.add(next_id_,
                   {.prompt = prompt, .options = options, .caller = caller_, .mask = mask_});
    return next_id_++;
  }

  // Runs a step in which every draw gives `token`, and returns its events as text.
  Lines step(int32_t token) {
    token_ = token;
    chunks_.clear();
    Lines events;
    for (const Event& event : scheduler_.step()) {
      const char* finish = event.finish == FinishReason::kStop    ? " stop"
                           : event.finish == FinishReason::kError ? " error"
                                                                  : " length";
      events.push_back(concat(event.request, ":", event.token ? concat(" ", *event.token) : "",
                              event.finish ? finish : ""));
    }
    return events;
  }

  void submit(const Batch& batch) override {
    for (const Chunk& chunk : batch.chunks) {
      const int64_t end = chunk.position + std::ssize(chunk.tokens);
      chunks_.push_back(concat("[", chunk.position, ", ", end, ") ",
                               batch.follows ? "follows" : concat("from ", chunk.tokens.front())));
    }
    order_ = batch.order;
    draws_ = batch.draws;
    uncollected_.push_back(draws_.size());
  }

  void draw(std::span<const Adjustment> /*adjustments*/) override {}

  std::vector<Drawn> collect() override {
    std::vector<Drawn> drawn(uncollected_.front(), {token_, failure_});
    uncollected_.pop_front();
    return drawn;
  }

  std::vector<Logprobs> score(std::span<const ScoredRow> rows) override {
    std::vector<Logprobs> scores;
    for (const ScoredRow& row : rows) scores.push_back({{row.next_token, -1}});
    return scores;
  }

  void logits(int64_t /*first_row*/, int64_t /*rows*/, float* /*out*/) override {}

  void preempt(RequestId id) { queue_.preempt(*queue_.find(id)); }

  PagePool pool_;
  RunQueue queue_;
  Scheduler scheduler_;
  CallerId caller_ = 0;
  Mask mask_;
  DrawFailure failure_ = DrawFailure::kNone;
  RequestId next_id_ = 0;
  int32_t token_ = 0;
  Lines chunks_;
  SumOrder order_ = SumOrder::kFree;
  std::vector<Draw> draws_;
  std::deque<size_t> uncollected_;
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

TEST_F(Scheduling, AsManyStartAsThePoolIsSaidToHold) {
  for (int request = 0; request < kPages; ++request) add(3, {.max_tokens = 4});
  EXPECT_EQ(std::ssize(step(7)), RunQueue::sequences_held(kPages, 3));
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
  add(20, {});
  add(90, {}, 200);
  add(2, {});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(pool_.available(), kPages - 2);
  EXPECT_EQ(step(5), Lines{"0: stop"});
  step(7);
  step(7);
  EXPECT_EQ(step(7), (Lines{"1: 7", "2: 7"}));
}

TEST_F(Scheduling, TheYoungestGivesWayAndRereadsOnlyWhatItLost) {
  add(16, {.max_tokens = 60});
  add(16, {.max_tokens = 60}, 200);
  for (int i = 0; i < 49; ++i) EXPECT_EQ(step(7), (Lines{"0: 7", "1: 7"}));
  EXPECT_EQ(pool_.available(), 0);
  for (int i = 49; i < 59; ++i) EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(step(7), Lines{"0: 7 length"});
  EXPECT_EQ(step(8), Lines{"1: 8"});
  EXPECT_EQ(chunks_, Lines{"[48, 65) from 7"});
}

TEST_F(Scheduling, TheNextTurnReusesFullPagesOfPromptAndAnswer) {
  add(31, {.max_tokens = 2});
  step(131);
  step(132);
  add(40, {.max_tokens = 1});
  step(7);
  EXPECT_EQ(chunks_, Lines{"[32, 40) from 132"});
  // The last token has to run, and the same tokens elsewhere are of no use.
  add(32, {.max_tokens = 1});
  add(17, {.max_tokens = 1}, 116);
  step(7);
  EXPECT_EQ(chunks_, (Lines{"[16, 32) from 116", "[0, 16) from 116"}));
}

TEST_F(Scheduling, CancelReturnsPages) {
  const RequestId running = add(20, {});
  const RequestId waiting = add(99, {});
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
  const float uniform = draws_[0].sample.uniform;
  EXPECT_TRUE(uniform >= 0 && uniform < 1) << uniform;
  const SampleRow& second = draws_[1].sample;
  EXPECT_EQ(std::tuple(second.options.temperature, second.options.top_k, second.options.top_p,
                       second.uniform),
            std::tuple(0.5F, 40, 0.75F, uniform));
  EXPECT_NE(draws_[2].sample.uniform, uniform);
  step(7);
  EXPECT_NE(draws_.at(0).sample.uniform, uniform);
}

TEST_F(Scheduling, SamplesOfOnePromptComputeItsFullPagesOnce) {
  for (int sample = 0; sample < 3; ++sample) add(20, {});
  add(3, {}, 500);
  EXPECT_EQ(step(7), (Lines{"0: 7", "3: 7"}));
  step(7);
  EXPECT_EQ(chunks_,
            (Lines{"[20, 21) from 7", "[3, 4) from 7", "[16, 20) from 116", "[16, 20) from 116"}));
}

TEST_F(Scheduling, ScoresAreReusedOnlyFromPagesThatHaveThem) {
  const GenerateOptions scoring{.max_tokens = 0, .prompt_logprobs = 0};
  add(25, {.max_tokens = 1});
  step(7);
  add(25, scoring);
  add(30, scoring);
  EXPECT_EQ(step(7), Lines{"1: length"});
  EXPECT_EQ(chunks_, Lines{"[0, 24) from 100"});
  EXPECT_EQ(step(7), Lines{"2: length"});
  EXPECT_EQ(chunks_, Lines{"[16, 29) from 116"});
  add(30, {.max_tokens = 0, .prompt_logprobs = 1});
  step(7);
  EXPECT_EQ(chunks_, Lines{"[0, 29) from 100"});
}

TEST_F(Scheduling, APromptTakesSmallChunksWhileAnotherCallerDecodes) {
  add(2, {.max_tokens = 3});
  step(7);
  caller_ = 1;
  add(60, {}, 200);
  step(7);
  EXPECT_EQ(chunks_, (Lines{"[2, 3) from 7", "[0, 8) from 200"}));
  step(7);
  step(7);
  EXPECT_EQ(chunks_, Lines{"[16, 48) from 216"});
}

TEST_F(Scheduling, AShortPromptPassesAnotherCallersLongOne) {
  add(90, {});
  step(7);
  caller_ = 1;
  add(5, {}, 200);
  EXPECT_EQ(step(7), Lines{"1: 7"});
  EXPECT_EQ(chunks_, (Lines{"[0, 5) from 200", "[32, 59) from 132"}));
}

TEST_F(Scheduling, ALateMaskStallsOnlyItsOwnRequest) {
  const Mask mask = std::make_shared<std::vector<uint32_t>>(1, 1);
  add(2, {});
  mask_ = mask;
  add(3, {});
  EXPECT_EQ(step(7), (Lines{"0: 7", "1: 7"}));
  EXPECT_EQ(step(8), Lines{"0: 8"});
  step(8);
  EXPECT_EQ(chunks_, Lines{"[3, 4) from 8"});
  scheduler_.allow(1, mask);
  EXPECT_EQ(step(9), (Lines{"0: 9", "1: 9"}));
  EXPECT_EQ(chunks_.back(), "[3, 4) from 7");
}

TEST_F(Scheduling, AStalledRequestGivesUpItsPages) {
  mask_ = std::make_shared<std::vector<uint32_t>>(1, 1);
  add(30, {});
  step(7);
  EXPECT_EQ(step(7), Lines{});
  mask_ = nullptr;
  add(99, {}, 200);
  step(7);
  EXPECT_EQ(chunks_, Lines{"[0, 32) from 200"});
}

TEST_F(Scheduling, PagesThatLedToNanAreNotReused) {
  failure_ = DrawFailure::kNotFinite;
  add(20, {});
  EXPECT_EQ(step(7), Lines{"0: error"});
  EXPECT_EQ(pool_.available(), kPages);
  add(20, {});
  step(7);
  EXPECT_EQ(chunks_, Lines{"[0, 20) from 100"});
}

struct RoomyScheduling : Scheduling {
  RoomyScheduling() : Scheduling(false, 1000, 1000) {}
};

TEST_F(RoomyScheduling, ABatchHoldsAtMostMaxBatchRequests) {
  for (int i = 0; i < kMaxBatch + 5; ++i) add(2, {.max_tokens = 1});
  EXPECT_EQ(std::ssize(step(7)), kMaxBatch);
}

TEST_F(RoomyScheduling, ACallerWithFewRequestsTakesAPlaceFromOneWithMany) {
  for (int i = 0; i < 3000; ++i) add(2, {});
  step(7);
  caller_ = 1;
  add(2, {.max_tokens = 1});
  const Lines events = step(7);
  EXPECT_EQ(std::ssize(events), kMaxBatch);
  EXPECT_EQ(events.back(), "3000: 7 length");
  EXPECT_EQ(step(7).back(), concat(kMaxBatch - 1, ": 7"));
}

TEST_F(RoomyScheduling, CallersWithNothingRunningTakeTurns) {
  for (caller_ = 0; caller_ <= kMaxBatch; ++caller_) {
    for (int i = 0; i < 2; ++i) add(1, {.max_tokens = 1});
  }
  EXPECT_EQ(step(7).back(), concat(2 * kMaxBatch - 2, ": 7 length"));
  EXPECT_EQ(step(7).back(), concat(2 * kMaxBatch, ": 7 length"));
}

TEST_F(RoomyScheduling, PromptsFillTheBatch) {
  for (int i = 0; i < 20; ++i) add(90, {}, 100 * i);
  EXPECT_EQ(step(7).size(), 11U);
  EXPECT_EQ(chunks_.back(), "[0, 10) from 1100");
}

struct OverlappedScheduling : Scheduling {
  OverlappedScheduling() : Scheduling(true) {}
};

TEST_F(OverlappedScheduling, DecodeStaysOneStepAheadUpToTheLastToken) {
  add(3, {.max_tokens = 4});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(chunks_, (Lines{"[0, 3) from 100", "[3, 4) from 7"}));
  EXPECT_EQ(step(8), Lines{"0: 8"});
  EXPECT_EQ(chunks_, Lines{"[4, 5) follows"});
  EXPECT_EQ(step(9), Lines{"0: 9"});
  EXPECT_EQ(chunks_, Lines{"[5, 6) follows"});
  EXPECT_EQ(step(6), Lines{"0: 6 length"});
  EXPECT_EQ(chunks_, Lines{});
}

TEST_F(OverlappedScheduling, RowsOfEndedRequestsAreDiscarded) {
  add(3, {});
  const RequestId cancelled = add(3, {.ignore_eos = true});
  add(3, {.ignore_eos = true});
  step(7);
  EXPECT_EQ(step(5), (Lines{"0: stop", "1: 5", "2: 5"}));
  scheduler_.cancel(cancelled);
  EXPECT_EQ(step(8), Lines{"2: 8"});
  EXPECT_EQ(chunks_, Lines{"[5, 6) from 8"});
  step(9);
  EXPECT_EQ(chunks_, Lines{"[6, 7) follows"});
}

TEST_F(OverlappedScheduling, ANewRequestWaitsOneStepAtMost) {
  add(3, {});
  step(7);
  step(7);
  add(3, {});
  EXPECT_EQ(step(7), Lines{"0: 7"});
  EXPECT_EQ(step(7), (Lines{"0: 7", "1: 7"}));
}

TEST_F(OverlappedScheduling, ARequestWaitsForThePrefixThatIsInFlight) {
  add(64, {.max_tokens = 1});
  step(7);
  add(65, {.max_tokens = 1});
  EXPECT_EQ(step(7), Lines{"0: 7 length"});
  EXPECT_EQ(chunks_, Lines{"[64, 65) from 164"});
}

struct InvariantScheduling : Scheduling {
  InvariantScheduling() : Scheduling(false, kPages, kStepTokens, true) {}

  void expect_step(SumOrder order, const Lines& chunks, const Lines& events) {
    EXPECT_EQ(step(7), events);
    EXPECT_EQ(chunks_, chunks);
    EXPECT_EQ(order_, order);
  }
};

TEST_F(InvariantScheduling, PrefillAndDecodeTakeTurns) {
  add(4, {.max_tokens = 8});
  add(61, {.max_tokens = 8}, 200);
  expect_step(SumOrder::kPrefill, {"[0, 4) from 100", "[0, 28) from 200"}, {"0: 7"});
  expect_step(SumOrder::kDecode, {"[4, 5) from 7"}, {"0: 7"});
  expect_step(SumOrder::kPrefill, {"[28, 60) from 228"}, {});
  expect_step(SumOrder::kDecode, {"[5, 6) from 7"}, {"0: 7"});
  expect_step(SumOrder::kPrefill, {"[60, 61) from 260"}, {"1: 7"});
  expect_step(SumOrder::kDecode, {"[6, 7) from 7", "[61, 62) from 7"}, {"0: 7", "1: 7"});
  expect_step(SumOrder::kDecode, {"[7, 8) from 7", "[62, 63) from 7"}, {"0: 7", "1: 7"});
}

TEST_F(InvariantScheduling, TheNextTurnReusesOnlyPagesOfThePrompt) {
  add(31, {.max_tokens = 2});
  step(131);
  step(132);
  add(40, {.max_tokens = 1});
  expect_step(SumOrder::kPrefill, {"[16, 40) from 116"}, {"1: 7 length"});
}

TEST_F(InvariantScheduling, APreemptedRequestDecodesItsTokensAgain) {
  add(20, {.max_tokens = 10});
  for (const int32_t token : {120, 121, 122}) step(token);
  preempt(0);
  expect_step(SumOrder::kPrefill, {"[16, 20) from 116"}, {});
  expect_step(SumOrder::kDecode, {"[20, 21) from 120"}, {});
  expect_step(SumOrder::kDecode, {"[21, 22) from 121"}, {});
  expect_step(SumOrder::kDecode, {"[22, 23) from 122"}, {"0: 7"});
}

TEST_F(InvariantScheduling, APreemptedRequestSharesNoPageThatWasPrefilledWithItsAnswer) {
  add(16, {.max_tokens = 30});
  for (int32_t token = 116; token < 136; ++token) step(token);
  add(33, {.max_tokens = 1});
  step(7);
  preempt(0);
  expect_step(SumOrder::kDecode, {"[16, 17) from 116"}, {});
}

}  // namespace
}  // namespace trine
