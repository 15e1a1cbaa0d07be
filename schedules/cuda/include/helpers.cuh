// Arithmetic and memory helpers for generated CUDA. Half types are converted in PTX, so that no
// toolkit header is needed.

#ifdef __CUDA_ARCH__
HELPER float widen(f16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
}
HELPER void narrow(f16& half, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value)); }
HELPER float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#else
HELPER float reciprocal(float value) { return 1 / value; }
HELPER float widen(f16 half) { return f16_from_bits<float>((uint32_t)half.bits); }
HELPER void narrow(f16& half, float value) { half.bits = f16_to_bits<uint32_t>(value); }
#endif
HELPER float widen(bf16 half) { return bit_cast<float>((uint32_t)half.bits << 16); }
#if __CUDA_ARCH__ >= 800
HELPER void narrow(bf16& half, float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value)); }
#else
HELPER void narrow(bf16& half, float value) { half.bits = bf16_to_bits<uint32_t>(value); }
#endif
template <class T> HELPER T widen(T value) { return value; }
template <class T, class V> HELPER void narrow(T& stored, V value) { stored = (T)value; }
template <class T, class V> HELPER T narrowed(V value) {
  T stored;
  narrow(stored, (decltype(widen(stored)))value);
  return stored;
}
HELPER float round_f16(float value) { return widen(narrowed<f16>(value)); }
HELPER float round_bf16(float value) { return widen(narrowed<bf16>(value)); }

// One 16-byte store, so that threads which fail at once cannot mix their records. `fault` is a kernel parameter.
#define OUT_OF_RANGE(...) write_memory((FaultRecord*)fault, fault_record(__VA_ARGS__), true)

// A multiplication and one correction, which round as a division does for any count up to 2^18. An infinite
// quotient makes the excess NaN, which fminf drops.
HELPER float divide_by_count(float total, float count) {
  const float inverse = reciprocal(count), quotient = total * inverse;
  return fmaf(-fminf(fmaf(quotient, count, -total), 3e38f), inverse, quotient);
}

template <uint64_t Usual, class E> HELPER E divide_to_even(E total, E count) {
  if (count == Usual) return divide_by_constant<Usual, E>(total);
  // Below this total, the float nearest to the quotient lies on the same side of each half as the quotient does.
  if (sizeof(E) > 4 || Usual > 1 << 18 || (uint32_t)total >= 1u << 22) return divide_by_variable(total, count);
  return (E)(bit_cast<uint32_t>(divide_by_count(total, count) + 8388608.0f) & 0x7fffff);
}

// `reciprocal` is (2^64 - 1) / divisor, rounded down. Exact for any dividend below 2^32 - 1.
HELPER uint32_t divide_by(uint32_t dividend, uint64_t reciprocal) {
  const uint32_t next = dividend + 1, low = (uint64_t)next * (uint32_t)reciprocal >> 32;
  return ((uint64_t)next * (uint32_t)(reciprocal >> 32) + low) >> 32;
}

// N elements that move as one access of up to 16 bytes. Narrow ones stay packed in words until they are used.
template <int Bytes> struct Unsigned { typedef uint32_t type; };
template <> struct Unsigned<2> { typedef uint16_t type; };
template <> struct Unsigned<1> { typedef uint8_t type; };
template <class T, int N, bool Packed = (sizeof(T) < 4 && N > 1)> struct alignas(sizeof(T) * N) Run {
  T at[N];
  HELPER_METHOD T get(int lane) const { return at[lane]; }
  HELPER_METHOD void put(int lane, T value) { at[lane] = value; }
};
template <class T, int N> struct alignas(sizeof(T) * N) Run<T, N, true> {
  typedef typename Unsigned<sizeof(T) * N>::type Word;
  typedef typename Unsigned<sizeof(T)>::type Bits;
  static const int lanes = sizeof(Word) / sizeof(T), bits = 8 * sizeof(T);
  Word words[N / lanes];
  HELPER_METHOD T get(int lane) const { return bit_cast<T>((Bits)(words[lane / lanes] >> lane % lanes * bits)); }
  HELPER_METHOD void put(int lane, T value) { words[lane / lanes] |= (Word)bit_cast<Bits>(value) << lane % lanes * bits; }
};

