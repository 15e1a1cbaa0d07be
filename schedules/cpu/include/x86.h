// All that is particular to x86-64; lanes.h says what that must be.
#ifndef __x86_64__
#error "This source is for x86-64."
#endif

// The floating-point mode and the flags that arithmetic has raised, which MXCSR holds.
constexpr uint64_t invalid_flag = 0x1, overflow_flag = 0x8, underflow_flag = 0x10, flushes_denormals = 0x8040;
static inline uint64_t float_state() {
  uint32_t state;
  asm volatile("stmxcsr %0" : "=m"(state));
  return state;
}
static inline void set_float_state(uint32_t state) { asm volatile("ldmxcsr %0" : : "m"(state)); }
static inline void spin_pause() { __builtin_ia32_pause(); }

// Looks up 16 bytes in a table of 16. A pick of -1 gives 0. The caller must be marked USES_BYTES_AT.
#if POOL_VECTOR_BYTES >= 32
#define USES_BYTES_AT
#else
#define USES_BYTES_AT __attribute__((target("ssse3")))
#endif
typedef char SixteenBytes __attribute__((vector_size(16), aligned(1), may_alias));
USES_BYTES_AT static inline SixteenBytes bytes_at(SixteenBytes table, SixteenBytes picks) { return __builtin_ia32_pshufb128(table, picks); }

#ifdef SIMULATOR_ITSELF
// A switch pushes the six registers that a call must keep. A new stack has their slots, and then where to return to.
constexpr int switch_frame_words = 8, return_address_word = 6;
asm(R"(.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");
#endif

#ifdef POOL_VECTOR_BYTES  // 16, 32 or 64, for the baseline, AVX2 or AVX-512
#ifdef __clang__
constexpr bool is_gcc = false;
#define REGISTER_OR_MEMORY "v"  // given the choice, Clang always spills
#else
constexpr bool is_gcc = true;
#define REGISTER_OR_MEMORY "vm"
#endif

template <class V> HELPER auto joined(V low, V high) { return joined_lanes(low, high, LanesOf<V>{}); }

// GCC changes a lane's width through 128-bit halves, several instructions where one will do. Clang needs no help.
#define RESIZE(narrow, wide, up, down)                                                              \
  if constexpr (from_bytes == narrow && to_bytes == wide) {                                         \
    if constexpr ((Element<From>)-1 < 0) asm("vpmovsx" up " %1, %0" : "=v"(to) : "vm"(from));       \
    else asm("vpmovzx" up " %1, %0" : "=v"(to) : "vm"(from));                                       \
  } else if constexpr (from_bytes == wide && to_bytes == narrow) asm("vpmov" down " %1, %0" : "=v"(to) : "v"(from));
