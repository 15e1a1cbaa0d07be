"""Our operators inside hidet's graphs. Importing this changes nothing in hidet."""

from graph_ops.errors import importing_for


def register_with_hidet() -> None:
    """Makes hidet's `from_onnx` convert pooling nodes with graph_ops, and its torch.compile backend take our pools."""
    with importing_for("register_with_hidet"):
        from graph_ops.frontends.hidet import converters, dynamo

    converters.register()
    dynamo.register()
