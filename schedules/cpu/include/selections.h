// Order statistics on the CPU: the sliding selections of large windows.

// A window's taps, as distances in a block of the input. Each list is a row of a table in the generated code.
struct WindowTaps {
  const int32_t* runs;  // the start and the length of each
  int run_count, step;  // `step` is the distance between the taps of a run
  const int32_t* changes;  // pairs of a tap that leaves and one that enters, when the window moves on by `stride`
  int change_count, stride;
};
// Where a row's results go. `ranks` has `Ranks` entries for each total from 0 up.
template <class Key, class Presence> struct Selected { Presence* totals; Key* keys[2]; const int32_t* ranks; int pitch; };
HELPER WindowTaps window_taps(const int32_t* runs, int run_count, int step, const int32_t* changes, int change_count, int stride) {
  return {runs, run_count, step, changes, change_count, stride};
}
template <class Key, class Presence> HELPER Selected<Key, Presence> selected_into(Presence* totals, Key* low, Key* high, const int32_t* ranks, int pitch) {
  return {totals, {low, high}, ranks, pitch};
}

// Sorts positions by their codes, keeping the order of equal ones. Each item has its position in its low half.
// A radix sort on the leading bits leaves only short runs to be finished.
template <class C> static void sort_positions(uint64_t* items, uint64_t* spare, int count, const C* codes) {
  if (count <= 16) {
    for (int at = 1; at < count; ++at) {
      const uint64_t item = items[at];
      int to = at;
      for (; to > 0 && codes[(uint32_t)items[to - 1]] > codes[(uint32_t)item]; --to) items[to] = items[to - 1];
      items[to] = item;
    }
    return;
  }
  C low = -1, high = 0;
  for (int at = 0; at < count; ++at) low = least(low, codes[(uint32_t)items[at]]), high = most(high, codes[(uint32_t)items[at]]);
  if (low == high) return;
  const int bits = 64 - __builtin_clzll(high - low), widest = least(11, 32 - __builtin_clz(count));
  const int passes = least((bits + widest - 1) / widest, count > 24000 ? 3 : 2);
  const int digit = least((least(bits, 30) + passes - 1) / passes, widest), unsorted = most(bits - passes * digit, 0);
  const uint32_t mask = (1 << digit) - 1;
  uint32_t starts[3][2048];
  for (int pass = 0; pass < passes; ++pass) memset(starts[pass], 0, sizeof(uint32_t) << digit);
  for (int at = 0; at < count; ++at) {
    const uint32_t position = items[at], prefix = (codes[position] - low) >> unsorted;
    items[at] = (uint64_t)prefix << 32 | position;
    ++starts[0][prefix & mask];
    if (passes > 1) ++starts[1][prefix >> digit & mask];
    if (passes > 2) ++starts[2][prefix >> 2 * digit];
  }
  uint64_t *from = items, *to = spare;
  for (int pass = 0; pass < passes; ++pass) {
    uint32_t* const next = starts[pass];
    for (uint32_t bin = 0, total = 0; bin <= mask; ++bin) total += next[bin], next[bin] = total - next[bin];
    for (int at = 0, shift = 32 + pass * digit; at < count; ++at) to[next[from[at] >> shift & mask]++] = from[at];
    uint64_t* const sorted = to;
    to = from, from = sorted;
  }
  if (from != items) memcpy(items, from, count * sizeof *items);
  for (int start = 0, stop = 1; unsorted && stop < count; start = stop++) {
    while (stop < count && items[stop] >> 32 == items[start] >> 32) ++stop;
    if (stop - start > 1) sort_positions(items + start, spare, stop - start, codes);
  }
}

