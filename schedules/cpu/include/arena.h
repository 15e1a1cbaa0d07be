// Memory for what only the data can size: one allocation that only grows, from which arrays are taken in turn.
struct Arena {
  char *memory = nullptr, *next;
  int64_t bytes = 0;

  ~Arena() { free(memory); }
  bool reset(int64_t wanted) {
    if (wanted > bytes) free(memory), memory = (char*)malloc(bytes = most(wanted, 2 * bytes));
    return (next = memory);
  }
  template <class T> void take(T*& array, int64_t length) { array = (T*)next, next += (length * sizeof(T) + 7) & -8; }
};
HELPER bool reset_arena(Arena& arena, int64_t bytes) { return arena.reset(bytes); }
template <class T> HELPER void take_array(Arena& arena, T*& array, int64_t length) { arena.take(array, length); }
