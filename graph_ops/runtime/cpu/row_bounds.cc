// Sorts, moves and searches rows in host memory. `row_bounds.py` describes the arguments, which it builds once for each
// job: JOB names a struct here, which is laid over them.
#include <stdint.h>

#include <algorithm>

namespace {

constexpr int64_t ITEM_ROWS = 1 << 15;

template <class Use> void with_integer_of(int64_t bytes, Use use) {
  bytes == 1 ? use(int8_t()) : bytes == 2 ? use(int16_t()) : bytes == 4 ? use(int32_t()) : use(int64_t());
}

// A stable counting sort, in three steps. Keys below 0 go before all others, and those from `count` on go after.
struct Sort {
  const void* keys;
  int32_t *tables, *offsets, *moved;
  bool* is_unsorted;
  int64_t key_bytes, rows, count, parts, gives_order;

  int64_t items(int64_t step) const { return step == 1 ? 1 : step == 0 || *is_unsorted ? parts : 0; }
  void run(int64_t step, int64_t part) const {
    const int64_t bins = count + 2, first = rows * part / parts, stop = rows * (part + 1) / parts;
    int32_t *const table = tables + part * bins, *const to = moved;
    if (step == 1) {
      for (int64_t bin = 0, total = 0; bin < bins; offsets[bin++] = total)
        for (int32_t* entry = tables + bin; entry < tables + parts * bins; entry += bins) total += *entry, *entry = total - *entry;
      *is_unsorted |= offsets[0] > 0 || offsets[count] < rows;
      return;
    }
    with_integer_of(key_bytes, [&](auto kind) {
      const auto* const from = (const decltype(kind)*)keys;
      const auto bin = [from, last = count](int64_t row) { return std::clamp<int64_t>(from[row], -1, last) + 1; };
      if (step == 0 && std::is_sorted(from + first - (first > 0), from + stop)) {
        for (int64_t row = first, start = first; row < stop; ++row)
          if (row + 1 == stop || from[row] != from[row + 1]) table[bin(row)] += row + 1 - start, start = row + 1;
      } else if (step == 0) {
        __atomic_store_n(is_unsorted, true, __ATOMIC_RELAXED);
        for (int64_t row = first; row < stop; ++row) ++table[bin(row)];
      } else if (gives_order) {
        for (int64_t row = first; row < stop; ++row) {
          int32_t* const place = to + table[bin(row)]++;
          __builtin_prefetch(place + 16, 1), *place = row;
        }
      } else {
        for (int64_t row = first; row < stop; ++row) to[row] = table[bin(row)]++;
      }
    });
  }
};

// Both directions go through the rows in their own order, so each group's places are one rising stream.
struct Move {
  const void* source;
  const int32_t* places;
  void* result;
  int64_t bytes, rows, lines, is_back;

  int64_t items(int64_t) const { return lines * ((rows + ITEM_ROWS - 1) / ITEM_ROWS); }
  void run(int64_t, int64_t item) const {
    const int64_t chunks = items(0) / lines, first = item % chunks * ITEM_ROWS, stop = std::min(first + ITEM_ROWS, rows);
    with_integer_of(bytes, [&, places = places](auto kind) {
      const auto* const from = (const decltype(kind)*)source + item / chunks * rows;
      auto* const to = (decltype(kind)*)result + item / chunks * rows;
      constexpr int line = 64 / sizeof kind;
      if (is_back) for (int64_t row = first; row < stop; ++row) __builtin_prefetch(from + places[row] + line), to[row] = from[places[row]];
      else for (int64_t row = first; row < stop; ++row) __builtin_prefetch(to + places[row] + line, 1), to[places[row]] = from[row];
    });
  }
};

// Whether any value is below the one before it in its group, or is NaN.
struct Check {
  const void* values;
  const int64_t* starts;
  bool* falls;
  int64_t groups, is_float;

