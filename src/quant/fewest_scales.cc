#include "quant/fewest_scales.h"

#include <utility>
#include <vector>

namespace trine {
namespace {

// One scale for each run of `run` blocks, or nothing if some run has two.
std::vector<float> merge_runs(std::span<const float> scales, int64_t run) {
  std::vector<float> merged;
  for (; !scales.empty(); scales = scales.subspan(run)) {
    float seen = 0;
    for (const float scale : scales.first(run)) {
      if (seen == 0) seen = scale;
      if (scale != 0 && scale != seen) return {};
    }
    merged.push_back(seen);
  }
  return merged;
}

}  // namespace

std::optional<GroupScales> fewest_scales(std::span<const float> scales, const Dims& shape,
                                         int64_t width) {
  const int64_t rows = shape[0];
  const int64_t blocks = ceil_div(shape[1], width);
  if (auto one = merge_runs(scales, rows * blocks); !one.empty()) {
    return GroupScales{{}, std::move(one)};
  }
  if (auto each = merge_runs(scales, blocks); !each.empty()) {
    return GroupScales{{rows}, std::move(each)};
  }
  if (shape[1] % width != 0) return std::nullopt;
  for (int64_t run = blocks / 2; run > 1; --run) {
    if (blocks % run != 0) continue;
    if (auto groups = merge_runs(scales, run); !groups.empty()) {
      return GroupScales{{rows, blocks / run}, std::move(groups)};
    }
  }
  return GroupScales{{rows, blocks}, {scales.begin(), scales.end()}};
}

}  // namespace trine
