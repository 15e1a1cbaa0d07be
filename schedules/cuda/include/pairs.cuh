// Two narrow values in the halves of a word, so that one instruction compares both. T is their type in memory.

HELPER uint32_t bytes_of(uint32_t a, uint32_t b, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, selector);
#else
  const uint64_t both = (uint64_t)b << 32 | a;
  uint32_t picked = 0;
  for (int byte = 0; byte < 4; ++byte) picked |= (both >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
  return picked;
#endif
}

// A byte is repeated to fill its half, which keeps the order of signed and of unsigned ones.
template <int I, class T, int N> HELPER uint32_t loaded_pair(Run<T, N> low, Run<T, N> high) {
  constexpr int lanes = Run<T, N>::lanes, at = I % lanes;
  return bytes_of(low.words[I / lanes], high.words[I / lanes], sizeof(T) == 1 ? 0x4400 + 0x1111 * at : 0x5410 + 0x2222 * at);
}
template <class T, class V> HELPER uint32_t made_pair(V low, V high) {
  const Run<T, 2> both = run_of<T>(low, high);
  return sizeof(T) == 1 ? bytes_of(both.words[0], 0, 0x1100) : both.words[0];
}
template <int I, class T> HELPER uint32_t loaded_pair(Run<T, 1> low, Run<T, 1> high) {
  return made_pair<T>(element<0>(low), element<0>(high));
}
template <int Half, class T> HELPER auto half_of_pair(uint32_t pair) {
  return widen(bit_cast<T>((typename Unsigned<sizeof(T)>::type)(pair >> 16 * Half)));
}

template <class T> struct PairOf { typedef T type; };
template <> struct PairOf<int8_t> { typedef int16_t type; };
template <> struct PairOf<uint8_t> { typedef uint16_t type; };
#if __CUDA_ARCH__ >= 900
#define INTEGER_PAIR(name, op, type, suffix)                       \
  HELPER Run<type, 2> name(Run<type, 2> a, Run<type, 2> b) {       \
    asm(#op "." #suffix " %0, %0, %1;" : "+r"(a.words[0]) : "r"(b.words[0])); \
    return a;                                                      \
  }
#else
#define INTEGER_PAIR(name, op, type, suffix)                       \
  HELPER Run<type, 2> name(Run<type, 2> a, Run<type, 2> b) {       \
    return run_of<type>(name(element<0>(a), element<0>(b)), name(element<1>(a), element<1>(b))); \
  }
#endif
#define PAIR_EXTREME(name, op)                                                          \
  INTEGER_PAIR(name, op, int16_t, s16x2)                                                \
  INTEGER_PAIR(name, op, uint16_t, u16x2)                                               \
  template <class T> HELPER uint32_t name##_of_pairs(uint32_t a, uint32_t b) {          \
    typedef Run<typename PairOf<T>::type, 2> Pair;                                      \
    return name(Pair{{a}}, Pair{{b}}).words[0];                                         \
  }
PAIR_EXTREME(maximum, max)
PAIR_EXTREME(minimum, min)
