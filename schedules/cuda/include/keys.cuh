// The two halves of a compare-exchange.
template <class T> HELPER T lower_key(T a, T b) { return a < b ? a : b; }
template <class T> HELPER T higher_key(T a, T b, T = 0) { return a < b ? b : a; }
HELPER float lower_key(float a, float b) { return fminf(a, b); }
HELPER float higher_key(float a, float b, float = 0) { return fmaxf(a, b); }
