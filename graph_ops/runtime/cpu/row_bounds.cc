// Finds the bounds of windows from keys and coordinates in host memory. `row_bounds.py` describes the arguments.
#include <stdint.h>

#include <algorithm>

namespace {

constexpr int64_t ITEM_TARGETS = 1 << 15;

struct Search {
  const void *values, *targets;
  const int64_t *value_starts, *target_starts;  // of each group, and then the end
  int32_t* found;
  int64_t groups, is_float, includes_equal;
  union { int64_t whole; double real; } shift;
};

int64_t shifted(int64_t target, const Search& search) {
  int64_t sum;
  return __builtin_add_overflow(target, search.shift.whole, &sum) ? search.shift.whole < 0 ? INT64_MIN : INT64_MAX : sum;
}
double shifted(double target, const Search& search) { return target + search.shift.real; }

template <class T, bool IncludesEqual> void search_range(const Search search, int64_t first, int64_t stop) {
  const T *const values = (const T*)search.values, *const targets = (const T*)search.targets;
  const auto is_before = [](T value, T limit) { return IncludesEqual ? value <= limit : value < limit; };
  int64_t group = std::upper_bound(search.target_starts, search.target_starts + search.groups, first) - search.target_starts - 1;
  for (int64_t target = first; target < stop; ++group) {
    const int64_t end = search.value_starts[group + 1], last = std::min(stop, search.target_starts[group + 1]);
    if (target == last) continue;
    int64_t at = std::lower_bound(values + search.value_starts[group], values + end, shifted(targets[target], search), is_before) - values;
    for (; target < last; ++target) {
      const T limit = shifted(targets[target], search);
      // The usual step is short and unpredictable, so it is counted with no branch.
      if (at + 4 <= end)
        at += is_before(values[at], limit) + is_before(values[at + 1], limit) + is_before(values[at + 2], limit) + is_before(values[at + 3], limit);
      while (at < end && is_before(values[at], limit)) ++at;
      search.found[target] = at;
    }
  }
}

// A stable counting sort. Keys below 0 go before all others, and those from `count` on go after.
template <class Key> bool sort_rows(const Key* keys, int64_t rows, int64_t count, int32_t* ends, int32_t* order, int32_t* places) {
  const auto bin = [count](int64_t key) { return std::clamp<int64_t>(key, -1, count) + 1; };
  if (std::is_sorted(keys, keys + rows) && (!rows || (keys[0] >= 0 && keys[rows - 1] < count))) {
    for (int64_t row = 0; row < rows; ++row) ends[keys[row] + 1] = row + 1;
    for (int64_t number = 0; number < count; ++number) ends[number + 1] = std::max(ends[number], ends[number + 1]);
    return true;
  }
  for (int64_t row = 0; row < rows; ++row) ++ends[bin(keys[row])];
  for (int64_t number = 0, total = 0; number < count + 2; ++number) total += ends[number], ends[number] = total - ends[number];
  for (int64_t row = 0; row < rows; ++row) order[places[row] = ends[bin(keys[row])]++] = row;
  return false;
}

}  // namespace

extern "C" bool sort_by_key(const void* keys, int64_t key_bytes, int64_t rows, int64_t count, int32_t* ends, int32_t* order, int32_t* places) {
  return key_bytes == 4 ? sort_rows((const int32_t*)keys, rows, count, ends, order, places) : sort_rows((const int64_t*)keys, rows, count, ends, order, places);
}

extern "C" int64_t pool_workspace_bytes(const int64_t*) { return 0; }
extern "C" int64_t pool_items(int64_t, const int64_t* arguments) {
  const Search& search = *(const Search*)arguments;
  return (search.target_starts[search.groups] + ITEM_TARGETS - 1) / ITEM_TARGETS;
}
extern "C" int pool_run(int64_t, const int64_t* arguments, int64_t begin, int64_t end, uint8_t*, uint8_t*, bool (*)()) {
  const Search& search = *(const Search*)arguments;
  const auto run = search.is_float ? search.includes_equal ? search_range<double, true> : search_range<double, false>
                                   : search.includes_equal ? search_range<int64_t, true> : search_range<int64_t, false>;
  if (begin < end) run(search, begin * ITEM_TARGETS, std::min(end * ITEM_TARGETS, search.target_starts[search.groups]));
  return 0;
}
