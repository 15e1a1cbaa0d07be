"""Runs a model that also has other nodes, as one ONNX Runtime session that calls our kernels.

Between convolutions, ONNX Runtime keeps tensors in a blocked layout, but only through operators that it knows. So the
pools there are deferred: it optimises the model with its own pools in place, and we swap ours into the optimised model
that it saves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from graph_ops._schedules.window import ceil_div
from graph_ops.compiler import processes
from graph_ops.errors import ArgumentError, GraphOpsError
from graph_ops.frontends.onnx.graph import Graph
from graph_ops.frontends.onnx.inference import info_of
from graph_ops.frontends.onnx.loading import Loaded, load
from graph_ops.frontends.onnx.placement import among_convolutions
from graph_ops.frontends.onnx.program import Program
from graph_ops.frontends.onnx.rewriting import add_domain, declared, rewritten
from graph_ops.frontends.onnx.sessions import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    Session,
    Settings,
    inferred_by_runtime,
    provider_names,
    save_optimised,
)
from graph_ops.frontends.onnx.weights import Weights
from graph_ops.graph.dataflow import Node, TensorInfo
from graph_ops.graph.descriptors import Descriptor, describe
from graph_ops.graph.operators import PoolOperator
from graph_ops.graph.steps import OperatorStep
from graph_ops.runtime import faults
from graph_ops.runtime.memory import Memory
from graph_ops.runtime.targets import Target
from graph_ops.shipping.hosted import HostedOperators, raise_any_failure

_BLOCKED = "com.microsoft.nchwc"


@functools.cache
def _block() -> int:
    """How many channels ONNX Runtime stores together on this CPU. It pads a tensor's channels to that."""
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 4, 1, 1])
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=_BLOCKED)
    graph = helper.make_graph([node], "block", [x], [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid(_BLOCKED, 1)])
    return int(Session(model, Weights(), Settings()).run({"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _in_its_layout(
    graph: Graph, node: Node, optimised: onnx.NodeProto, dtype: str | None
) -> tuple[Descriptor, TensorInfo] | None:
    """The kernel for a deferred pool in the layout that ONNX Runtime gave it, and the shape of its stored result."""
    operator, source, result = graph.operators[node], graph.info(node.inputs[0]), graph.info(node.outputs[0])
    assert isinstance(operator, PoolOperator)
    step = OperatorStep(node, node.inputs, node.outputs[:1], [node], replace(operator, channels_last=True))
    (batch, channels, *sizes), outs = source.shape or (), (result.shape or (None,) * 4)[2:]
    if (optimised.domain, optimised.op_type) == (_BLOCKED, node.op):
        padded = ceil_div(channels, _block()) * _block() if isinstance(channels, int) else None
        return describe(replace(step, block=_block()), [source]), TensorInfo(source.dtype, (batch, padded, *outs))
    if optimised.op_type != "NhwcMaxPool":
        return None
    return describe(step, [TensorInfo(dtype, (batch, *sizes, channels))]), TensorInfo(dtype, (batch, *outs, channels))


class MixedModel:
    def __init__(self, program: Program, target: Target, settings: Settings) -> None:
        self._target, self._settings, self._operators = target, settings, list[HostedOperators]()
        first_provider = provider_names(settings.providers)[0]
        is_elsewhere = first_provider != (CUDA_PROVIDER if target.name == "cuda" else CPU_PROVIDER)
        may_defer = provider_names(settings.providers) == [CPU_PROVIDER] and target.name == "cpu"
        deferred = among_convolutions(program.graph) if may_defer else []
        try:
            self._open(program, deferred, is_elsewhere)
        except ArgumentError:
            # ONNX Runtime cannot load every model that it saves: the names that it adds inside an If, Loop or Scan
            # may collide with those that it adds outside. Without deferred pools, nothing has to be loaded again.
            if not deferred:
                raise
            self._open(program, [], is_elsewhere)

    def _open(self, program: Program, deferred: list[Node], is_elsewhere: bool) -> None:
        while True:
            program.plan(deferred, is_elsewhere)
            names = {node: f"deferred pool {number}" for number, node in enumerate(deferred)}
            descriptors = list(program.descriptors.values())
            self._operators = [HostedOperators(descriptors, self._target, self._settings.threads)]
            loaded: Loaded | None = Loaded(rewritten(program, self._operators[0].node, names), program.weights, set())
            if deferred and loaded:
                loaded, deferred = self._swapped_after_optimising(program.graph, loaded, names)
            if loaded:
                break
        self.nodes = [(node.domain, node.op_type) for node in loaded.model.graph.node]
        self._session = Session(loaded.model, loaded.weights, replace(self._with_libraries(), optimises=not deferred))

    def _with_libraries(self) -> Settings:
        return replace(self._settings, libraries=[operators.path for operators in self._operators])

    def _swapped_after_optimising(
        self, graph: Graph, given: Loaded, names: Mapping[Node, str]
    ) -> tuple[Loaded | None, list[Node]]:
        """Returns the optimised model with our pools swapped in, and the pools that were given a special layout.

        If some were not, the model is None, because those are better swapped before optimising.
        """
        with processes.temporary_folder() as folder:
            save_optimised(given.model, given.weights, self._with_libraries(), path := folder / "model.onnx")
            loaded = load(path)
        by_name = {node.name.partition("_token_")[0]: node for node in loaded.model.graph.node}
        became = {node: by_name.get(name) or by_name.get(f"{node.outputs[0]}_nchwc") for node, name in names.items()}
        # ONNX Runtime may have turned int8 into uint8.
        narrow = [now.output[0] for now in became.values() if now and now.op_type == "NhwcMaxPool"]
        values = inferred_by_runtime(loaded.model, loaded.weights, self._with_libraries(), narrow) if narrow else []
        dtypes = {value.name: info_of(value).dtype for value in values}
        swaps = {
            node: (now, *found)
            for node, now in became.items()
            if now and (found := _in_its_layout(graph, node, now, dtypes.get(now.output[0])))
        }
        if len(swaps) < len(names):
            return None, list(swaps)
        operators = HostedOperators([swap[1] for swap in swaps.values()], self._target, self._settings.threads)
        self._operators.append(operators)
        known = {value.name for value in (*loaded.model.graph.value_info, *loaded.model.graph.output)}
        for proto, descriptor, result in swaps.values():
            proto.CopyFrom(operators.node(descriptor, proto.input, proto.output))
            add_domain(loaded.model, proto.domain)
            if proto.output[0] not in known:
                loaded.model.graph.value_info.append(declared(proto.output[0], str(result.dtype), result))
        return loaded, list(swaps)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._reporting(self._session.run, inputs)

    def run_on_device(self, inputs: Mapping[str, Any], memory: Memory) -> list[Any]:
        return self._reporting(self._session.run_on_device, inputs, memory)

    def _reporting(self, run: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        """Calls `run`. If one of our nodes failed, it raises that error instead of ONNX Runtime's generic one."""
        try:
            outputs = run(*arguments)
        except GraphOpsError:
            raise_any_failure()
            raise
        if self._target.name == "cuda":
            faults.on_device(self._target.device).check(is_later_call=False)
        return outputs