template <class To, class From> HELPER To resized(From from) {
  constexpr int from_bytes = sizeof(Element<From>), to_bytes = sizeof(Element<To>);
  To to;
  RESIZE(1, 2, "bw", "wb") RESIZE(1, 4, "bd", "db") RESIZE(1, 8, "bq", "qb")
  RESIZE(2, 4, "wd", "dw") RESIZE(2, 8, "wq", "qw") RESIZE(4, 8, "dq", "qd")
  return to;
}
// AVX2 has no such instruction for narrowing. Each half gathers its low bytes, and a permutation joins the halves.
template <class To, class From, int... Byte> HELPER To narrowed_by_shuffles(From from, Numbers<Byte...>) {
  constexpr int wide = sizeof(Element<From>), narrow = sizeof(Element<To>), kept = 16 * narrow / wide;
  const Vec<char, sizeof(From)> picks = {char(Byte % 16 < kept ? Byte % 16 / narrow * wide + Byte % narrow : -1)...};
  asm("vpshufb %1, %0, %0" : "+x"(from) : "xm"(picks));
  if constexpr (sizeof(From) == 32 && kept == 8) asm("vpermq $8, %0, %0" : "+x"(from));
  else if constexpr (sizeof(From) == 32) asm("vpermd %0, %1, %0" : "+x"(from) : "x"(Vec<int, sizeof(From) / 4>{0, 4}));
  To to;
  asm("" : "=x"(to) : "0"(from));
  return to;
}
template <class To, class From> HELPER To convert(From from) {
  constexpr int widest = sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From), narrowest = sizeof(To) + sizeof(From) - widest;
  constexpr bool fits = is_gcc && POOL_VECTOR_BYTES >= 32 && widest <= POOL_VECTOR_BYTES && narrowest >= 8 && narrowest < widest;
  if constexpr (Lanes<From>::count == 1) return (To)from;
  else if constexpr (fits && !is_float<From> && !is_float<To> && (POOL_VECTOR_BYTES == 64 || sizeof(To) == widest))
    return resized<To>(from);
  else if constexpr (fits && !is_float<From> && !is_float<To>)
    return narrowed_by_shuffles<To>(from, NumbersBelow<sizeof(From)>{});
  else if constexpr (fits && is_float<From> && is_float<To>) {
    To to;
    if constexpr (holds<To, double>) asm("vcvtps2pd %1, %0" : "=v"(to) : "vm"(from));
    else asm("vcvtpd2ps %1, %0" : "=v"(to) : "v"(from));
    return to;
  } else if constexpr (sizeof(Element<From>) < 4 && (is_float<To> || sizeof(Element<To>) == 8))
    return convert<To>(convert<Like<From, int32_t>>(from));
  else if constexpr (!is_gcc && is_float<From> && sizeof(Element<To>) < 4) return convert<To>(convert<Like<From, int32_t>>(from));
  else return __builtin_convertvector(from, To);
}
template <class M, class V> HELPER V pick(M mask, V a, V b) {
  if constexpr (Lanes<V>::count == 1) return mask ? a : b;
  // Baseline x86-64 has no blend, and GCC 12 crashes on a conditional over 64-bit masks there.
  else if constexpr (POOL_VECTOR_BYTES == 16) return (V)((mask & (M)a) | (~mask & (M)b));
  else return mask < 0 ? a : b;
}
// The lanes of `low` and then `high`, from lane `Skipped` on. GCC would use a general shuffle, or go lane by lane.
template <int Skipped, class V, int... Lane> HELPER V slid(V low, V high, Numbers<Lane...>) {
  constexpr int bytes = Skipped * sizeof(Element<V>), block = bytes / 16 * 16;
  V to;
  if constexpr (bytes == 0) return low;
  else if constexpr (bytes == sizeof(V)) return high;
  else if constexpr (sizeof(V) < 16 || sizeof(V) > POOL_VECTOR_BYTES) return shuffle<(Skipped + Lane)...>(low, high);
  else if constexpr (POOL_VECTOR_BYTES == 16) {
    asm("psrldq %2, %0; pslldq %3, %1; por %1, %0" : "+x"(low), "+x"(high) : "n"(bytes), "n"(16 - bytes));
    return low;
  } else if constexpr (POOL_VECTOR_BYTES == 64 && bytes % 4 == 0)
    asm("valignd %3, %1, %2, %0" : "=v"(to) : "v"(low), "v"(high), "n"(bytes / 4));
  else if constexpr (bytes == block) asm("vperm2i128 $0x21, %2, %1, %0" : "=x"(to) : "x"(low), "x"(high));
  else {
    const V first = slid<block / sizeof(Element<V>)>(low, high, Numbers<Lane...>{});
    const V second = slid<(block + 16) / sizeof(Element<V>)>(low, high, Numbers<Lane...>{});
    asm("vpalignr %3, %1, %2, %0" : "=v"(to) : "v"(first), "v"(second), "n"(bytes - block));
  }
  return to;
}
template <int Skipped, class V> HELPER V slid(V low, V high) {
  return slid<Skipped>(low, high, LanesOf<V>{});
}
template <class V, class I, int... Lane> HELPER V permute(V value, I picks, Numbers<Lane...>) {
#ifdef __clang__
  return picks &= sizeof...(Lane) - 1, V{value[picks[Lane]]...};
#else
  return __builtin_shuffle(value, picks);
#endif
}
template <class V, class I> HELPER V permute(V value, I picks) { return permute(value, picks, LanesOf<V>{}); }

