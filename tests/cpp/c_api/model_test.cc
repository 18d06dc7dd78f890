// The engine's C interface against its C++ one, on a small random checkpoint.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "harness/c_api.h"
#include "trine/model.h"

namespace trine::test {
namespace {

constexpr int64_t kWidth = 64;  // Of every axis, the vocabulary too.
const std::vector<int32_t> kPrompt{5, 9, 2};

void write_checkpoint(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "config.json")
      << R"({"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64,
             "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 256})";
  std::string header;
  std::vector<float> data;
  Random random;
  for (const std::string name :
       {"lm_head", "model.embed_tokens", "model.norm", "input_layernorm", "self_attn.q_proj",
        "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "post_attention_layernorm",
        "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
    const bool in_layer = name != "lm_head" && !name.starts_with("model.");
    const Values values = name.ends_with("norm")
                              ? Values::filled({kWidth}, 1)
                              : random.normal({kWidth, kWidth}, DType::kF32, 0.125);
    const int64_t begin = std::ssize(data) * 4;
    data.insert(data.end(), values.data.begin(), values.data.end());
    header += concat(header.empty() ? "{\"" : ",\"", in_layer ? "model.layers.0." : "", name,
                     R"(.weight":{"dtype":"F32","shape":)", values.shape, R"(,"data_offsets":)",
                     Dims{begin, std::ssize(data) * 4}, "}");
  }
  header += '}';
  header.resize(2048, ' ');
  const uint64_t length = header.size();
  std::ofstream file(folder / "model.safetensors", std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  file.write(reinterpret_cast<const char*>(data.data()), std::ssize(data) * 4);
}

// Of one request, with -1 for an event that has no token.
using Tokens = std::vector<int32_t>;

class CModel : public CApiTest {
 protected:
  void SetUp() override {
    CApiTest::SetUp();
    write_checkpoint(folder);
    load_args.folder = folder.c_str();
    load_args.device = device();
  }

  void TearDown() override {
    std::filesystem::remove_all(folder);
    CApiTest::TearDown();
  }

  Owned<trine_model> load() const {
    trine_model* model = nullptr;
    EXPECT_TRUE(ok(trine_model_load(&load_args, &model)));
    return {model, trine_model_destroy};
  }

  Model load_cpp() const { return Model::load(folder, {.device = target().device}); }

  static trine_model_add_args prompt() {
    auto args = blank<trine_model_add_args>();
    args.prompt = kPrompt.data();
    args.prompt_length = kPrompt.size();
    return args;
  }

  Tokens generate(const trine_model_add_args& args, trine_finish finish = TRINE_FINISH_LENGTH) {
    const Owned<trine_model> model = load();
    int64_t request = -1;
    EXPECT_TRUE(ok(trine_model_add(model.get(), &args, &request)));
    Tokens tokens;
    auto event = blank<trine_event>();
    for (int32_t idle = 0; ok(trine_model_idle(model.get(), &idle)) && idle == 0;) {
      size_t count = 0;
      if (!ok(trine_model_step(model.get(), &count))) break;
      for (size_t i = 0; i < count; ++i) {
        EXPECT_EQ(event.finish, TRINE_FINISH_NONE);
        EXPECT_TRUE(ok(trine_model_get_event(model.get(), i, &event)));
        EXPECT_EQ(event.request, request);
        tokens.push_back(event.token);
      }
    }
    EXPECT_EQ(event.finish, finish) << trine_last_error();
    return tokens;
  }

  Tokens generate_cpp(const GenerateOptions& options) const {
    Model model = load_cpp();
    model.add(kPrompt, options);
    Tokens tokens;
    while (!model.idle()) {
      for (const Event& event : model.step()) tokens.push_back(event.token.value_or(-1));
    }
    return tokens;
  }

  const std::filesystem::path folder = concat(testing::TempDir(), "trine_c_model_", getpid());
  trine_model_load_args load_args = blank<trine_model_load_args>();
};
TRINE_ON_TARGETS(CModel, each_device());

TEST_P(CModel, ZerosGiveTheDefaultsAndPointersGiveZeros) {
  trine_model_add_args args = prompt();
  const Tokens greedy = generate(args);
  EXPECT_EQ(greedy.size(), 128);
  EXPECT_EQ(greedy, generate_cpp({}));

  const uint64_t seed = 0;
  args.temperature = 1.5F;
  EXPECT_NE(generate(args), generate(args));
  args.seed = &seed;
  EXPECT_EQ(generate(args), generate_cpp({.temperature = 1.5F, .seed = 0}));
  args.top_k = 9;
  args.top_p = 0.5F;
  EXPECT_EQ(generate(args),
            generate_cpp({.temperature = 1.5F, .top_k = 9, .top_p = 0.5F, .seed = 0}));
  const int64_t none = 0;
  args.max_tokens = &none;
  EXPECT_EQ(generate(args), Tokens{-1});
}

TEST_P(CModel, StopsUnlessToldNotTo) {
  trine_model_add_args args = prompt();
  const Tokens greedy = generate(args);
  std::ofstream(folder / "generation_config.json") << R"({"eos_token_id": )" << greedy.at(0) << '}';
  EXPECT_EQ(generate(args, TRINE_FINISH_STOP), Tokens{-1});
  args.ignore_eos = 1;
  EXPECT_EQ(generate(args), greedy);
}

TEST_P(CModel, TakesPenaltiesBiasAndStopTokens) {
  const std::vector<int32_t> tokens{3, 8};
  const std::vector<float> values{2, -INFINITY};
  const std::vector<LogitBias> bias{{3, 2}, {8, -INFINITY}};
  const uint64_t seed = 0;
  trine_model_add_args args = prompt();
  args.temperature = 1;
  args.seed = &seed;
  args.min_p = 0.25F;
  args.repetition_penalty = 1.5F;
  args.presence_penalty = 0.5F;
  args.frequency_penalty = 0.125F;
  args.logit_bias_tokens = tokens.data();
  args.logit_bias_values = values.data();
  args.logit_bias_count = 2;
  const Tokens drawn = generate(args);
  EXPECT_EQ(drawn, generate_cpp({.temperature = 1,
                                 .seed = 0,
                                 .min_p = 0.25F,
                                 .repetition_penalty = 1.5F,
                                 .presence_penalty = 0.5F,
                                 .frequency_penalty = 0.125F,
                                 .logit_bias = bias}));
  EXPECT_EQ(std::ranges::count(drawn, 8), 0);
  args.stop_token_ids = drawn.data();
  args.stop_token_count = 1;
  EXPECT_EQ(generate(args, TRINE_FINISH_STOP), Tokens{-1});

  Tokens all(kWidth);
  std::iota(all.begin(), all.end(), 0);
  const std::vector<float> bans(kWidth, -INFINITY);
  args.logit_bias_tokens = all.data();
  args.logit_bias_values = bans.data();
  args.logit_bias_count = kWidth;
  EXPECT_EQ(generate(args, TRINE_FINISH_ERROR), Tokens{-1});
}

TEST_P(CModel, GivesSamplesWithLogProbabilities) {
  const Owned<trine_model> model = load();
  const int64_t one = 1;
  const int64_t two = 2;
  trine_model_add_args args = prompt();
  args.n = 2;
  args.logprobs = &two;
  args.prompt_logprobs = &one;
  int64_t first = -1;
  size_t count = 0;
  ASSERT_TRUE(ok(trine_model_add(model.get(), &args, &first)));
  ASSERT_TRUE(ok(trine_model_step(model.get(), &count)));
  ASSERT_EQ(count, 2);
  auto event = blank<trine_event>();
  ASSERT_TRUE(ok(trine_model_get_event(model.get(), 1, &event)));
  EXPECT_EQ(event.request, first + 1);
  EXPECT_STREQ(event.error, "");
  ASSERT_EQ(event.logprob_count, 3);
  ASSERT_EQ(event.prompt_logprob_count, 4);
  EXPECT_EQ(event.logprobs[0].token, event.token);
  EXPECT_EQ(event.logprobs[1].token, event.token);
  EXPECT_LT(event.logprobs[2].logprob, event.logprobs[1].logprob);
  EXPECT_EQ(event.prompt_logprobs[2].token, kPrompt[2]);
  const std::vector<float> scores = load_cpp().score({&kPrompt, 1}).at(0);
  EXPECT_NEAR(event.prompt_logprobs[2].logprob, scores.at(1), 0.05);
}

TEST_P(CModel, CancelsARequest) {
  const Owned<trine_model> model = load();
  const trine_model_add_args args = prompt();
  int64_t request = -1;
  int32_t idle = -1;
  EXPECT_TRUE(fails(trine_model_add(model.get(), &args, nullptr), "request must not be null"));
  ASSERT_TRUE(ok(trine_model_add(model.get(), &args, &request)));
  ASSERT_TRUE(ok(trine_model_cancel(model.get(), request)));
  ASSERT_TRUE(ok(trine_model_idle(model.get(), &idle)));
  EXPECT_EQ(idle, 1);
  auto event = blank<trine_event>();
  EXPECT_TRUE(fails(trine_model_get_event(model.get(), 0, &event), "step's 0 events, got 0"));
}

TEST_P(CModel, GivesLogitsAndScores) {
  const Owned<trine_model> model = load();
  Model cpp = load_cpp();
  std::vector<float> actual(kPrompt.size() * kWidth);
  std::vector<float> expected = actual;
  const trine_model_logits_args logits{sizeof(logits), kPrompt.data(), kPrompt.size(),
                                       actual.data(), actual.size()};
  ASSERT_TRUE(ok(trine_model_logits(model.get(), &logits)));
  cpp.logits(kPrompt, expected);
  EXPECT_EQ(actual, expected);

  const std::vector<Tokens> sequences{kPrompt, {}, {7}, {1, 3}};
  const int32_t* starts[] = {kPrompt.data(), nullptr, sequences[2].data(), sequences[3].data()};
  size_t lengths[] = {3, 0, 1, 2};
  actual.resize(3);
  trine_model_score_args score{sizeof(score), starts, lengths, 4, actual.data(), 3};
  ASSERT_TRUE(ok(trine_model_score(model.get(), &score)));
  const auto scores = cpp.score(sequences);
  EXPECT_EQ(actual, (std::vector{scores[0][0], scores[0][1], scores[3][0]}));
  score.out_count = 2;
  EXPECT_TRUE(fails(trine_model_score(model.get(), &score), "out_count must be 3"));
  lengths[1] = 1;
  EXPECT_TRUE(fails(trine_model_score(model.get(), &score), "sequences[1] must not be null"));
  lengths[0] = SIZE_MAX;
  EXPECT_TRUE(fails(trine_model_score(model.get(), &score), "sequences[0] cannot have"));
}

TEST_P(CModel, LoadsWithOptions) {
  load_args.dtype = TRINE_DTYPE_F16;
  load_args.max_context = 100;
  load_args.cache_bytes = 160 * 2 * kWidth * 2;
  load_args.max_batch = 3;
  const Owned<trine_model> model = load();
  auto info = blank<trine_model_info>();
  ASSERT_TRUE(ok(trine_model_get_info(model.get(), &info)));
  EXPECT_STREQ(info.architecture, "LlamaForCausalLM");
  EXPECT_EQ(info.device, on_gpu() ? TRINE_DEVICE_CUDA : TRINE_DEVICE_CPU);
  EXPECT_EQ(info.device_description, Context(target().device).description());
  EXPECT_EQ(std::tuple(info.dtype, info.cache_dtype), std::tuple(load_args.dtype, load_args.dtype));
  EXPECT_EQ(std::tuple(info.vocab, info.layers, info.parameters, info.ternary_parameters),
            std::tuple(kWidth, 1, 9 * kWidth * kWidth + 3 * kWidth, 0));
  EXPECT_EQ(std::tuple(info.max_context, info.cache_tokens, info.cache_bytes, info.max_batch),
            std::tuple(100, 160, load_args.cache_bytes, 3));
  load_args.max_batch = -1;
  trine_model* refused = nullptr;
  EXPECT_TRUE(
      fails(trine_model_load(&load_args, &refused), "max_batch must be from 1 to 4096, got -1"));
}

TEST_P(CModel, QuantisesAsItLoads) {
  std::vector<size_t> bytes;
  for (load_args.quantize = 0; load_args.quantize <= TRINE_QUANTIZE_INT4; ++load_args.quantize) {
    const Owned<trine_model> model = load();
    auto info = blank<trine_model_info>();
    ASSERT_TRUE(ok(trine_model_get_info(model.get(), &info)));
    EXPECT_STREQ(info.warnings, "");
    bytes.push_back(info.weight_bytes);
  }
  // At this width, padding doubles the size of the codes.
  EXPECT_EQ(bytes[TRINE_QUANTIZE_INT8] - bytes[TRINE_QUANTIZE_INT4], 9 * kWidth * kWidth);
  EXPECT_NE(bytes[TRINE_QUANTIZE_INT8], bytes[TRINE_QUANTIZE_NONE]);
  trine_model* model = nullptr;
  EXPECT_TRUE(fails(trine_model_load(&load_args, &model), "a trine_quantize from 0 to 2, got 3"));
}

TEST_P(CModel, LoadingCanBeWatchedAndStopped) {
  size_t last = 0;
  load_args.user = &last;
  load_args.progress = [](void* user, size_t done, size_t total) -> int32_t {
    *static_cast<size_t*>(user) = done;
    return done == total;
  };
  trine_model* model = nullptr;
  EXPECT_TRUE(fails(trine_model_load(&load_args, &model),
                    "trine_model_load: progress asked to stop", TRINE_ERROR_STOPPED));
  EXPECT_EQ(last, (9 * kWidth * kWidth + 3 * kWidth) * sizeof(float));

  std::filesystem::remove(folder / "config.json");
  EXPECT_TRUE(fails(trine_model_load(&load_args, &model), "config.json", TRINE_ERROR_FILE));
  load_args.folder = nullptr;
  EXPECT_TRUE(fails(trine_model_load(&load_args, &model), "folder must not be null"));
}

}  // namespace
}  // namespace trine::test
