#include "harness/targets.h"

#include "cpu/isa/target.h"

namespace trine::test {
std::string Target::name() const {
  return concat(device.is_cuda() ? "cuda" : "cpu", forced.empty() ? "" : "_", forced);
}

Context Target::make_context(int threads, void* stream) const {
  const ScopedVariable variable(device.is_cuda() ? "TRINE_CUDA_TARGET" : "TRINE_CPU_TARGET",
                                forced);
  return Context(device, {.threads = threads, .stream = stream});
}

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << target.name();
}

std::vector<Target> cpu_targets() {
  std::vector<Target> targets;
  for (const cpu::Target& target : cpu::supported_targets()) {
    targets.push_back({Device::cpu(), std::string(target.name)});
  }
  return targets;
}

std::vector<Target> gpu_targets() {
  if (cuda_device_count() == 0) return {};
  return {{Device::cuda(), "sm90"}, {Device::cuda(), "sm80"}, {Device::cuda(), "general"}};
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = cpu_targets();
  for (const Target& target : gpu_targets()) targets.push_back(target);
  return targets;
}

std::vector<Target> fast_targets() {
  std::vector<Target> targets = all_targets();
  targets.erase(targets.begin() + 1, targets.begin() + std::ssize(cpu_targets()));
  return targets;
}

void OnTarget::SetUp() {
  try {
    context_ = target().make_context();
  } catch (const Error& error) {
    // An older GPU lacks the newer paths.
    if (!std::string_view(error.what()).starts_with("TRINE_CUDA_TARGET")) throw;
    GTEST_SKIP() << error.what();
  }
}

void OnTarget::TearDown() {
  if (context_) context_->check();
}

testing::AssertionResult OnTarget::reports(const std::function<void()>& call,
                                           std::initializer_list<std::string_view> parts) const {
  if (!on_gpu()) return throws(call, parts);
  call();
  testing::AssertionResult result = throws([&] { context().check(); }, parts);
  EXPECT_NO_THROW(context().check()) << "an error is reported once";
  return result;
}

testing::AssertionResult OnTarget::repeats(
    const std::function<Values(const Context&)>& compute) const {
  const Values first = compute(context());
  if (auto result = identical(compute(context()), first); !result) return result << " on a repeat";
  if (on_gpu()) return testing::AssertionSuccess();
  for (const int threads : {1, 2, 5}) {
    if (auto result = identical(compute(target().make_context(threads)), first); !result) {
      return result << " with " << threads << " threads";
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace trine::test
