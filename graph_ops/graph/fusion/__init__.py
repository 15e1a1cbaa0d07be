"""Passes on the task graph that put more work into each pooling kernel. They know no frontend and no target."""

from __future__ import annotations

from typing import Any

from graph_ops.graph.fusion.neighbours import fuse_epilogues, fuse_prologues
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.fusion.reducers import fuse_reducers
from graph_ops.graph.fusion.siblings import fuse_concats, merge_siblings, unchain
from graph_ops.graph.steps import TaskGraph


def fuse(tasks: TaskGraph[Any], semantics: NodeSemantics) -> None:
    unchain(tasks)
    fuse_concats(tasks, semantics)
    fuse_reducers(tasks, semantics)
    fuse_epilogues(tasks, semantics)
    fuse_prologues(tasks, semantics)
    merge_siblings(tasks)
