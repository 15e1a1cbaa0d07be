// Elementary functions on vectors, within a few units in the last place. They use fused multiply-adds, so their last
// bit may differ on baseline x86-64, which has none.

template <class V> struct Floats {
  typedef Element<V> T;
  typedef decltype(V{} < V{}) Bits;
  static constexpr bool is_double = sizeof(T) == 8;
  static constexpr int fraction = is_double ? 52 : 23, bias = is_double ? 1023 : 127;
  static constexpr T whole = T(int64_t(1) << fraction), rounder = 1.5 * whole;  // adding it rounds to an integer
  static constexpr T ln2 = 0.693147180559945309, log2e = 1.44269504088896341, endless = __builtin_inf();
  static constexpr T ln2_high = 0.693359375, ln2_low = -2.12194440054690583e-4;  // the first has few bits

  HELPER V all(T value) { return splat<V>(value); }
  HELPER V rounded(V x) { return (x + rounder) - rounder; }
  HELPER V clamped(V x, T limit) { return x = pick(x > limit, all(limit), x), pick(x < -limit, all(-limit), x); }
  HELPER V clamped_above(V x) { return pick(x > T(1.5 * bias * ln2), all(1.5 * bias * ln2), x); }

  // 2^n * e^rest, for a whole n and a rest within 0.36. Two factors let it overflow and underflow as it should.
  HELPER V scaled_exp(V n, V rest) {
    constexpr int degree = is_double ? 13 : 7;
    T coefficients[degree + 1] = {1};
#pragma GCC unroll 16
    for (int power = 1; power <= degree; ++power) coefficients[power] = coefficients[power - 1] / power;
    V series = all(coefficients[degree]);
#pragma GCC unroll 16
    for (int power = degree - 1; power >= 0; --power) series = multiply_add(series, rest, all(coefficients[power]));
    if (scale_by_power_of_two(series, n)) return series;
    const Bits both = (Bits)(n + rounder) - (Bits)all(rounder), first = both >> 1;
    return series * (V)((first + bias) << fraction) * (V)((both - first + bias) << fraction);
  }

  // log(x) is exponent * ln2 + rest, for a finite x above 0.
  struct Logarithm { V exponent, rest; };
  HELPER Logarithm logarithm(V x) {
    const Bits is_tiny = x < (is_double ? (T)__DBL_MIN__ : (T)__FLT_MIN__), bits = (Bits)pick(is_tiny, x * whole, x);
    const Bits exponent = (bits - (Bits)all(0.707106781186547524)) >> fraction;
    const V near = (V)(bits - (exponent << fraction)) - 1, s = near / (near + 2), square = s * s;
    constexpr int terms = is_double ? 10 : 4;
    V series = all(T(2) / (2 * terms + 1));
#pragma GCC unroll 16
    for (int term = terms - 1; term > 0; --term) series = multiply_add(series, square, all(T(2) / (2 * term + 1)));
    return {(V)(exponent + (Bits)all(rounder)) - pick(is_tiny, all(rounder + fraction), all(rounder)), near - s * (near - series * square)};
  }

  HELPER V exp(V x) {
    // A result that rounds to zero is not computed, because an underflow takes a hundred cycles on Intel's processors.
    const Bits vanishes = x < -(bias + fraction + 1) * ln2;
    const V near = pick(vanishes, V{}, clamped_above(x)), n = multiply_add(near, all(log2e), all(rounder)) - rounder;
    return pick(vanishes, V{}, scaled_exp(n, multiply_add(n, all(-ln2_low), multiply_add(n, all(-ln2_high), near))));
  }
  HELPER V log(V x) {
    const Logarithm parts = logarithm(absolute(x));  // as pow does, so that the two share it
    const V usual = parts.exponent * ln2_high + (parts.rest + parts.exponent * ln2_low);
    return pick(x > 0, pick(x < endless, usual, x), pick(x == 0, all(-endless), all(not_a_number())));
  }
  HELPER V log1p(V x) {
    const V sum = x + 1, corrected = log(sum) + (x - (sum - 1)) / sum;
    return pick((sum == 1) | (x == endless), x, pick(sum == 0, all(-endless), corrected));
  }
  HELPER V with_sign_of(V size, V x) { return (V)((Bits)size | ((Bits)x & (Bits)-V{})); }
  template <class... Rest> HELPER V polynomial(V x, double lowest, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return all(lowest);
    else return multiply_add(polynomial(x, rest...), x, all(lowest));
  }
  // Near 0 it is a Taylor series, since exp(x) - 1 would cancel.
  HELPER V expm1(V x) {
    V series = all(1);
#pragma GCC unroll 16
    for (int power = is_double ? 16 : 9; power > 1; --power) series = series * (x * (T(1) / power)) + 1;
    return pick(absolute(x) < T(0.5), x * series, exp(x) - 1);
  }
  HELPER V tanh(V x) {
    const V grown = expm1(2 * clamped(absolute(x), 20));
    return with_sign_of(grown / (grown + 2), x);
  }
  // For float: a minimax rational fit of erf(x) / x, in x * x, up to where erf rounds to 1.
  HELPER V erf(V x) {
    const V size = absolute(x), square = x * x;
    const V above = polynomial(square, 1.12837915, 0.190783707, 0.052790268, 0.00377960358, 0.000284808416, 2.04197087e-06);
    const V below = polynomial(square, 1, 0.502410378, 0.11425747, 0.014997426, 0.00116521124, 3.80040662e-05);
    const V fitted = size * above / below;
    return with_sign_of(pick(size > T(3.92), all(1), pick(fitted > 1, all(1), fitted)), x);
  }
  HELPER V trunc(V x) {
    const V size = absolute(x), near = (size + whole) - whole;
    return pick(size < whole, with_sign_of(pick(near > size, near - 1, near), x), x);
  }
  HELPER V floor(V x) { const V cut = trunc(x); return pick(cut > x, cut - 1, cut); }
  HELPER V ceil(V x) { return -floor(-x); }
  HELPER V round(V x) { const V cut = trunc(x); return pick(absolute(x - cut) >= T(0.5), cut + with_sign_of(all(1), x), cut); }
  HELPER V pow(V x, V y) {
    const V size = absolute(x), bounded = clamped(y, 4096 * whole), half = y * T(0.5);
    const Logarithm parts = logarithm(size);
    // The exponent times the upper half of y's bits is exact.
    const V high = (V)((Bits)bounded & -(1 << (is_double ? 26 : 12))), exact = high * parts.exponent;
    const V small = (bounded - high) * parts.exponent * ln2 + bounded * parts.rest;
    const V n = rounded(clamped(exact + small * log2e, 1.5 * bias)), left = exact - n;
    V result = scaled_exp(n, clamped((left * ln2_high + small) + left * ln2_low, 1));
    result = pick((size > 0) & (size < endless), result, pick((size == 0) == (y < 0), all(endless), all(0)));
    const auto is_whole = [](V value) { return (absolute(value) >= whole) | ((absolute(value) + whole) - whole == absolute(value)); };
    result = (V)((Bits)result | ((Bits)x & (is_whole(y) & ~is_whole(half) & (Bits)-V{})));
    result = pick((x != x) | (y != y) | ((x < 0) & (x > -endless) & ~is_whole(y)), all(not_a_number()), result);
    return pick((y == 0) | (x == 1), all(1), result);
  }
};

#define ON_VECTORS(T, lanes, name) HELPER Vec<T, lanes> math_##name(Vec<T, lanes> x) { return Floats<Vec<T, lanes>>::name(x); }
#define OF_EACH_WIDTH(name)                                                                                         \
  ON_VECTORS(float, 2, name) ON_VECTORS(float, 4, name) ON_VECTORS(float, 8, name) ON_VECTORS(float, 16, name)      \
  ON_VECTORS(double, 2, name) ON_VECTORS(double, 4, name) ON_VECTORS(double, 8, name)
#define POWERS(T, lanes) HELPER Vec<T, lanes> math_pow(Vec<T, lanes> x, Vec<T, lanes> y) { return Floats<Vec<T, lanes>>::pow(x, y); }
// The source defines only those that it calls, since each takes time to compile.
#define VECTOR_pow POWERS(float, 2) POWERS(float, 4) POWERS(float, 8) POWERS(float, 16) POWERS(double, 2) POWERS(double, 4) POWERS(double, 8)
#define VECTOR_erf ON_VECTORS(float, 4, erf) ON_VECTORS(float, 8, erf) ON_VECTORS(float, 16, erf)
