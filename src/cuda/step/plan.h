// Finds, on the host, the stages of a decode step that can run fused: pairs of stages in one
// ordinary kernel, and whole layers in the persistent kernel.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cuda/attention/lean_plan.h"
#include "cuda/linear/plan.h"
#include "runtime/step_plan.h"

namespace trine::cuda {

struct PlannedLinear {
  PackedLinearParams params;
  LinearPlan plan;
};

// If the first two stages are a gate and up projection on the GEMV and the projection that gates
// its output, this returns them with the gate moved into the first one's epilogue.
std::optional<std::array<PlannedLinear, 2>> move_gate(std::span<const Stage> stages,
                                                      const DeviceFacts& facts);

// One layer of the persistent kernel.
struct PersistentLayer {
  enum Projection { kQkv, kAttentionOut, kGateUp, kDown, kProjections };
  // Its stages in a StepPlan, where RoPE and attention follow the first projection.
  static constexpr size_t kStages = kProjections + 2;

  std::array<PlannedLinear, kProjections> linears;
  RopeParams rope;
  AttentionParams attention;
  LeanPlan lean;
};

// The shared memory that the persistent kernel declares beside that of its plan.
inline constexpr int kPersistentStaticBytes = 5 << 10;
// Its attention has two rounds of keys and values in flight.
inline constexpr int kPersistentKeyStages = 2;

struct PersistentPlan {
  size_t first_stage = 0;
  std::vector<PersistentLayer> layers;
  int rings_at = 0;  // The same for all layers, since one fills its rings while another ends.
  int shared_bytes = 0;
  // Whether a block's whole share of a projection is loaded while it works on the one before. The
  // rings then take turns in two buffers, with the activations between them.
  bool preloads = false;
  // Whether the weights are prefetched into L2. That only hinders layers that keep memory busy
  // anyway.
  bool prefetches = false;
};

// Plans the first run of whole layers among the stages. It needs Hopper, bf16 activations, one kind
// of operand and one head size in all layers, and as few tokens as one block of the GEMV takes.
std::optional<PersistentPlan> plan_persistent(std::span<const Stage> stages,
                                              const DeviceFacts& facts);

}  // namespace trine::cuda
