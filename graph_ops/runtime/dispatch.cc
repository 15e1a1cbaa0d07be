// Runs a kernel's work items on several threads. Built twice: with -fopenmp it shares PyTorch's
// threads; without, it has a small pool of its own that spins briefly and then sleeps.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>

namespace {

constexpr int max_threads = 256, chunks_per_thread = 8, out_of_memory = 2;
constexpr int64_t spin_nanoseconds = 50000;

struct Call {
  int (*run)(const int64_t* arguments, int64_t begin, int64_t end, uint8_t* scratch);
  int64_t (*items)(const int64_t* arguments);
  int64_t scratch_bytes, threads;
  int64_t arguments[];
};

struct Scratch {
  uint8_t* memory = nullptr;
  int64_t bytes = 0;
  decltype(Call::run) user = nullptr;
  ~Scratch() { free(memory); }
  bool prepare(const Call* call) {
    if (call->scratch_bytes > bytes) {
      free(memory);
      memory = (uint8_t*)aligned_alloc(64, call->scratch_bytes);
      bytes = memory ? call->scratch_bytes : 0, user = nullptr;
      if (!memory) return false;
    }
    // Spare lanes compute on whatever is here, and another kernel's NaNs or denormals would slow them.
    if (user != call->run && call->scratch_bytes) memset(memory, 0, call->scratch_bytes), user = call->run;
    return true;
  }
};
thread_local Scratch scratch;

int run_range(const Call* call, int64_t begin, int64_t end) {
  return scratch.prepare(call) ? call->run(call->arguments, begin, end, scratch.memory) : out_of_memory;
}

// Each thread starts on its own share, which is then still in its cache on the next call, and goes
// on to take chunks of the others, so that a thread that wakes late delays nobody.
struct Job {
  const Call* call;
  int64_t items, threads, chunk;
  uint32_t float_mode;  // the caller's, so that flushing denormals never depends on which thread took a chunk
  std::atomic<int> status;
  struct alignas(64) { std::atomic<int64_t> next; } shares[max_threads];

  int64_t share_start(int64_t thread) const { return items * thread / threads; }
  void prepare(const Call* new_call, int64_t new_items, int64_t new_threads) {
    call = new_call, items = new_items, threads = new_threads, float_mode = __builtin_ia32_stmxcsr();
    chunk = (items - 1) / (threads * chunks_per_thread) + 1;
    status.store(0, std::memory_order_relaxed);
    for (int thread = 0; thread < threads; ++thread) shares[thread].next.store(share_start(thread), std::memory_order_relaxed);
  }
  void work(int thread) {
    const uint32_t own_mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(float_mode);
    for (int turn = 0; turn < threads; ++turn) {
      const int64_t share = (thread + turn) % threads, stop = share_start(share + 1);
      for (int64_t begin; (begin = shares[share].next.fetch_add(chunk)) < stop;)
        if (int outcome = run_range(call, begin, begin + chunk < stop ? begin + chunk : stop)) status = outcome;
    }
    __builtin_ia32_ldmxcsr(own_mode);
  }
};

#ifdef _OPENMP

int run_on_threads(const Call* call, int64_t items, int64_t threads) {
  Job job;
  job.prepare(call, items, threads);
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) job.work(thread);
  return job.status;
}

#else

Job job;
std::atomic<uint32_t> generation;
std::atomic<int> working, sleeping;
std::atomic<bool> taken, is_open;
int workers;

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

void* serve(void* argument) {
  const int thread = (intptr_t)argument;
  for (;;) {
    const uint32_t seen = generation;
    ++working;
    const bool needed = is_open && thread < job.threads;
    if (needed) job.work(thread);
    --working;
    for (const int64_t deadline = now() + spin_nanoseconds; generation == seen && now() < deadline;) __builtin_ia32_pause();
    ++sleeping;
    while (generation == seen) syscall(SYS_futex, &generation, FUTEX_WAIT_PRIVATE, seen, nullptr);
    --sleeping;
  }
}

void start_workers(int wanted) {
  sigset_t all, previous;  // signals belong to Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (pthread_t thread; workers < wanted && !pthread_create(&thread, nullptr, serve, (void*)(intptr_t)(workers + 1)); ++workers)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

const int fork_handler = pthread_atfork(nullptr, nullptr, [] { workers = working = sleeping = 0, taken = is_open = false; });

int run_on_threads(const Call* call, int64_t items, int64_t threads) {
  if (taken.exchange(true)) return run_range(call, 0, items);  // another caller has the pool
  job.prepare(call, items, threads);
  is_open = true;
  ++generation;
  if (workers < threads - 1) start_workers(threads - 1);
  if (sleeping) syscall(SYS_futex, &generation, FUTEX_WAKE_PRIVATE, max_threads);
  job.work(0);
  is_open = false;
  for (int spins = 0; working; ++spins) spins < 4096 ? __builtin_ia32_pause() : (void)sched_yield();
  const int status = job.status;
  taken = false;
  return status;
}

#endif

}  // namespace

extern "C" int dispatch(const Call* call) {
  const int64_t items = call->items(call->arguments);
  int64_t threads = call->threads < items ? call->threads : items;
  if (threads > max_threads) threads = max_threads;
  return threads > 1 ? run_on_threads(call, items, threads) : run_range(call, 0, items);
}
