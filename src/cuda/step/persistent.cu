#include "cuda/step/persistent.h"

#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "cuda/step/arguments.cuh"

namespace trine::cuda {
namespace {

// A step takes milliseconds. The rest allows for a GPU that is shared by time slices.
constexpr uint64_t kPatience = 1'000'000'000;

// Describes the layers to the kernel, with their mailboxes from `mail` on. With null it only counts
// their bytes.
class Tasks {
 public:
  Tasks(const PersistentPlan& plan, int blocks, std::byte* mail) : blocks_(blocks), mail_(mail) {
    Mailbox latest;
    for (const PersistentLayer& layer : plan.layers) {
      for (int index = 0; index < PersistentLayer::kProjections; ++index) {
        const auto& [params, linear_plan] = layer.linears[index];
        const int64_t width = params.weight.rows >> linear_plan.stream.gated;
        const Mailbox in = std::exchange(latest, mailbox(params.x.count, width, params.out.dtype));
        linears.push_back({in, latest, linear_arguments(params, linear_plan, nullptr)});
        add_relay(linears.back(), layer.attention);
        if (index == PersistentLayer::kQkv) latest = add_attention(layer, latest);
      }
    }
    const Rows& last = linears.back().arguments.params.out;
    linears.back().out = {nullptr, static_cast<int>(last.strides[0] * sizeof(float))};
  }

  std::vector<LinearTask> linears;
  std::vector<AttentionTask> attentions;
  size_t mail_bytes = 0;

 private:
  std::byte* carve(int64_t bytes) {
    const size_t at = std::exchange(mail_bytes, mail_bytes + round_up(bytes, int64_t{128}));
    return mail_ == nullptr ? nullptr : mail_ + at;
  }

  Mailbox mailbox(int64_t tokens, int64_t width, DType dtype) {
    const int token_bytes =
        static_cast<int>(round_up(width, int64_t{Mailbox::kWarpColumns}) * size_of(dtype));
    return {carve(tokens * token_bytes), token_bytes};
  }

  // The blocks that prepare come just before those of attention, since the last are the least busy.
  void add_relay(LinearTask& task, const AttentionParams& attention) {
    const PackedLinearParams& params = task.arguments.params;
    const int tokens = attention.seqs;
    const bool is_scaled = params.int8 || params.fusion.norm.weight.data != nullptr;
    if (!is_scaled || tokens * task.arguments.plan.stream.row_warps <= StreamLayout::kWarps ||
        blocks_ < tokens)
      return;
    const auto token_bytes = static_cast<int>(task.arguments.row_bytes);
    carve(kRelayUnitBytes);
    task.relay = {carve(int64_t{tokens} * token_bytes), token_bytes};
    task.first_preparer = std::max(blocks_ - tokens * attention.kv_heads, tokens) - 1;
    task.by_token_vectors = Divisor(token_bytes / 16);
  }

  Mailbox add_attention(const PersistentLayer& layer, const Mailbox& in) {
    const AttentionParams& params = layer.attention;
    const Mailbox out =
        mailbox(params.seqs, params.kv_heads * params.group * params.dim, params.out.dtype);
    attentions.push_back({in,
                          out,
                          Divisor(params.seqs * params.kv_heads),
                          Divisor(params.kv_heads),
                          {params, layer.lean, layer.rope}});
    attentions.back().arguments.partials =
        reinterpret_cast<float*>(carve(params.seqs * layer.lean.sequence_floats * sizeof(float)));
    return out;
  }

  int blocks_;
  std::byte* mail_;
};

template <class Task>
std::shared_ptr<std::byte> upload(int device, const Gpu& gpu, const std::vector<Task>& tasks) {
  const size_t bytes = tasks.size() * sizeof(Task);
  std::shared_ptr<std::byte> memory = allocate_on(device, bytes);
  check_cuda(cudaMemcpyAsync(memory.get(), tasks.data(), bytes, cudaMemcpyHostToDevice, gpu.stream),
             "copying to the GPU");
  return memory;
}

}  // namespace

PersistentSteps::PersistentSteps() {
  const char* value = std::getenv("TRINE_PERSISTENT");
  const std::string_view choice = value != nullptr ? value : "";
  if (!choice.empty() && choice != "0" && choice != "1" && choice != "patient" &&
      choice != "stall") {
    fail("TRINE_PERSISTENT must be 0, 1, patient or stall, got ", choice);
  }
  enabled_ = choice != "0";
  stalls_ = choice == "stall";
  patience_ = choice == "patient" ? 100 * kPatience : kPatience;
}

std::function<void(const Gpu&)> PersistentSteps::prepare(int device, const Gpu& gpu,
                                                         const PersistentPlan& plan) {
  const PersistentLayer& layer = plan.layers.front();
  const int dim = layer.attention.dim;
  const StepKernel kernel = layer.linears.front().params.int8 ? step_kernel<Operand::kInt8>(dim)
                                                              : step_kernel<Operand::kBF16>(dim);
  const Grid grid{.blocks = static_cast<unsigned>(gpu.facts.multiprocessors),
                  .threads = kStepThreads,
                  .shared_bytes = plan.shared_bytes,
                  .cooperative = true};
  if (!enabled_ || !can_be_resident(device, reinterpret_cast<const void*>(kernel), grid)) return {};

  const size_t mail_bytes = Tasks(plan, gpu.facts.multiprocessors, nullptr).mail_bytes;
  std::shared_ptr<std::byte> linears, attentions;
  try {
    if (!gave_up_) {
      gave_up_ = std::static_pointer_cast<int>(allocate_pinned(sizeof(int)));
      *gave_up_ = 0;
    }
    if (mail_bytes > mail_bytes_) {
      // Earlier plans keep the memory that they had, so doubling bounds the waste.
      mail_ = allocate_on(device, std::max(mail_bytes, 2 * mail_bytes_));
      mail_bytes_ = std::max(mail_bytes, 2 * mail_bytes_);
    }
    const Tasks tasks(plan, gpu.facts.multiprocessors, mail_.get());
    linears = upload(device, gpu, tasks.linears);
    attentions = upload(device, gpu, tasks.attentions);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMemory) throw;
    return {};
  }
  StepArguments arguments{.linears = reinterpret_cast<const LinearTask*>(linears.get()),
                          .attentions = reinterpret_cast<const AttentionTask*>(attentions.get()),
                          .layers = static_cast<int>(plan.layers.size()),
                          .tokens = layer.attention.seqs,
                          .rings_at = plan.rings_at,
                          .preloads = plan.preloads,
                          .prefetches = plan.prefetches,
                          .patience = patience_,
                          .gave_up = gave_up_.get()};
  // The first launch runs at once, and a graph records the second. That is the one to stall.
  return [=, owners = std::array{linears, attentions, mail_}, flag = gave_up_,
          stalls = stalls_](const Gpu& on) mutable {
    check_cuda(cudaMemsetAsync(owners.back().get(), 0xFF, mail_bytes, on.stream),
               "emptying mailboxes");
    launch(on, kernel, grid, arguments);
    arguments.stalls = stalls;
  };
}

bool PersistentSteps::has_given_up(const Gpu& gpu) {
  if (!gave_up_ || *static_cast<volatile int*>(gave_up_.get()) == 0) return false;
  check_cuda(cudaStreamSynchronize(gpu.stream), "waiting for the stream");
  *gave_up_ = 0;
  enabled_ = false;
  return true;
}

}  // namespace trine::cuda
