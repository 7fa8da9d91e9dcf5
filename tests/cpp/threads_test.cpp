#include "cpu/threads.hpp"

#include <gtest/gtest.h>

#ifndef _WIN32
#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/device.hpp"

namespace sf::cpu {
namespace {

// Whether each index is visited once, by a worker in range that nobody else is using.
bool visits_each_once(int threads, int count, Order order = Order::kRising) {
  std::vector<std::atomic<int>> visits(count);
  std::vector<std::atomic<bool>> busy(std::min(threads, count));
  std::atomic<bool> shared = false;
  const auto visit = [&](int64_t index, int worker) {
    if (busy.at(worker).exchange(true)) shared = true;
    ++visits.at(index);
    busy.at(worker) = false;
  };
  parallel_for(threads, count, visit, order);
  return !shared && std::ranges::all_of(visits, [](const auto& each) { return each == 1; });
}

// Whether that many calls run at the same time.
bool threads_meet(int threads) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  parallel_for(threads, threads, [&](int64_t, int) {
    ++arrived;
    while (arrived < threads && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (arrived == threads) ++met;
  });
  return met == threads;
}

TEST(Threads, VisitEachIndexOnce) {
  for (const int threads : {1, 2, 7}) {
    for (const int count : {0, 1, 2, 3, 1000}) EXPECT_TRUE(visits_each_once(threads, count)) << threads << " " << count;
  }
}

TEST(Threads, VisitEachIndexOnceFromTheirHomes) {
  for (const int threads : {2, 7, 70}) {
    for (const int count : {2, 3, 71, 1000}) {
      EXPECT_TRUE(visits_each_once(threads, count, Order::kByHome)) << threads << " " << count;
    }
  }
}

TEST(Threads, RunAtTheSameTime) { EXPECT_TRUE(threads_meet(5)); }

TEST(Threads, LetAnIndexWaitForAnEarlierOne) {
  std::atomic<int64_t> done = 0;
  parallel_for(4, 200, [&](int64_t index, int) {
    while (done != index) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 200);
}

TEST(Threads, ServeSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int count = 0; count < 100; ++count) EXPECT_TRUE(visits_each_once(3, count));
    });
  }
}

TEST(Threads, Nest) {
  parallel_for(3, 9, [](int64_t, int) { EXPECT_TRUE(visits_each_once(3, 50)); });
}

TEST(Threads, HandAnExceptionToTheCaller) {
  const auto body = [](int64_t index, int) {
    if (index % 10 == 7) throw std::range_error("seven");
  };
  EXPECT_THROW(parallel_for(3, 100, body), std::range_error);
  EXPECT_TRUE(visits_each_once(3, 100));
}

#ifndef _WIN32
TEST(Threads, SurviveAFork) {
  ASSERT_TRUE(threads_meet(3));
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(60);
    _exit(threads_meet(3) && visits_each_once(3, 100) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(threads_meet(3));
}

TEST(Threads, AreThoseOfALoadedOpenMpRuntime) {
  const auto in_parallel = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_in_parallel"));
  if (in_parallel == nullptr) GTEST_SKIP() << "needs an OpenMP runtime, as in ctest's seqfuse_tests_openmp";
  parallel_for(2, 8, [&](int64_t, int) { EXPECT_NE(in_parallel(), 0); });
}
#endif

#ifdef __linux__
TEST(Threads, DefaultToTheCoresOfTheAffinityMask) {
  const std::jthread pinned([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(device(0).threads, 1);
    EXPECT_EQ(device(3).threads, 3);
  });
}
#endif

}  // namespace
}  // namespace sf::cpu
