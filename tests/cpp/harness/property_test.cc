// Runs every property on every target. TRINE_CASES is the number of cases for each device, shared
// among its targets and the ops, and TRINE_SEED is the first seed of each test.
#include "harness/property.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "core/arithmetic.h"

namespace trine::test {
namespace {

int64_t setting(const char* name, int64_t usual) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::stoll(text) : usual;
}

class Properties : public CaseTest<Property> {
 protected:
  static void TearDownTestSuite() {
    std::cout << "Drawn cases: " << cases_run[0] << " on the CPU, " << cases_run[1]
              << " on the GPU\n";
  }

  static inline int64_t cases_run[2] = {};
};
TRINE_CASES_ON_ALL_TARGETS(Properties, properties());

TEST_P(Properties, Hold) {
  const int64_t targets = std::ranges::count(all_targets(), target().device, &Target::device);
  const int64_t count = ceil_div(setting("TRINE_CASES", 1200) * test_case().percent, 100 * targets);
  const int64_t first = setting("TRINE_SEED", 0);
  // Threads change how the CPU cuts up the work, so their number must not be the machine's.
  const Context contexts[] = {target().make_context(1), target().make_context(3)};
  for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    run_case(test_case(), static_cast<uint32_t>(seed), target(), contexts[seed % 2]);
    ++cases_run[on_gpu() ? 1 : 0];
  }
  for (const Context& used : contexts) used.check();
}

}  // namespace
}  // namespace trine::test
