// What the decoder does for a GPU's sake must change no token. The CPU gives a token the same bits
// in any batch, so here it stands in for the GPU, and is compared with its own plain run.
#include "engine/decoder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "engine/scheduler.h"
#include "harness/golden.h"
#include "io/tensor_source.h"

namespace trine::test {
namespace {

using Texts = std::vector<std::vector<int32_t>>;

struct WatchedDecoder : Decoder {
  using Decoder::Decoder;

  void submit(const Batch& batch) override {
    if (before_submit) before_submit();
    Decoder::submit(batch);
  }

  std::function<void()> before_submit;
};

class Decoding : public testing::Test {
 protected:
  static constexpr DecoderSizes kSizes{
      .pages = 64, .max_context = 64, .step_tokens = 64, .max_batch = 20};

  // Request i has a prompt of i % 3 + 1 tokens and gets i + 4 more, so every batch size occurs. The
  // first few defer their draws.
  Texts generate(int requests, StepTraits traits, const std::function<void()>& before_submit = {}) {
    WatchedDecoder decoder(context_, spec_, weights_, kSizes, std::move(traits));
    decoder.before_submit = before_submit;
    PagePool pool(kSizes.pages);
    RunQueue queue(pool, {kSizes.max_context, kSizes.step_tokens, kSizes.max_batch});
    Scheduler scheduler(queue, decoder, {.overlap = true});
    for (int id = 0; id < requests; ++id) {
      GenerateOptions options{.max_tokens = id + 4, .temperature = 1.5F, .seed = id};
      if (id == 0) options.logprobs = 2;
      if (id == 1) options.repetition_penalty = 3;
      scheduler.add(id, {std::vector<int32_t>(id % 3 + 1, 300 + id), options});
    }
    Texts texts(requests);
    while (!scheduler.idle()) {
      for (const Event& event : scheduler.step()) {
        texts[event.request].push_back(event.token.value_or(-1));
        if (event.logprobs) texts[event.request].push_back(event.logprobs->top.at(1).token);
      }
    }
    return texts;
  }

  std::unique_ptr<TensorSource> source_ =
      open_tensor_source(data_folder() / "../../examples/story_model/model");
  ModelSpec spec_ = read_spec(*source_);
  Context context_{Device::cpu(), {.threads = 1}};
  Weights weights_ = load_weights(context_, spec_, *source_, DType::kF32, {});
};

TEST_F(Decoding, PaddingChangesNoToken) {
  StepTraits padded = StepTraits::of(context_);
  padded.costly = true;
  EXPECT_EQ(generate(19, padded), generate(19, StepTraits::of(context_)));
}

// Wrong RoPE frequencies make a step and those after it leave garbage, in their tokens and in the
// cache. The fault is mended when the decoder hears of it.
TEST_F(Decoding, StepsThatGiveUpRunAgain) {
  const std::span frequencies(static_cast<float*>(weights_.rope_frequencies.view.data()),
                              weights_.rope_frequencies.view.elements());
  const std::vector right(frequencies.begin(), frequencies.end());
  const auto mend = [&] {
    const bool was_wrong = !std::ranges::equal(frequencies, right);
    std::ranges::copy(right, frequencies.begin());
    return was_wrong;
  };
  const auto generate_with_fault = [&](int period, const std::function<bool()>& has_given_up) {
    return generate(5, {.has_given_up = has_given_up}, [&, step = 0]() mutable {
      if (++step % period == 0) std::ranges::fill(frequencies, 2.0F);
    });
  };
  const Texts expected = generate(5, StepTraits::of(context_));
  for (const int period : {1, 2, 3}) EXPECT_EQ(generate_with_fault(period, mend), expected);
  EXPECT_NE(generate_with_fault(3, [] { return false; }), expected);
}

}  // namespace
}  // namespace trine::test
