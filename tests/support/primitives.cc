// Checks each architecture's primitives against plain scalar code, for every type and width. It prints what is wrong.
// A kernel's headers come before this file.

uint64_t seed = 1;
int wrong = 0;
uint64_t drawn() { return (seed = seed * 6364136223846793005 + 1442695040888963407) >> 11 ^ seed << 40; }
template <class T> struct Drawn {
  T at[128];
  // With `tame`, floats are small and not negative, so that every integer type holds them.
  __attribute__((noinline)) Drawn(bool tame = false) {
    const T corners[] = {(T)not_a_number(), (T)-not_a_number(), (T)infinity(), (T)-infinity(), (T)1e-42f, (T)3e9, (T)-1e19, 0, (T)-0.0};
    for (T& x : at) {
      if constexpr (!is_float<T>) x = drawn() >> drawn() % 64;
      else x = tame ? T(drawn() % 12700) / 100 : drawn() % 4 ? T(int(drawn() % 200000) - 99999.5) / 7 : corners[drawn() % 9];
    }
  }
};
__attribute__((noinline)) void compare(const void* found, const void* wanted, int bytes, const char* what, const char* where) {
  if (memcmp(found, wanted, bytes) && ++wrong < 50) printf("%s in %s\n", what, where);
}
#define CHECK(vector, scalar)                                                       \
  {                                                                                 \
    auto found = vector;                                                            \
    Element<decltype(found)> wanted[N];                                             \
    for (volatile int lane = 0; lane < N; ++lane) wanted[lane] = scalar;            \
    compare(&found, wanted, sizeof wanted, #vector, __PRETTY_FUNCTION__);           \
  }

// What x86 gives for a float that does not fit.
template <class To, class T> To converted(T x) {
  if constexpr (!is_float<T> || is_float<To> || holds<To, uint32_t> || holds<To, uint64_t>) return x;
  else if constexpr (sizeof(To) == 8) return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;
  else return x > -0x1p31 && x < 0x1p31 ? (int32_t)x : INT32_MIN;
}
template <class T, int N, class To> __attribute__((noinline)) void check_conversion() {
  const Drawn<T> a(holds<To, uint32_t> || holds<To, uint64_t>);
  CHECK((convert<Vec<To, N>>(load<N>(a.at))), converted<To>(a.at[lane]))
}

template <class T, int N, int... Lane> __attribute__((noinline)) void check_lanes(Numbers<Lane...>) {
  typedef Vec<T, N> V;
  const Drawn<T> a, b, tame(true);
  const V x = load<N>(a.at), y = load<N>(b.at), after = load<N>(a.at + N);
  const auto all_ones_if_nan = [](T first, T result) { return first != first && is_full_width<V> ? bit_cast<T>(int64_t(-1)) : result; };
  CHECK(maximum(x, y), all_ones_if_nan(a.at[lane], maximum(a.at[lane], b.at[lane])))
  CHECK(minimum(x, y), all_ones_if_nan(a.at[lane], minimum(a.at[lane], b.at[lane])))
  CHECK(pick(x < y, x, y), a.at[lane] < b.at[lane] ? a.at[lane] : b.at[lane])
  CHECK((shuffle<(Lane * 7 + 3) % (2 * N)...>(x, after)), a.at[(lane * 7 + 3) % (2 * N)])
  CHECK((shuffle<(Lane + N * (Lane % 3 == 1))...>(x, after)), a.at[lane + N * (lane % 3 == 1)])
  CHECK(slid<1>(x, after), a.at[lane + 1])
  CHECK(slid<N - 1>(x, after), a.at[lane + N - 1])
  CHECK(permute(x, (decltype(x < y){(Lane * 5 + 1) % 100 ...})), a.at[(lane * 5 + 1) % 100 % N])
  CHECK(lane_of(x, seed % N), a.at[seed % N])
  CHECK(absolute(load<N>(tame.at)), absolute(tame.at[lane]))
  if constexpr (is_float<T>) {
    CHECK(math_sqrt(load<N>(tame.at)), math_sqrt(tame.at[lane]))
  } else {
    CHECK(divide(x, y), divide(a.at[lane], b.at[lane]))
    wrong += !is_zero(V{}) + is_zero(V{T(Lane == N - 1)...});
  }
  if constexpr (holds<T, float>) {
    CHECK(narrow_f16(x), f16_to_bits<uint32_t>(a.at[lane]))
    CHECK(round_f16(x), round_f16(a.at[lane]))
    CHECK(round_bf16(x), round_bf16(a.at[lane]))
  }
  if constexpr (holds<T, int16_t> && sizeof(V) <= POOL_VECTOR_BYTES) CHECK(multiply_q15(x, y >> 1), (a.at[lane] * (b.at[lane] >> 1) + (1 << 14)) >> 15)
}

template <class T, int N, class... Every> void check_type() {
  if constexpr (sizeof(T) * N <= 2 * POOL_VECTOR_BYTES) check_lanes<T, N>(NumbersBelow<N>{});
  if constexpr (N <= 16) (check_conversion<T, N, Every>(), ...);
}
template <int N, class... Every> void check_types() { (check_type<Every, N, Every...>(), ...); }
template <int... N> void check_widths() { (check_types<N, int8_t, uint8_t, int16_t, int32_t, uint32_t, int64_t, float, double>(), ...); }

void check_searches() {
  constexpr int N = 1;
  char flags[64];
  const uint64_t word = drawn() | 1;
  for (int bit = 0, number = 0; bit < 64; ++bit)
    if ((flags[bit] = -(word >> bit & 1))) CHECK(nth_set_bit(word, number++), bit)
  CHECK(word_of_flags(flags), word)
  const int rank = drawn() % 45;
  CHECK(bins_up_to(iota<Vec<int16_t, 16>>() * 3, rank), rank / 3 + 1)
#if POOL_VECTOR_BYTES >= 32
  CHECK(first_minimum(Vec<int16_t, 8>{-1, 9, 300, int16_t(rank % 9), 9, int16_t(rank % 9), -5, 9}), rank % 9 << 16 | 3)
#endif
}

int check_primitives() {
  for (int turn = 0; turn < 20 && !wrong; ++turn) check_widths<2, 4, 8, 16, 32>(), check_searches();
  return wrong > 0;
}
