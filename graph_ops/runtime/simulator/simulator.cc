// Runs a CUDA kernel's threads as fibers, a block at a time, checking and counting every access.
// The architecture's header and simulator.h come first in the build.
#include <stdio.h>

#include <algorithm>
#include <map>
#include <unordered_map>
#include <vector>

// ucontext makes a system call at every switch; this saves only the registers that a call must keep.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);

struct Buffer { char* start; int64_t bytes; uint8_t* written; };  // `written` is null for an input
struct Traffic { int64_t sectors_read, sectors_stored, bytes_stored, shared_cost, shared_ideal; };

namespace {

constexpr int warp_size = 32, sector_bytes = 32, max_static = 48 << 10, max_shared = 227 << 10, guard_bytes = 1 << 10, stack_bytes = 128 << 10;
enum State { runnable, at_barrier, at_shuffle, finished };

struct Fiber {
  void* stack_pointer;
  State state;
  int line, lanes;
  uint64_t value;
  std::unordered_map<int, int> visits;  // of each line, to line a warp's accesses up
};

Simulator simulator;
void (*kernel)(Simulator*, const int64_t*);
const int64_t* arguments;
std::vector<Buffer> buffers;  // the kernel's, then the block's shared arrays
size_t global_buffers;
std::map<int, char*> shared_arrays;
constexpr size_t most_shared_arrays = 256;  // a card has no such limit, but here each array lies between guard zones
alignas(128) char shared_memory[max_shared + (most_shared_arrays + 1) * guard_bytes];
uint8_t shared_written[sizeof shared_memory];
int64_t static_bytes, launch_bytes;  // of shared memory: what the block has declared so far, and what its launch asked for
std::vector<Fiber> fibers;
std::vector<char> stacks;
void* scheduler;
char* fault;
Traffic* traffic;
std::unordered_map<int64_t, uint32_t> sectors_read, sectors_stored;
std::unordered_map<int64_t, std::vector<int>> warp_words;

void suspend(State state, int line) {
  Fiber& fiber = fibers[simulator.thread];
  fiber.state = state, fiber.line = line;
  switch_stack(&fiber.stack_pointer, scheduler);
}

void report(const char* what, int line) {
  snprintf(fault, 256, "%s (block %d, thread %d, line %d)", what, simulator.block, simulator.thread, line);
}

void fail(const char* what, int line) {
  report(what, line);
  suspend(finished, line);
}

void count(size_t index, int64_t offset, int bytes, bool writes, int line) {
  if (index < global_buffers) {
    (writes ? sectors_stored : sectors_read)[(int64_t)index << 48 | offset / sector_bytes] |= ((1u << bytes) - 1) << offset % sector_bytes;
    return;
  }
  // Accesses of 8 and 16 bytes are served a half and a quarter of the warp at a time.
  const int64_t phase = simulator.thread / (warp_size / std::max(bytes / 4, 1));
  auto& words = warp_words[(int64_t)line << 44 | phase << 34 | fibers[simulator.thread].visits[line]++];
  for (int byte = 0; byte < bytes; byte += 4) words.push_back((buffers[index].start + offset + byte - shared_memory) / 4);
}

void settle_shared_counts() {
  for (auto& [access, words] : warp_words) {
    std::sort(words.begin(), words.end());
    words.erase(std::unique(words.begin(), words.end()), words.end());  // one word is broadcast
    int banks[warp_size] = {}, worst = 0;
    for (int word : words) worst = std::max(worst, ++banks[word % warp_size]);
    traffic->shared_cost += worst, traffic->shared_ideal += 1;
  }
  warp_words.clear();
  for (Fiber& fiber : fibers) fiber.visits.clear();
}

void check_access(const void* address, int bytes, bool writes, int line) {
  for (size_t index = 0; index < buffers.size(); ++index) {
    const Buffer& buffer = buffers[index];
    const int64_t offset = (const char*)address - buffer.start;
    if (offset < 0 || offset + bytes > buffer.bytes) continue;
    if ((uintptr_t)address % bytes) fail("misaligned access", line);
    if (writes && !buffer.written) fail("write to an input", line);
    if (writes) memset(buffer.written + offset, 1, bytes);
    else if (buffer.written && memchr(buffer.written + offset, 0, bytes)) fail("read of memory not yet written", line);
    if (traffic) count(index, offset, bytes, writes, line);
    return;
  }
  fail(writes ? "out-of-bounds write" : "out-of-bounds read", line);
}

void* shared_array(int64_t bytes, int64_t launch_offset, int line) {
  char*& array = shared_arrays[line];
  if (!array) {
    const bool fits = launch_offset < 0 ? (static_bytes += bytes) <= max_static : launch_offset + bytes <= launch_bytes;
    if (!fits || static_bytes + launch_bytes > max_shared || shared_arrays.size() > most_shared_arrays) fail("too much shared memory", line);
    const int64_t end = buffers.size() > global_buffers ? buffers.back().start + buffers.back().bytes - shared_memory : 0;
    const int64_t offset = (end + guard_bytes) / 128 * 128;
    array = shared_memory + offset;
    buffers.push_back({array, bytes, (uint8_t*)memset(shared_written + offset, 0, bytes)});
  }
  return array;
}

void fiber_main() {
  kernel(&simulator, arguments);
  suspend(finished, 0);
}

bool all_wait(int first, int count, State state) {
  return std::all_of(&fibers[first], &fibers[first] + count, [&](Fiber& f) { return f.state == state && f.line == fibers[first].line; });
}

// Wakes the warps at a shuffle or else the block at a barrier. False once nothing is left to run.
bool release() {
  const int threads = fibers.size();
  bool woke = false;
  for (int first = 0; first < threads; first += warp_size) {
    if (!all_wait(first, warp_size, at_shuffle)) continue;
    uint64_t values[warp_size];
    uint32_t votes = 0;
    for (int lane = 0; lane < warp_size; ++lane) values[lane] = fibers[first + lane].value, votes |= (values[lane] != 0) << lane;
    for (int lane = 0; lane < warp_size; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.value = fiber.lanes == ballot ? votes : values[(lane ^ fiber.lanes) % warp_size], fiber.state = runnable, woke = true;
    }
  }
  if (woke) return true;
  if (traffic) settle_shared_counts();
  if (all_wait(0, threads, at_barrier)) {
    const bool any = std::any_of(fibers.begin(), fibers.end(), [](Fiber& fiber) { return fiber.value; });
    for (Fiber& fiber : fibers) fiber.state = runnable, fiber.value = any;
    return true;
  }
  for (simulator.thread = 0; simulator.thread < threads && !*fault; ++simulator.thread)
    if (const Fiber& fiber = fibers[simulator.thread]; fiber.state != finished)
      report(fiber.state == at_barrier ? "a barrier that only some threads reach" : "a shuffle that only some lanes reach", fiber.line);
  return false;
}

void run_block(bool reversed) {
  const int threads = fibers.size();
  buffers.resize(global_buffers), shared_arrays.clear(), static_bytes = 0;
  for (int thread = 0; thread < threads; ++thread) {
    void** const frame = (void**)(stacks.data() + (thread + 1L) * stack_bytes) - switch_frame_words;
    frame[return_address_word] = (void*)fiber_main;
    fibers[thread].stack_pointer = frame, fibers[thread].state = runnable;
  }
  do {
    for (int turn = 0; turn < threads && !*fault; ++turn) {
      simulator.thread = reversed ? threads - 1 - turn : turn;
      if (fibers[simulator.thread].state == runnable) switch_stack(&scheduler, fibers[simulator.thread].stack_pointer);
    }
  } while (!*fault && release());
  if (!traffic) return;
  traffic->sectors_read += sectors_read.size(), traffic->sectors_stored += sectors_stored.size();
  for (auto [sector, bytes] : sectors_stored) traffic->bytes_stored += __builtin_popcount(bytes);
  sectors_read.clear(), sectors_stored.clear();
}

}  // namespace

