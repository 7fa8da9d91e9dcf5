// OpenMP threads spin for milliseconds after each parallel region, so a second pool beside PyTorch's would find every
// core taken. If the process has an OpenMP runtime, work therefore runs on that. Otherwise it runs on a pool of our
// own.
#include "cpu/threads.hpp"

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/cache_line.hpp"
#include "cpu/openmp.hpp"

namespace sf::cpu {
namespace {

// The place that this thread had among the first arrivals of a team of this size. The others remember different ones.
int home_of(int arrival, int team) {
  thread_local int known_team = 0;
  thread_local int home = 0;
  if (std::exchange(known_team, team) != team) home = arrival;
  return home;
}

// One parallel_for, which any number of threads may join. Its indices are cut into shares, and a thread goes through
// all of them in turn, starting at its home.
class Job {
 public:
  Job(int threads, int64_t count, detail::Task task, const void* closure, Order order)
      : workers_(static_cast<int>(std::min<int64_t>(threads, count))),
        shares_(order == Order::kByHome ? std::min(workers_, kMostShares) : 1),
        count_(count),
        task_(task),
        closure_(closure) {
    std::fill_n(counters_.begin(), shares_, Counter{});
  }

  int workers() const { return workers_; }

  void work() noexcept {
    const int worker = joined_++;
    if (worker >= workers_) return;
    try {
      const int home = shares_ > 1 ? home_of(worker, workers_) : 0;
      for (int i = 0; i < shares_; ++i) work_on((home + i) % shares_, worker);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  static constexpr int kMostShares = 64;

  struct alignas(kLineBytes) Counter {
    int64_t taken;
  };

  void work_on(int share, int worker) {
    const int64_t first = count_ * share / shares_;
    const int64_t size = count_ * (share + 1) / shares_ - first;
    const std::atomic_ref taken(counters_[share].taken);
    while (taken < size && !failed_) {
      if (const int64_t index = taken++; index < size) task_(closure_, first + index, worker);
    }
  }

  std::array<Counter, kMostShares> counters_;  // only the shares' are set, since each is a line that other cores held
  alignas(kLineBytes) std::atomic<int> joined_ = 0;
  std::atomic<bool> failed_ = false;
  int workers_;
  int shares_;
  int64_t count_;
  detail::Task task_;
  const void* closure_;
  std::exception_ptr failure_;
};

// Waking a sleeping thread takes tens of microseconds, so a thread polls for about that long before it sleeps.
template <class Condition>
void poll_briefly(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// Threads that help callers with their jobs. It is never destroyed, so its threads need no farewell at exit.
class Pool {
 public:
  void run(Job& job, int helpers) {
    Posting posting{.job = &job};
    {
      const std::lock_guard lock(mutex_);
      grow(helpers);
      requests_.insert(requests_.end(), helpers, &posting);
      has_requests_ = true;
    }
    for (int i = 0; i < helpers; ++i) requested_.notify_one();
    job.work();

    std::unique_lock lock(mutex_);
    std::erase(requests_, &posting);
    has_requests_ = !requests_.empty();
    lock.unlock();
    const auto finished = [&] { return posting.helping == 0; };
    poll_briefly(finished);
    lock.lock();
    finished_.wait(lock, finished);
  }

 private:
  struct Posting {
    Job* job;
    std::atomic<int> helping = 0;
  };

  void grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // The system allows no more threads; those that exist finish the job.
    }
  }

  [[noreturn]] void serve() {
    for (;;) {
      poll_briefly([&] { return has_requests_.load(); });
      std::unique_lock lock(mutex_);
      requested_.wait(lock, [&] { return !requests_.empty(); });
      Posting& posting = *requests_.back();
      requests_.pop_back();
      has_requests_ = !requests_.empty();
      ++posting.helping;
      lock.unlock();
      posting.job->work();
      lock.lock();
      if (--posting.helping == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable requested_, finished_;
  std::vector<Posting*> requests_;  // one for each helper that a job still wants
  std::atomic<bool> has_requests_ = false;
  int threads_ = 0;
};

std::atomic<Pool*> current_pool = nullptr;

#ifndef _WIN32
// A child abandons its parent's pool, whose threads are gone and whose mutex may be held.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
#endif

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto* fresh = new Pool;
  if (current_pool.compare_exchange_strong(existing, fresh)) return *fresh;
  delete fresh;
  return *existing;
}

}  // namespace

int available_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void detail::run_on_threads(int threads, int64_t count, Task task, const void* closure, Order order) {
  Job job(threads, count, task, closure, order);
  if (const OpenMpParallel parallel = loaded_openmp()) {
    // The whole team even for a few items: libgomp ends the threads that a smaller team leaves out.
    parallel([](void* shared) { static_cast<Job*>(shared)->work(); }, &job, threads, 0);
  } else {
    pool().run(job, job.workers() - 1);
  }
  job.rethrow_failure();
}

}  // namespace sf::cpu
