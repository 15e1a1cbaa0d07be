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

#define MATH_FUNCTIONS(one_argument, two_arguments) \
  one_argument(sqrt) one_argument(exp) one_argument(exp2) one_argument(expm1) one_argument(log) one_argument(log2) \
  one_argument(log10) one_argument(log1p) one_argument(erf) one_argument(floor) one_argument(ceil) \
  one_argument(round) one_argument(trunc) one_argument(sin) one_argument(cos) one_argument(tan) one_argument(asin) \
  one_argument(acos) one_argument(atan) one_argument(sinh) one_argument(cosh) one_argument(tanh) \
  one_argument(asinh) one_argument(acosh) one_argument(atanh) \
  two_arguments(pow) two_arguments(atan2) two_arguments(fmod)
