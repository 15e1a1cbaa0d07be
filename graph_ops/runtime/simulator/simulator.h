// Put in front of generated CUDA, this lets g++ build it for the simulator (simulator.cc).
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's own math.h; that of C++ takes longer to build than a kernel
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <stdint.h>
#include <string.h>

struct Simulator {
  int thread, block;
  void (*access)(const void* address, int bytes, bool writes, int line);
  void (*barrier)(int line);
  uint64_t (*shuffle)(uint64_t value, int lanes, int line);
  void* (*shared)(int64_t bytes, int line);
};

#ifndef SIMULATOR_ITSELF
#define POOL_SIMULATOR
#define HELPER static inline
#define HELPER_METHOD
#define KERNEL(threads) void
#define SHARED_ARRAY(type, name, length) type* const name = (type*)simulator->shared(sizeof(type) * (length), __LINE__)
#define SITE , int line = __builtin_LINE()
#define AT_SITE , line

static Simulator* simulator;

template <class T> HELPER T read_memory(const T* from SITE) {
  simulator->access(from, sizeof(T), false, line);
  return *from;
}
template <class T> HELPER T read_memory_or(const T* from, bool wanted, T value SITE) {
  return wanted ? read_memory(from, line) : value;
}
template <class T> HELPER void write_memory(T* to, T value, bool wanted SITE) {
  if (!wanted) return;
  simulator->access(to, sizeof(T), true, line);
  *to = value;
}
template <class T> HELPER void raise_to(T* to, T value SITE) {
  write_memory(to, value, read_memory(to, line) < value, line);
}
HELPER void barrier(int line = __builtin_LINE()) { simulator->barrier(line); }
template <class T> HELPER T shuffle_xor(T value, int lanes SITE) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = simulator->shuffle(bits, lanes, line);
  memcpy(&value, &bits, sizeof(T));
  return value;
}
HELPER int thread_index() { return simulator->thread; }
HELPER int block_index() { return simulator->block; }

template <class... Parameters> void call_with(void (*kernel)(Parameters...), const int64_t* arguments) {
  struct InOrder {  // braces evaluate left to right
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, (Parameters)*arguments++...};
}
#define SIMULATE(kernel) \
  extern "C" void simulate_##kernel(Simulator* given, const int64_t* arguments) { simulator = given, call_with(kernel, arguments); }
#endif
