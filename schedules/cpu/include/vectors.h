// Vector helpers for generated C++. POOL_VECTOR_BYTES is 16, 32 or 64 (baseline, AVX2, AVX-512).
// Compiler built-ins stand in for immintrin.h, which alone takes longer to compile than a kernel.

template <class T, int N> struct VecOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
  typedef T unaligned __attribute__((vector_size(sizeof(T) * N), aligned(1), may_alias));
};
template <class T> struct VecOf<T, 1> { typedef T type; typedef T unaligned; };
template <class T, int N> using Vec = typename VecOf<T, N>::type;

template <class V, class = void> struct Lanes { typedef V type; static constexpr int count = 1; };
template <class V> struct Lanes<V, decltype(void(V{}[0]))> {
  template <class T> static T plain(T);
  typedef decltype(plain(V{}[0])) type;
  static constexpr int count = sizeof(V) / sizeof(type);
};
template <int...> struct Numbers {};
template <class V> using Element = typename Lanes<V>::type;
template <class V, class T> using Like = Vec<T, Lanes<V>::count>;
template <class V, class T> constexpr bool holds = __is_same(Element<V>, T);

template <class V, class T> HELPER V splat(T value) { return (Element<V>)value - V{}; }
struct zeros { template <class V> operator V() const { return V{}; } };
template <class V> HELPER V iota() {
  V lanes;
#pragma GCC unroll 64
  for (int lane = 0; lane < Lanes<V>::count; ++lane) lanes[lane] = lane;
  return lanes;
}
template <int Which, class V> HELPER auto half(V value) {
  Vec<Element<V>, Lanes<V>::count / 2> halves[2];
  memcpy(halves, &value, sizeof value);
  return halves[Which];
}
template <class V, int... Lane> HELPER auto joined(V low, V high, Numbers<Lane...>) {
  return Vec<Element<V>, 2 * Lanes<V>::count>{low[Lane]..., high[Lane]...};
}
template <class V> HELPER auto joined(V low, V high) { return joined(low, high, Numbers<__integer_pack(Lanes<V>::count)...>{}); }

// GCC changes a lane's width through 128-bit halves, several instructions where one will do.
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
  else if constexpr (sizeof(From) == 32) asm("vpermd %0, %1, %0" : "+x"(from) : "x"(Vec<int, 8>{0, 4}));
  To to;
  asm("" : "=x"(to) : "0"(from));
  return to;
}
template <class V> constexpr bool is_float = holds<V, float> || holds<V, double>;
template <class To, class From> HELPER To convert(From from) {
  constexpr int widest = sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From), narrowest = sizeof(To) + sizeof(From) - widest;
  constexpr bool fits = POOL_VECTOR_BYTES >= 32 && widest <= POOL_VECTOR_BYTES && narrowest >= 8 && narrowest < widest;
  if constexpr (Lanes<From>::count == 1) return (To)from;
  else if constexpr (fits && !is_float<From> && !is_float<To> && (POOL_VECTOR_BYTES == 64 || sizeof(To) == widest))
    return resized<To>(from);
  else if constexpr (fits && !is_float<From> && !is_float<To>)
    return narrowed_by_shuffles<To>(from, Numbers<__integer_pack(sizeof(From))...>{});
  else if constexpr (fits && is_float<From> && is_float<To>) {
    To to;
    if constexpr (holds<To, double>) asm("vcvtps2pd %1, %0" : "=v"(to) : "vm"(from));
    else asm("vcvtpd2ps %1, %0" : "=v"(to) : "v"(from));
    return to;
  } else if constexpr (sizeof(Element<From>) < 4 && (is_float<To> || sizeof(Element<To>) == 8))
    return convert<To>(convert<Like<From, int32_t>>(from));
  else return __builtin_convertvector(from, To);
}
template <class M, class V> HELPER V pick(M mask, V a, V b) {
  if constexpr (Lanes<V>::count == 1) return mask ? a : b;
  // Baseline x86-64 has no blend, and GCC 12 crashes on a conditional over 64-bit masks there.
  else if constexpr (POOL_VECTOR_BYTES == 16) return (V)((mask & (M)a) | (~mask & (M)b));
  else return mask < 0 ? a : b;
}
template <int... Picks, class V> HELPER V shuffle(V a, V b) {
  return __builtin_shuffle(a, b, decltype(a < b){Picks...});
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
  return slid<Skipped>(low, high, Numbers<__integer_pack(Lanes<V>::count)...>{});
}
// The first `lanes` lanes of the result are arbitrary.
template <class V> HELPER V moved_up(V value, int64_t lanes) {
  const V twice[] = {value, value};
  memcpy(&value, (const Element<V>*)twice + Lanes<V>::count - lanes, sizeof value);
  return value;
}
HELPER bool is_usual(bool condition) { return __builtin_expect(condition, 1); }
template <class V, class I> HELPER V permute(V value, I picks) { return __builtin_shuffle(value, picks); }

