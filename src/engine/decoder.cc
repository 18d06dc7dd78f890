#include "engine/decoder.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

namespace trine {
namespace {

// The inputs are an array of 32-bit words, in which a SampleRow starts on an even one.
constexpr int64_t kSampleWords = sizeof(SampleRow) / sizeof(int32_t);
constexpr int64_t kSampleAlignment = alignof(SampleRow) / sizeof(int32_t);
constexpr int64_t kInputAlignment = 64;

int64_t count_tokens(const Batch& batch) {
  int64_t tokens = 0;
  for (const Chunk& chunk : batch.chunks) tokens += std::ssize(chunk.tokens);
  return tokens;
}

// A guess runs as a sequence of its own on the same pages, and so has the very sums of decode.
std::vector<Chunk> one_for_each_token(const std::vector<Chunk>& chunks) {
  std::vector<Chunk> singles;
  for (const auto& [tokens, position, pages] : chunks) {
    for (int64_t i = 0; i < std::ssize(tokens); ++i)
      singles.push_back({tokens.subspan(i, 1), position + i, pages});
  }
  return singles;
}

}  // namespace

StepTraits StepTraits::of(const Context& context) {
  return {context.device().is_cuda(), [&context] { return trine::has_given_up(context); }};
}

Decoder::Decoder(const Context& context, const ModelSpec& spec, Weights weights,
                 const DecoderSizes& sizes, StepTraits traits)
    : context_(context),
      sizes_(sizes),
      traits_(std::move(traits)),
      network_(context, spec, std::move(weights), sizes),
      sampler_(context, sizes.max_batch, spec.vocab) {
  const int64_t for_failures = round_up(sizes.max_batch, kInputAlignment);
  const int64_t for_each_sequence = 3 + kSampleWords + ceil_div(sizes.max_context, kPageSize);
  const int64_t for_inputs =
      3 * sizes.step_tokens + sizes.max_batch * for_each_sequence + kSampleAlignment;
  buffer_ = Array::allocate(context, DType::kI32, {for_failures + for_inputs});
  inputs_ = buffer_.view.slice(0, for_failures, for_failures + for_inputs);
  indices_ = Array::allocate(context, DType::kI32, {2, sizes.max_batch});
  for (Pending& pending : pending_) {
    pending.readback = make_readback(context, 2 * sizes.max_batch * sizeof(int32_t));
    pending.logprobs =
        make_readback(context, sizes.max_batch * (1 + kMostAlternatives) * sizeof(TokenLogprob));
  }
}

// A narrow page table saves attention from launching idle blocks, but each width needs its own CUDA
// graph. So widths grow in steps of four.
int64_t Decoder::table_width(int64_t columns) const {
  int64_t width = 16;
  while (width < columns) width *= 4;
  return std::min(width, ceil_div(sizes_.max_context, kPageSize));
}

// Up to 8, the kernels' time depends on the exact batch. Larger ones go up to a multiple of 8, and
// past 64 to one of four sizes between each power of two and the next. The number of
// guesses changes at every step, so with those there are no small sizes.
int64_t Decoder::padded_rows(int64_t rows, bool has_guesses) const {
  if (!traits_.costly || (rows <= 8 && !has_guesses)) return rows;
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  return std::min(round_up(rows, std::max<int64_t>(power / 8, 8)), sizes_.max_batch);
}

// All the inputs go to the device in one copy. Their offsets depend only on the numbers of tokens,
// chunks and draws, so a plan that runs again finds them in the same places. The token ids come
// first, where the previous batch left its draws. The page table comes last and is stored by
// columns, so that only the columns in use are copied.
void Decoder::lay_out(const Batch& batch, Pending& pending) const {
  const int64_t padding =
      pending.decodes ? padded_rows(pending.draws, batch.has_guesses) - pending.draws : 0;
  const std::vector<Chunk> singles =
      batch.has_guesses ? one_for_each_token(batch.chunks) : std::vector<Chunk>();
  const std::vector<Chunk>& chunks = batch.has_guesses ? singles : batch.chunks;
  const int64_t seqs = std::ssize(chunks) + padding;
  const int64_t draws = pending.draws + padding;
  const int64_t tokens = count_tokens(batch) + padding;
  int64_t columns = 0;
  for (const Chunk& chunk : chunks) {
    columns = std::max(columns, ceil_div(chunk.position + std::ssize(chunk.tokens), kPageSize));
  }

  const int64_t indices = round_up(3 * tokens + 2 * seqs + 1 + draws, kSampleAlignment);
  pending.words.assign(indices + draws * kSampleWords + columns * seqs, 0);
  int64_t used = 0;
  const auto carve = [&](const Dims& shape) {
    const Tensor tensor(static_cast<int32_t*>(inputs_.data()) + used, DType::kI32, shape,
                        context_.device());
    return std::pair(tensor, pending.words.data() + std::exchange(used, used + tensor.elements()));
  };
  auto [ids, id] = carve({tokens});
  auto [positions, position] = carve({tokens});
  auto [slots, slot] = carve({tokens});
  auto [lengths, length] = carve({seqs});
  auto [starts, start] = carve({seqs + 1});
  auto [rows, row] = carve({draws});
  used = indices;
  auto [samples, sample_words] = carve({draws, kSampleWords});
  auto [table, entries] = carve({table_width(columns), seqs});
  for (const Chunk& chunk : chunks) {
    auto at = static_cast<int32_t>(chunk.position);
    for (const int32_t token : chunk.tokens) {
      *id++ = token;
      *slot++ = static_cast<int32_t>(chunk.pages[at / kPageSize] * kPageSize + at % kPageSize);
      *position++ = at++;
    }
    *length++ = at;
    start[1] = start[0] + static_cast<int32_t>(chunk.tokens.size());
    ++start;
    for (int64_t page = 0; page * kPageSize < at; ++page) entries[page * seqs] = chunk.pages[page];
    ++entries;
  }
  auto add_draw = [next_row = row, next_words = sample_words](const Draw& draw) mutable {
    *next_row++ = draw.row;
    std::memcpy(next_words, &draw.sample, sizeof(SampleRow));
    next_words += kSampleWords;
  };
  for (const Draw& draw : batch.draws) add_draw(draw);

  // A padding row has no slot, so it writes nothing, and no keys, so attention gives it zeros. Its
  // token is 0, and its draw is greedy.
  std::fill_n(slot, padding, -1);
  for (int64_t index = draws - padding; index < draws; ++index) {
    add_draw({static_cast<int32_t>(index), {}});
  }

  pending.inputs = {
      .ids = ids,
      .positions = positions,
      .slots = slots,
      .seq_lens = lengths,
      .page_table = table.permute({1, 0}),
      .q_starts = pending.decodes ? std::nullopt : std::optional(starts),
      .draw_rows = rows,
      .samples = {static_cast<const SampleRow*>(samples.data()), static_cast<size_t>(draws)},
      .screened = !batch.defers_draws && network_.head().screens(batch.draws),
      .rows_read_each_other = batch.has_guesses};
  const Tensor failures(static_cast<int32_t*>(inputs_.data()) - draws, DType::kI32, {draws},
                        context_.device());
  pending.outputs = {pending.inputs.samples, ids.slice(0, 0, draws), failures};
}

void Decoder::forward(const Launcher& to, const Pending& pending) const {
  network_.forward(to, pending.inputs);
  if (pending.defers_draws) return;
  sampler_.draw(to, network_.head().output(pending.outputs.tokens.size(0)), pending.outputs);
}

// Decode steps repeat, so each shape is planned and compiled once.
void Decoder::decode(const Pending& pending) {
  const StepShape shape{pending.inputs.ids.size(0), pending.inputs.page_table.size(1),
                        pending.inputs.screened, pending.defers_draws,
                        pending.inputs.rows_read_each_other};
  if (!compiled_.contains(shape)) {
    if (!traits_.costly) compiled_.clear();
    StepPlan plan;
    forward({context_, plan, pending.order}, pending);
    compiled_.emplace(shape, compile(context_, std::move(plan)));
  }
  compiled_.at(shape)();
}

void Decoder::launch(const Pending& pending) {
  upload(context_, pending.words.data() + pending.unknown_ids,
         inputs_.slice(0, pending.unknown_ids, std::ssize(pending.words)));
  // Other steps seldom repeat, so their ops are launched as they are checked.
  pending.decodes ? decode(pending) : forward({context_, pending.order}, pending);
  if (!pending.defers_draws || pending.has_adjustments) launch_draws(pending);
}

// Makes any deferred draws, and starts to read the results back.
void Decoder::launch_draws(const Pending& pending) {
  if (pending.defers_draws) {
    const Tensor logits = network_.head().output(pending.draws);
    const Sampler::Draws draws = pending.outputs.slice(0, pending.draws);
    sampler_.draw(logits, pending.adjustments, draws);
    if (const auto alternatives = pending.most_alternatives) {
      const Tensor logprobs = sampler_.log_probabilities(logits, draws.tokens, *alternatives);
      pending.logprobs->start(logprobs.data(), logprobs.elements() * sizeof(int32_t));
    }
  }
  const Tensor& failures = pending.outputs.failures;
  pending.readback->start(failures.data(), (failures.size(0) + pending.draws) * sizeof(int32_t));
}

void Decoder::submit(const Batch& batch) {
  Pending& pending = pending_[submitted_ % 2];
  pending.order = batch.order;
  pending.draws = std::ssize(batch.draws);
  pending.decodes = batch.order != SumOrder::kPrefill && pending.draws == count_tokens(batch);
  pending.unknown_ids = batch.follows ? pending.draws : 0;
  pending.defers_draws = batch.defers_draws;
  pending.has_adjustments = false;
  pending.alternatives.clear();
  pending.most_alternatives.reset();
  for (const Draw& draw : batch.draws) {
    pending.alternatives.push_back(draw.sample.options.logprobs);
    pending.most_alternatives = std::max(pending.most_alternatives, pending.alternatives.back());
  }
  lay_out(batch, pending);
  launch(pending);
  ++submitted_;
}

void Decoder::draw(std::span<const Adjustment> adjustments) {
  Pending& pending = pending_[(submitted_ - 1) % 2];
  pending.adjustments.assign(adjustments);
  pending.has_adjustments = true;
  launch_draws(pending);
}

std::vector<Drawn> Decoder::collect() {
  const uint64_t oldest = collected_++;
  const Pending& pending = pending_[oldest % 2];
  const auto* failures = static_cast<const int32_t*>(pending.readback->finish());
  while (traits_.has_given_up()) {
    synchronize(context_);  // The next batch may still be running a step that is about to go.
    compiled_.clear();
    for (uint64_t index = oldest; index < submitted_; ++index) launch(pending_[index % 2]);
    failures = static_cast<const int32_t*>(pending.readback->finish());
  }
  const int32_t* tokens = failures + pending.outputs.failures.size(0);
  // The next batch overwrites its ids with its draws, so to run again it needs them on the host.
  if (Pending& next = pending_[collected_ % 2]; collected_ < submitted_) {
    std::copy_n(tokens, std::exchange(next.unknown_ids, 0), next.words.begin());
  }
  std::vector<Drawn> drawn;
  drawn.reserve(pending.draws);
  for (int64_t draw = 0; draw < pending.draws; ++draw) {
    drawn.push_back({tokens[draw], static_cast<DrawFailure>(failures[draw])});
  }
  if (const auto most = pending.most_alternatives) {
    const auto* logprobs = static_cast<const TokenLogprob*>(pending.logprobs->finish());
    for (int64_t draw = 0; draw < pending.draws; ++draw) {
      if (const auto alternatives = pending.alternatives[draw]) {
        drawn[draw].logprobs = logprobs_from(logprobs + draw * (1 + *most), *alternatives);
      }
    }
  }
  return drawn;
}

Tensor Decoder::upload_indices(std::span<const int32_t> indices, int64_t place) const {
  const Tensor list = indices_.view.select(0, place).slice(0, 0, std::ssize(indices));
  upload(context_, indices.data(), list);
  return list;
}

Tensor Decoder::latest_logits(std::span<const int32_t> rows) const {
  const Pending& latest = pending_[(submitted_ - 1) % 2];
  return network_.logits(latest.inputs.ids.size(0), upload_indices(rows, 0));
}

std::vector<Logprobs> Decoder::score(std::span<const ScoredRow> rows) {
  std::vector<Logprobs> scores;
  while (!rows.empty()) {
    const std::span part = rows.first(std::min<size_t>(rows.size(), sizes_.max_batch));
    std::vector<int32_t> indices;
    std::vector<int32_t> next_tokens;
    int64_t most = 0;
    for (const ScoredRow& row : part) {
      indices.push_back(row.row);
      next_tokens.push_back(row.next_token);
      most = std::max(most, row.alternatives);
    }
    const Tensor tokens = upload_indices(next_tokens, 1);
    std::vector<TokenLogprob> values(part.size() * (1 + most));
    download(context_, sampler_.log_probabilities(latest_logits(indices), tokens, most),
             values.data());
    for (size_t row = 0; row < part.size(); ++row) {
      scores.push_back(logprobs_from(&values[row * (1 + most)], part[row].alternatives));
    }
    rows = rows.subspan(part.size());
  }
  return scores;
}

void Decoder::logits(int64_t first_row, int64_t rows, float* out) {
  for (int64_t done = 0; done < rows; done += sizes_.max_batch) {
    std::vector<int32_t> indices(std::min(rows - done, sizes_.max_batch));
    std::iota(indices.begin(), indices.end(), static_cast<int32_t>(first_row + done));
    const Tensor logits = latest_logits(indices);
    download(context_, logits, out + done * logits.size(1));
  }
}

}  // namespace trine