  template <class T> bool any_falls(int64_t first, int64_t stop) const {
    bool found = false;
    for (const T* value = (const T*)values + first; value < (const T*)values + stop; ++value) found |= !(value[-1] <= value[0]);
    return found;
  }
  int64_t items(int64_t) const { return (starts[groups] + ITEM_ROWS - 1) / ITEM_ROWS; }
  void run(int64_t, int64_t item) const {
    const int64_t first = item * ITEM_ROWS, stop = std::min(first + ITEM_ROWS, starts[groups]);
    for (const int64_t* start = std::upper_bound(starts, starts + groups, first) - 1; *start < stop; ++start) {
      const int64_t low = std::max(first, *start + 1), high = std::min(stop, start[1]);
      if (is_float ? any_falls<double>(low, high) : any_falls<int64_t>(low, high)) __atomic_store_n(falls, true, __ATOMIC_RELAXED);
    }
  }
};

struct Search {
  const void *values, *targets;  // if null, each is its own position
  const int64_t *value_starts, *target_starts;  // of each group, and then the end
  int32_t* found;
  int64_t groups, is_float, includes_equal;
  union { int64_t whole; double real; } shift;

  int64_t shifted(int64_t target) const {
    int64_t sum;
    return __builtin_add_overflow(target, shift.whole, &sum) ? shift.whole < 0 ? INT64_MIN : INT64_MAX : sum;
  }
  double shifted(double target) const { return target + shift.real; }

  // The targets from `first` to `stop` lie in one group. Two halves go in step, since each search waits for the last.
  template <class T, bool IncludesEqual> void search(int64_t first, int64_t stop, int64_t low, int64_t high) const {
    const Search own = *this;
    const T *const from = (const T*)values, *const wanted = (const T*)targets;
    const auto is_before = [](T value, T limit) { return IncludesEqual ? value <= limit : value < limit; };
    const auto start = [&](int64_t target) { return std::lower_bound(from + low, from + high, own.shifted(wanted[target]), is_before) - from; };
    const auto step = [&](int64_t target, int64_t& at) __attribute__((always_inline)) {
      const T limit = own.shifted(wanted[target]);
      // The usual step is short and unpredictable, so it is counted with no branch.
      if (at + 4 <= high) at += is_before(from[at], limit) + is_before(from[at + 1], limit) + is_before(from[at + 2], limit) + is_before(from[at + 3], limit);
      if (at < high && is_before(from[at], limit)) {
        while (at + 32 < high && is_before(from[at + 32], limit)) at += 32;
        while (at < high && is_before(from[at], limit)) ++at;
      }
      own.found[target] = at;
    };
    const int64_t half = (stop - first) / 2;
    int64_t earlier = start(first), later = start(first + half);
    for (int64_t target = first; target < first + half; ++target) step(target, earlier), step(target + half, later);
    step(stop - 1, later);
  }

  int64_t items(int64_t) const { return (target_starts[groups] + ITEM_ROWS - 1) / ITEM_ROWS; }
  void run(int64_t, int64_t item) const {
    const int64_t end = std::min((item + 1) * ITEM_ROWS, target_starts[groups]);
    int64_t first = item * ITEM_ROWS, group = std::upper_bound(target_starts, target_starts + groups, first) - target_starts - 1;
    for (int64_t stop; first < end; first = stop, ++group) {
      const int64_t low = value_starts[group], high = value_starts[group + 1], ahead = shift.whole + includes_equal;
      if ((stop = std::min(end, target_starts[group + 1])) == first) continue;
      if (!values) for (int64_t target = first; target < stop; ++target) found[target] = std::clamp(target + ahead, low, high);
      else if (is_float) includes_equal ? search<double, true>(first, stop, low, high) : search<double, false>(first, stop, low, high);
      else includes_equal ? search<int64_t, true>(first, stop, low, high) : search<int64_t, false>(first, stop, low, high);
    }
  }
};

}  // namespace

extern "C" int64_t pool_workspace_bytes(const int64_t*) { return 0; }
extern "C" int64_t pool_items(int64_t step, const int64_t* arguments) { return ((const JOB*)arguments)->items(step); }
extern "C" int pool_run(int64_t step, const int64_t* arguments, int64_t begin, int64_t end, uint8_t*, uint8_t*, bool (*)()) {
  for (int64_t item = begin; item < end; ++item) ((const JOB*)arguments)->run(step, item);
  return 0;
}
