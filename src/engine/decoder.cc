#include "engine/decoder.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace trine {
namespace {

// The inputs are an array of 32-bit words, in which a SampleRow starts on an even one.
constexpr int64_t kSampleWords = sizeof(SampleRow) / sizeof(int32_t);
constexpr int64_t kSampleAlignment = alignof(SampleRow) / sizeof(int32_t);

}  // namespace

Decoder::Decoder(const Context& context, const ModelSpec& spec, Weights weights,
                 const DecoderSizes& sizes)
    : context_(context), sizes_(sizes), network_(context, spec, std::move(weights), sizes) {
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

// All the inputs go to the device in one copy. Their offsets depend only on the numbers of tokens,
// chunks and draws, so a plan that runs again finds them in the same places. The token ids come
// first, where the previous batch left its draws. The page table comes last and is stored by
// columns, so that only the columns in use are copied.
Network::Inputs Decoder::upload_inputs(const Batch& batch) {
  const int64_t seqs = std::ssize(batch.chunks);
  const int64_t draws = std::ssize(batch.draws);
  int64_t tokens = 0;
  int64_t columns = 0;
  for (const Chunk& chunk : batch.chunks) {
    tokens += std::ssize(chunk.tokens);
    columns = std::max(columns, ceil_div(chunk.position + std::ssize(chunk.tokens), kPageSize));
  }

  const int64_t indices = round_up(3 * tokens + 2 * seqs + 1 + draws, kSampleAlignment);
  host_inputs_.assign(indices + draws * kSampleWords + columns * seqs, 0);
  int64_t used = 0;
  const auto carve = [&](const Dims& shape) {
    const Tensor tensor(static_cast<int32_t*>(inputs_.view.data()) + used, DType::kI32, shape,
                        context_.device());
    return std::pair(tensor, host_inputs_.data() + std::exchange(used, used + tensor.elements()));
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
  for (const Draw& draw : batch.draws) {
    *row++ = draw.row;
    std::memcpy(sample_words, &draw.sample, sizeof(SampleRow));
    sample_words += kSampleWords;
  }

  const int64_t kept = batch.follows ? tokens : 0;
  upload(context_, host_inputs_.data() + kept,
         inputs_.view.slice(0, kept, std::ssize(host_inputs_)));
  return {.ids = ids,
          .positions = positions,
          .slots = slots,
          .seq_lens = lengths,
          .page_table = table.permute({1, 0}),
          .q_starts = tokens == seqs ? std::nullopt : std::optional(starts),
          .draw_rows = rows,
          .samples = {static_cast<const SampleRow*>(samples.data()), batch.draws.size()},
          .drawn = ids.slice(0, 0, draws)};
}

// Decode steps repeat, so each shape is planned and compiled once.
void Decoder::decode(const Network::Inputs& inputs) {
  std::function<void()>& compiled = compiled_[{inputs.ids.size(0), inputs.page_table.size(1)}];
  if (!compiled) {
    StepPlan plan;
    network_.forward({context_, plan}, inputs);
    compiled = compile(context_, std::move(plan));
  }
  compiled();
}

void Decoder::submit(const Batch& batch) {
  const Network::Inputs inputs = upload_inputs(batch);
  const bool only_decodes = !inputs.q_starts && inputs.drawn.size(0) == inputs.ids.size(0);
  // Other steps seldom repeat, so their ops are launched as they are checked.
  only_decodes ? decode(inputs) : network_.forward(context_, inputs);
  Pending& pending = pending_[submitted_ % 2];
  pending.draws = inputs.drawn.size(0);
  pending.readback->start(inputs.drawn.data(), pending.draws * sizeof(int32_t));
  ++submitted_;
}

std::vector<int32_t> Decoder::collect() {
  const Pending& pending = pending_[collected_++ % 2];
  const auto* tokens = static_cast<const int32_t*>(pending.readback->finish());
  return {tokens, tokens + pending.draws};
}

}  // namespace trine
