// The threads that run the inner loops: our pool where `use_pool` has asked for it, and otherwise torch's.
// Two sets of spinning threads would fight for the cores, so kernels among torch's large ops share torch's.
#include <ATen/Parallel.h>
#include <pthread.h>

#include "bindings/arguments.h"
#include "bindings/thread_pool.h"

namespace awq {
namespace {

thread_local int pool_threads = 0;
thread_local bool is_in_task = false;

// Never destroyed, since its workers outlive `main`. A forked child has none of them, and gets a new pool.
ThreadPool& thread_pool() {
  static ThreadPool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
    return new ThreadPool;
  }();
  return *pool;
}

struct InTask {
  InTask() { is_in_task = true; }
  ~InTask() { is_in_task = false; }
};

// For the calling thread. With 0 it goes back to torch's threads.
void use_pool(int64_t threads) { pool_threads = threads; }

}  // namespace

int num_threads() {
  if (is_in_task) return 1;
  return pool_threads ? std::max(pool_threads - thread_pool().num_resting(), 1) : at::get_num_threads();
}

void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  const ThreadPool::Task marked = [&](int64_t index) {
    const InTask mark;
    task(index);
  };
  const bool is_shared = count > 1 && num_threads() > 1;
  if (is_shared && !pool_threads) {
    std::atomic<int64_t> unclaimed = 0;
    return at::parallel_for(0, count, 1, [&](int64_t, int64_t) {
      for (int64_t index; (index = unclaimed++) < count;) marked(index);
    });
  }
  if (is_shared && thread_pool().try_run(count, pool_threads, marked)) return;
  for (int64_t index = 0; index < count; ++index) task(index);
}

AWQ_BINDINGS(library) {
  library.def("use_pool", &use_pool);
}

}  // namespace awq
