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
// Asking for just one resident block stops the assembler from spilling to fit more.
#define KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
#define SHARED_ARRAY(type, name, length) __shared__ __align__(16) type name[length]
#define SITE  // the simulator passes each access's source line through these two
#define AT_SITE

template <class T> HELPER T read_memory(const T* from) { return *from; }
template <class T> HELPER void write_memory(T* to, T value) { *to = value; }
HELPER void raise_to(int64_t* to, int64_t value) { atomicMax((long long*)to, (long long)value); }
HELPER void barrier() { __syncthreads(); }
template <class T> HELPER T shuffle_xor(T value, int lanes) { return (T)__shfl_xor_sync(0xffffffffu, +value, lanes); }
#define READ_OUT_OF_RANGE()  // reporting it would mean waiting for the GPU, so the read gives zero
HELPER int thread_index() { return threadIdx.x; }
HELPER int block_index() { return blockIdx.x; }
#endif
