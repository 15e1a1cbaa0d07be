"""Private to graph_ops, which imports it as `graph_ops._schedules`: from a hidet task to C++ or CUDA.

graph_ops uses three modules: `window` and `nodes` to write definitions, and `generate` to lower them.
"""