// x86's max and min return their second operand when either is NaN, and set the invalid flag.
// They are volatile so that they stay between the reads of that flag.
#if POOL_VECTOR_BYTES == 16
#define VECTOR_INSTRUCTION(name) asm volatile(name " %1, %0" : "+x"(a) : "x"(b))
#else
#define VECTOR_INSTRUCTION(name) asm volatile("v" name " %2, %1, %0" : "=v"(a) : "v"(a), REGISTER_OR_MEMORY(b))
#endif
#define EXTREME(name, op)                                         \
  template <class V> HELPER V name##_unless_nan(V a, V b) {       \
    if constexpr (holds<V, float>) VECTOR_INSTRUCTION(op "ps");   \
    else VECTOR_INSTRUCTION(op "pd");                             \
    return a;                                                     \
  }
EXTREME(maximum, "max")
EXTREME(minimum, "min")
template <class V> HELPER V screened(V value) { return value; }
template <class V> HELPER V maximum_of_screened(V a, V b) { return maximum_unless_nan(a, b); }
template <class V> HELPER V minimum_of_screened(V a, V b) { return minimum_unless_nan(a, b); }
template <class V> HELPER V larger(V a, V b) { return a > b ? a : b; }
template <class V> HELPER V smaller(V a, V b) { return a < b ? a : b; }
// Makes `a` the higher of two keys, and returns true, if that is faster given the lower. With AVX-512 only one port
// takes integer minima and maxima, but two take a three-way exclusive or.
template <class V> HELPER bool higher_by_exclusive_or(V& a, V b, V lower) {
  if constexpr (is_float<V> || sizeof(V) != 64 || POOL_VECTOR_BYTES != 64) return false;
  else asm("vpternlogd $0x96, %2, %1, %0" : "+v"(a) : "v"(b), "v"(lower));
  return true;
}

// Weighted sums round once for each tap where the processor can. Nothing else is contracted.
template <class V> HELPER V multiply_add(V a, V b, V c) {
  if constexpr (POOL_VECTOR_BYTES == 16 || !is_float<V> || sizeof(V) < 16) return a * b + c;
  else if constexpr (sizeof(V) > POOL_VECTOR_BYTES)
    return joined(multiply_add(half<0>(a), half<0>(b), half<0>(c)), multiply_add(half<1>(a), half<1>(b), half<1>(c)));
#ifdef __clang__  // its built-ins for this change from one version to the next
  else if constexpr (holds<V, float>) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif POOL_VECTOR_BYTES == 64
  else if constexpr (sizeof(V) == 64 && holds<V, float>) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#if POOL_VECTOR_BYTES >= 32 && !defined __clang__
  else if constexpr (sizeof(V) == 32 && holds<V, float>) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (holds<V, float>) return __builtin_ia32_vfmaddps(a, b, c);
  else return __builtin_ia32_vfmaddpd(a, b, c);
#endif
}

// a * b / 2^15, rounded to the nearest. The lanes are int16.
template <class V> HELPER V multiply_q15(V a, V b) {
  if constexpr (POOL_VECTOR_BYTES == 16 || sizeof(V) < 16)
    return convert<V>((convert<Like<V, int32_t>>(a) * convert<Like<V, int32_t>>(b) + (1 << 14)) >> 15);
  else asm("vpmulhrsw %2, %1, %0" : "=v"(a) : "%v"(a), REGISTER_OR_MEMORY(b));
  return a;
}

#define SQUARE_ROOT(T, bytes, name) \
  HELPER Vec<T, bytes / sizeof(T)> math_sqrt(Vec<T, bytes / sizeof(T)> x) { asm(name " %1, %0" : "=v"(x) : "v"(x)); return x; }
#if POOL_VECTOR_BYTES == 16
SQUARE_ROOT(float, 16, "sqrtps") SQUARE_ROOT(double, 16, "sqrtpd")
#else
SQUARE_ROOT(float, 16, "vsqrtps") SQUARE_ROOT(double, 16, "vsqrtpd") SQUARE_ROOT(float, 32, "vsqrtps") SQUARE_ROOT(double, 32, "vsqrtpd")
#endif
#if POOL_VECTOR_BYTES == 64
SQUARE_ROOT(float, 64, "vsqrtps") SQUARE_ROOT(double, 64, "vsqrtpd")
#endif

