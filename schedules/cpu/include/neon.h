// All that is particular to 64-bit Arm; lanes.h says what that must be. Where Arm and AVX2 differ, this follows AVX2.
#ifndef __aarch64__
#error "This source is for 64-bit Arm."
#endif

// The floating-point mode and the flags that arithmetic has raised: FPCR in the high half, and FPSR in the low.
// Saturation, in bit 27, counts as invalid: `screened` reports a -0 by it.
constexpr uint64_t invalid_flag = 0x8000001, overflow_flag = 0x4, underflow_flag = 0x8, flushes_denormals = uint64_t(1) << 56;
static inline uint64_t float_state() {
  uint64_t mode, flags;
  asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(mode), "=r"(flags));
  return mode << 32 | flags;
}
static inline void set_float_state(uint64_t state) {
  if ((float_state() ^ state) >> 32) asm volatile("msr fpcr, %0" : : "r"(state >> 32));  // this stalls the pipeline
  asm volatile("msr fpsr, %0" : : "r"(state & 0xffffffff));
}
static inline void spin_pause() { asm volatile("isb"); }  // `yield` does nothing on a core with one thread

#define USES_BYTES_AT
typedef char SixteenBytes __attribute__((vector_size(16), aligned(1), may_alias));
static inline SixteenBytes bytes_at(SixteenBytes table, SixteenBytes picks) {
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(table) : "w"(table), "w"(picks));
  return table;
}

#ifdef SIMULATOR_ITSELF
// A switch saves the twenty registers that a call must keep. The second holds where to return to.
constexpr int switch_frame_words = 20, return_address_word = 1;
asm(R"(.text
.balign 4
switch_stack:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret)");
#endif

#ifdef POOL_VECTOR_BYTES
// An instruction on whole registers, whose lanes are those of `V`. A shorter vector leaves the upper ones unused.
#define ON_LANES(name, sources, ...)                                                       \
  if constexpr (sizeof(Element<V>) == 4) asm(name " %0.4s" sources(".4s") : __VA_ARGS__);  \
  else asm(name " %0.2d" sources(".2d") : __VA_ARGS__)
#define ONE_SOURCE(lanes) ", %1" lanes
#define TWO_SOURCES(lanes) ", %1" lanes ", %2" lanes

// Assembly takes no vector of under 8 bytes, so such a one travels as a float.
template <class V> HELPER auto as_operand(V value) {
  float carrier = 0;
  if constexpr (sizeof(V) >= 8) return value;
  else return memcpy(&carrier, &value, sizeof value), carrier;
}
template <class V> using Operand = decltype(as_operand(V{}));

template <class M, class V> HELPER V pick(M mask, V a, V b) {
  if constexpr (Lanes<V>::count == 1) return mask ? a : b;
  else return (V)((((M)a ^ (M)b) & mask) ^ (M)b);
}
template <int Skipped, class V, int... Lane> HELPER V slid(V low, V high, Numbers<Lane...>) { return shuffle<(Skipped + Lane)...>(low, high); }
template <int Skipped, class V> HELPER V slid(V low, V high) { return slid<Skipped>(low, high, LanesOf<V>{}); }
template <class V, class I, int... Lane> HELPER V permute(V value, I picks, Numbers<Lane...>) {
  typedef Like<V, typename Integers<sizeof(Element<V>)>::Unsigned> U;
  constexpr uint64_t size = sizeof(Element<V>);
  picks &= sizeof...(Lane) - 1;
  if constexpr (sizeof(V) != 32) return V{value[picks[Lane]]...};
  else {
    const U bytes = (U)picks * (Element<U>)(0x0101010101010101 * size) + (Element<U>)0x0706050403020100;
    const auto part = [&](SixteenBytes at) { return bytes_at((SixteenBytes)value.low, at) | bytes_at((SixteenBytes)value.high, at ^ 16); };
    return {(Half<V>)part((SixteenBytes)bytes.low), (Half<V>)part((SixteenBytes)bytes.high)};
  }
}
template <class V, class I> HELPER V permute(V value, I picks) { return permute(value, picks, LanesOf<V>{}); }

