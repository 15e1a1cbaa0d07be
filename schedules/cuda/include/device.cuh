// The device's primitives. The simulator's header defines POOL_SIMULATOR and its own in their place.
#ifndef POOL_SIMULATOR
#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
#else
#include <stdint.h>
#include <string.h>
#endif
#define HELPER static __device__ __forceinline__
#define HELPER_METHOD __device__ __forceinline__
// Asking for just one resident block stops the assembler from spilling to fit more.
#define KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
// A kernel whose unrolled loops the assembler would overlap at any price in registers says how many blocks should fit.
#define KERNEL_WITH_ROOM(threads, blocks) __global__ void __launch_bounds__(threads, blocks)
#define SHARED_ARRAY(type, name, length) __shared__ __align__(16) type name[length]
// A kernel that needs more than 48 KB asks for them at its launch, and lays its arrays out there.
#define SHARED_PART(type, name, length, offset) type* const name = (type*)(launch_memory + offset)
extern __shared__ __align__(16) char launch_memory[];
// Arrays that a launch carries lie in the constant bank, where an instruction reads them with no load and no register.
template <int Words> struct Carried { int64_t words[Words]; };
#define CARRIED(words) const __grid_constant__ Carried<words>
#define SITE  // the simulator passes each access's source line through these two
#define AT_SITE

// Accesses are written out as predicated instructions. Left to itself, the compiler splits many a vector store into
// words, and puts each checked load in a branch with its first use, so that the loads wait for each other.
template <int Bytes> struct Moved { typedef uint16_t type; };
template <> struct Moved<4> { typedef uint32_t type; };
template <> struct Moved<8> { typedef uint2 type; };
template <> struct Moved<16> { typedef uint4 type; };
#define IF_WANTED(operand, instruction) "{.reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction ";}"
#define BOTH_WAYS(bytes, shape, loaded, after, address_after, stored, as_results, as_operands)                      \
  HELPER void read_as(Moved<bytes>, const void* from, Moved<bytes>::type& v, int wanted) {                          \
    if (__isShared(from))                                                                                           \
      asm volatile(IF_WANTED(after, "ld.shared" shape " " loaded ", [" address_after "]")                           \
                   : as_results : "r"(wanted), "r"((uint32_t)__cvta_generic_to_shared(from)) : "memory");           \
    else                                                                                                            \
      asm(IF_WANTED(after, "ld.global.nc" shape " " loaded ", [" address_after "]")                                 \
          : as_results : "r"(wanted), "l"(__cvta_generic_to_global(from)));                                         \
  }                                                                                                                 \
  HELPER void write_as(Moved<bytes>, void* to, Moved<bytes>::type v, int wanted) {                                  \
    if (__isShared(to))                                                                                             \
      asm volatile(IF_WANTED("%0", "st.shared" shape " [%1], " stored)                                              \
                   :: "r"(wanted), "r"((uint32_t)__cvta_generic_to_shared(to)), as_operands : "memory");            \
    else                                                                                                            \
      asm volatile(IF_WANTED("%0", "st.global" shape " [%1], " stored)                                              \
                   :: "r"(wanted), "l"(__cvta_generic_to_global(to)), as_operands : "memory");                      \
  }
#define TWO(form) form(v.x), form(v.y)
#define FOUR(form) form(v.x), form(v.y), form(v.z), form(v.w)
BOTH_WAYS(1, ".u8", "%0", "%1", "%2", "%2", "+h"(v), "h"(v))
BOTH_WAYS(2, ".b16", "%0", "%1", "%2", "%2", "+h"(v), "h"(v))
BOTH_WAYS(4, ".b32", "%0", "%1", "%2", "%2", "+r"(v), "r"(v))
BOTH_WAYS(8, ".v2.b32", "{%0, %1}", "%2", "%3", "{%2, %3}", TWO("+r"), TWO("r"))
BOTH_WAYS(16, ".v4.b32", "{%0, %1, %2, %3}", "%4", "%5", "{%2, %3, %4, %5}", FOUR("+r"), FOUR("r"))

template <class T> HELPER T read_memory(const T* from) { return *from; }
// From shared memory, or from an array that this launch does not write.
template <class T> HELPER T read_memory_or(const T* from, bool wanted, T value) {
  typename Moved<sizeof(T)>::type moved = {};
  memcpy(&moved, &value, sizeof(T));
  read_as(Moved<sizeof(T)>(), from, moved, wanted);
  memcpy(&value, &moved, sizeof(T));
  return value;
}
template <class T> HELPER void write_memory(T* to, T value, bool wanted) {
  typename Moved<sizeof(T)>::type moved = {};
  memcpy(&moved, &value, sizeof(T));
  write_as(Moved<sizeof(T)>(), to, moved, wanted);
}
HELPER void raise_to(int64_t* to, int64_t value) { atomicMax((long long*)to, (long long)value); }
HELPER void raise_to(int32_t* to, int32_t value) { atomicMax(to, value); }
HELPER void add_to(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
// One instruction each, for normal numbers. The logarithm of one near 1 is within 2^-22, and the power within 2 ulp.
HELPER float rough_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
HELPER float rough_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
static __device__ __noinline__ float library_pow(float x, float y) { return powf(x, y); }
HELPER void barrier() { __syncthreads(); }
HELPER bool any_in_block(bool holds) { return __syncthreads_or(holds); }  // it is a barrier too
// The lanes in which the value has the sign that it has here. From C++, the compiler takes twice the instructions. A test
// of any other bit makes ptxas 13.0 set seven predicates at once, after which it may fail to allocate them.
HELPER uint32_t lanes_with_sign(int32_t value) {
  uint32_t lanes;
  asm volatile("{.reg .pred p; setp.lt.s32 p, %1, 0; vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0;}"
               : "=r"(lanes) : "r"(value));
  return lanes;
}
HELPER void warp_barrier() { __syncwarp(); }
HELPER int lowest_bit(uint32_t word) { return __ffs(word) - 1; }
HELPER uint32_t lanes_where(bool holds) { return __ballot_sync(0xffffffffu, holds); }
template <class T> HELPER T shuffle_xor(T value, int lanes) { return (T)__shfl_xor_sync(0xffffffffu, +value, lanes); }
HELPER int thread_index() { return threadIdx.x; }
HELPER int block_index() { return blockIdx.x; }
#endif
