"""Our operators inside hidet's graphs. Importing this changes nothing in hidet."""


def register_with_hidet() -> None:
    """Makes hidet's `from_onnx` convert pooling nodes with graph_ops, and its torch.compile backend take our pools."""
    from graph_ops.frontends.hidet import converters, dynamo

    converters.register()
    dynamo.register()
