"""The scheduler, which turns compute nodes into C++ or CUDA. It is private, and imported as `graph_ops._schedules`.

graph_ops writes definitions with `window` and `nodes`, and lowers them with `generate`. It also reads
`derivatives` and `size_formulas`, which, like `window`, need no hidet.
"""
