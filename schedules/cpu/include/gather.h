// Copies a strided row into dense memory. The row is a line of *groups*, such as a pixel's channels.

struct RowGather {
  typedef SixteenBytes Bytes;
  static constexpr int most_loads = 4;
  int64_t element, members, member_stride, group_stride;  // the strides are in bytes
  int64_t groups, lowest, loads;  // one shuffle makes this many groups, from a few vectors of the source
  Bytes picks[most_loads];

  int64_t offset_of(int64_t byte) const {
    return byte / element / members * group_stride + byte / element % members * member_stride + byte % element;
  }
  void prepare(int64_t element_bytes, int64_t group_size, int64_t between_members, int64_t between_groups) {
    element = element_bytes, members = group_size, member_stride = between_members, group_stride = between_groups;
    int64_t bytes = 0;
    for (groups = 16 / (members * element); groups > 0; --groups) {
      int64_t highest = lowest = 0;
      for (bytes = 0; bytes < groups * members * element; ++bytes) {
        const int64_t offset = offset_of(bytes);
        lowest = offset < lowest ? offset : lowest, highest = offset > highest ? offset : highest;
      }
      if ((loads = (highest - lowest) / 16 + 1) <= most_loads) break;
    }
    memset(picks, -1, sizeof picks);
    while (groups && bytes--) picks[(offset_of(bytes) - lowest) / 16][bytes] = (offset_of(bytes) - lowest) % 16;
  }
  template <int Loads> USES_BYTES_AT void by_shuffles(const char* from, char* to, int64_t turns, int64_t next_row) const {
    Bytes held[Loads];
    memcpy(held, picks, sizeof held);
    const int64_t step = groups * group_stride, made = groups * members * element;
    const auto turn = [&]() USES_BYTES_AT __attribute__((always_inline)) {
      Bytes gathered = {};
#pragma GCC unroll 4
      for (int load = 0; load < Loads; ++load) gathered |= bytes_at(((const Bytes*)from)[load], held[load]);
      *(Bytes*)to = gathered;
      from += step, to += made;
    };
    constexpr int turns_of_a_line = Loads > 2 ? 1 : 4 / Loads;
    for (from += lowest; turns >= turns_of_a_line; turns -= turns_of_a_line) {
      __builtin_prefetch(from + next_row);
#pragma GCC unroll 4
      for (int count = 0; count < turns_of_a_line; ++count) turn();
    }
    for (; turns > 0; --turns) turn();
  }
  // Meanwhile it prefetches the row that lies `next_row` bytes on.
  template <class T> [[gnu::noinline]] void copy(const T* first, T* to, int64_t count, int64_t next_row = 0) const {
    const char* from = (const char*)first;
    const auto by_elements = [&, members = members, apart = member_stride, step = group_stride](int64_t left) {
      for (count -= left; left > 0; --left, from += step)
        for (int64_t at = 0; at < members; ++at) *to++ = *(const T*)(from + at * apart);
    };
    // A shuffle reads and writes less than 16 bytes too many, so the groups that span those are left at each end.
    const int64_t step = group_stride < 0 ? -group_stride : group_stride, size = members * element;
    if (const int64_t spare = step ? 15 / (step < size ? step : size) + 1 : count; groups && count > 3 * spare) {
      if (group_stride < 0) by_elements(spare);
      const int64_t turns = (count - spare) / groups;
      if (loads == 1) by_shuffles<1>(from, (char*)to, turns, next_row);
      else if (loads == 2) by_shuffles<2>(from, (char*)to, turns, next_row);
      else if (loads == 3) by_shuffles<3>(from, (char*)to, turns, next_row);
      else by_shuffles<4>(from, (char*)to, turns, next_row);
      from += turns * groups * group_stride, to += turns * groups * members, count -= turns * groups;
    }
    by_elements(count);
  }
};
