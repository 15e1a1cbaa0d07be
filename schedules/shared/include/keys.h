// The keys of order statistics, for both targets. No key is NaN.

template <class T> constexpr bool is_float_key = (T)0.5 != 0;
template <int Bytes> struct CodeOf { typedef uint32_t type; };
template <> struct CodeOf<8> { typedef uint64_t type; };
template <class T> using Code = typename CodeOf<sizeof(T)>::type;
template <class T> constexpr Code<T> sign_bit = (Code<T>)((T)-1 < 0) << (8 * sizeof(T) - 1);

// A key's code is an unsigned integer with the same order.
template <class T> HELPER Code<T> code_of_key(T key) {
  if constexpr (is_float_key<T>) {
    const Code<T> bits = bit_cast<Code<T>>(key);
    return bits ^ (sign_bit<T> | (0 - (bits >> (8 * sizeof(T) - 1))));
  } else return (Code<T>)key + sign_bit<T>;
}
// Codes below that of -infinity give -infinity, and those above that of infinity give NaN.
template <class T> HELPER T key_of_code(uint64_t given) {
  if constexpr (is_float_key<T>) {
    const Code<T> code = most((Code<T>)given, code_of_key((T)-infinity()));
    return bit_cast<T>(code & sign_bit<T> ? code ^ sign_bit<T> : (Code<T>)~code);
  } else return (T)(given - sign_bit<T>);
}