// The lanes' type at twice and at half the size.
int16_t wider(int8_t); int32_t wider(int16_t); int64_t wider(int32_t); double wider(float);
uint16_t wider(uint8_t); uint32_t wider(uint16_t); uint64_t wider(uint32_t);
template <class T> typename Integers<sizeof(T) / 2>::Unsigned narrower(T);
float narrower(double);

#define WIDEN(bytes, wide, low, whole)                                                                          \
  if constexpr (sizeof(T) == bytes && is_float<V>) WIDEN_BY("fcvtl", wide, low, whole);                         \
  else if constexpr (sizeof(T) == bytes && (T)-1 < 0) WIDEN_BY("sxtl", wide, low, whole);                       \
  else if constexpr (sizeof(T) == bytes) WIDEN_BY("uxtl", wide, low, whole);
#define WIDEN_BY(name, wide, low, whole)                                                                        \
  do {                                                                                                          \
    if constexpr (IsHigh) asm(name "2 %0." wide ", %1." whole : "=w"(to) : "w"(from));                          \
    else asm(name " %0." wide ", %1." low : "=w"(to) : "w"(as_operand(from)));                                  \
  } while (0)
template <class To, bool IsHigh, class V> HELPER To widened_half(V from) {
  typedef Element<V> T;
  Operand<To> to;
  WIDEN(1, "8h", "8b", "16b") WIDEN(2, "4s", "4h", "8h") WIDEN(4, "2d", "2s", "4s")
  return bit_cast<To>(to);
}
template <class V> HELPER Like<V, decltype(wider(Element<V>{}))> widened(V from) {
  typedef decltype(widened(from)) To;
  if constexpr (is_pair<V>) return {widened(from.low), widened(from.high)};
  else if constexpr (is_pair<To>) return {widened_half<Half<To>, false>(from), widened_half<Half<To>, true>(from)};
  else return widened_half<To, false>(from);
}
#define NARROW(bytes, wide, part, whole)                                                                                           \
  if constexpr (sizeof(Element<V>) == bytes && is_pair<V>) asm("uzp1 %0." whole ", %1." whole ", %2." whole : "=w"(to) : "w"(from.low), "w"(from.high)); \
  else if constexpr (sizeof(Element<V>) == bytes) asm("xtn %0." part ", %1." wide : "=w"(to) : "w"(as_operand(from)));
template <class V> HELPER Like<V, decltype(narrower(Element<V>{}))> narrowed(V from) {
  typedef decltype(narrowed(from)) To;
  if constexpr (is_pair<To>) return {narrowed(from.low), narrowed(from.high)};
  else {
    Operand<To> to;
    if constexpr (is_float<V> && is_pair<V>) asm("fcvtn %0.2s, %1.2d; fcvtn2 %0.4s, %2.2d" : "=&w"(to) : "w"(from.low), "w"(from.high));
    else if constexpr (is_float<V>) asm("fcvtn %0.2s, %1.2d" : "=w"(to) : "w"(from));
    else { NARROW(2, "8h", "8b", "16b") NARROW(4, "4s", "4h", "8h") NARROW(8, "2d", "2s", "4s") }
    return bit_cast<To>(to);
  }
}
// Arm saturates a float that does not fit an integer, and makes NaN 0. x86 gives the least integer for both.
template <class Whole, class V> HELPER auto truncated(V from) {
  constexpr Whole lowest = uint64_t(1) << (8 * sizeof(Whole) - 1);
  constexpr Element<V> limit = -(Element<V>)lowest;
  if constexpr (Lanes<V>::count == 1) return __builtin_fabs(from) < limit ? (Whole)from : lowest;
  else if constexpr (is_pair<V>) return joined(truncated<Whole>(from.low), truncated<Whole>(from.high));
  else {
    Mask<V> whole, fits;
    ON_LANES("fcvtzs", ONE_SOURCE, "=w"(whole) : "w"(from));
    ON_LANES("facgt", TWO_SOURCES, "=w"(fits) : "w"(splat<V>(limit)), "w"(from));
    return pick(fits, whole, splat<Mask<V>>(lowest));
  }
}
template <class To, class From> HELPER To convert(From from) {
  typedef Element<To> T;
  constexpr int from_bytes = sizeof(Element<From>), count = Lanes<From>::count;
  constexpr bool truncates = is_float<From> && !is_float<To> && !holds<To, uint32_t> && !holds<To, uint64_t>;
  if constexpr (truncates && (count == 1 || from_bytes >= sizeof(T)))
    return convert<To>(truncated<typename Integers<sizeof(T) < 8 ? 4 : 8>::Signed>(from));
  else if constexpr (count == 1 || __is_same(To, From)) return (To)from;
  else if constexpr (from_bytes < sizeof(T)) return convert<To>(widened(from));
  else if constexpr (from_bytes > sizeof(T) && is_float<From> == is_float<To>) return convert<To>(narrowed(from));
  else if constexpr (is_pair<From>) return joined(convert<Half<To>>(from.low), convert<Half<To>>(from.high));
  else return __builtin_convertvector(from, To);
}

