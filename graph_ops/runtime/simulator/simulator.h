// Put in front of generated CUDA, this lets a C++ compiler build it for the simulator (simulator.cc).
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's own math.h; that of C++ takes longer to build than a kernel
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <stdint.h>
#include <string.h>

struct Simulator {
  int thread, block;
  void (*access)(const void* address, int bytes, bool writes, int line);
  bool (*barrier)(bool holds, int line);
  uint64_t (*shuffle)(uint64_t value, int lanes, int line);
  void* (*shared)(int64_t bytes, int64_t offset, int line);  // the offset is -1 for a static array
};
constexpr int ballot = -1;  // for `lanes`: gives a bit for each lane whose value is not 0

#ifndef SIMULATOR_ITSELF
#define POOL_SIMULATOR
#define HELPER static inline
#define HELPER_METHOD
#define KERNEL(threads) void
#define KERNEL_WITH_ROOM(threads, blocks) void
#define SHARED_PART(type, name, length, offset) type* const name = (type*)simulator->shared(sizeof(type) * (length), offset, __LINE__)
#define SHARED_ARRAY(type, name, length) SHARED_PART(type, name, length, -1)
template <int Words> struct Carried { int64_t words[Words]; };
#define CARRIED(words) const Carried<words>&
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
HELPER void add_to(uint32_t* to, uint32_t value SITE) { write_memory(to, read_memory(to, line) + value, true, line); }
HELPER float rough_log2(float x) { return log2f(x); }
HELPER float rough_exp2(float x) { return exp2f(x); }
HELPER float library_pow(float x, float y) { return powf(x, y); }
HELPER bool any_in_block(bool holds SITE) { return simulator->barrier(holds, line); }
HELPER void barrier(int line = __builtin_LINE()) { any_in_block(false, line); }
HELPER int lowest_bit(uint32_t word) { return __builtin_ctz(word); }
HELPER uint32_t lanes_where(bool holds SITE) { return simulator->shuffle(holds, ballot, line); }
HELPER uint32_t lanes_with_sign(int32_t value SITE) { return lanes_where(value < 0, line) ^ (value < 0 ? 0 : ~0u); }
HELPER void warp_barrier(int line = __builtin_LINE()) { lanes_where(false, line); }
template <class T> HELPER T shuffle_xor(T value, int lanes SITE) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = simulator->shuffle(bits, lanes, line);
  memcpy(&value, &bits, sizeof(T));
  return value;
}
HELPER int thread_index() { return simulator->thread; }
HELPER int block_index() { return simulator->block; }

template <class T> struct Argument {
  static T next(const int64_t*& words) { return (T)*words++; }
};
template <int Words> struct Argument<const Carried<Words>&> {
  static const Carried<Words>& next(const int64_t*& words) { return *(const Carried<Words>*)((words += Words) - Words); }
};
template <class... Parameters> void call_with(void (*kernel)(Parameters...), const int64_t* arguments) {
  struct InOrder {  // braces evaluate left to right
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, Argument<Parameters>::next(arguments)...};
}
#define SIMULATE(kernel) \
  extern "C" void simulate_##kernel(Simulator* given, const int64_t* arguments) { simulator = given, call_with(kernel, arguments); }
#endif
