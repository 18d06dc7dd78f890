// The cores and memory that a process may use, read from stand-ins for /proc and /sys.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "runtime/host_cores.h"
#include "runtime/host_memory.h"

namespace trine::test {
namespace {

class HostLimits : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text << '\n';
  }
  int cores(const std::vector<int>& cpus = {0, 1, 2, 3, 4, 5, 6, 7}) const {
    return usable_cores(cpus, root_.c_str());
  }
  size_t memory() const { return free_host_memory(root_.c_str()); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "trine_limits_" + std::to_string(getpid());
};

TEST_F(HostLimits, CountsEachPhysicalCoreInTheMaskOnce) {
  EXPECT_EQ(cores(), 8);
  int cpu = 0;
  for (const char* siblings : {"0,4", "1,5", "2-3", "2-3", "0,4", "1,5", "6", "7"}) {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu++) + "/topology/thread_siblings_list",
          siblings);
  }
  EXPECT_EQ(cores(), 5);
  EXPECT_EQ(cores({0, 4}), 1);
  EXPECT_EQ(cores({3, 4, 5}), 3);
  EXPECT_EQ(cores({}), 1);
}

TEST_F(HostLimits, Version2TakesTheTightestAncestor) {
  write("proc/self/cgroup", "0::/pod/app");
  write("sys/fs/cgroup/pod/app/cpu.max", "max 100000");
  write("sys/fs/cgroup/pod/app/memory.max", "max");
  EXPECT_EQ(cores(), 8);
  EXPECT_EQ(memory(), 8000U * 1024);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  write("sys/fs/cgroup/pod/memory.max", "5000");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000");
  EXPECT_EQ(cores(), 3);
  EXPECT_EQ(memory(), 4000U);
}

TEST_F(HostLimits, Version1ReadsTheGroupOfEachController) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:memory:/job\n2:cpuacct,cpu:/batch\n0::/");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "1000");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 9223372036854771712");
  EXPECT_EQ(cores(), 8);
  EXPECT_EQ(memory(), 8000U * 1024);
  write("sys/fs/cgroup/cpu/batch/cpu.cfs_quota_us", "100000");
  write("sys/fs/cgroup/cpu/batch/cpu.cfs_period_us", "50000");
  write("sys/fs/cgroup/memory/job/memory.stat", "hierarchical_memory_limit 7000\ntotal_rss 500");
  EXPECT_EQ(cores(), 2);
  EXPECT_EQ(memory(), 6500U);
}

TEST_F(HostLimits, AContainerSeesItsOwnGroupAtTheTop) {
  write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 700\ntotal_rss 900");
  EXPECT_EQ(cores(), 1);
  EXPECT_EQ(memory(), 0U);
}

}  // namespace
}  // namespace trine::test