// x86's max and min return their second operand when either is NaN, and set the invalid flag.
// They are volatile so that they stay between the reads of that flag.
#if POOL_VECTOR_BYTES == 16
#define VECTOR_INSTRUCTION(name) asm volatile(name " %1, %0" : "+x"(a) : "x"(b))
#else
#define VECTOR_INSTRUCTION(name) asm volatile("v" name " %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b))
#endif
#define EXTREME(name, op, beats)                                                                          \
  template <class V> HELPER V name##_unless_nan(V a, V b) {                                               \
    if constexpr (holds<V, float>) VECTOR_INSTRUCTION(op "ps");                                           \
    else VECTOR_INSTRUCTION(op "pd");                                                                     \
    return a;                                                                                             \
  }                                                                                                       \
  template <class V> HELPER V name(V a, V b) {                                                            \
    if constexpr (!is_float<V>) return a beats b ? a : b;                        \
    else if constexpr (Lanes<V>::count == 1) return a beats b || a != a ? a : b;                          \
    else if constexpr (sizeof(V) < 16 || sizeof(V) > POOL_VECTOR_BYTES) return pick((a beats b) | (a != a), a, b); \
    else return (V)((decltype(a < b))name##_unless_nan(a, b) | (a != a)); /* all ones is a NaN */         \
  }
EXTREME(maximum, "max", >)
EXTREME(minimum, "min", <)

HELPER uint32_t status_register() {
  uint32_t status;
  asm volatile("stmxcsr %0" : "=m"(status));
  return status;
}
HELPER bool met_nan() { return status_register() & 1; }
// Clears the flag. False where it does not work, as under some emulators.
HELPER bool can_notice_nan() {
  const uint32_t cleared = status_register() & ~1u;
  asm volatile("ldmxcsr %0" : : "m"(cleared));
  maximum_unless_nan(splat<Vec<float, 4>>(not_a_number()), Vec<float, 4>{});
  const bool works = met_nan();
  asm volatile("ldmxcsr %0" : : "m"(cleared));
  return works;
}

template <class V> HELPER V absolute(V value) {
  if constexpr (!is_float<V>) return value < 0 ? -value : value;
  else if constexpr (Lanes<V>::count == 1) return __builtin_fabs(value);
  else return (V)((decltype(value < value))value & ~(decltype(value < value))(-V{}));
}

// Weighted sums round once for each tap where the processor can. Nothing else is contracted.
template <class V> HELPER V multiply_add(V a, V b, V c) {
  if constexpr (POOL_VECTOR_BYTES == 16 || !is_float<V> || sizeof(V) < 16) return a * b + c;
  else if constexpr (sizeof(V) > POOL_VECTOR_BYTES)
    return joined(multiply_add(half<0>(a), half<0>(b), half<0>(c)), multiply_add(half<1>(a), half<1>(b), half<1>(c)));
#if POOL_VECTOR_BYTES == 64
  else if constexpr (sizeof(V) == 64 && holds<V, float>) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#if POOL_VECTOR_BYTES >= 32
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
  else asm("vpmulhrsw %2, %1, %0" : "=v"(a) : "%v"(a), "vm"(b));
  return a;
}

#define LANEWISE(name)                                                                   \
  HELPER float math_##name(float x) { return __builtin_##name##f(x); }                   \
  HELPER double math_##name(double x) { return __builtin_##name(x); }                    \
  template <class V> HELPER V math_##name(V x) {                                         \
    for (int lane = 0; lane < Lanes<V>::count; ++lane) x[lane] = math_##name(x[lane]);   \
    return x;                                                                            \
  }
