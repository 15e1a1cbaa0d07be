// Copies a strided array into a dense one. NumPy takes a few nanoseconds for each run, so it is slow on short runs.
//
// The arguments are the two addresses, the size of an element, the number of dimensions, and then each dimension's size
// and stride in bytes. The last dimension is a *group*, such as a pixel's channels, and the one before it a row of groups.

#include <stdint.h>
#include <string.h>

namespace {

typedef char Bytes __attribute__((vector_size(16), aligned(1), may_alias));
constexpr int64_t ITEM_BYTES = 1 << 15;
constexpr int MOST_LOADS = 4;

struct Dimension { int64_t size, stride; };
struct Copy {
  const char* from;
  char* to;
  int64_t element, rank;
  Dimension dimensions[];

  const Dimension& row() const { return dimensions[rank - 2]; }
  const Dimension& group() const { return dimensions[rank - 1]; }
  int64_t group_bytes() const { return group().size * element; }
  int64_t groups_of_an_item() const { return ITEM_BYTES / group_bytes() + 1; }
  int64_t items_of_a_row() const { return (row().size - 1) / groups_of_an_item() + 1; }
  int64_t offset_of(int64_t byte) const {
    return byte / group_bytes() * row().stride + byte % group_bytes() / element * group().stride + byte % element;
  }
};

// Makes up to 16 bytes of whole groups at once, by shuffling a few vectors of the source.
struct Shuffle {
  int64_t groups = 0, lowest = 0, loads = 0;
  Bytes picks[MOST_LOADS];

  explicit Shuffle(const Copy& copy) {
    for (groups = 16 / copy.group_bytes(); groups > 0; --groups) {
      int64_t highest = lowest = 0;
      for (int64_t byte = 0; byte < groups * copy.group_bytes(); ++byte) {
        const int64_t offset = copy.offset_of(byte);
        lowest = offset < lowest ? offset : lowest, highest = offset > highest ? offset : highest;
      }
      if ((loads = (highest - lowest) / 16 + 1) <= MOST_LOADS) break;
    }
    memset(picks, -1, sizeof picks);
    for (int64_t byte = 0; byte < groups * copy.group_bytes(); ++byte) {
      const int64_t offset = copy.offset_of(byte) - lowest;
      picks[offset / 16][byte] = offset % 16;
    }
  }
  template <int Loads> [[gnu::target("ssse3")]] void run(const char* from, int64_t step, char* to, int64_t bytes, int64_t turns) const {
    Bytes own[Loads];
    memcpy(own, picks, sizeof own);
    for (from += lowest; turns > 0; --turns, from += step, to += bytes) {
      Bytes made = {};
#pragma GCC unroll 4
      for (int load = 0; load < Loads; ++load) made |= __builtin_ia32_pshufb128(((const Bytes*)from)[load], own[load]);
      *(Bytes*)to = made;
    }
  }
};

template <class T> void by_elements(const Copy& copy, const char* from, T* to, int64_t groups) {
  const Dimension group = copy.group();
  for (const int64_t stride = copy.row().stride; groups > 0; --groups, from += stride)
    for (int64_t at = 0; at < group.size; ++at) *to++ = *(const T*)(from + at * group.stride);
}

void copy_groups(const Copy& copy, const Shuffle& shuffle, const char* from, char* to, int64_t groups) {
  const int64_t stride = copy.row().stride, bytes = copy.group_bytes();
  const auto plainly = [&](int64_t count) {
    if (copy.element == 1) by_elements(copy, from, (uint8_t*)to, count);
    else if (copy.element == 2) by_elements(copy, from, (uint16_t*)to, count);
    else if (copy.element == 4) by_elements(copy, from, (uint32_t*)to, count);
    else by_elements(copy, from, (uint64_t*)to, count);
    from += count * stride, to += count * bytes, groups -= count;
  };
  // A shuffle reads and writes less than 16 bytes too many, so that many groups are left at each end.
  if (shuffle.groups && stride && groups > 48) {
    if (stride < 0) plainly(16);
    const int64_t turns = (groups - 16) / shuffle.groups, count = turns * shuffle.groups;
    constexpr decltype(&Shuffle::run<1>) runs[] = {&Shuffle::run<1>, &Shuffle::run<2>, &Shuffle::run<3>, &Shuffle::run<4>};
    (shuffle.*runs[shuffle.loads - 1])(from, shuffle.groups * stride, to, shuffle.groups * bytes, turns);
    from += count * stride, to += count * bytes, groups -= count;
  }
  plainly(groups);
}

}  // namespace

extern "C" int64_t pool_workspace_bytes(const int64_t*) { return 0; }
extern "C" int64_t pool_items(int64_t, const int64_t* arguments) {
  const Copy& copy = *(const Copy*)arguments;
  int64_t items = copy.items_of_a_row();
  for (int64_t number = 0; number < copy.rank - 2; ++number) items *= copy.dimensions[number].size;
  return items;
}
extern "C" int pool_run(int64_t, const int64_t* arguments, int64_t begin, int64_t end, uint8_t*, uint8_t*, bool (*)()) {
  const Copy& copy = *(const Copy*)arguments;
  const Shuffle shuffle(copy);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t row = item / copy.items_of_a_row(), first = item % copy.items_of_a_row() * copy.groups_of_an_item();
    const int64_t left = copy.row().size - first;
    const char* from = copy.from + first * copy.row().stride;
    for (int64_t number = copy.rank - 3, rest = row; number >= 0; rest /= copy.dimensions[number--].size)
      from += rest % copy.dimensions[number].size * copy.dimensions[number].stride;
    char* const to = copy.to + (row * copy.row().size + first) * copy.group_bytes();
    copy_groups(copy, shuffle, from, to, left < copy.groups_of_an_item() ? left : copy.groups_of_an_item());
  }
  return 0;
}
