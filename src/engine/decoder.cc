#include "engine/decoder.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace trine {
namespace {

// The inputs are an array of 32-bit words, in which a SampleRow starts on an even one.
constexpr int64_t kSampleWords = sizeof(SampleRow) / sizeof(int32_t);
constexpr int64_t kSampleAlignment = alignof(SampleRow) / sizeof(int32_t);

int64_t count_tokens(const Batch& batch) {
  int64_t tokens = 0;
  for (const Chunk& chunk : batch.chunks) tokens += std::ssize(chunk.tokens);
  return tokens;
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
      network_(context, spec, std::move(weights), sizes) {
  const int64_t for_each_sequence = 3 + kSampleWords + ceil_div(sizes.max_context, kPageSize);
  inputs_ = Array::allocate(
      context, DType::kI32,
      {3 * sizes.step_tokens + sizes.max_batch * for_each_sequence + kSampleAlignment});
  for (Pending& pending : pending_) {
    pending.readback = make_readback(context, sizes.max_batch * sizeof(int32_t));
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
// past 64 to one of four sizes between each power of two and the next.
int64_t Decoder::padded_rows(int64_t rows) const {
  if (!traits_.costly || rows <= 8) return rows;
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  return std::min(round_up(rows, std::max<int64_t>(power / 8, 8)), sizes_.max_batch);
}

// All the inputs go to the device in one copy. Their offsets depend only on the numbers of tokens,
// chunks and draws, so a plan that runs again finds them in the same places. The token ids come
// first, where the previous batch left its draws. The page table comes last and is stored by
// columns, so that only the columns in use are copied.
void Decoder::lay_out(const Batch& batch, Pending& pending) const {
  const int64_t padding = pending.decodes ? padded_rows(pending.draws) - pending.draws : 0;
  const int64_t seqs = std::ssize(batch.chunks) + padding;
  const int64_t draws = pending.draws + padding;
  const int64_t tokens = count_tokens(batch) + padding;
  int64_t columns = 0;
  for (const Chunk& chunk : batch.chunks) {
    columns = std::max(columns, ceil_div(chunk.position + std::ssize(chunk.tokens), kPageSize));
  }

  const int64_t indices = round_up(3 * tokens + 2 * seqs + 1 + draws, kSampleAlignment);
  pending.words.assign(indices + draws * kSampleWords + columns * seqs, 0);
  int64_t used = 0;
  const auto carve = [&](const Dims& shape) {
    const Tensor tensor(static_cast<int32_t*>(inputs_.view.data()) + used, DType::kI32, shape,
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
  for (const Chunk& chunk : batch.chunks) {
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
  auto add_draw = [row = row, sample_words = sample_words](const Draw& draw) mutable {
    *row++ = draw.row;
    std::memcpy(sample_words, &draw.sample, sizeof(SampleRow));
    sample_words += kSampleWords;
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
      .drawn = ids.slice(0, 0, draws),
      .screened = network_.head().screens(batch.draws)};
}

// Decode steps repeat, so each shape is planned and compiled once.
void Decoder::decode(const Pending& pending) {
  const StepShape shape{pending.inputs.ids.size(0), pending.inputs.page_table.size(1),
                        pending.inputs.screened};
  if (!compiled_.contains(shape)) {
    if (!traits_.costly) compiled_.clear();
    StepPlan plan;
    network_.forward({context_, plan, pending.order}, pending.inputs);
    compiled_.emplace(shape, compile(context_, std::move(plan)));
  }
  compiled_.at(shape)();
}

void Decoder::launch(const Pending& pending) {
  upload(context_, pending.words.data() + pending.unknown_ids,
         inputs_.view.slice(0, pending.unknown_ids, std::ssize(pending.words)));
  // Other steps seldom repeat, so their ops are launched as they are checked.
  pending.decodes ? decode(pending) : network_.forward({context_, pending.order}, pending.inputs);
  pending.readback->start(pending.inputs.drawn.data(), pending.draws * sizeof(int32_t));
}

void Decoder::submit(const Batch& batch) {
  Pending& pending = pending_[submitted_ % 2];
  pending.order = batch.order;
  pending.draws = std::ssize(batch.draws);
  pending.decodes = batch.order != SumOrder::kPrefill && pending.draws == count_tokens(batch);
  pending.unknown_ids = batch.follows ? pending.draws : 0;
  lay_out(batch, pending);
  launch(pending);
  ++submitted_;
}

std::vector<int32_t> Decoder::collect() {
  const uint64_t oldest = collected_++;
  const Pending& pending = pending_[oldest % 2];
  const auto* tokens = static_cast<const int32_t*>(pending.readback->finish());
  while (traits_.has_given_up()) {
    synchronize(context_);  // The next batch may still be running a step that is about to go.
    compiled_.clear();
    for (uint64_t index = oldest; index < submitted_; ++index) launch(pending_[index % 2]);
    tokens = static_cast<const int32_t*>(pending.readback->finish());
  }
  // The next batch overwrites its ids with its draws, so to run again it needs them on the host.
  if (Pending& next = pending_[collected_ % 2]; collected_ < submitted_) {
    std::copy_n(tokens, std::exchange(next.unknown_ids, 0), next.words.begin());
  }
  return {tokens, tokens + pending.draws};
}

}  // namespace trine