#define PAIRWISE(name)                                                                            \
  HELPER float math_##name(float x, float y) { return __builtin_##name##f(x, y); }                \
  HELPER double math_##name(double x, double y) { return __builtin_##name(x, y); }                \
  template <class V> HELPER V math_##name(V x, V y) {                                             \
    for (int lane = 0; lane < Lanes<V>::count; ++lane) x[lane] = math_##name(x[lane], y[lane]);   \
    return x;                                                                                     \
  }
MATH_FUNCTIONS(LANEWISE, PAIRWISE)
#if POOL_VECTOR_BYTES == 64
HELPER Vec<float, 16> math_sqrt(Vec<float, 16> x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }
HELPER Vec<double, 8> math_sqrt(Vec<double, 8> x) { return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4); }
#endif
HELPER Vec<float, 4> math_sqrt(Vec<float, 4> x) { return __builtin_ia32_sqrtps(x); }
HELPER Vec<double, 2> math_sqrt(Vec<double, 2> x) { return __builtin_ia32_sqrtpd(x); }
#if POOL_VECTOR_BYTES >= 32
HELPER Vec<double, 4> math_sqrt(Vec<double, 4> x) { return __builtin_ia32_sqrtpd256(x); }
HELPER Vec<float, 8> math_sqrt(Vec<float, 8> x) { return __builtin_ia32_sqrtps256(x); }
#endif

