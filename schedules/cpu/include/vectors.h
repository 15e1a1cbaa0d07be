// Vector helpers for generated C++, on every architecture.

template <class V, int... Lane> HELPER V iota(Numbers<Lane...>) { return V{(Element<V>)Lane...}; }
template <class V> HELPER V iota() { return iota<V>(LanesOf<V>{}); }
// The first `lanes` lanes of the result are arbitrary.
template <class V> HELPER V moved_up(V value, int64_t lanes) {
  const V twice[] = {value, value};
  memcpy(&value, (const Element<V>*)twice + Lanes<V>::count - lanes, sizeof value);
  return value;
}
HELPER bool is_usual(bool condition) { return __builtin_expect(condition, 1); }

#define KEEPING_NAN(name, plain, beats)                                                     \
  template <class V> HELPER V name(V a, V b) {                                              \
    if constexpr (!is_float<V>) return plain(a, b);                                         \
    else if constexpr (Lanes<V>::count == 1) return a beats b || a != a ? a : b;            \
    else if constexpr (!is_full_width<V>) return pick((a beats b) | (a != a), a, b);        \
    else return (V)((decltype(a < b))name##_unless_nan(a, b) | (a != a)); /* all ones is a NaN */ \
  }
KEEPING_NAN(maximum, larger, >)
KEEPING_NAN(minimum, smaller, <)

HELPER bool met_nan() { return float_state() & invalid_flag; }
// Clears the flag. False where it does not work, as under some emulators.
HELPER bool can_notice_nan() {
  const uint64_t cleared = float_state() & ~invalid_flag;
  set_float_state(cleared);
  maximum_unless_nan(splat<Vec<float, 4>>(not_a_number()), Vec<float, 4>{});
  const bool works = met_nan();
  set_float_state(cleared);
  return works;
}

// A selection network's compare-exchange. No key is NaN.
template <class V> HELPER V lower_key(V a, V b) {
  if constexpr (is_float<V> && is_full_width<V>) return minimum_unless_nan(a, b);
  else return smaller(a, b);
}
template <class V> HELPER V higher_key(V a, V b) {
  if constexpr (is_float<V> && is_full_width<V>) return maximum_unless_nan(a, b);
  else return larger(b, a);
}
template <class V> HELPER V higher_key(V a, V b, V lower) { return higher_by_exclusive_or(a, b, lower) ? a : higher_key(a, b); }

template <class V> HELPER V absolute(V value) {
  if constexpr (!is_float<V>) return pick(value < 0, (V)-value, value);
  else if constexpr (Lanes<V>::count == 1) return __builtin_fabs(value);
  else return (V)((decltype(value < value))value & ~(decltype(value < value))(-V{}));
}

template <class V, class F, int... Lane> HELPER V lane_by_lane(F result, Numbers<Lane...>) { return V{result(Lane)...}; }
#define LANEWISE(name)                                                                               \
  HELPER float math_##name(float x) { return __builtin_##name##f(x); }                               \
  HELPER double math_##name(double x) { return __builtin_##name(x); }                                \
  template <class V> HELPER V math_##name(V x) {                                                     \
    return lane_by_lane<V>([&](int lane) { return math_##name(x[lane]); }, LanesOf<V>{});            \
  }
#define PAIRWISE(name)                                                                               \
  HELPER float math_##name(float x, float y) { return __builtin_##name##f(x, y); }                   \
  HELPER double math_##name(double x, double y) { return __builtin_##name(x, y); }                   \
  template <class V> HELPER V math_##name(V x, V y) {                                                \
    return lane_by_lane<V>([&](int lane) { return math_##name(x[lane], y[lane]); }, LanesOf<V>{});   \
  }
MATH_FUNCTIONS(LANEWISE, PAIRWISE)

// Half types live in registers as float.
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
    struct Halves { Half<V> low, high; };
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
  swap_blocks<N / 2>(rows, NumbersBelow<N>{});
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
  return load_each(from, at, LanesOf<I>{});
}
template <class V> HELPER V lane_of(V value, int lane) { return splat<V>(value[lane]); }
template <class V> HELPER Element<V> lane_at(V value, int64_t lane) { return value[lane]; }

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
