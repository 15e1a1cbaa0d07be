// Arithmetic and memory helpers for generated CUDA. Half types are converted in PTX, so that no
// toolkit header is needed.

#ifdef __CUDA_ARCH__
HELPER float widen(f16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
}
HELPER void narrow(f16& half, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value)); }
#else
HELPER float widen(f16 half) { return f16_from_bits<float>((uint32_t)half.bits); }
HELPER void narrow(f16& half, float value) { half.bits = f16_to_bits<uint32_t>(value); }
#endif
HELPER float widen(bf16 half) { return bit_cast<float>((uint32_t)half.bits << 16); }
HELPER void narrow(bf16& half, float value) { half.bits = bf16_to_bits<uint32_t>(value); }
template <class T> HELPER T widen(T value) { return value; }
template <class T, class V> HELPER void narrow(T& stored, V value) { stored = (T)value; }
template <class T, class V> HELPER T narrowed(V value) {
  T stored;
  narrow(stored, (decltype(widen(stored)))value);
  return stored;
}
HELPER float round_f16(float value) { return widen(narrowed<f16>(value)); }
HELPER float round_bf16(float value) { return widen(narrowed<bf16>(value)); }

// N elements that move as one access of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N) Run { T at[N]; };
template <int Bytes> struct Words { typedef Run<uint32_t, Bytes / 4> type; };
template <> struct Words<2> { typedef uint16_t type; };
template <> struct Words<1> { typedef uint8_t type; };

template <int One, class T> HELPER auto load(const T* from SITE) { return widen(read_memory(from AT_SITE)); }
template <class T, class V> HELPER void store(T* to, V value SITE) { write_memory(to, narrowed<T>(value) AT_SITE); }
template <int N, class T> HELPER Run<T, N> load_run(const T* from SITE) {
  return bit_cast<Run<T, N>>(read_memory((const typename Words<sizeof(T) * N>::type*)from AT_SITE));
}
template <class T, int N> HELPER void store_run(T* to, Run<T, N> run SITE) {
  typedef typename Words<sizeof(T) * N>::type Raw;
  write_memory((Raw*)to, bit_cast<Raw>(run) AT_SITE);
}
template <class T, class... V> HELPER Run<T, sizeof...(V)> run_of(V... values) { return {{narrowed<T>(values)...}}; }
template <int I, class T, int N> HELPER auto element(Run<T, N> run) { return widen(run.at[I]); }
template <class T> HELPER T pick(bool condition, T a, T b) { return condition ? a : b; }
HELPER bool is_aligned(const void* address) { return (uint64_t)address % 16 == 0; }

// NaN wins, and +0 is above -0, as in the max.NaN instructions that sm_80 and later have.
#define EXTREME(name, beats, zeros)                                                                      \
  template <class T> HELPER T name(T a, T b) { return a beats b || a != a ? a : b; }                     \
  HELPER float name##_by_comparing(float a, float b) {                                                   \
    return a == b ? bit_cast<float>(bit_cast<uint32_t>(a) zeros bit_cast<uint32_t>(b)) : name<float>(a, b); \
  }
EXTREME(maximum, >, &)
EXTREME(minimum, <, |)

#if __CUDA_ARCH__ >= 800
#define FLOAT_EXTREME(name, op)                                                \
  HELPER float name(float a, float b) {                                        \
    asm(#op ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));                        \
    return a;                                                                  \
  }
#define PACKED_EXTREME(name, op, half)                                         \
  template <int N> HELPER Run<half, N> name(Run<half, N> a, Run<half, N> b) {  \
    auto x = bit_cast<Run<uint32_t, N / 2>>(a), y = bit_cast<Run<uint32_t, N / 2>>(b); \
    _Pragma("unroll") for (int i = 0; i < N / 2; ++i)                          \
      asm(#op ".NaN." #half "x2 %0, %0, %1;" : "+r"(x.at[i]) : "r"(y.at[i]));  \
    return bit_cast<Run<half, N>>(x);                                          \
  }
#else
#define FLOAT_EXTREME(name, op) HELPER float name(float a, float b) { return name##_by_comparing(a, b); }
#define PACKED_EXTREME(name, op, half)                                         \
  template <int N> HELPER Run<half, N> name(Run<half, N> a, Run<half, N> b) {  \
    _Pragma("unroll") for (int i = 0; i < N; ++i) narrow(a.at[i], name(widen(a.at[i]), widen(b.at[i]))); \
    return a;                                                                  \
  }
#endif
FLOAT_EXTREME(maximum, max)
FLOAT_EXTREME(minimum, min)
PACKED_EXTREME(maximum, max, f16)
PACKED_EXTREME(maximum, max, bf16)
PACKED_EXTREME(minimum, min, f16)
PACKED_EXTREME(minimum, min, bf16)

template <class T> HELPER T absolute(T value) { return value < 0 ? -value : value; }
HELPER float absolute(float value) { return fabsf(value); }
HELPER double absolute(double value) { return fabs(value); }
#define FOR_BOTH_FLOATS(name)                             \
  HELPER float math_##name(float x) { return name##f(x); } \
  HELPER double math_##name(double x) { return name(x); }
#define FOR_PAIRS_OF_FLOATS(name)                                      \
  HELPER float math_##name(float x, float y) { return name##f(x, y); } \
  HELPER double math_##name(double x, double y) { return name(x, y); }
MATH_FUNCTIONS(FOR_BOTH_FLOATS, FOR_PAIRS_OF_FLOATS)
#define CHECKPOINT(work)  // a running kernel cannot be interrupted
