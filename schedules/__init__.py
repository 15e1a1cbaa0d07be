"""Private to graph_ops: lowers tasks to hidet IR and prints it as C++ or CUDA."""
