// Order statistics of windows whose lengths only the data knows. Their memory comes from the heap.

// The present keys of one window. A rank is found in linear time.
template <class Key, bool IsMode> struct KeyList {
  Arena arena;
  Code<Key>* codes;
  uint64_t *items, *spare;
  int64_t count, total;
  int64_t found_until;  // the ranks from the one that was found to before this have the code `found`
  Code<Key> found, above;  // the second is the least code that was dropped for being too high
  uint32_t seed = 1;

  [[gnu::always_inline]] bool start(int64_t rows) {
    if (!arena.reset((rows + 16) * (IsMode ? 24 : 8))) return false;
    arena.take(codes, rows + 16);
    if (IsMode) arena.take(items, rows), arena.take(spare, rows);
    count = total = found_until = 0;
    return true;
  }
  [[gnu::always_inline]] void add(Key key, int64_t presence) { codes[count] = code_of_key(key), count += presence > 0, total += presence; }
  Code<Key> drawn() { return codes[(seed = seed * 1664525 + 1013904223) * uint64_t(count) >> 32]; }
  template <class Test> void keep(Test is_kept) {
    Code<Key>* end = codes;
    for (const Code<Key>*at = codes, *stop = codes + count; at < stop; ++at) *end = *at, end += is_kept(*at);
    count = end - codes;
  }
  // Each step counts the codes on either side of a pivot, and keeps the side that has the rank. Neither has a branch.
  // A second rank must be the first, or the next.
  Key at(int64_t rank) {
    constexpr int lanes = POOL_VECTOR_BYTES / sizeof(Code<Key>);
    if (found_until) {
      if (rank < found_until) return key_of_code<Key>(found);
      for (int64_t at = 0; at < count; ++at) above = least(above, codes[at] > found ? codes[at] : above);
      return key_of_code<Key>(above);
    }
    if (rank >= count) return 0;
    above = -1;
    for (int64_t dropped = 0;;) {
      const Code<Key> a = drawn(), b = drawn(), pivot = most(least(a, b), least(most(a, b), drawn()));
      store_raw(codes + count, splat<Vec<Code<Key>, lanes>>(pivot));
      Vec<Code<Key>, lanes> lower = {}, higher = {};
      for (int64_t at = 0; at < count; at += lanes) lower -= load<lanes>(codes + at) < pivot, higher -= load<lanes>(codes + at) > pivot;
      int64_t below = dropped, up_to = dropped + count;
      for (int lane = 0; lane < lanes; ++lane) below += lower[lane], up_to -= higher[lane];
      if (rank < below) above = pivot, keep([pivot](Code<Key> code) { return code < pivot; });
      else if (rank >= up_to) dropped = up_to, keep([pivot](Code<Key> code) { return code > pivot; });
      else return found_until = up_to, key_of_code<Key>(found = pivot);
    }
  }
  Key commonest() {
    for (int at = 0; at < count; ++at) items[at] = at;
    sort_positions(items, spare, count, codes);
    Code<Key> best = 0;
    for (int at = 0, first = 0, longest = 0; at < count; ++at) {
      first = codes[(uint32_t)items[at]] == codes[(uint32_t)items[first]] ? first : at;
      if (at - first >= longest) longest = at - first + 1, best = codes[(uint32_t)items[at]];
    }
    return key_of_code<Key>(best);
  }
};

// A set of numbers as words of bits. Two more levels mark the words that may be in use, so a search skips any gap in
// a few steps. Erasing leaves those marks, and a search removes the ones that it finds to be stale.
struct BitTree {
  uint64_t* levels[3];

  [[gnu::always_inline]] void insert(uint32_t number) {
    for (int level = 0; level < 3; ++level, number /= 64) levels[level][number / 64] |= uint64_t(1) << number % 64;
  }
  [[gnu::always_inline]] void erase(uint32_t number) { levels[0][number / 64] &= ~(uint64_t(1) << number % 64); }
  // The nearest word of this level, after or before the given one, that has a bit. There must be one.
  template <int Level, bool Rising> int64_t next_word(int64_t word) {
    if constexpr (Level == 2) {
      while (!levels[2][word += Rising ? 1 : -1]) {}
      return word;
    } else {
      for (;;) {
        int64_t group = word / 64;
        uint64_t marks = levels[Level + 1][group] & (Rising ? -uint64_t(2) << word % 64 : (uint64_t(1) << word % 64) - 1);
        if (!marks) marks = levels[Level + 1][group = next_word<Level + 1, Rising>(group)];
        word = 64 * group + (Rising ? __builtin_ctzll(marks) : 63 - __builtin_clzll(marks));
        if (levels[Level][word]) return word;
        levels[Level + 1][group] &= ~(uint64_t(1) << word % 64);
      }
    }
  }
};

