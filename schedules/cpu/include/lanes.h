// The vector types of generated C++. POOL_VECTOR_BYTES is the width that the kernel was scheduled for.
//
// An architecture's header comes next, and vectors.h then builds on it. That header defines:
//   for the runtime too   float_state, set_float_state, the flags in that state, spin_pause, bytes_at, switch_stack
//   moves                 half, joined, shuffle, slid, permute, pick
//   arithmetic            convert, multiply_add, multiply_q15, math_sqrt, widen_f16, narrow_f16, scale_by_power_of_two
//   extremes              maximum_unless_nan, minimum_unless_nan, screened, maximum_of_screened, minimum_of_screened,
//                         larger, smaller, higher_by_exclusive_or
//   searches              is_zero, nth_set_bit, word_of_flags, first_minimum, bins_up_to
// They use built-ins and inline assembly, since a header of intrinsics takes longer to compile than a kernel.

template <class T, int N, bool = true> struct VecOf {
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
template <class V> using Element = typename Lanes<V>::type;
template <class V, class T> using Like = Vec<T, Lanes<V>::count>;
template <class V> using Half = Vec<Element<V>, Lanes<V>::count / 2>;
template <class V, class T> constexpr bool holds = __is_same(Element<V>, T);
template <class V> constexpr bool is_float = holds<V, float> || holds<V, double>;
template <class V> constexpr bool is_full_width = sizeof(V) >= 16 && sizeof(V) <= POOL_VECTOR_BYTES;  // at some level

template <int...> struct Numbers {};
#ifdef __clang__
template <class T, T... Number> using NumbersOf = Numbers<Number...>;
template <int N> struct Counting { typedef __make_integer_seq<NumbersOf, int, N> type; };
#else
template <int N> struct Counting { typedef Numbers<__integer_pack(N)...> type; };
#endif
template <int N> using NumbersBelow = typename Counting<N>::type;
template <class V> using LanesOf = NumbersBelow<Lanes<V>::count>;

template <class V, class T> HELPER V splat(T value) { return (Element<V>)value - V{}; }
struct zeros { template <class V> operator V() const { return V{}; } };

// These three serve the compiler's own vector types.
template <int Which, class V> HELPER auto half(V value) {
  Half<V> halves[2];
  memcpy(halves, &value, sizeof value);
  return halves[Which];
}
template <int... Picks, class V> HELPER V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Picks...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Picks...});
#endif
}
template <class V, int... Lane> HELPER auto joined_lanes(V low, V high, Numbers<Lane...>) {
  return Vec<Element<V>, 2 * Lanes<V>::count>{low[Lane]..., high[Lane]...};
}
