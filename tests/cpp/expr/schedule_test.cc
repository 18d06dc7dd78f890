// Decisions of the schedule that only a GPU acts on, checked without one.
#include "expr/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "expr/column_sums.h"

namespace trine::test {
namespace {

constexpr int64_t kPartialRows = 16;

// A norm of each row, and the sums of its columns.
Schedule norm_and_sums(int64_t rows, int64_t partial_rows) {
  const Expr x = Expr::argument(0);
  const Expr scaled = x * rsqrt((x * x).mean({.axes = {1}, .keepdims = true}));
  const Graph graph("norm", 1, {scaled.sum({.axes = {0}}), scaled});
  const Tensor matrix(nullptr, DType::kF32, {rows, 64});
  const std::vector<FusedArgument> arguments{matrix};
  Schedule schedule = make_schedule(graph, infer_types(graph, arguments), arguments,
                                    {Tensor(nullptr, DType::kF32, {64}), matrix});
  merge_column_sums(schedule, [=](const FusedKernel&) { return partial_rows; });
  return schedule;
}

TEST(ColumnSums, TheMatrixIsReadOnce) {
  const Schedule schedule = norm_and_sums(1000, kPartialRows);
  ASSERT_EQ(schedule.kernels.size(), 2U);
  const FusedKernel& rows = schedule.kernels[0];
  EXPECT_EQ(rows.partial_rows, kPartialRows);
  EXPECT_EQ(std::ranges::count(rows.code, Op::kLoad, &Instruction::op), 1);
  EXPECT_EQ(std::ranges::count(rows.stores, true, &FusedStore::sums_rows), 1);
  const FusedKernel& columns = schedule.kernels[1];
  EXPECT_EQ(columns.row_length(), kPartialRows);
  EXPECT_EQ(std::ranges::count(columns.operands, 0, &FusedOperand::buffer), 0);
}

TEST(ColumnSums, StayApartWithFewRowsOrIfTheDeviceDeclines) {
  EXPECT_EQ(norm_and_sums(100, kPartialRows).kernels.at(1).row_length(), 100);
  EXPECT_EQ(norm_and_sums(1000, 0).kernels.at(1).row_length(), 1000);
}

}  // namespace
}  // namespace trine::test
