// What the histogram rule's kernels share: a thread's own histogram, and a block's radix sort.

#ifdef __CUDA_ARCH__
HELPER int bits_set(uint32_t word) { return __popc(word); }
template <int Bits> HELPER int sum_of_fields(uint32_t word) {
  return Bits == 8 ? __dp4a(word, 0x01010101u, 0u) : __dp2a_lo(word, 0x0101u, 0u);
}
#else
HELPER int bits_set(uint32_t word) { return __builtin_popcount(word); }
template <int Bits> HELPER int sum_of_fields(uint32_t word) {
  return word ? (word & ((1u << Bits) - 1)) + sum_of_fields<Bits>(word >> Bits) : 0;
}
#endif
#define UNROLLED _Pragma("unroll")

// Counters of `Bits` bits, packed in words that lie `Threads` apart. All of a thread's words are then in one bank.
template <int Bits, int Threads> struct Histogram {
  static constexpr int per_word = 32 / Bits;
  uint32_t* words;
  uint32_t pivot;  // the first bin of a word
  int below;       // the count in the bins before it

  HELPER_METHOD uint32_t* word_of(uint32_t bin) const { return words + bin / per_word * Threads; }
  HELPER_METHOD void clear(int bins, uint32_t near) {
    _Pragma("unroll 16") for (int bin = 0; bin < bins; bin += per_word) write_memory(word_of(bin), 0u, true);
    pivot = near / per_word * per_word, below = 0;
  }
  // No other thread has these words. The addition is atomic only because nothing then waits for the old value.
  template <int Sign> HELPER_METHOD void count(uint32_t bin SITE) {
    add_to(word_of(bin), (uint32_t)Sign << (bin * Bits & 31) AT_SITE);
    if (bin < pivot) below += Sign;
  }
  // Gives the bin that holds this rank, and leaves in `rank` the place among that bin's members.
  HELPER_METHOD uint32_t bin_of(int& rank) {
    while (rank < below) pivot -= per_word, below -= sum_of_fields<Bits>(read_memory(word_of(pivot)));
    uint32_t word = read_memory(word_of(pivot));
    for (int after; (after = below + sum_of_fields<Bits>(word)) <= rank; word = read_memory(word_of(pivot)))
      below = after, pivot += per_word;
    uint32_t bin = pivot;
    rank -= below;
    UNROLLED for (int half = 16; half >= Bits; half /= 2) {
      const int lower = sum_of_fields<Bits>(word & ((1u << half) - 1));
      if (lower <= rank) rank -= lower, word >>= half, bin += half / Bits;
    }
    return bin;
  }
  // The largest count in the upper half, and 0xffff - `first` - its bin in the lower, so that a tie goes to the lowest.
  HELPER_METHOD uint32_t fullest(int bins, uint32_t first, uint32_t best) const {
    constexpr int at_once = 16;
    _Pragma("unroll 1") for (int start = 0; start < bins; start += at_once) {
      uint32_t own = 0;
      UNROLLED for (int bin = 0; bin < at_once; bin += per_word) {
        const uint32_t word = read_memory(word_of(start) + bin / per_word * Threads);
        UNROLLED for (int n = 0; n < per_word; ++n)
          own = most(own, (word >> n * Bits & ((1u << Bits) - 1)) << 16 | (at_once - 1 - bin - n));
      }
      best = most(best, own + (0x10000 - at_once - first - start));
    }
    return best;
  }
};

// The sum of the earlier threads' values. `totals` has a word for each warp, and is left with their own sums.
template <int Threads> HELPER uint32_t sum_before(uint32_t value, uint32_t* totals) {
  uint32_t before = 0;
  UNROLLED for (int apart = 1; apart < 32; apart *= 2) {
    const uint32_t theirs = shuffle_xor(value, apart);
    if (thread_index() & apart) before += theirs;
    value += theirs;
  }
  write_memory(totals + thread_index() / 32, value, true);
  barrier();
  UNROLLED for (int warp = 0; warp < Threads / 32 - 1; ++warp)
    if (warp < thread_index() / 32) before += read_memory(totals + warp);
  return before;
}

// The bits that are set in any thread's value.
template <int Threads> HELPER uint32_t bits_in_block(uint32_t value, uint32_t* totals) {
  UNROLLED for (int apart = 1; apart < 32; apart *= 2) value |= shuffle_xor(value, apart);
  write_memory(totals + thread_index() / 32, value, true);
  barrier();
  UNROLLED for (int warp = 0; warp < Threads / 32; ++warp) value |= read_memory(totals + warp);
  barrier();
  return value;
}

