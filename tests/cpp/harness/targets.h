// Fixtures that run a test on every instruction set and GPU path of this machine. The target ends
// the test's name, so --gtest_filter='*cuda_sm80' picks one.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "core/fail.h"
#include "harness/test_tensor.h"
#include "trine/context.h"

namespace trine::test {

// Sets an environment variable for its own lifetime.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  // The library takes an empty value for none.
  ~ScopedVariable() { setenv(name_, previous_.c_str(), 1); }

 private:
  const char* name_;
  std::string previous_;
};

struct Target {
  std::string name() const;
  Context make_context(int threads = 0, void* stream = nullptr) const;

  Device device;
  std::string forced;  // For TRINE_CPU_TARGET or TRINE_CUDA_TARGET.
};

std::ostream& operator<<(std::ostream& stream, const Target& target);

// Those that this processor runs.
std::vector<Target> cpu_targets();
// None if there is no GPU.
std::vector<Target> gpu_targets();
// The CPU's targets, and then the GPU's if there is one.
std::vector<Target> all_targets();
// With only the best of the CPU's, for large problems.
std::vector<Target> fast_targets();

class OnTarget : public testing::Test {
 protected:
  void SetUp() override;
  // A bad index that a test did not expect fails it.
  void TearDown() override;

  virtual const Target& target() const = 0;
  const Context& context() const { return *context_; }
  bool on_gpu() const { return target().device.is_cuda(); }

  // For a call with a bad index: the CPU throws at once, and the GPU at the next check only.
  testing::AssertionResult reports(const std::function<void()>& call,
                                   std::initializer_list<std::string_view> parts) const;
  // Whether `compute` gives the same bits again, and on the CPU at any number of threads.
  testing::AssertionResult repeats(const std::function<Values(const Context&)>& compute) const;

 private:
  std::optional<Context> context_;
};

class TargetTest : public OnTarget, public testing::WithParamInterface<Target> {
 protected:
  const Target& target() const override { return GetParam(); }
};

// A Case prints as its name. All the targets of a case run in a row.
template <class Case>
class CaseTest : public OnTarget, public testing::WithParamInterface<std::tuple<Case, Target>> {
 protected:
  const Case& test_case() const { return std::get<0>(this->GetParam()); }
  const Target& target() const override { return std::get<1>(this->GetParam()); }

  // make(test_case()), computed once for all the targets.
  template <class Problem>
  const Problem& shared(Problem (*make)(const Case&)) const {
    static std::string owner;
    static Problem problem;
    const char* suite = testing::UnitTest::GetInstance()->current_test_suite()->name();
    if (const std::string name = concat(suite, test_case()); name != owner) {
      problem = make(test_case());
      owner = name;
    }
    return problem;
  }
};

}  // namespace trine::test

#define TRINE_ON_TARGETS(Suite, targets) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(targets), testing::PrintToStringParamName())
#define TRINE_ON_ALL_TARGETS(Suite) TRINE_ON_TARGETS(Suite, all_targets())

#define TRINE_CASES_ON_TARGETS(Suite, cases, targets)                                              \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                                \
                           testing::Combine(testing::ValuesIn(cases), testing::ValuesIn(targets)), \
                           [](const auto& pair) {                                                  \
                             return concat(std::get<0>(pair.param), "_", std::get<1>(pair.param)); \
                           })
#define TRINE_CASES_ON_ALL_TARGETS(Suite, cases) TRINE_CASES_ON_TARGETS(Suite, cases, all_targets())