// Prepares sorted items for a mode; see `RankedBlock`. Equal keys share the rank of the first of them. The flags are
// placed by a counting sort, and `sorted` gets each flag's code.
template <class C> static void place_copies(const uint64_t* items, int count, const C* codes, uint32_t* ranks, uint32_t* places, uint32_t* copies, uint64_t* sorted) {
  memset(copies, 0, count * sizeof *copies);
  int longest = -1;
  for (int at = 0, first = 0; at < count; ++at) {
    first = codes[(uint32_t)items[at]] == codes[(uint32_t)items[first]] ? first : at;
    ranks[(uint32_t)items[at]] = first, ++copies[at - first], longest = most(longest, at - first);
  }
  for (int copy = longest, total = 0; copy >= 0; --copy) total += copies[copy], copies[copy] = total - copies[copy];
  for (int at = 0; at < count; ++at) sorted[places[at] = copies[at - ranks[(uint32_t)items[at]]]++] = codes[(uint32_t)items[at]];
  memset(copies, 0, count * sizeof *copies);
}

// Suomela's method. A block's keys are replaced by their ranks, so that a window is a set of flags. A flag is a byte,
// because a bit takes four times as many instructions to set. A cursor that knows how many flags lie below it moves to
// the wanted one, which is seldom far away.
//
// For a mode, the nth copy of a key in the window sets that key's nth flag. Flags lie in falling order of n, and then in
// rising order of key, so the first one that is set belongs to the smallest of the commonest keys.
template <class Key, class Presence, int Ranks, int Size> struct RankedBlock {
  static constexpr uint32_t absent = Size + 64;  // the rank of a tap that does not count
  uint64_t items[Size], spare[Size];
  uint32_t places[Ranks ? 1 : Size], copies[Ranks ? 1 : Size + 1];  // of the flags, and how many of each key's are set
  alignas(64) char flags[Size + 128];
  Code<Key> codes[Size];
  uint32_t ranks[Size];
  Presence presences[Size];
  int count, first_word, distinct;
  bool is_clean;  // whether every tap is present

  void clear() { count = 0, is_clean = true; }
  // The source may interleave several channels, `Pitch` of them.
  template <int Pitch> void add_row(int position, const Key* keys, const Presence* row_presences, int length) {
    int added = count;
    for (int at = 0; at < length; ++at) {
      codes[position + at] = code_of_key(keys[at * Pitch]), presences[position + at] = row_presences[at * Pitch];
      ranks[position + at] = absent;
      items[added] = position + at, added += row_presences[at * Pitch] > 0;
    }
    is_clean &= added - count == length, count = added;
  }
  void rank() {
    sort_positions(items, spare, count, codes);
    memset(flags, 0, count + 64);
    first_word = count / 128;
    if constexpr (!Ranks) return number_keys() ? void() : place_copies(items, count, codes, ranks, places, copies, spare);
    for (int at = 0; at < count; ++at) ranks[(uint32_t)items[at]] = at, spare[at] = codes[(uint32_t)items[at]];
  }
  // Labels seldom take many values in a block. If they are few, each key's rank is its number among the distinct ones.
  static constexpr int most_counted = POOL_VECTOR_BYTES >= 32 && Size < 1 << 16 ? 64 : 0;
  bool number_keys() {
    distinct = 0;
    for (int at = 0; at < count && distinct <= most_counted; ++at)
      if (const Code<Key> code = codes[(uint32_t)items[at]]; !at || code != (Code<Key>)spare[distinct - 1]) spare[distinct++] = code;
    if (!most_counted || distinct > most_counted) return distinct = 0;
    for (int at = 0, number = 0; at < count; ++at)
      ranks[(uint32_t)items[at]] = number += codes[(uint32_t)items[at]] != (Code<Key>)spare[number];
    return distinct;
  }
  Key key_at(int rank) const { return key_of_code<Key>(spare[rank]); }

  template <class Change> HELPER void each_tap(const WindowTaps& taps, int origin, Change change) {
    for (int run = 0; run < taps.run_count; ++run)
      for (int tap = 0, at = origin + taps.runs[2 * run]; tap < taps.runs[2 * run + 1]; ++tap, at += taps.step) change(at);
  }
  // It is inlined so that the taps' distances become constants.
  template <bool IsClean> [[gnu::always_inline]] void select_ranks(const WindowTaps taps, int64_t origin, int outputs, const Selected<Key, Presence> out) {
    uint32_t cursor = 64 * first_word;
    int below = 0;
    int64_t total = 0;
    each_tap(taps, origin, [&](int at) { flags[ranks[at]] = -1, below += ranks[at] < cursor, total += presences[at]; });
    for (int output = 0;; origin += taps.stride) {
      out.totals[output * out.pitch] = total;
      for (int part = 0; part < Ranks && total > 0; ++part) {
        const int wanted = out.ranks[total * Ranks + part];
        uint64_t word = word_of_flags(flags + cursor);
        while (below > wanted) below -= __builtin_popcountll(word = word_of_flags(flags + (cursor -= 64)));
        for (int set; below + (set = __builtin_popcountll(word)) <= wanted; below += set) word = word_of_flags(flags + (cursor += 64));
        out.keys[part][output * out.pitch] = key_at(cursor + nth_set_bit(word, wanted - below));
      }
      if (!output) first_word = cursor / 64;
      if (++output == outputs) break;
#pragma GCC unroll 64
      for (int change = 0; change < taps.change_count; ++change) {
        const int64_t leaving = origin + taps.changes[2 * change], entering = origin + taps.changes[2 * change + 1];
        const uint32_t old_rank = ranks[leaving], new_rank = ranks[entering];
        flags[old_rank] = 0, flags[new_rank] = -1;
        below -= old_rank < cursor, below += new_rank < cursor;
        asm("" : "+r"(below));  // or else g++ gathers the ranks into vectors, which is slower
        if (!IsClean) total += (int64_t)presences[entering] - (int64_t)presences[leaving];
      }
    }
    each_tap(taps, origin, [&](int at) { flags[ranks[at]] = 0; });
  }
  [[gnu::always_inline]] void select_modes(const WindowTaps taps, int64_t origin, int outputs, const Selected<Key, Presence> out) {
    uint32_t cursor = count;  // no flag before it is set
    int64_t total = 0;
    const auto enter = [&](int64_t at) {
      total += presences[at];
      if (const uint32_t rank = ranks[at]; rank != absent) {
        const uint32_t place = places[rank + copies[rank]++];
        flags[place] = -1, cursor = least(cursor, place);
      }
    };
    const auto leave = [&](int64_t at) {
      total -= presences[at];
      if (const uint32_t rank = ranks[at]; rank != absent) flags[places[rank + --copies[rank]]] = 0;
    };
    each_tap(taps, origin, enter);
    for (int output = 0;; origin += taps.stride) {
      out.totals[output * out.pitch] = total;
      if (total > 0) {
        uint64_t word;
        while (!(word = word_of_flags(flags + cursor))) cursor += 64;
        out.keys[0][output * out.pitch] = key_at(cursor += __builtin_ctzll(word));
      }
      if (++output == outputs) break;
      for (int change = 0; change < taps.change_count; ++change)
        leave(origin + taps.changes[2 * change]), enter(origin + taps.changes[2 * change + 1]);
    }
    each_tap(taps, origin, leave);
  }
#if POOL_VECTOR_BYTES >= 32
  // The window's histogram lies in registers. Its bins count down, since x86 has an instruction for the first minimum.
  template <int Vectors, bool IsClean> void select_counted_modes(const WindowTaps taps, int64_t origin, int outputs, const Selected<Key, Presence> out) {
    typedef Vec<int16_t, 16> Bins;
    static constexpr struct { int16_t before[most_counted + 1], one, after[most_counted]; } spike = {{}, 1, {}};
    const auto bins_of = [&](int64_t at, int vector) {
      const int64_t number = IsClean ? ranks[at] : least(ranks[at], most_counted);
      return load<16>((const int16_t*)&spike + most_counted + 1 + 16 * vector - number);
    };
    Bins bins[Vectors];
    int64_t total = 0;
    for (Bins& each : bins) each = Bins{} - 1;
    each_tap(taps, origin, [&](int at) {
      total += presences[at];
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector) bins[vector] -= bins_of(at, vector);
    });
    for (int output = 0;; origin += taps.stride) {
      uint32_t best = -1;
#pragma GCC unroll 8
      for (int part = 0; part < 2 * Vectors; ++part)
        best = least(best, first_minimum(part % 2 ? half<1>(bins[part / 2]) : half<0>(bins[part / 2])) + 8 * part);
      out.totals[output * out.pitch] = total, out.keys[0][output * out.pitch] = key_at(best & 0xffff);
      if (++output == outputs) break;
      for (int change = 0; change < taps.change_count; ++change) {
        const int64_t leaving = origin + taps.changes[2 * change], entering = origin + taps.changes[2 * change + 1];
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) bins[vector] += bins_of(leaving, vector) - bins_of(entering, vector);
        if (!IsClean) total += (int64_t)presences[entering] - (int64_t)presences[leaving];
      }
    }
  }