// Of 0 and -0, Arm's own extremes choose by the sign, and x86's take the second. So these compare and select instead.
// The comparison sets the invalid flag for a NaN, and is volatile so that it stays between the reads of that flag.
template <class V> HELPER Mask<V> exceeds(V a, V b) {
  Mask<V> mask;
  if constexpr (is_pair<V>) mask = {exceeds(a.low, b.low), exceeds(a.high, b.high)};
  else if constexpr (holds<V, float>) asm volatile("fcmgt %0.4s, %1.4s, %2.4s" : "=w"(mask) : "w"(a), "w"(b));
  else asm volatile("fcmgt %0.2d, %1.2d, %2.2d" : "=w"(mask) : "w"(a), "w"(b));
  return mask;
}
template <class V> HELPER V maximum_unless_nan(V a, V b) { return pick(exceeds(a, b), a, b); }
template <class V> HELPER V minimum_unless_nan(V a, V b) { return pick(exceeds(b, a), a, b); }
// Where each value is combined many times, it is cheaper to check it once for NaN and -0, and to use Arm's own extremes.
// As an integer, -0 is the only value whose magnitude saturates.
template <class V> HELPER V screened(V value) {
  V unused;
  if constexpr (is_pair<V>) screened(value.low), screened(value.high);
  else if constexpr (holds<V, float>) asm volatile("fcmge %0.4s, %1.4s, 0; sqabs %0.4s, %1.4s" : "=&w"(unused) : "w"(value));
  else asm volatile("fcmge %0.2d, %1.2d, 0; sqabs %0.2d, %1.2d" : "=&w"(unused) : "w"(value));
  return value;
}
template <class V> HELPER V maximum_of_screened(V a, V b) { ON_LANES("fmax", TWO_SOURCES, "=w"(a) : "w"(a), "w"(b)); return a; }
template <class V> HELPER V minimum_of_screened(V a, V b) { ON_LANES("fmin", TWO_SOURCES, "=w"(a) : "w"(a), "w"(b)); return a; }
BINARY_BY_HALVES(maximum_of_screened) BINARY_BY_HALVES(minimum_of_screened)
template <class V> HELPER V larger(V a, V b) { return a > b ? a : b; }
template <class V> HELPER V smaller(V a, V b) { return a < b ? a : b; }
BINARY_BY_HALVES(larger) BINARY_BY_HALVES(smaller)
template <class V> HELPER bool higher_by_exclusive_or(V&, V, V) { return false; }

template <class V> HELPER V multiply_add(V a, V b, V c) {
  if constexpr (!is_float<V> || sizeof(V) < 16) return a * b + c;
  else if constexpr (is_pair<V>) return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
  else { ON_LANES("fmla", TWO_SOURCES, "+w"(c) : "w"(a), "w"(b)); }
  return c;
}
template <class V> HELPER V multiply_q15(V a, V b) {
  if constexpr (sizeof(V) < 8) return convert<V>((convert<Like<V, int32_t>>(a) * convert<Like<V, int32_t>>(b) + (1 << 14)) >> 15);
  else asm("sqrdmulh %0.8h, %1.8h, %2.8h" : "=w"(a) : "w"(a), "w"(b));
  return a;
}
BINARY_BY_HALVES(multiply_q15)
#define SQUARE_ROOT(T, count, lanes) \
  HELPER Vec<T, count> math_sqrt(Vec<T, count> x) { asm("fsqrt %0." lanes ", %1." lanes : "=w"(x) : "w"(x)); return x; }