// Half types live in registers as float.
template <class V> constexpr bool has_f16c = POOL_VECTOR_BYTES >= 32 && Lanes<V>::count >= 4 && Lanes<V>::count * 4 <= POOL_VECTOR_BYTES;
template <class H> HELPER Like<H, float> widen_f16(H half) {
  Like<H, float> value;
  if constexpr (has_f16c<H>) asm("vcvtph2ps %1, %0" : "=v"(value) : "vm"(half));
  else value = f16_from_bits<Like<H, float>>(convert<Like<H, uint32_t>>(half));
  return value;
}
template <class F> HELPER Like<F, uint16_t> narrow_f16(F value) {
  Like<F, uint16_t> half;
  if constexpr (has_f16c<F>) asm("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(value));
  else half = convert<Like<F, uint16_t>>(f16_to_bits<Like<F, uint32_t>>(value));
  return half;
}
template <class F> HELPER F round_f16(F value) { return widen_f16(narrow_f16(value)); }
template <class F> HELPER F round_bf16(F value) { return bit_cast<F>(bf16_to_bits<Like<F, uint32_t>>(value) << 16); }

template <int N, class T> HELPER auto load(const T* from) {
  return (Vec<T, N>)*(const typename VecOf<T, N>::unaligned*)from;
}
template <int N> HELPER Vec<float, N> load(const f16* from) { return widen_f16(load<N>(&from->bits)); }
template <int N> HELPER Vec<float, N> load(const bf16* from) {
  return bit_cast<Vec<float, N>>(convert<Vec<uint32_t, N>>(load<N>(&from->bits)) << 16);
}
template <class T> static __attribute__((noinline, cold)) void copy_few(T* to, const T* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}
// For a vector that may run past its tensor's `end`; such lanes are zero.
template <int N, class T> HELPER auto load_before(const T* from, const T* end) {
  if (__builtin_expect(from + N <= end, 1)) return load<N>(from);
  T padded[N] = {};
  copy_few(padded, from, end - from);
  return load<N>(padded);
}

template <class T, class V> HELPER auto as_stored(T*, V value) { return convert<Like<V, T>>(value); }
template <class V> HELPER auto as_stored(f16*, V value) { return narrow_f16(convert<Like<V, float>>(value)); }
template <class V> HELPER auto as_stored(bf16*, V value) {
  return convert<Like<V, uint16_t>>(bf16_to_bits<Like<V, uint32_t>>(convert<Like<V, float>>(value)));
}
template <class V> HELPER void store_raw(void* to, V value) {
  *(typename VecOf<Element<V>, Lanes<V>::count>::unaligned*)to = value;
}
template <class T, class V> HELPER void store(T* to, V value) { store_raw(to, as_stored(to, value)); }
// Masked stores are very slow on AMD, so a row's end is stored by halves.
template <class V> HELPER void store_raw_first(Element<V>* to, V value, int64_t count) {
  constexpr int half = Lanes<V>::count / 2;
  if constexpr (half > 0) {
    struct Halves { Vec<Element<V>, half> low, high; };
    Halves halves = bit_cast<Halves>(value);
    if (count & half) store_raw(to, halves.low);
    store_raw_first(to + (count & half), count & half ? halves.high : halves.low, count);
  }
}
template <class T, class V> HELPER void store_first(T* to, V value, int64_t count) {
  auto stored = as_stored(to, value);
  if (count == Lanes<V>::count) store_raw(to, stored);
  else store_raw_first((Element<decltype(stored)>*)to, stored, count);
}
// Positions that lie beyond one edge. Unless they reach past the other, each is found without a division.
template <Border Mode, int Group, class T> HELPER void copy_border(T* to, const T* row, int64_t at, int64_t count, int64_t size) {
  if (at < Group - size || at + count > 2 * size - Group) {
    for (int64_t n = 0; n < count; ++n) to[n] = row[bordered<Mode, Group>(at + n, size)];
    return;
  }
  constexpr int jump = Mode == Border::wrap ? 0 : Mode == Border::nearest ? Group : 2 * Group;
  const T* from = count > 0 ? row + bordered<Mode, Group>(at, size) : row;
  for (int64_t n = 0, member = (uint64_t)(at + size) % Group; n < count; ++n) {
    to[n] = *from++;
    if (++member == Group) member = 0, from -= jump;
  }
}
// Fills `lanes[N]` to `lanes[2 * N]` for a vector that is not all stored. Positions from `stop` on do not matter.
template <int N, Border Mode, int Group, class T>
static __attribute__((noinline)) void copy_edge(T* lanes, const T* row, int64_t at, int64_t size, int64_t stop, T fill) {
  for (int lane = 0; lane < N; ++lane) lanes[N + lane] = fill;
  const int64_t low = least(most(-at, 0), N), high = most(least(size - at, N), low), nearest = at < 0 ? 0 : size - N;
  if (size < N) copy_few(lanes + N + low, row + at + low, high - low);
  else if (low < high) memcpy(lanes + N + nearest - at, row + nearest, N * sizeof(T));
  if constexpr (Mode != Border::constant) {
    copy_border<Mode, Group>(lanes + N, row, at, low, size);
    copy_border<Mode, Group>(lanes + N + high, row, at + high, least(stop - at, N) - high, size);
  }
}
template <int N, Border Mode, int Group, class T, class F>
HELPER auto load_bordered(const T* row, int64_t at, int64_t size, int64_t stop, F fill) {
  if (__builtin_expect((uint64_t)at < (uint64_t)most(size - (N - 1), 0), 1)) return load<N>(row + at);
  T lanes[3 * N];
  store(lanes, (decltype(load<1>(row)))fill);
  copy_edge<N, Mode, Group>(lanes, row, at, size, stop, lanes[0]);
  return load<N>(lanes + N);
}
// Swaps the off-diagonal blocks of every pair of rows `Step` apart, then those of their halves, and so on.
template <int Step, class V, int... Lane> HELPER void swap_blocks(V* rows, Numbers<Lane...> lanes) {
  constexpr int count = sizeof...(Lane);
  if constexpr (Step > 0) {
#pragma GCC unroll 64
    for (int row = 0; row < count; ++row) {
      if (row & Step) continue;
      const V a = rows[row], b = rows[row + Step];
      rows[row] = shuffle<(Lane & Step ? count + Lane - Step : Lane)...>(a, b);
      rows[row + Step] = shuffle<(Lane & Step ? count + Lane : Lane + Step)...>(a, b);
    }
    swap_blocks<Step / 2>(rows, lanes);
  }
}
template <int N, class T> static __attribute__((noinline)) void transpose(T* square) {
  Vec<T, N> rows[N];
#pragma GCC unroll 64
  for (int row = 0; row < N; ++row) rows[row] = load<N>(square + row * N);
  swap_blocks<N / 2>(rows, Numbers<__integer_pack(N)...>{});
#pragma GCC unroll 64
  for (int row = 0; row < N; ++row) store_raw(square + row * N, rows[row]);
}
HELPER void prefetch(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch((const void*)((uintptr_t)address + bytes_ahead));
}
template <class T, class I, int... Lane> HELPER Like<I, T> load_each(const T* from, I at, Numbers<Lane...>) {
  return Like<I, T>{from[at[Lane]]...};
}
template <class T, class I> HELPER Like<I, T> load_each(const T* from, I at) {
  return load_each(from, at, Numbers<__integer_pack(Lanes<I>::count)...>{});
}
template <class V> HELPER V lane_of(V value, int lane) { return splat<V>(value[lane]); }
template <class V> HELPER Element<V> lane_at(V value, int64_t lane) { return value[lane]; }

template <class V> HELPER bool is_zero(V value) {
  if constexpr (sizeof(V) > (POOL_VECTOR_BYTES == 16 ? 8 : 32)) return is_zero(half<0>(value) | half<1>(value));
#if POOL_VECTOR_BYTES >= 32
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_ptestz256((Vec<long long, 4>)value, (Vec<long long, 4>)value);
#endif
  else if constexpr (Lanes<V>::count == 1) return !value;
  else if constexpr (sizeof(V) == 8) return !bit_cast<uint64_t>(value);
  else return is_zero(half<0>(value) | half<1>(value));
}
float divisible_as(uint8_t), divisible_as(uint16_t);
double divisible_as(uint32_t);
// A float with twice the total's bits holds its quotient well enough to round as the exact one does.
template <class V> static __attribute__((noinline)) V divide_in_floats(V total, V count) {
  typedef Like<V, decltype(divisible_as(Element<V>{}))> F;
  const Element<F> whole = holds<F, float> ? 0x1p23 : 0x1p52;
  const F quotient = convert<F>(total) / convert<F>(maximum(count, splat<V>(1))) + whole;
  return convert<V>(bit_cast<decltype(quotient < quotient)>(quotient));
}
template <uint64_t Usual, class E, class V> HELPER V divide_to_even(V total, V count) {
  if (__builtin_expect(is_zero(count ^ (E)Usual), 1)) return divide_by_constant<Usual, E>(total);
  if constexpr (sizeof(E) == 8 || Lanes<V>::count == 1) return divide_by_variable(total, count);
  else return divide_in_floats(total, count);
}

// A kernel's outcomes other than 0. A kernel has `scratch`, `budget` and `is_interrupted` in scope.
constexpr int out_of_range = 1, out_of_memory = 2, interrupted = 3;
#define OUT_OF_RANGE(...) return *(FaultRecord*)scratch = fault_record(__VA_ARGS__), out_of_range
#define CHECKPOINT(work)                                    \
  if (__builtin_expect((budget -= (work) + 1) < 0, 0)) {    \
    budget = POOL_CHECKPOINT_STEPS;                         \
    if (is_interrupted && is_interrupted()) return interrupted; \
  }
HELPER float divide_by_count(float total, float count) { return total / count; }
