#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "trine/error.h"
#include "trine/export.h"
#include "trine/generate_options.h"
#include "trine/tensor.h"

namespace trine {

// A callback that is told how much of a long call is done. If it throws, the call stops.
using Progress = std::function<void(size_t done, size_t total)>;

enum class Quantize { kNone, kInt8, kInt4 };

// kLookup guesses that the text will go on as it did where its last tokens came before.
enum class Draft { kNone, kLookup };

struct ModelOptions {
  // By default the first GPU that trine can use, and otherwise the CPU.
  std::optional<Device> device{};
  // The type of the activations and the KV cache. By default both are bf16 on the GPU, and the CPU
  // has f32 activations with a bf16 cache.
  std::optional<DType> dtype{};
  // The longest sequence, in tokens. By default the checkpoint's, or as much as the cache holds.
  std::optional<int64_t> max_context{};
  // The size of the KV cache. By default it holds max_context, 32,768 tokens, or 256 tokens for
  // each sequence of max_batch, whichever is most, in at most half of the free memory.
  std::optional<size_t> cache_bytes{};
  // The CPU threads that run the model, and the most that load it. 0 takes a context's default.
  int threads = 0;
  // Reports the progress of loading, in bytes of the checkpoint.
  Progress progress{};
  // Rounds the dense matrices to integer weights as they load.
  Quantize quantize = Quantize::kNone;
  // The most requests in one step, from 1 to 4,096. By default 512 on the GPU and 128 on the CPU.
  std::optional<int64_t> max_batch{};
  // Keeps a 4-bit copy of a large head, through which a step finds the few tokens that can be
  // drawn. Only their logits are computed from the exact head.
  bool screen_head = true;
  // Makes a request's tokens independent of the other requests on the GPU too, as they always are
  // on the CPU.
  bool batch_invariant = false;
  // Speculative decoding: a step also runs guessed tokens, and keeps those that it would have
  // drawn.
  Draft draft = Draft::kNone;
};

struct ModelInfo {
  std::string architecture;
  Device device;
  std::string device_description;  // As Context::description() gives it.
  DType dtype = DType::kF32;
  DType cache_dtype = DType::kF32;
  int64_t vocab = 0;
  int64_t layers = 0;
  int64_t parameters = 0;
  int64_t ternary_parameters = 0;
  int64_t max_context = 0;
  int64_t cache_tokens = 0;  // What the KV cache holds, over all sequences.
  int64_t step_tokens = 0;   // The most tokens in one step's batch.
  size_t weight_bytes = 0;
  size_t cache_bytes = 0;
  // What the user should know about how the model was loaded, one line for each thing. Usually
  // empty.
  std::string warnings{};
  int64_t max_batch = 0;  // The most requests in one step's batch.
};

using RequestId = int64_t;

enum class FinishReason {
  kStop,    // The model gave an end-of-sequence token, or one of stop_token_ids.
  kLength,  // max_tokens or max_context was reached.
  kError,   // The event's `error` says why. Other requests go on.
};

// What one step did for one request. With a draft, a step may have several for it.
struct Event {
  RequestId request = 0;
  // The new token, if there is one. It is never a token that stops the request.
  std::optional<int32_t> token{};
  // Set in the request's last event.
  std::optional<FinishReason> finish{};
  // Those of the new token, if the options ask for them.
  std::optional<Logprobs> logprobs{};
  // Those of the prompt's next few tokens, from its second on. They are complete by the first event
  // that has a token or a finish, unless that is an error.
  std::vector<Logprobs> prompt_logprobs{};
  // How many of the prompt's tokens came from the prefix cache.
  int64_t cached_tokens = 0;
  std::string error{};
};

// A BitNet, Llama, Mistral, Qwen2 or Qwen3 model that takes and gives token ids, with continuous
// batching and prefix caching. One thread may use it at a time.
class TRINE_API Model {
 public:
  // Takes a folder with config.json and safetensors files, a GGUF file, or a folder with one GGUF
  // model. The files must not change while the model lives.
  static Model load(const std::filesystem::path& folder, const ModelOptions& options = {});

  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  const ModelInfo& info() const;

  // Fills out [tokens, vocab], row by row, through the same kernels as generation. `progress`
  // counts tokens.
  void logits(std::span<const int32_t> tokens, std::span<float> out, const Progress& progress = {});
  // For each sequence, the natural log of the probability of every token after the first. Like
  // logits(), it may be called between steps. Queued requests then share its batches, and the next
  // step() returns their events.
  std::vector<std::vector<float>> score(std::span<const std::vector<int32_t>> sequences,
                                        const Progress& progress = {});

  // Queues a request, which starts once the cache has room for its prompt. A prefix that the
  // cache still holds is not computed again. With options.n samples, it returns the first of n
  // consecutive ids.
  RequestId add(std::span<const int32_t> prompt, const GenerateOptions& options = {});
  // Runs one batch over the queued requests. A step that only prefills part of a prompt has no
  // events, unless its log-probabilities are wanted.
  std::vector<Event> step();
  // Does nothing if the request has ended.
  void cancel(RequestId request);
  // Whether every request has ended, and its last event has been returned.
  bool idle() const;

 private:
  struct State;
  explicit Model(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace trine
