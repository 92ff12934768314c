// Threads that help the caller with its tasks, and that nobody waits for unless they have taken one.
//
// OpenMP and pthreadpool end a job when every thread has arrived, so one that has no core stalls them all. Here a job ends
// with its last task. The caller takes tasks too, and does them all if no worker comes.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <system_error>
#include <thread>

namespace awq {

class ThreadPool {
 public:
  using Task = std::function<void(int64_t)>;

  // Calls `task` for each index below `count`, on up to `threads` threads. False if another caller has the pool.
  bool try_run(int64_t count, int threads, const Task& task) {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return false;
    if (num_wanted_.load(std::memory_order_relaxed) != threads - 1) resize(threads - 1);
    task_ = &task, count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count, std::memory_order_release);
    wake(std::min<int64_t>(count + num_resting(), threads) - 1);
    while (run_one()) {
    }
    wait_for_claimed_tasks();
    const std::exception_ptr error = has_failed_.exchange(false) ? std::move(error_) : nullptr;
    is_taken_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

  // The workers that have left their cores to other programs for a while.
  int num_resting() const { return num_resting_.load(std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;
  using Microseconds = std::chrono::microseconds;

  // A worker stays awake through the host's work between two steps.
  static constexpr Microseconds kWorkerSpin{1000};
  // A caller that waits longer sleeps, so that its core is free for the worker that it waits for.
  static constexpr Microseconds kCallerSpin{200};
  // A worker that the scheduler interrupts holds up its task for a whole time slice. So well before its own slice ends,
  // and between two tasks, it lets others have the core. That costs nothing if nobody wants it.
  static constexpr Microseconds kTurn{500};
  // A worker that keeps losing its core rests, once the losses add up to this. Jobs are then split among the others,
  // and the scheduler is free to give the caller a core of its own.
  static constexpr Microseconds kMostLost{8000};
  static constexpr Microseconds kRest{100000};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  void resize(int count) {
    num_wanted_.store(count, std::memory_order_relaxed);
    for (int index = is_asleep_.size(); index < count; ++index) {
      try {
        std::thread(&ThreadPool::work, this, index, std::ref(is_asleep_.emplace_back(0))).detach();
      } catch (const std::system_error&) {  // at a limit on threads, the others take its share
      }
    }
  }

  // A worker that is just falling asleep is missed, and then woken for the next job.
  void wake(int64_t count) {
    for (int64_t index = 0; index < count; ++index) {
      std::atomic<int>& is_asleep = is_asleep_[index];
      if (!is_asleep.load(std::memory_order_relaxed)) continue;
      is_asleep.store(0);
      is_asleep.notify_all();
    }
  }

  // The job is read only after a claim, which keeps it from ending. So a thread that comes late joins the next one.
  bool run_one() {
    if (unclaimed_.load(std::memory_order_relaxed) <= 0) return false;
    const int64_t left = unclaimed_.fetch_sub(1, std::memory_order_acquire);
    if (left <= 0) return false;
    try {
      (*task_)(count_ - left);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
    if (unfinished_.fetch_sub(1) == 1 && is_caller_asleep_.load()) unfinished_.notify_all();
    return true;
  }

  void wait_for_claimed_tasks() {
    const Clock::time_point start = Clock::now();
    while (const int left = unfinished_.load(std::memory_order_acquire)) {
      relax();
      if (Clock::now() - start < kCallerSpin) continue;
      is_caller_asleep_.store(true);
      if (unfinished_.load() == left) unfinished_.wait(left);
      is_caller_asleep_.store(false);
    }
  }

  void work(int index, std::atomic<int>& is_asleep) {
    Clock::time_point last_task = Clock::now(), turn_start = last_task;
    Clock::duration lost{};
    while (true) {
      const bool has_worked = index < num_wanted_.load(std::memory_order_relaxed) && run_one();
      const Clock::time_point now = Clock::now();
      if (has_worked) last_task = now;
      if (now - last_task > kWorkerSpin) {
        is_asleep.store(1);
        is_asleep.wait(1);
        last_task = turn_start = Clock::now();
      } else if (now - turn_start > kTurn) {
        std::this_thread::yield();
        lost = std::clamp<Clock::duration>(lost + (Clock::now() - now) - kTurn / 2, {}, kMostLost);
        if (lost == kMostLost) rest();
        turn_start = Clock::now();
        last_task += turn_start - now;
      } else if (!has_worked) {
        relax();
      }
    }
  }

  void rest() {
    ++num_resting_;
    std::this_thread::sleep_for(kRest);
    --num_resting_;
  }

  // What different threads write lies on different cache lines.
  alignas(128) std::atomic<int64_t> unclaimed_ = 0;
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int> num_wanted_ = 0;
  alignas(128) std::atomic<int> unfinished_ = 0;
  std::atomic<bool> is_caller_asleep_ = false;
  alignas(128) std::atomic<bool> is_taken_ = false;
  std::atomic<bool> has_failed_ = false;
  std::atomic<int> num_resting_ = 0;
  std::exception_ptr error_;
  std::deque<std::atomic<int>> is_asleep_;  // of each worker
};

}  // namespace awq