// Runs blocks `first_block` to `blocks - 1`. `message` is left empty unless there is a fault.
extern "C" void simulate(decltype(kernel) entry, const int64_t* values, const Buffer* given, int count, int first_block,
                         int blocks, int threads, int shared_bytes, bool reversed, Traffic* counts, char* message) {
  launch_bytes = shared_bytes, kernel = entry, arguments = values, traffic = counts, fault = message, *fault = 0;
  buffers.assign(given, given + count), global_buffers = count;
  fibers.assign(threads, {}), stacks.resize((size_t)threads * stack_bytes);
  sectors_read.clear(), sectors_stored.clear(), warp_words.clear();
  simulator.access = check_access, simulator.shared = shared_array;
  simulator.barrier = [](bool holds, int line) {
    Fiber& fiber = fibers[simulator.thread];
    fiber.value = holds;
    suspend(at_barrier, line);
    return fiber.value != 0;
  };
  simulator.shuffle = [](uint64_t value, int lanes, int line) {
    Fiber& fiber = fibers[simulator.thread];
    fiber.value = value, fiber.lanes = lanes;
    suspend(at_shuffle, line);
    return fiber.value;
  };
  for (int turn = first_block; turn < blocks && !*fault; ++turn) {
    simulator.block = reversed ? blocks - 1 - (turn - first_block) : turn;
    run_block(reversed);
  }
}
