// The C++ interface is a Session with a single job.
#include "trine/model.h"

#include <utility>

#include "engine/session.h"

namespace trine {

struct Model::State {
  State(const std::filesystem::path& folder, const ModelOptions& options)
      : session(folder, options) {}

  Session session;
  Session::Job job{session, Session::Job::Owner::kProcess};
};

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Model Model::load(const std::filesystem::path& folder, const ModelOptions& options) {
  return Model(std::make_unique<State>(folder, options));
}

const ModelInfo& Model::info() const { return state_->session.info(); }

void Model::logits(std::span<const int32_t> tokens, std::span<float> out,
                   const Progress& progress) {
  state_->session.logits(tokens, out, progress);
}

std::vector<std::vector<float>> Model::score(std::span<const std::vector<int32_t>> sequences,
                                             const Progress& progress) {
  return state_->session.score(sequences, progress);
}

RequestId Model::add(std::span<const int32_t> prompt, const GenerateOptions& options) {
  return state_->job.add(
      {.prompts = {{prompt.begin(), prompt.end()}}, .options = options, .is_own_caller = true});
}

std::vector<Event> Model::step() { return state_->job.poll(); }

void Model::cancel(RequestId request) { state_->job.cancel(request); }

bool Model::idle() const { return state_->job.idle(); }

}  // namespace trine