// `RankedBlock`'s method, for a range of rows of any length, and a window whose ends only move forwards.
template <class Key, bool IsMode> struct RankedRows {
  Arena arena;
  uint64_t *items, *sorted;
  Code<Key>* codes;
  int64_t* totals;  // of the presences before each row
  uint32_t *ranks, *places, *copies;
  BitTree set;
  int64_t rows, count, absent, first, stop, held;
  int64_t word, below;  // a cursor, and how many of the window's ranks lie in the words before it

  bool start(int64_t length) {
    if (!arena.reset(length * (IsMode ? 45 : 37) + 256)) return false;
    arena.take(items, length), arena.take(sorted, length), arena.take(codes, length), arena.take(totals, length + 1);
    arena.take(ranks, length);
    if (IsMode) arena.take(places, length), arena.take(copies, length + 1);
    char* const bits = arena.next;
    for (int level = 0; level < 3; ++level) arena.take(set.levels[level], (length >> 6 * (level + 1)) + 2);
    memset(bits, 0, arena.next - bits);
    absent = (length | 63) + 1, totals[0] = rows = count = first = stop = held = word = below = 0;
    return true;
  }
  [[gnu::always_inline]] void add(Key key, int64_t presence) {
    codes[rows] = code_of_key(key), ranks[rows] = absent, items[count] = rows;
    totals[rows + 1] = totals[rows] + presence, count += presence > 0, ++rows;
  }
  void rank() {
    sort_positions(items, sorted, count, codes);
    if constexpr (IsMode) place_copies(items, count, codes, ranks, places, copies, sorted);
    else for (int at = 0; at < count; ++at) ranks[(uint32_t)items[at]] = at, sorted[at] = codes[(uint32_t)items[at]];
  }
  template <int Sign> [[gnu::always_inline]] void change(uint32_t rank) {
    if (IsMode && rank == absent) return;
    if (IsMode) rank = places[rank + (Sign > 0 ? copies[rank]++ : --copies[rank])];
    Sign > 0 ? set.insert(rank) : set.erase(rank);
    held += Sign * (rank != absent), below += Sign * (rank / 64 < word);
  }
  // Gives the window's total presence.
  [[gnu::always_inline]] int64_t move(int64_t new_first, int64_t new_stop) {
    for (new_stop = least(new_stop, rows); stop < new_stop; ++stop) change<1>(ranks[stop]);
    for (new_first = least(new_first, stop); first < new_first; ++first) change<-1>(ranks[first]);
    return totals[stop] - totals[first];
  }
  [[gnu::always_inline]] Key at(int64_t rank) {
    if (rank >= held) return 0;
    while (below > rank) below -= __builtin_popcountll(set.levels[0][word = set.next_word<0, false>(word)]);
    for (int bits; below + (bits = __builtin_popcountll(set.levels[0][word])) <= rank; below += bits) word = set.next_word<0, true>(word);
    return key_of_code<Key>(sorted[64 * word + nth_set_bit(set.levels[0][word], rank - below)]);
  }
  Key commonest() { return at(0); }
};

// Generated code calls functions, not methods.
template <class Keys> HELPER bool start_keys(Keys& keys, int64_t rows) { return keys.start(rows); }
template <class Keys, class Key> HELPER void add_key(Keys& keys, Key key, int64_t presence) { keys.add(key, presence); }
template <class Keys> HELPER void rank_keys(Keys& keys) { keys.rank(); }
template <class Keys> HELPER int64_t total_presence(Keys& keys) { return keys.total; }
template <class Keys> HELPER int64_t move_window(Keys& keys, int64_t first, int64_t stop) { return keys.move(first, stop); }
template <class Keys> HELPER auto ranked_key(Keys& keys, int64_t rank) { return keys.at(rank); }
template <class Keys> HELPER auto commonest_key(Keys& keys) { return keys.commonest(); }
