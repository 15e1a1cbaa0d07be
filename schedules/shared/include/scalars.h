// Scalar helpers shared by generated C++ and CUDA. The including header defines HELPER.

struct f16 { uint16_t bits; };
struct bf16 { uint16_t bits; };

template <class To, class From> HELPER To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
HELPER float infinity() { return bit_cast<float>(0x7f800000u); }
HELPER float not_a_number() { return bit_cast<float>(0x7fc00000u); }

template <class A, class B> HELPER auto least(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> HELPER auto most(A a, B b) -> decltype(a + b) { return a < b ? b : a; }

// How a kernel reports an index out of range. graph_ops/runtime/faults.py reads it.
struct alignas(16) FaultRecord { int64_t code_and_size, index; };
HELPER FaultRecord fault_record(int64_t code, int64_t index, int64_t size) { return {code << 41 | size, index}; }

// Half types by their bits, rounding to nearest even. U holds uint32 lanes and F float lanes.
template <class F, class U> HELPER F f16_from_bits(U half) {
  U rest = half & 0x7fffu;
  U tiny = bit_cast<U>(bit_cast<F>(rest | 0x3f000000u) - 0.5f);
  U magnitude = rest < 0x400u ? tiny : (rest < 0x7c00u ? (rest << 13) + 0x38000000u : (rest << 13) | 0x7f800000u);
  return bit_cast<F>(magnitude | (half & 0x8000u) << 16);
}
template <class U, class F> HELPER U f16_to_bits(F value) {
  U bits = bit_cast<U>(value), rest = bits & 0x7fffffffu, zero = bits ^ bits;
  U tiny = bit_cast<U>(bit_cast<F>(rest) + 0.5f) - 0x3f000000u;
  U normal = (rest + 0xc8000fffu + (rest >> 13 & 1u)) >> 13;
  U huge = rest > 0x7f800000u ? zero + 0x7e00u : zero + 0x7c00u;
  return (rest >= 0x47800000u ? huge : (rest < 0x38800000u ? tiny : normal)) | (bits >> 16 & 0x8000u);
}
template <class U, class F> HELPER U bf16_to_bits(F value) {
  U bits = bit_cast<U>(value);
  return (value != value ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Integer division that cannot trap, on scalars or vectors. A divisor of 0 gives 0, and overflow wraps.
template <class T> HELPER T divide(T a, T b) {
  const T zero = a ^ a, one = zero + 1, minus_one = zero - 1;
  const auto negates = (b == minus_one) & (minus_one < zero);
  const T quotient = a / (((b == zero) | negates) ? one : b);
  return b == zero ? zero : (negates ? (T)(~a + one) : quotient);
}
template <class T> HELPER T remainder_of(T a, T b) { return b == (T)(a ^ a) ? b : (T)(a - divide(a, b) * b); }
template <class A, class B> HELPER auto floor_divide(A a, B b) -> decltype(a + b) {
  const auto quotient = divide<decltype(a + b)>(a, b), zero = quotient ^ quotient;
  return ((b != zero) & (quotient * b != a) & ((a < zero) != (b < zero))) ? quotient - 1 : quotient;
}

// The nearest whole number to total / Count, ties to even. `total + Count / 2` must not overflow.
template <uint64_t Count, class E, class T> HELPER T divide_by_constant(T total) {
  const E count = Count, half = Count / 2, one = 1;
  if constexpr (Count % 2) return (T)(total + half) / count;
  else if constexpr (!(Count & (Count - 1))) return (T)(total + (E)(half - 1) + (total / count & one)) / count;
  else {
    const T quotient = (T)(total + half) / count;
    return (T)(quotient * count) == (T)(total + half) ? (T)(quotient & (E)~one) : quotient;
  }
}
template <class T> HELPER T divide_by_variable(T total, T count) {
  const T quotient = divide(total, count), rest = total - quotient * count;
  return rest + (quotient & 1) > count - rest ? quotient + 1 : quotient;
}

// The stored element that stands for position `at`, as in scipy.ndimage. `Group` elements move as one.
enum class Border { constant, nearest, reflect, mirror, wrap };
template <class I> HELPER I wrapped(I at, I period) {
  if (at < 0) at += period;
  return at >= 0 && at < period ? at : (at % period + period) % period;
}
template <Border Mode, int Group, class A, class B> HELPER auto bordered(A given, B length) -> decltype(given + length) {
  typedef decltype(given + length) I;
  const I at = given, size = length;
  if constexpr (Group > 1) {
    const I member = (at % Group + Group) % Group;
    return bordered<Mode, 1>((at - member) / Group, size / Group) * Group + member;
  } else if constexpr (Mode == Border::nearest) return least(most(at, 0), size - 1);
  else if constexpr (Mode == Border::wrap) return wrapped(at < size ? at : at - size, size);
  else {
    const I repeated = Mode == Border::reflect, period = most(2 * (size - 1 + repeated), 1), phase = wrapped(at, period);
    return phase < size ? phase : period - repeated - phase;
  }
}

#define MATH_FUNCTIONS(one_argument, two_arguments) \
  one_argument(sqrt) one_argument(exp) one_argument(exp2) one_argument(expm1) one_argument(log) one_argument(log2) \
  one_argument(log10) one_argument(log1p) one_argument(erf) one_argument(floor) one_argument(ceil) \
  one_argument(round) one_argument(trunc) one_argument(sin) one_argument(cos) one_argument(tan) one_argument(asin) \
  one_argument(acos) one_argument(atan) one_argument(sinh) one_argument(cosh) one_argument(tanh) \
  one_argument(asinh) one_argument(acosh) one_argument(atanh) \
  two_arguments(pow) two_arguments(atan2) two_arguments(fmod)
