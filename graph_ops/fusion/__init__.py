"""Passes on the task graph that put more work into each pooling kernel. They know no target."""

from __future__ import annotations

from graph_ops.fusion.neighbours import fuse_epilogues, fuse_prologues
from graph_ops.fusion.siblings import fuse_concats, merge_siblings, unchain
from graph_ops.fusion.terms import Elementwise
from graph_ops.onnx_frontend.steps import TaskGraph


def fuse(tasks: TaskGraph) -> None:
    elementwise = Elementwise(tasks.graph)
    unchain(tasks)
    fuse_concats(tasks)
    fuse_epilogues(tasks, elementwise)
    fuse_prologues(tasks, elementwise)
    merge_siblings(tasks)
