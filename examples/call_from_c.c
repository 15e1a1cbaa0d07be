/* Calls the 2x2 max pool that call_from_c.py emits. */
#include <stdio.h>

#include "pools.h"

int main(void) {
  const int64_t shape[POOL0_INPUT_RANK] = {1, 1, 4, 4};
  float x[POOL0_INPUT_ELEMENTS], y[POOL0_OUTPUT_ELEMENTS];
  for (int i = 0; i < 16; ++i) x[i] = (float)i;
  if (pool0_run(shape, x, y) != 0) return 1;
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  return 0;
}