// Multiplies by 2^n for a whole n, and returns true, if one instruction does so.
template <class V> HELPER bool scale_by_power_of_two(V& value, V n) {
  if constexpr (POOL_VECTOR_BYTES < 64 || !is_full_width<V>) return false;
  else if constexpr (holds<V, double>) asm("vscalefpd %1, %0, %0" : "+v"(value) : "v"(n));
  else asm("vscalefps %1, %0, %0" : "+v"(value) : "v"(n));
  return true;
}

// Clang cannot give an instruction a vector of under 16 bytes.
template <class V> constexpr bool has_f16c = POOL_VECTOR_BYTES >= 32 && Lanes<V>::count >= (is_gcc ? 4 : 8) && Lanes<V>::count * 4 <= POOL_VECTOR_BYTES;
template <class H> HELPER Like<H, float> widen_f16(H half) {
  Like<H, float> value;
  if constexpr (has_f16c<H>) asm("vcvtph2ps %1, %0" : "=v"(value) : REGISTER_OR_MEMORY(half));
  else value = f16_from_bits<Like<H, float>>(convert<Like<H, uint32_t>>(half));
  return value;
}
template <class F> HELPER Like<F, uint16_t> narrow_f16(F value) {
  Like<F, uint16_t> half;
  if constexpr (has_f16c<F>) asm("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(value));
  else half = convert<Like<F, uint16_t>>(f16_to_bits<Like<F, uint32_t>>(value));
  return half;
}

template <class V> HELPER bool is_zero(V value) {
  if constexpr (sizeof(V) > (POOL_VECTOR_BYTES == 16 ? 8 : 32)) return is_zero(half<0>(value) | half<1>(value));
#if POOL_VECTOR_BYTES >= 32
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_ptestz256((Vec<long long, 4>)value, (Vec<long long, 4>)value);
#endif
  else if constexpr (Lanes<V>::count == 1) return !value;
  else if constexpr (sizeof(V) == 8) return !bit_cast<uint64_t>(value);
  else return is_zero(half<0>(value) | half<1>(value));
}
HELPER int nth_set_bit(uint64_t word, int number) {
#if POOL_VECTOR_BYTES >= 32
  word = __builtin_ia32_pdep_di(uint64_t(1) << number, word);
#else
  while (number--) word &= word - 1;
#endif
  return __builtin_ctzll(word);
}
// A bit for each of 64 bytes, which are 0 or -1.
HELPER uint64_t word_of_flags(const char* flags) {
#if POOL_VECTOR_BYTES == 64
  return __builtin_ia32_cvtb2mask512(*(const VecOf<char, 64>::unaligned*)(flags));
#else
  uint64_t word = 0;
  for (int at = 0; at < 64; at += 16) word |= (uint64_t)__builtin_ia32_pmovmskb128(*(const SixteenBytes*)(flags + at)) << at;
  return word;
#endif
}
#if POOL_VECTOR_BYTES >= 32
// The least lane, read as unsigned, in the high half. The low half has the first position that holds it.
HELPER uint32_t first_minimum(Vec<int16_t, 8> lanes) {
  const uint32_t found = ((Vec<uint32_t, 4>)__builtin_ia32_phminposuw128(lanes))[0];
  return found << 16 | found >> 16;
}
#endif
// How many of 16 rising bins do not exceed the rank. The last one does.
template <class V> HELPER int bins_up_to(V bins, int rank) {
#if POOL_VECTOR_BYTES >= 32
  return 16 - __builtin_popcount(__builtin_ia32_pmovmskb256((Vec<char, 32>)(bins > (int16_t)rank))) / 2;
#else
  return __builtin_ctz(__builtin_ia32_pmovmskb128(__builtin_ia32_packsswb128(half<0>(bins) > (int16_t)rank, half<1>(bins) > (int16_t)rank)));
#endif
}
#endif
