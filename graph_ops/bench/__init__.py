"""Times graph_ops beside the engines that are installed. Used through `graph-ops bench`."""
