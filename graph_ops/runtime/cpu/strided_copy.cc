// Copies a strided array into a dense one. NumPy takes a few nanoseconds for each run, so it is slow on short runs.
//
// The arguments are the two addresses, the size of an element, the number of dimensions, and then each dimension's size
// and stride in bytes. The last dimension is a *group*, such as a pixel's channels, and the one before it a row of groups.
// The architecture's header and the scheduler's gather.h come before this file.

namespace {

constexpr int64_t ITEM_BYTES = 1 << 15;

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
};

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
  RowGather gather;
  gather.prepare(copy.element, copy.group().size, copy.group().stride, copy.row().stride);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t row = item / copy.items_of_a_row(), first = item % copy.items_of_a_row() * copy.groups_of_an_item();
    const int64_t left = copy.row().size - first;
    const char* from = copy.from + first * copy.row().stride;
    for (int64_t number = copy.rank - 3, rest = row; number >= 0; rest /= copy.dimensions[number--].size)
      from += rest % copy.dimensions[number].size * copy.dimensions[number].stride;
    char* const to = copy.to + (row * copy.row().size + first) * copy.group_bytes();
    const int64_t groups = left < copy.groups_of_an_item() ? left : copy.groups_of_an_item();
    if (copy.element == 1) gather.copy((const uint8_t*)from, (uint8_t*)to, groups);
    else if (copy.element == 2) gather.copy((const uint16_t*)from, (uint16_t*)to, groups);
    else if (copy.element == 4) gather.copy((const uint32_t*)from, (uint32_t*)to, groups);
    else gather.copy((const uint64_t*)from, (uint64_t*)to, groups);
  }
  return 0;
}
