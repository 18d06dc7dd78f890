// Every op from eight threads at once, and in a forked child.
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>

#include "harness/fused.h"
#include "harness/property.h"
#include "harness/ternary.h"

namespace trine::test {
namespace {

constexpr int kThreads = 8;

void on_threads(const std::function<void(int)>& body) {
  std::latch start(kThreads);
  std::vector<std::jthread> threads;
  for (int index = 0; index < kThreads; ++index) {
    threads.emplace_back([&, index] {
      start.arrive_and_wait();
      body(index);
    });
  }
}

void run_every_op(const Target& target, const Context& context, int turn) {
  const std::vector<Property>& all = properties();
  for (size_t i = 0; i < all.size(); ++i) {
    run_case(all[(i + turn / 2) % all.size()], turn % 4, target, context);
  }
}

// One function and one weight for everyone, on batches of different sizes.
class SharedLayer {
 public:
  explicit SharedLayer(const Context& context) : weight_(make_weight(context, trits_)) {}

  void check(const Context& context, int turn) const {
    const Values x = Random(turn).normal({1 + 9 * turn, kColumns}, DType::kF32);
    const Values product = matmul(x, trits_);
    Values sums = Values::filled({x.shape[0]}, 0);
    for (int64_t i = 0; i < x.size(); ++i) sums.data[i / kColumns] += x.data[i] * x.data[i];
    const TestTensor input(context, DType::kF32, x);
    for (int round = 0; round < 3; ++round) {
      EXPECT_TRUE(near(run_linear(context, x, weight_), product, 1e-5));
      EXPECT_TRUE(near(run_fused(context, squares_, {input}), sums, 1e-5));
    }
  }

 private:
  static constexpr int64_t kColumns = 2048;

  Values trits_ = Random().integers({64, kColumns}, -1, 1);
  TernaryWeight weight_;
  Fused squares_{"squares", 1, {pow(Expr::argument(0), 2).sum({.axes = {1}})}};
};

class Threads : public TargetTest {
 protected:
  // On the GPU each has the stream of the thread that uses it, cudaStreamPerThread.
  std::vector<Context> own_contexts() const {
    void* stream = reinterpret_cast<void*>(on_gpu() ? 2 : 0);  // NOLINT(performance-no-int-to-ptr)
    std::vector<Context> contexts;
    for (int i = 0; i < kThreads; ++i) contexts.push_back(target().make_context(1 + i % 2, stream));
    return contexts;
  }
};
TRINE_ON_ALL_TARGETS(Threads);

TEST_P(Threads, RunEveryOpOnOneContext) {
  const SharedLayer layer(context());
  const Context shared = target().make_context(2);
  on_threads([&](int index) {
    layer.check(shared, index);
    run_every_op(target(), shared, index);
  });
  shared.check();
}

TEST_P(Threads, RunEveryOpOnContextsOfTheirOwn) {
  const SharedLayer layer(context());
  const std::vector<Context> contexts = own_contexts();
  on_threads([&](int index) {
    layer.check(contexts[index], index);
    run_every_op(target(), contexts[index], index);
    contexts[index].check();
  });
}

// A kernel's settings belong to the process, and each width asks it for another size of shared
// memory.
TEST_P(Threads, LaunchOneKernelBackToBackAtDifferentSizes) {
  const std::vector<Context> contexts = own_contexts();
  on_threads([&](int index) {
    const Context& own = contexts[index];
    const int64_t columns = 8192 + 1024 * index;
    const TernaryWeight weight = make_weight(own, Values::filled({1, columns}, 1));
    const TestTensor x(own, DType::kF32, Values::filled({columns}, 1));
    const TestTensor out(own, DType::kF32, Dims{1});
    const TernaryLinearOptions int8{.activations = Activations::kInt8};
    with_scratch(own, ternary_linear_scratch(own, x, weight, int8), [&](Scratch scratch) {
      for (int round = 0; round < (on_gpu() ? 500 : 5); ++round) {
        ASSERT_NO_THROW(ternary_linear(own, x, weight, out, scratch, int8));
      }
    });
    EXPECT_TRUE(near(out.read(), Values::list({static_cast<double>(columns)}), 1e-5));
  });
}

using Fork = TargetTest;
TRINE_ON_TARGETS(Fork, cpu_targets());

TEST_P(Fork, AChildRunsEveryOpAfterItsParentUsedThreads) {
  const Context threaded = target().make_context(2);
  const SharedLayer layer(threaded);
  layer.check(threaded, 7);
  std::fflush(stdout);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // Ends a hang.
    layer.check(threaded, 7);
    run_every_op(target(), target().make_context(2), 0);
    std::fflush(stdout);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace trine::test
