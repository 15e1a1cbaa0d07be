// Runs every step for a caller in C. With OpenMP, each thread takes an equal share of a step's items.
int launch(const int64_t* arguments) {
  constexpr int shares = 16;
  uint8_t* workspace = (uint8_t*)malloc(workspace_bytes(arguments) + 64);
  int status = workspace ? 0 : out_of_memory;
  for (int step = 0; step < steps && !status; ++step) {
    const int64_t items = work_items(step, arguments);
#pragma omp parallel for reduction(max : status) if (items > 1)
    for (int share = 0; share < shares; ++share) {
      // A library built with fast math, as hidet's are, makes the whole process flush denormals to zero.
      const uint64_t float_mode = float_state();
      set_float_state(float_mode & ~flushes_denormals);
      uint8_t* scratch = (uint8_t*)calloc(scratch_bytes + 64, 1);
      const int64_t begin = items * share / shares, end = items * (share + 1) / shares;
      const int outcome = !scratch ? out_of_memory
                                   : run(step, arguments, begin, end, scratch + -(uintptr_t)scratch % 64,
                                         workspace + -(uintptr_t)workspace % 64, nullptr);
      status = outcome > status ? outcome : status;
      free(scratch);
      set_float_state(float_mode);
    }
  }
  free(workspace);
  return status;
}