// Sorts two arrays by the codes, and keeps the order of equal ones. It skips each byte in which no bit `varies`. After
// the codes there must be room for half as much again, and for 128 words for each warp.
template <int Threads, int Items> HELPER void radix_sort(uint32_t* all_codes, uint16_t* all_places, uint32_t varies, uint32_t* totals) {
  constexpr int warps = Threads / 32, digits = 256, each = digits / 32;
  // Each warp has a stretch of the arrays, and deals it to its lanes.
  const int lane = thread_index() % 32, first = (thread_index() - lane) * Items + lane;
  uint16_t* const in_warp = (uint16_t*)(all_codes + Threads * Items);  // an item's rank among its warp's equal digits
  uint16_t* const counts = in_warp + Threads * Items;
  uint16_t* const own = counts + thread_index() / 32 * digits;
  _Pragma("unroll 1") for (int shift = 0; shift < 32; shift += 8) {
    if (!(varies >> shift & 255)) continue;
    store_run((uint32_t*)own + 4 * lane, Run<uint32_t, 4>{}, true);
    warp_barrier();
    _Pragma("unroll 8") for (int item = 0; item < Items; ++item) {
      const uint32_t digit = read_memory((const uint8_t*)(all_codes + first + 32 * item) + shift / 8);
      uint32_t alike = ~0u;
      UNROLLED for (int bit = 0; bit < 8; ++bit) alike &= lanes_with_sign(digit << (31 - bit));
      const uint32_t earlier = read_memory(own + digit);
      warp_barrier();
      write_memory(own + digit, (uint16_t)(earlier + bits_set(alike)), true);
      write_memory(in_warp + first + 32 * item, (uint16_t)(earlier + bits_set(alike & ((1u << lane) - 1))), true);
      warp_barrier();
    }
    uint32_t codes[Items], places[Items];
    UNROLLED for (int item = 0; item < Items; ++item)
      codes[item] = read_memory(all_codes + first + 32 * item), places[item] = read_memory(all_places + first + 32 * item);
    barrier();
    // The counts become starting ranks, in the order of the digits and then of the warps.
    auto count_at = [&](int n) { return counts + (thread_index() * each + n) % warps * digits + (thread_index() * each + n) / warps; };
    uint32_t found[each], total = 0;
    UNROLLED for (int n = 0; n < each; ++n) total += found[n] = read_memory(count_at(n));
    total = sum_before<Threads>(total, totals);
    UNROLLED for (int n = 0; n < each; ++n) write_memory(count_at(n), (uint16_t)total, true), total += found[n];
    barrier();
    UNROLLED for (int item = 0; item < Items; ++item) {
      const uint32_t rank = read_memory(own + (codes[item] >> shift & 255)) + read_memory(in_warp + first + 32 * item);
      write_memory(all_codes + rank, codes[item], true), write_memory(all_places + rank, (uint16_t)places[item], true);
    }
    barrier();
  }
}

// Tests whether the two places in a word lie in a box. A place has a field of bits for each axis. Taking the box's
// corner away leaves each field below the box's side, exactly when adding `slack` then carries out of none of them.
template <uint32_t Slack, uint32_t Carries> struct InBox {
  HELPER_METHOD uint32_t operator()(uint32_t offsets) const {
    const uint32_t carried = (offsets ^ Slack * 0x10001 ^ (offsets + Slack * 0x10001)) & Carries * 0x10001;
    return (0x80008000 - carried) >> 15 & 0x10001;
  }
};
// The same for a footprint, which has a bit for each offset.
template <uint32_t Size> struct InFootprint {
  const uint32_t* bits;
  HELPER_METHOD uint32_t holds(uint32_t offset) const { return read_memory(bits + offset % Size / 32) >> offset % 32 & 1; }
  HELPER_METHOD uint32_t operator()(uint32_t offsets) const { return holds(offsets) | holds(offsets >> 16) << 16; }
};

// Among the places from `members` on that lie in the window at `corner`, the one that has `rank` others before it.
template <uint32_t Size, class Test> HELPER uint32_t member_at(const uint16_t* members, int rank, uint32_t corner, Test test) {
  for (const uint32_t moved = (Size - corner) * 0x10001;; members += 8) {
    const Run<uint32_t, 4> eight = load_run((const uint32_t*)members, true, Run<uint32_t, 4>{});
    uint32_t inside = 0;
    UNROLLED for (int word = 0; word < 4; ++word) inside += test(eight.at[word] + moved) << 2 * word;
    if (rank < bits_set(inside)) {
      _Pragma("unroll 1") for (inside = (inside | inside >> 15) & 255; rank; --rank) inside &= inside - 1;
      return read_memory(members + lowest_bit(inside));
    }
    rank -= bits_set(inside);
  }
}
