// Runs one kernel on the real thread pool, under an emulator. dispatch.cc comes before this file.
//
// Its arguments are the kernel's library and a file, which it changes in place. The file starts with the struct `Call`,
// in which each tensor's address is its offset in the file. It exits with the call's outcome.
#include <dlfcn.h>
#include <fcntl.h>

int PyGILState_Ensure() { return 0; }
void PyGILState_Release(int) {}
int PyErr_CheckSignals() { return 0; }
void PyErr_Fetch(void**, void**, void**) {}
void PyErr_Restore(void*, void*, void*) {}

int main(int, char** given) {
  void* const library = dlopen(given[1], RTLD_NOW);
  const int file = open(given[2], O_RDWR), tensors = atoi(given[3]);
  Call* const call = (Call*)mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  call->kernel.run = (RunItems*)dlsym(library, "pool_run");
  call->kernel.items = (CountItems*)dlsym(library, "pool_items");
  call->kernel.workspace_bytes = (WorkspaceBytes*)dlsym(library, "pool_workspace_bytes");
  for (int tensor = 0; tensor < tensors; ++tensor) call->arguments[tensor] += (int64_t)call;
  return dispatch(call);
}
