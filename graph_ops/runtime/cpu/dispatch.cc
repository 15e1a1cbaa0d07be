// Runs a kernel's work items on several threads. Built twice: with SHARES_OPENMP it uses PyTorch's
// threads; without, it has a small pool of its own that spins briefly and then sleeps.
// The architecture's header comes before this file.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <utility>

// From the interpreter that loads this.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyErr_CheckSignals();
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

namespace {

constexpr int max_threads = 256, chunks_per_thread = 8;
constexpr int out_of_range = 1, interrupted = 3, float_range_exceeded = 4;  // outcomes, beside `out_of_memory`
constexpr int64_t spin_nanoseconds = 50000, nanoseconds_between_signal_checks = 100000000;

struct Call {
  CpuKernel kernel;
  int64_t watched;  // what makes the outcome `float_range_exceeded`: 1 for an overflow, plus 2 for an underflow
  int64_t threads, arguments[];
};

// One call, as its threads share it.
struct Progress {
  const Call* call;
  uint8_t* workspace;
  pthread_t caller = pthread_self();
  int64_t step = 0, next_check = 0;
  std::atomic<int> status{0};
  std::atomic<bool> exceeded_range{false};
  int64_t fault[2];
};

struct Thread {
  Scratch scratch;
  Progress* progress = nullptr;
  int64_t fault[2];  // the record of this thread's last call that ended in `out_of_range`
  ~Thread() { free(scratch.memory); }
};
thread_local Thread this_thread;
void* interruption[3];  // what a signal's handler raised

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

// A handler may return, and may itself pool, so the kernel's scratch and flags are put aside.
bool signal_handler_raises() {
  const Scratch scratch = std::exchange(this_thread.scratch, {});
  Progress* const progress = this_thread.progress;
  const uint64_t kernel_state = float_state();
  const int lock = PyGILState_Ensure();
  const bool raises = PyErr_CheckSignals();
  if (raises) PyErr_Fetch(interruption, interruption + 1, interruption + 2);
  PyGILState_Release(lock);
  set_float_state(kernel_state);
  free(std::exchange(this_thread.scratch, scratch).memory);
  this_thread.progress = progress;
  return raises;
}

bool is_interrupted() {
  Progress& progress = *this_thread.progress;
  if (progress.status != interrupted && pthread_equal(progress.caller, pthread_self()) && now() >= progress.next_check) {
    // Python runs handlers on its main thread alone. A short call never gets past its first check.
    if (progress.next_check && syscall(SYS_gettid) == getpid() && signal_handler_raises()) progress.status = interrupted;
    progress.next_check = now() + nanoseconds_between_signal_checks;
  }
  return progress.status;
}

void run_range(Progress* progress, int64_t begin, int64_t end) {
  const Call* call = progress->call;
  Thread& thread = this_thread;
  thread.progress = progress;
  int none = 0, outcome = out_of_memory;
  const uint64_t watched_flags = (call->watched & 1 ? overflow_flag : 0) | (call->watched & 2 ? underflow_flag : 0);
  if (watched_flags) set_float_state(float_state() & ~watched_flags);
  if (thread.scratch.prepare(call->kernel))
    outcome = call->kernel.run(progress->step, call->arguments, begin, end, thread.scratch.memory, progress->workspace, is_interrupted);
  if (watched_flags && float_state() & watched_flags) progress->exceeded_range = true;
  if (outcome && progress->status.compare_exchange_strong(none, outcome) && outcome == out_of_range)
    memcpy(progress->fault, thread.scratch.memory, sizeof progress->fault);
}

void wait_for(const std::atomic<int>& working, Progress* progress) {
  this_thread.progress = progress;
  for (int64_t spins = 0; working; ++spins) {
    if (spins < 4096) spin_pause();
    else sched_yield(), is_interrupted();
  }
}

// Each thread starts on its own share, which is then still in its cache on the next call, and goes
// on to take chunks of the others, so that a thread that wakes late delays nobody.
struct Job {
  Progress* progress;
  int64_t items, threads, chunk;
  uint64_t float_mode;  // the caller's, so that flushing denormals never depends on which thread took a chunk
  struct alignas(64) { std::atomic<int64_t> next; } shares[max_threads];

