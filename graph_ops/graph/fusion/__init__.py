"""Joins pools and the nodes around them into chains. It knows no frontend and no target.

Nothing here decides what shares a tile or a loop. The scheduler does that, for chains from any frontend.
"""

from __future__ import annotations

from typing import Any

from graph_ops.graph.fusion.clusters import clusters
from graph_ops.graph.fusion.fused_steps import fused_steps
from graph_ops.graph.fusion.node_semantics import NodeSemantics
from graph_ops.graph.steps import TaskGraph


def fuse(tasks: TaskGraph[Any], semantics: NodeSemantics) -> None:
    for step in list(fused_steps(tasks, semantics, clusters(tasks, semantics))):
        tasks.claim(step)
