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

#define MATH_FUNCTIONS(define) \
  define(sqrt) define(exp) define(log) define(log1p) define(expm1) define(tanh) \
  define(sin) define(cos) define(floor) define(ceil) define(round)