#endif
  // The windows of one row of outputs, of which the first starts at `origin`.
  [[gnu::always_inline]] void select(const WindowTaps taps, int origin, int outputs, const Selected<Key, Presence>& out) {
#if POOL_VECTOR_BYTES >= 32
    if constexpr (!Ranks && most_counted) {
      if (distinct > 32) return select_counted_modes<4, false>(taps, origin, outputs, out);
      if (distinct > 16) return select_counted_modes<2, false>(taps, origin, outputs, out);
      if (distinct && is_clean) return select_counted_modes<1, true>(taps, origin, outputs, out);
      if (distinct) return select_counted_modes<1, false>(taps, origin, outputs, out);
    }
#endif
    if constexpr (!Ranks) select_modes(taps, origin, outputs, out);
    else if (is_clean) select_ranks<true>(taps, origin, outputs, out);
    else select_ranks<false>(taps, origin, outputs, out);
  }
};

// Perreault and Hebert's method, for 8-bit keys. Each column keeps a histogram, and a window adds one and takes away
// another. There are 16 coarse bins of 16 fine ones, and a window brings a fine group up to date only when it needs it.
// The bins here are cumulative, so that a rank's bin is the number of them that do not exceed it.
template <class Key, class Presence, int Ranks, int Width> struct ColumnHistograms {
  typedef Vec<int16_t, 16> Bins;
  Bins coarse[Width], fine[16][Width | 1], steps[16];

  void clear() {
    memset(this, 0, sizeof *this);
    for (int bin = 0; bin < 16; ++bin) steps[bin] = -(iota<Bins>() >= (int16_t)bin);
  }
  template <int Pitch, int Sign> void change_row(const Key* keys, const Presence* presences, int length) {
    for (int column = 0; column < length; ++column) {
      if (!presences[column * Pitch]) continue;
      const uint8_t code = code_of_key(keys[column * Pitch]);
      coarse[column] += (int16_t)Sign * steps[code / 16], fine[code / 16][column] += (int16_t)Sign * steps[code % 16];
    }
  }
  void select(int width, int outputs, const Selected<Key, Presence> out) {
    Bins window = {}, groups[16];
    int ages[16];  // the output that each group is right for
    int16_t before[17] = {};
    for (int bin = 0; bin < 16; ++bin) ages[bin] = -width;
    for (int column = 0; column < width - 1; ++column) window += coarse[column];
    for (int output = 0; output < outputs; window -= coarse[output++]) {
      store_raw(before + 1, window += coarse[output + width - 1]);
      const int total = out.totals[output * out.pitch] = before[16];
      for (int part = 0, last = -1, code = 0; part < Ranks && total > 0; ++part) {
        const int wanted = out.ranks[total * Ranks + part];
        if (wanted != last) {
          const int bin = bins_up_to(window, last = wanted);
          const Bins* const columns = fine[bin];
          Bins group = {};
          if (2 * (output - ages[bin]) >= width) {
            for (int column = output; column < output + width; ++column) group += columns[column];
          } else {
            group = groups[bin];
            for (int column = ages[bin]; column < output; ++column) group += columns[column + width] - columns[column];
          }
          groups[bin] = group, ages[bin] = output;
          code = 16 * bin + bins_up_to(group, wanted - before[bin]);
        }
        out.keys[part][output * out.pitch] = key_of_code<Key>(code);
      }
    }
  }
};
