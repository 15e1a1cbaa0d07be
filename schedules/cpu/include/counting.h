// The order statistics of one large window, in bounded memory. The caller passes over the window's keys for as long as
// `needs_a_pass`, giving each to `count_key`, and calls `end_pass` after each pass. A pass counts one range of codes.

template <class Key> struct CodeRange {
  typedef Code<Key> C;
  C low = 0, width = sizeof(Key) < 4 ? (1 << 8 * sizeof(Key) % 32) - 1 : (C)-1;  // it ends at `low + width`
  C lowest, highest, above;  // what the pass has seen: the extremes in the range, and the least code beyond it
  C found[2] = {};
  bool is_done = false;

  void start() { lowest = above = -1, highest = 0; }
  [[gnu::always_inline]] bool holds(C code) {
    if ((C)(code - low) > width) return above = least(above, code > low ? code : (C)-1), false;
    return lowest = least(lowest, code), highest = most(highest, code), true;
  }
};

// A radix selection. Each pass makes a histogram of the range, which then shrinks to the bin that holds the wanted rank.
template <class Key, class Count, int Bins> struct RankSearch : CodeRange<Key> {
  typedef Code<Key> C;
  using CodeRange<Key>::low, CodeRange<Key>::width, CodeRange<Key>::found;
  Count* counts;
  int64_t below = 0;  // how many keys lie under the range
  int bits, shift;

  RankSearch(void* table, int64_t taps) : counts((Count*)table) {
    bits = least(most(61 - __builtin_clzll(taps | 1), sizeof(Key) == 1 ? 8 : 4), __builtin_ctz(Bins));
    start();
  }
  void start() {
    CodeRange<Key>::start();
    shift = most(64 - __builtin_clzll(width | 1) - bits, 0);
    memset(counts, 0, ((width >> shift) + 1) * sizeof(Count));
  }
  [[gnu::always_inline]] void add(C code) {
    if constexpr (sizeof(Key) == 1) ++counts[code];  // one pass counts every code
    else if (this->holds(code)) ++counts[(C)(code - low) >> shift];
  }
  // The two ranks are equal, or neighbours.
  [[gnu::always_inline]] void end(int64_t first, int64_t second) {
    const C last = width >> shift;
    C bin = 0;
    while (bin < last && below + (int64_t)counts[bin] <= first) below += counts[bin++];
    const bool is_single = sizeof(Key) > 1 && this->lowest == this->highest;
    this->is_done = !shift || is_single || !counts[bin];
    if (this->is_done) {
      found[0] = found[1] = is_single ? this->lowest : low + bin;
      if (second < below + (int64_t)counts[bin]) return;
      while (++bin <= last && !counts[bin]) {}
      found[1] = bin <= last ? low + bin : this->above;
      return;
    }
    const C from = low + (bin << shift), to = from + least(((C)1 << shift) - 1, this->highest - from);
    low = most(from, this->lowest), width = to - low;
    start();
  }
};

// Counts each code of the range: directly if the range is narrow, and otherwise in a hash table. A table that fills up
// is made larger or, at its limit, is given half of the range. Ranges go upwards, so a tie keeps the smallest key.
template <class Key, class Count, int Bins> struct ModeSearch : CodeRange<Key> {
  typedef Code<Key> C;
  using CodeRange<Key>::low, CodeRange<Key>::width, CodeRange<Key>::found;
  Count* counts;
  C* codes;
  Count longest = 0;
  int64_t size, most_size, room;
  int shift;

  ModeSearch(void* table, int64_t taps) : counts((Count*)table), codes((C*)((uint64_t*)table + Bins)) {
    most_size = least(int64_t(4) << (63 - __builtin_clzll(taps | 64)), Bins), size = least(most_size, 1 << 12);
    start();
  }
  bool is_direct() const { return width < (uint64_t)most_size; }
  void start() {
    CodeRange<Key>::start();
    room = size * 5 / 8, shift = 64 - __builtin_ctzll(size);
    memset(counts, 0, (is_direct() ? width + 1 : size) * sizeof(Count));
  }
  [[gnu::always_inline]] void add(C code) {
    if (!this->holds(code) || room < 0) return;
    if (is_direct()) return (void)++counts[code - low];
    uint64_t at = code * 0x9e3779b97f4a7c15u >> shift;
    while (counts[at] && codes[at] != code) at = (at + 1) & (size - 1);
    codes[at] = code, room -= !counts[at]++;
  }
  [[gnu::always_inline]] void end() {
    if (room < 0) {
      low = this->lowest, width = (this->highest - low) >> (size == most_size);
      size = least(16 * size, most_size);
      return start();
    }
    for (uint64_t at = 0; at < (is_direct() ? width + 1 : size); ++at) {
      const C code = is_direct() ? low + at : counts[at] ? codes[at] : 0;
      if (counts[at] > longest || (counts[at] && counts[at] == longest && code < found[0])) longest = counts[at], found[0] = code;
    }
    // `above` cannot tell the largest code from none, so the last range is the one that reaches it.
    this->is_done = (C)(low + width) == (C)-1 || (sizeof(Key) < 4 && this->above == (C)-1);
    if (this->is_done) return;
    const C wider = room > size / 2 && width < (C)-1 / 2 ? 2 * width + 1 : width;
    low = this->above, width = least(wider, (C)-1 - low);
    start();
  }
};

template <class Search> HELPER bool needs_a_pass(const Search& search) { return !search.is_done; }
template <class Search, class Key> HELPER void count_key(Search& search, Key key) { search.add(code_of_key(key)); }
template <class Search, class... Ranks> HELPER void end_pass(Search& search, Ranks... ranks) { search.end(ranks...); }
template <class Key> HELPER Key found_key(const CodeRange<Key>& search, int part) { return key_of_code<Key>(search.found[part]); }
