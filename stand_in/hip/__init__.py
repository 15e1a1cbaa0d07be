"""A stand-in from graph_ops: it has the names that hidet imports, and no bindings."""