template <int One, class T> HELPER auto load(const T* from SITE) { return widen(read_memory(from AT_SITE)); }
template <class T, class V> HELPER void store(T* to, V value SITE) { write_memory(to, narrowed<T>(value), true AT_SITE); }
template <class T, int N> HELPER Run<T, N> load_run(const T* from, bool wanted, Run<T, N> fill SITE) {
  return read_memory_or((const Run<T, N>*)from, wanted, fill AT_SITE);
}
template <class T, int N> HELPER void store_run(T* to, Run<T, N> run, bool wanted SITE) {
  write_memory((Run<T, N>*)to, run, wanted AT_SITE);
}
// Takes the place of a pointer to an output of flags, so that every rule's stores can report a result that overflowed.
struct FailureFlags {
  int64_t* fault;
  int64_t code;
  template <class I> HELPER_METHOD FailureFlags operator+(I) const { return *this; }
};
HELPER FailureFlags failure_flags(int64_t* fault, int64_t code) { return {fault, code}; }
template <class V> HELPER void store(FailureFlags to, V flag) {
  if (flag) write_memory((FaultRecord*)to.fault, fault_record(to.code, 0, 0), true);
}
template <int N> HELPER void store_run(FailureFlags to, Run<uint8_t, N> flags, bool wanted) {
  int any = 0;
  _Pragma("unroll") for (int lane = 0; lane < N; ++lane) any |= flags.get(lane);
  store(to, wanted && any);
}
template <int I, class T, int N> HELPER auto element(Run<T, N> run) { return widen(run.get(I)); }
template <int I, class T, int N> HELPER Run<T, 2> pair_at(Run<T, N> run) { return {{run.words[I / 2]}}; }
template <class T, class... Rest> HELPER Run<T, 2 + 2 * sizeof...(Rest)> joined(Run<T, 2> first, Rest... rest) {
  return {{first.words[0], rest.words[0]...}};
}
template <class T, int N, class V> HELPER void put_pair(Run<T, N>& run, int lane, V first, V second) {
  run.put(lane, narrowed<T>(first)), run.put(lane + 1, narrowed<T>(second));
}
#if __CUDA_ARCH__ >= 800
#define PUT_PAIR(half)                                                                                   \
  template <int N> HELPER void put_pair(Run<half, N>& run, int lane, float first, float second) {        \
    asm("cvt.rn." #half "x2.f32 %0, %2, %1;" : "=r"(run.words[lane / 2]) : "f"(first), "f"(second));     \
  }
PUT_PAIR(f16)
PUT_PAIR(bf16)
#endif
template <class T, class V> HELPER Run<T, 1> run_of(V value) { return {{narrowed<T>(value)}}; }
template <class T, class... V> HELPER Run<T, sizeof...(V)> run_of(V... values) {
  typedef decltype(widen(T())) Wide;
  const Wide wide[] = {(Wide)values...};
  Run<T, sizeof...(V)> run = {};
  _Pragma("unroll") for (int lane = 0; lane < sizeof...(V); lane += 2) put_pair(run, lane, wide[lane], wide[lane + 1]);
  return run;
}
// By its bits, which the compiler can work out.
HELPER void constant(f16& half, float value) { half.bits = f16_to_bits<uint32_t>(value); }
HELPER void constant(bf16& half, float value) { half.bits = bf16_to_bits<uint32_t>(value); }
template <class T, class V> HELPER void constant(T& stored, V value) { stored = (T)value; }
template <class T, int N, class V> HELPER Run<T, N> filled(V value) {
  T stored;
  constant(stored, (decltype(widen(stored)))value);
  Run<T, N> run = {};
  _Pragma("unroll") for (int lane = 0; lane < N; ++lane) run.put(lane, stored);
  return run;
}
template <class A, class B> HELPER bool is_below(A index, B size) {  // and not negative
  return sizeof(A) + sizeof(B) > 8 ? (uint64_t)index < (uint64_t)size : (uint32_t)index < (uint32_t)size;
}
template <class T, class Words> HELPER const T* carried_array(const Words& carried, int word) {
  return (const T*)(carried.words + word);
}
template <class To, class From> HELPER To convert(From from) { return (To)from; }
template <class T> HELPER T pick(bool condition, T a, T b) { return condition ? a : b; }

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
  HELPER Run<half, 2> name(Run<half, 2> a, Run<half, 2> b) {                   \
    asm(#op ".NaN." #half "x2 %0, %0, %1;" : "+r"(a.words[0]) : "r"(b.words[0])); \
    return a;                                                                  \
  }
#else
#define FLOAT_EXTREME(name, op) HELPER float name(float a, float b) { return name##_by_comparing(a, b); }
#define PACKED_EXTREME(name, op, half)                                         \
  HELPER Run<half, 2> name(Run<half, 2> a, Run<half, 2> b) {                   \
    return run_of<half>(name(element<0>(a), element<0>(b)), name(element<1>(a), element<1>(b))); \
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
template <class T> HELPER T multiply_add(T a, T b, T c) { return a * b + c; }
HELPER float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
HELPER double multiply_add(double a, double b, double c) { return fma(a, b, c); }
#define FOR_BOTH_FLOATS(name)                             \
  HELPER float math_##name(float x) { return name##f(x); } \
  HELPER double math_##name(double x) { return name(x); }
#define FOR_PAIRS_OF_FLOATS(name)                                      \
  template <class = void> HELPER float math_##name(float x, float y) { return name##f(x, y); } \
  HELPER double math_##name(double x, double y) { return name(x, y); }
MATH_FUNCTIONS(FOR_BOTH_FLOATS, FOR_PAIRS_OF_FLOATS)
// It overrides the library's, which takes four times the instructions. The error is within 2 |y| + 3 units in the last
// place, since y multiplies only the error in the logarithm of a fraction near 1.
HELPER float math_pow(float x, float y) {
  constexpr float rounder = 12582912.0f;  // adding it leaves a whole number in the low bits
  const int32_t size = bit_cast<int32_t>(fabsf(x)), exponent = (size - 0x3f3504f3) >> 23;
  const float logarithm = rough_log2(bit_cast<float>(size - exponent * (1 << 23)));
  const float whole = bit_cast<float>(bit_cast<int32_t>(rounder) + exponent) - rounder;
  const float rounded = fmaf(y, whole, rounder), scale = rounded - rounder;
  const float fraction = rough_exp2(fmaf(y, logarithm, fmaf(y, whole, -scale)));
  const uint32_t y_bits = bit_cast<uint32_t>(y + rounder), result = bit_cast<uint32_t>(fraction) + (bit_cast<uint32_t>(rounded) << 23);
  const bool is_normal = (uint32_t)(size - 0x800000) < 0x7f000000u, is_whole = (y + rounder) - rounder == y;
  const bool is_usual = (is_normal & (fabsf(scale) < 120) & ((x > 0) | is_whole)) | ((x == 0) & (y > 0));  // no branches
  if (!(is_usual & (fabsf(y) <= 8))) return library_pow(x, y);
  return bit_cast<float>((x == 0 ? 0 : result) | (bit_cast<uint32_t>(x) & (is_whole ? y_bits << 31 : 0)));
}
#define CHECKPOINT(work)  // a running kernel cannot be interrupted
