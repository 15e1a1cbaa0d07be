// A vector that is wider than a 16-byte register, as a pair of its halves. GCC would keep it in memory.
// It has the operators of the compiler's own vectors, except `?:`.

template <class H> struct Pair {
  H low, high;

  template <class Other> __attribute__((always_inline)) explicit operator Pair<Other>() const { return {(Other)low, (Other)high}; }
  __attribute__((always_inline)) Element<H> operator[](int64_t lane) const {
    constexpr int count = Lanes<H>::count;
    if (__builtin_constant_p(lane)) return lane < count ? low[lane % count] : high[lane % count];
    Element<H> element;
    return memcpy(&element, (const char*)this + lane * sizeof element, sizeof element), element;
  }
};
template <class V> constexpr bool is_pair = sizeof(V) > 16;
template <class T, int N> struct VecOf<T, N, (sizeof(T) * N > 16)> {
  typedef Pair<Vec<T, N / 2>> type;
  struct __attribute__((packed, may_alias)) unaligned {
    typename VecOf<T, N / 2>::unaligned low, high;
    __attribute__((always_inline)) operator type() const { return {low, high}; }
    __attribute__((always_inline)) void operator=(type value) { low = value.low, high = value.high; }
  };
};

template <int Bytes> struct Integers;
template <> struct Integers<1> { typedef int8_t Signed; typedef uint8_t Unsigned; };
template <> struct Integers<2> { typedef int16_t Signed; typedef uint16_t Unsigned; };
template <> struct Integers<4> { typedef int32_t Signed; typedef uint32_t Unsigned; };
template <> struct Integers<8> { typedef int64_t Signed; typedef uint64_t Unsigned; };
template <class V> using Mask = Like<V, typename Integers<sizeof(Element<V>)>::Signed>;
template <class V> using Itself = V;

#define OPERATOR_ON_PAIRS(op, Result)                                                                                   \
  template <class H, class Other> HELPER Pair<Result<H>> operator op(Pair<H> a, Pair<Other> b) {                        \
    return {(Result<H>)(a.low op (H)b.low), (Result<H>)(a.high op (H)b.high)};                                          \
  }                                                                                                                     \
  template <class H> HELPER Pair<Result<H>> operator op(Pair<H> a, Element<H> b) { return {(Result<H>)(a.low op b), (Result<H>)(a.high op b)}; } \
  template <class H> HELPER Pair<Result<H>> operator op(Element<H> a, Pair<H> b) { return {(Result<H>)(a op b.low), (Result<H>)(a op b.high)}; }
#define ARITHMETIC(op) OPERATOR_ON_PAIRS(op, Itself) template <class H, class B> HELPER Pair<H>& operator op##=(Pair<H>& a, B b) { return a = a op b; }
#define COMPARISON(op) OPERATOR_ON_PAIRS(op, Mask)
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%) ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
template <class H> HELPER Pair<H> operator-(Pair<H> a) { return {-a.low, -a.high}; }
template <class H> HELPER Pair<H> operator~(Pair<H> a) { return {~a.low, ~a.high}; }

// Extends a function of two registers to pairs.
#define BINARY_BY_HALVES(name) \
  template <class H> HELPER Pair<H> name(Pair<H> a, Pair<H> b) { return {name(a.low, b.low), name(a.high, b.high)}; }

// These functions of scalars.h use `?:`.
BINARY_BY_HALVES(divide) BINARY_BY_HALVES(remainder_of) BINARY_BY_HALVES(floor_divide) BINARY_BY_HALVES(divide_by_variable)
template <uint64_t Count, class E, class H> HELPER Pair<H> divide_by_constant(Pair<H> total) {
  return {divide_by_constant<Count, E>(total.low), divide_by_constant<Count, E>(total.high)};
}
template <class U, class H> HELPER U bf16_to_bits(Pair<H> value) { return {bf16_to_bits<Half<U>>(value.low), bf16_to_bits<Half<U>>(value.high)}; }

template <int Which, class H> HELPER H half(Pair<H> value) { return Which ? value.high : value.low; }
template <class V> HELPER auto joined(V low, V high) {
  if constexpr (sizeof(V) >= 16) return Pair<V>{low, high};
  else return joined_lanes(low, high, LanesOf<V>{});
}
template <int Number, class V> HELPER auto register_of(V value) {
  if constexpr (is_pair<V>) return register_of<Number % (sizeof(V) / 32)>(half<Number / (sizeof(V) / 32)>(value));
  else return value;
}

// The picked lanes of a pair. Each register of the result starts from one source register, and takes in one more at a time.
template <int... Picks> struct Picked {
  static constexpr int count = sizeof...(Picks), picks[] = {Picks...};
  static constexpr int source(bool is_last) {
    int found = picks[0] / count;
    for (int pick : picks) found = (pick / count > found) == is_last ? pick / count : found;
    return found;
  }
  template <int First, int... Lane> static Picked<picks[First + Lane]...> part(Numbers<Lane...>);

  template <class V> HELPER Vec<Element<V>, count> from(V value) { return from(value, NumbersBelow<count>{}); }
  template <class V, int... Lane> HELPER Vec<Element<V>, count> from(V value, Numbers<Lane...>) {
    constexpr int first = source(false), last = source(true);
    if constexpr (count * sizeof(Element<V>) > 16) {
      return {decltype(part<0>(NumbersBelow<count / 2>{}))::from(value), decltype(part<count / 2>(NumbersBelow<count / 2>{}))::from(value)};
    } else if constexpr (((Picks / count == first || Picks / count == last) && ...)) {
      return mixed<(Picks % count + count * (Picks / count != first))...>(register_of<first>(value), register_of<last>(value), Numbers<Lane...>{});
    } else {
      const auto others = Picked<(Picks / count == last ? first * count + Lane : Picks)...>::from(value);
      return mixed<(Picks / count == last ? count + Picks % count : Lane)...>(others, register_of<last>(value), Numbers<Lane...>{});
    }
  }
  // Where no lane moves, a mask is cheaper than a table.
  template <int... Own, class R, int... Lane> HELPER R mixed(R a, R b, Numbers<Lane...>) {
    if constexpr (((Own % count == Lane) && ...) && count > 2) return (R)((((Mask<R>)a ^ (Mask<R>)b) & Mask<R>{-(Own / count)...}) ^ (Mask<R>)a);
    else return shuffle<Own...>(a, b);
  }
};
template <int... Picks, class H> HELPER Pair<H> shuffle(Pair<H> a, Pair<H> b) { return Picked<Picks...>::from(joined(a, b)); }