  int64_t share_start(int64_t thread) const { return items * thread / threads; }
  void prepare(Progress* new_progress, int64_t new_items, int64_t new_threads) {
    progress = new_progress, items = new_items, threads = new_threads, float_mode = float_state();
    chunk = (items - 1) / (threads * chunks_per_thread) + 1;
    for (int thread = 0; thread < threads; ++thread) shares[thread].next.store(share_start(thread), std::memory_order_relaxed);
  }
  void work(int thread) {
    const uint64_t own_mode = float_state();
    set_float_state(float_mode);
    for (int turn = 0; turn < threads; ++turn) {
      const int64_t share = (thread + turn) % threads, stop = share_start(share + 1);
      for (int64_t begin; !progress->status && (begin = shares[share].next.fetch_add(chunk)) < stop;)
        run_range(progress, begin, begin + chunk < stop ? begin + chunk : stop);
    }
    set_float_state(own_mode);
  }
};

#ifdef SHARES_OPENMP

// PyTorch's threads are those of GCC's OpenMP library. Clang would compile a pragma for another library.
extern "C" void GOMP_parallel(void (*work)(void*), void* shared, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num();

void run_on_threads(Progress* progress, int64_t items, int64_t threads) {
  struct Team : Job { std::atomic<int> working{0}; } team;
  team.prepare(progress, items, threads);
  const auto work = [](void* shared) {
    Team& team = *(Team*)shared;
    ++team.working;
    team.work(omp_get_thread_num());
    --team.working;
    if (pthread_equal(team.progress->caller, pthread_self())) wait_for(team.working, team.progress);
  };
  GOMP_parallel(work, &team, threads, 0);
}

#else

Job job;
std::atomic<uint32_t> generation;
std::atomic<int> working, sleeping;
std::atomic<bool> taken, is_open;
int workers;

void* serve(void* argument) {
  const int thread = (intptr_t)argument;
  for (;;) {
    const uint32_t seen = generation;
    ++working;
    const bool needed = is_open && thread < job.threads;
    if (needed) job.work(thread);
    --working;
    for (const int64_t deadline = now() + spin_nanoseconds; generation == seen && now() < deadline;) spin_pause();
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

void run_on_threads(Progress* progress, int64_t items, int64_t threads) {
  if (taken.exchange(true)) return run_range(progress, 0, items);  // another caller has the pool
  job.prepare(progress, items, threads);
  is_open = true;
  ++generation;
  if (workers < threads - 1) start_workers(threads - 1);
  if (sleeping) syscall(SYS_futex, &generation, FUTEX_WAKE_PRIVATE, max_threads);
  job.work(0);
  is_open = false;
  wait_for(working, progress);
  taken = false;
}

#endif

}  // namespace

extern "C" int dispatch(const Call* call) {
  const int64_t bytes = call->kernel.workspace_bytes(call->arguments);
  const Workspace workspace(bytes);
  Progress progress{call, workspace.memory};
  if (bytes && !progress.workspace) return out_of_memory;
  for (; progress.step < call->kernel.steps && !progress.status; ++progress.step) {
    const int64_t items = call->kernel.items(progress.step, call->arguments);
    int64_t threads = call->threads < items ? call->threads : items;
    if (threads > max_threads) threads = max_threads;
    if (threads > 1) run_on_threads(&progress, items, threads);
    else run_range(&progress, 0, items);
  }
  if (progress.status == out_of_range) memcpy(this_thread.fault, progress.fault, sizeof progress.fault);
  return !progress.status && progress.exceeded_range ? float_range_exceeded : progress.status.load();
}

extern "C" const int64_t* last_fault() { return this_thread.fault; }

// After a call that was interrupted. The caller holds the interpreter's lock.
extern "C" void raise_interruption() { PyErr_Restore(interruption[0], interruption[1], interruption[2]); }
