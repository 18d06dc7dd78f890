// The grouped linear layer. A task is a plain layer on one thread, with scratch of that thread's
// own: some tokens of one group, by some rows of its expert. So all the experts share one parallel
// loop. The rows are divided only where there are too few tasks without that, since each part
// prepares the tokens again.
#include <algorithm>
#include <cstring>
#include <vector>

#include "core/check.h"
#include "cpu/experts/kernels.h"
#include "runtime/parallel.h"

namespace trine::cpu {
namespace {

constexpr int64_t kMostTaskTokens = 192;
constexpr int64_t kTasksForEachThread = 4;

struct Tokens {
  int expert = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// So many rows of a matrix from `row`, and their columns from `column`.
Rows part_of(Rows matrix, int64_t row, int64_t count, int64_t column, int64_t width) {
  const int64_t offset = row * matrix.strides[0] + column * matrix.step;
  matrix.data = static_cast<std::byte*>(matrix.data) + offset * size_of(matrix.dtype);
  matrix.count = matrix.sizes[0] = count;
  matrix.width = width;
  return matrix;
}

size_t task_scratch(const Cpu& cpu, const GroupedLinearParams& params) {
  PackedLinearParams layer = params.layer;
  layer.x.count = layer.x.sizes[0] = std::min(layer.x.count, kMostTaskTokens);
  return round_up(params.is_dense() ? dense_linear_scratch(layer.x)
                                    : packed_linear_scratch({cpu.target}, layer),
                  kScratchAlignment);
}

// Checks the groups, and cuts each evenly into as few tasks as can hold it.
std::vector<Tokens> cut_groups(const GroupedLinearParams& params) {
  const int64_t rows = params.layer.x.count;
  if (const int64_t start = params.starts.at(0); start != 0) {
    fail("grouped_linear: starts[0] must be 0, got ", start);
  }
  std::vector<Tokens> pieces;
  int64_t begin = 0;
  for (int expert = 0; expert < params.experts; ++expert) {
    const int64_t end = params.starts.at(expert + 1);
    if (end < begin || end > rows) {
      fail("grouped_linear: starts[", expert + 1, "] must be from ", begin, " to the ", rows,
           " rows of x, got ", end);
    }
    for (int64_t left = ceil_div(end - begin, kMostTaskTokens); left > 0; --left) {
      pieces.push_back({expert, begin, ceil_div(end - begin, left)});
      begin += pieces.back().count;
    }
  }
  return pieces;
}

void multiply(const Cpu& cpu, const GroupedLinearParams& params, const Tokens& tokens, int64_t row,
              int64_t most_rows, std::byte* scratch) {
  PackedLinearParams layer = params.layer;
  WeightPanels& weight = layer.weight;
  weight = params.weight_from(tokens.expert, row);
  weight.rows = std::min(weight.rows, most_rows);
  weight.padded_rows = std::min(weight.padded_rows, most_rows);
  layer.x = part_of(layer.x, tokens.first, tokens.count, 0, weight.columns);
  layer.out = part_of(layer.out, tokens.first, tokens.count, row, weight.rows);
  if (!params.is_dense()) return packed_linear(cpu, layer, scratch);
  const Tensor floats(weight.data, params.dense_type, {weight.rows, weight.columns});
  dense_linear(cpu, {{{layer.x, rows_of(floats), layer.out}}}, scratch);
}

void clear_row(const Rows& out, int64_t row) {
  const int64_t item = size_of(out.dtype);
  const int64_t run = out.step == 1 ? out.width : 1;
  auto* first = static_cast<std::byte*>(out.data) + row * out.strides[0] * item;
  for (int64_t column = 0; column < out.width; column += run) {
    std::memset(first + column * out.step * item, 0, run * item);
  }
}

}  // namespace

size_t grouped_linear_scratch(const Cpu& cpu, const GroupedLinearParams& params) {
  return cpu.threads * task_scratch(cpu, params);
}

void grouped_linear(const Cpu& cpu, const GroupedLinearParams& params, std::byte* scratch) {
  const std::vector<Tokens> pieces = cut_groups(params);
  const Rows& out = params.layer.out;
  const int64_t routed = pieces.empty() ? 0 : pieces.back().first + pieces.back().count;
  parallel_for(threads_for(cpu.threads, (out.count - routed) * out.width), out.count - routed,
               [&](int64_t row, int) { clear_row(out, routed + row); });
  if (pieces.empty()) return;

  const int threads = threads_for(cpu.threads, routed * params.layer.x.width * out.width / 8);
  const int64_t wanted_parts =
      threads == 1 ? 1 : ceil_div(kTasksForEachThread * threads, std::ssize(pieces));
  const int64_t part_rows = round_up(ceil_div(out.width, wanted_parts), kPackedRowMultiple);
  const int64_t parts = ceil_div(out.width, part_rows);
  const size_t bytes = task_scratch(cpu, params);
  parallel_for(threads, std::ssize(pieces) * parts, [&](int64_t task, int thread) {
    multiply({cpu.target}, params, pieces[task / parts], task % parts * part_rows, part_rows,
             scratch + thread * bytes);
  });
}

}  // namespace trine::cpu
