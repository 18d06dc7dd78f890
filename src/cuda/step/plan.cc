#include "cuda/step/plan.h"

#include <algorithm>
#include <utility>

namespace trine::cuda {
namespace {

template <class Params>
const Params* stage_at(std::span<const Stage> stages, size_t index) {
  return index < stages.size() ? std::get_if<Params>(&stages[index].params) : nullptr;
}

bool gates_output_of(const PackedLinearParams& second, const PackedLinearParams& first) {
  return second.fusion.gated && second.x.data == first.out.data &&
         first.weight.rows == 2 * second.x.width;
}

// Matches the stages of one layer, whose projections are still to be planned.
std::optional<PersistentLayer> match_layer(std::span<const Stage> stages,
                                           const DeviceFacts& facts) {
  const auto* qkv = stage_at<PackedLinearParams>(stages, 0);
  const auto* rope = stage_at<RopeParams>(stages, 1);
  const auto* attention = stage_at<AttentionParams>(stages, 2);
  const auto* out = stage_at<PackedLinearParams>(stages, 3);
  const auto* gate_up = stage_at<PackedLinearParams>(stages, 4);
  const auto* down = stage_at<PackedLinearParams>(stages, 5);
  if (qkv == nullptr || rope == nullptr || attention == nullptr || out == nullptr ||
      gate_up == nullptr || down == nullptr) {
    return std::nullopt;
  }
  const std::optional<LeanPlan> lean = plan_lean(*rope, *attention, facts);
  const void* residual = qkv->x.data;
  const bool is_chain = rope->q.data == qkv->out.data && out->x.data == attention->out.data &&
                        out->out.data == residual && gate_up->x.data == residual &&
                        gates_output_of(*down, *gate_up) && down->out.data == residual &&
                        !qkv->fusion.gated && !out->fusion.gated && !gate_up->fusion.gated;
  const auto adds = [](const PackedLinearParams* params) {
    return params->fusion.accumulate && params->out.step == 1;
  };
  const auto is_bf16 = [](const PackedLinearParams* params) {
    return !params->fusion.accumulate && params->out.dtype == DType::kBF16;
  };
  if (!lean || rope->rows_read_each_other || !is_chain || !adds(out) || !adds(down) ||
      !is_bf16(qkv) || !is_bf16(gate_up))
    return std::nullopt;
  PersistentLayer layer{
      {{{*qkv, {}}, {*out, {}}, {*gate_up, {}}, {*down, {}}}}, *rope, *attention, *lean};
  layer.linears[PersistentLayer::kDown].params.fusion.gated = false;
  return layer;
}

int key_bytes(const PersistentPlan& plan) {
  return kPersistentKeyStages * LeanPlan::kRoundKeys * 2 * plan.layers.front().attention.dim * 2;
}

int64_t share_bytes(const LinearPlan& plan) {
  return int64_t{StreamLayout::kWarps} * plan.stream.warp_chunks * plan.stream.slot_bytes;
}

// Gives the projections two buffers that take turns, if those can hold a block's whole shares. The
// activations lie between them. Attention's keys take the place of the first buffer, which is idle
// then.
void plan_preloads(const DeviceFacts& facts, PersistentPlan& plan) {
  std::array<int64_t, 2> buffers{};
  int64_t activations = 0;
  for (const PersistentLayer& layer : plan.layers) {
    for (size_t index = 0; index < layer.linears.size(); ++index) {
      const StreamLayout& layout = layer.linears[index].plan.stream;
      buffers[index % 2] = std::max(buffers[index % 2], share_bytes(layer.linears[index].plan));
      activations = std::max<int64_t>(activations, layout.shared_bytes - layout.activations_at);
    }
  }
  constexpr int64_t kMostPrefetchedBytes = 256 << 10;
  plan.prefetches = std::max(buffers[0], buffers[1]) <= kMostPrefetchedBytes;
  const int64_t second_at =
      plan.rings_at + std::max<int64_t>(buffers[0] + activations, key_bytes(plan));
  plan.preloads = plan.layers.front().linears.front().params.int8 &&
                  second_at + buffers[1] <= facts.shared_limit() - kPersistentStaticBytes;
  if (!plan.preloads) return;
  plan.shared_bytes = static_cast<int>(second_at + buffers[1]);
  for (PersistentLayer& layer : plan.layers) {
    for (size_t index = 0; index < layer.linears.size(); ++index) {
      StreamLayout& layout = layer.linears[index].plan.stream;
      layout.ring_chunks = layout.warp_chunks;
      layout.ring_bytes = layout.warp_chunks * layout.slot_bytes;
      layout.rings_at = index % 2 == 0 ? plan.rings_at : static_cast<int>(second_at);
      layout.activations_at = plan.rings_at + static_cast<int>(buffers[0]);
    }
  }
}

// A block with no rows of q, k and v loads its keys while the others work on them, which saves more
// than the narrower product costs. Only integer sums may change their order for that.
DeviceFacts beside_attention(const PersistentLayer& layer, DeviceFacts facts) {
  const AttentionParams& attention = layer.attention;
  const int others =
      facts.multiprocessors - attention.seqs * attention.kv_heads * layer.lean.most_parts;
  const PackedLinearParams& qkv = layer.linears.front().params;
  if (qkv.int8 && 3 * others >= facts.multiprocessors &&
      qkv.weight.rows <= int64_t{others} * StreamLayout::kMaxPanels * kPanelRows)
    facts.multiprocessors = others;
  return facts;
}

// Plans every projection with its rings at plan.rings_at or later, and returns whether they all
// suit the kernel.
bool plan_projections(DeviceFacts facts, PersistentPlan& plan) {
  facts.shared_bytes = facts.shared_limit() - kPersistentStaticBytes;
  const PersistentLayer& front = plan.layers.front();
  for (PersistentLayer& layer : plan.layers) {
    for (int index = 0; index < PersistentLayer::kProjections; ++index) {
      PlannedLinear& linear = layer.linears[index];
      StreamOptions options{.compact = true, .least_rings_at = plan.rings_at};
      if (index == PersistentLayer::kGateUp)
        options.gate = layer.linears[PersistentLayer::kDown].params.fusion.gate;
      const std::optional<LinearPlan> stream = plan_stream(
          linear.params, index == PersistentLayer::kQkv ? beside_attention(layer, facts) : facts,
          options);
      if (!linear.params.fused || !stream || stream->token_blocks > 1 ||
          stream->row_blocks > facts.multiprocessors)
        return false;
      linear.plan = *stream;
      // A thread keeps only one element of the residual stream.
      const bool holds_residual =
          linear.params.x.count << stream->stream.row_shift <= int64_t{32} * StreamLayout::kWarps;
      if (stream->arithmetic.operand != front.linears.front().plan.arithmetic.operand ||
          (linear.params.fusion.accumulate && !holds_residual)) {
        return false;
      }
      plan.rings_at = std::max(plan.rings_at, stream->stream.rings_at);
      plan.shared_bytes = std::max(plan.shared_bytes, stream->stream.shared_bytes);
    }
    if (layer.attention.dim != front.attention.dim || layer.rope.q.dtype != DType::kBF16)
      return false;
  }
  plan.shared_bytes = std::max(plan.shared_bytes, plan.rings_at + key_bytes(plan));
  return true;
}

}  // namespace

std::optional<std::array<PlannedLinear, 2>> move_gate(std::span<const Stage> stages,
                                                      const DeviceFacts& facts) {
  const auto* first = stage_at<PackedLinearParams>(stages, 0);
  const auto* second = stage_at<PackedLinearParams>(stages, 1);
  if (first == nullptr || second == nullptr || !gates_output_of(*second, *first))
    return std::nullopt;
  const std::optional<LinearPlan> gated = plan_gated_linear(*first, facts, second->fusion.gate);
  if (!gated) return std::nullopt;
  PackedLinearParams rest = *second;
  rest.fusion.gated = false;
  return {{{{*first, *gated}, {rest, plan_packed_linear(rest, facts)}}}};
}

std::optional<PersistentPlan> plan_persistent(std::span<const Stage> stages,
                                              const DeviceFacts& facts) {
  if (facts.target != Target::kSm90) return std::nullopt;
  PersistentPlan plan;
  while (plan.first_stage < stages.size() && !match_layer(stages.subspan(plan.first_stage), facts))
    ++plan.first_stage;
  for (stages = stages.subspan(plan.first_stage);;
       stages = stages.subspan(PersistentLayer::kStages)) {
    const std::optional<PersistentLayer> layer = match_layer(stages, facts);
    if (!layer || (!plan.layers.empty() && layer->linears.front().params.x.data !=
                                               plan.layers.front().linears.front().params.x.data))
      break;
    plan.layers.push_back(*layer);
  }
  // The first pass finds where the rings must start.
  if (plan.layers.empty() || !plan_projections(facts, plan) || !plan_projections(facts, plan))
    return std::nullopt;
  plan_preloads(facts, plan);
  return plan;
}

}  // namespace trine::cuda