SQUARE_ROOT(float, 4, "4s") SQUARE_ROOT(double, 2, "2d")
template <class H> HELPER Pair<H> math_sqrt(Pair<H> x) { return {math_sqrt(x.low), math_sqrt(x.high)}; }
template <class V> HELPER bool scale_by_power_of_two(V&, V) { return false; }

template <class H> HELPER Like<H, float> widen_f16(H half) {
  Like<H, float> value;
  if constexpr (is_pair<H>) value = {widen_f16(half.low), widen_f16(half.high)};
  else if constexpr (sizeof(H) == 16) asm("fcvtl %0.4s, %2.4h; fcvtl2 %1.4s, %2.8h" : "=&w"(value.low), "=w"(value.high) : "w"(half));
  else if constexpr (sizeof(H) == 8) asm("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(half));
  else value = f16_from_bits<Like<H, float>>(convert<Like<H, uint32_t>>(half));
  return value;
}
template <class F> HELPER Like<F, uint16_t> narrow_f16(F value) {
  Like<F, uint16_t> half;
  if constexpr (sizeof(F) > 32) half = {narrow_f16(value.low), narrow_f16(value.high)};
  else if constexpr (sizeof(F) == 32) asm("fcvtn %0.4h, %1.4s; fcvtn2 %0.8h, %2.4s" : "=&w"(half) : "w"(value.low), "w"(value.high));
  else if constexpr (sizeof(F) == 16) asm("fcvtn %0.4h, %1.4s" : "=w"(half) : "w"(value));
  else half = convert<Like<F, uint16_t>>(f16_to_bits<Like<F, uint32_t>>(value));
  return half;
}

template <class V> HELPER bool is_zero(V value) {
  if constexpr (is_pair<V>) return is_zero(value.low | value.high);
  else if constexpr (sizeof(V) == 16) {
    uint64_t folded;
    asm("umaxp %0.4s, %1.4s, %1.4s" : "=w"(folded) : "w"(value));
    return !folded;
  } else return !bit_cast<typename Integers<sizeof(V)>::Unsigned>(value);
}
// Running counts of the bytes' bits tell which byte holds the wanted one.
HELPER int nth_set_bit(uint64_t word, int number) {
  constexpr uint64_t ones = 0x0101010101010101, tops = ones << 7;
  uint64_t counts;
  asm("cnt %0.8b, %1.8b" : "=w"(counts) : "w"(word));
  const int skipped = __builtin_ctzll(~((number * ones | tops) - counts * ones) & tops) - 7;
  for (number -= (counts * ones << 8) >> skipped & 0xff, word >>= skipped; number--;) word &= word - 1;
  return skipped + __builtin_ctzll(word);
}
HELPER uint64_t word_of_flags(const char* flags) {
  typedef Vec<uint8_t, 16> Bytes;
  const auto added_in_pairs = [](Bytes a, Bytes b) { asm("addp %0.16b, %1.16b, %2.16b" : "=w"(a) : "w"(a), "w"(b)); return a; };
  const auto bits = [=](int part) { return (Bytes)((const SixteenBytes*)flags)[part] & Bytes{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128}; };
  const Bytes nibbles = added_in_pairs(added_in_pairs(bits(0), bits(1)), added_in_pairs(bits(2), bits(3)));
  return ((Vec<uint64_t, 2>)added_in_pairs(nibbles, nibbles))[0];
}
HELPER uint32_t first_minimum(Vec<int16_t, 8> lanes) {
  const Vec<int16_t, 8> positions = {0, 1, 2, 3, 4, 5, 6, 7};
  const auto low = shuffle<0, 8, 1, 9, 2, 10, 3, 11>(positions, lanes), high = shuffle<4, 12, 5, 13, 6, 14, 7, 15>(positions, lanes);
  uint32_t found;
  asm("uminv %s0, %1.4s" : "=w"(found) : "w"(smaller((Vec<uint32_t, 4>)low, (Vec<uint32_t, 4>)high)));
  return found;
}
template <class V> HELPER int bins_up_to(V bins, int rank) {
  const V is_above = bins > (int16_t)rank;
  int32_t negated;
  asm("saddlv %s0, %1.8h" : "=w"(negated) : "w"(is_above.low + is_above.high));
  return 16 + negated;
}
#endif
