/* Calls the 2x2 max pool that call_from_c.py emits. */
#include <stdio.h>

#include "pools.h"

int main(void) {
  float x[4 * 4], y[2 * 2];
  for (int i = 0; i < 16; ++i) x[i] = (float)i;
  if (pool0(x, y, /* planes */ 1) != 0) return 1;
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  return 0;
}
