"""Traces by PyTorch's rules. torch.compile follows this module, and ends up with one operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graph_ops import memo
from graph_ops.definitions.chains import TermChain
from graph_ops.definitions.dtypes import ALL, FLOATS, float_info, widened
from graph_ops.definitions.problems import result_dtypes
from graph_ops.definitions.requests import Request
from graph_ops.definitions.terms.elementwise import FUNCTIONS
from graph_ops.definitions.windows import Shape
from graph_ops.errors import ArgumentTypeError, type_name
from graph_ops.frontends import dispatch
from graph_ops.frontends.fusing import explaining
from graph_ops.frontends.fusing.trace import OPERATOR_METHODS, Trace, TracedArray, terms_of_rows, untraceable
from graph_ops.frontends.pytorch import export
from graph_ops.frontends.pytorch.autograd import with_gradients
from graph_ops.frontends.pytorch.chains import FUSED, run_chain, training_steps
from graph_ops.frontends.pytorch.dynamo import compare_with_symbols, constant_result
from graph_ops.frontends.pytorch.encoding import chain_text, encode, parsed
from graph_ops.frontends.pytorch.jit_sizes import is_tracing
from graph_ops.frontends.pytorch.taps import is_compiling

dispatch.for_torch()
_DTYPES = {name: getattr(torch, name) for name in ALL}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_KINDS = {name: function.kind for name, function in FUNCTIONS.items()}
_NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "true_divide": "divide", "neg": "negative", "abs": "absolute", "pow": "power",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "bitwise_not": "invert", "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift", "fix": "trunc",
    "clamp_min": "at_least", "clamp_max": "at_most", "special_expit": "sigmoid", "special_erf": "erf",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}  # fmt: skip
_CONVERSIONS = {
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64", "byte": "uint8", "char": "int8",
    "short": "int16", "int": "int32", "long": "int64", "bool": "bool",
}  # fmt: skip
_TAKES_WIDE_NUMBERS = ("add", "subtract", "multiply", "divide", "power")  # a half type would round them, or overflow
_REFUSED_ON_BOOLEANS = ("subtract", "negative", "absolute", "relu")


def _category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def _promoted(operands: Sequence[tuple[str, int]]) -> str:
    """Tensors come first, then those with no axes, then numbers. A later kind counts only with a higher category."""
    found = ""
    for priority in range(3):
        dtypes = [dtype for dtype, own in operands if own == priority]
        for dtype in dtypes[1:]:
            dtypes[0] = _NAMES[torch.promote_types(_DTYPES[dtypes[0]], _DTYPES[dtype])]
        if dtypes and (not found or _category(dtypes[0]) > _category(found)):
            found = dtypes[0]
    return found


def _types(name: str, operands: tuple[tuple[str, int], ...], default: str) -> tuple[tuple[str, ...], str]:
    given = [(default if priority == 2 and dtype in FLOATS else dtype, priority) for dtype, priority in operands]
    kind, dtype = (
        _KINDS[name],
        _promoted(given[1:] if name == "where" else given[:1] if name == "nan_to_num" else given),
    )
    if (kind == "bits" and dtype in FLOATS) or (name in _REFUSED_ON_BOOLEANS and "bool" in [each for each, _ in given]):
        raise ArgumentTypeError(f"{name} does not take the types {[each for each, _ in given]}")
    if kind == "logic":
        return tuple(["bool" for _ in given]), "bool"
    dtype = default if kind == "float" and dtype not in FLOATS else dtype
    dtypes = [widened(dtype) if priority and name in _TAKES_WIDE_NUMBERS else dtype for _, priority in given]
    return tuple(["bool", *dtypes[1:]] if name == "where" else dtypes), "bool" if kind == "test" else dtype


_remembered_types = memo.remembered(_types)


@constant_result
def _result_dtypes(text: str, dtype: str) -> str:
    return " ".join(result_dtypes(parsed(text).reduction, dtype))


@constant_result
def _text(rows: Any, results: Any, requests: Any) -> str:
    return chain_text(terms_of_rows(rows, results), requests)


@constant_result
def _name_of(function: Any) -> str:
    return str(function.__name__)


class TorchTraced(TracedArray):
    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.type_name]  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.trace.like.device  # type: ignore[no-any-return]

    @property
    def is_cuda(self) -> bool:
        return bool(self.trace.like.is_cuda)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.type_name in FLOATS

    def to(self, *arguments: Any, **options: Any) -> TracedArray:
        dtype = self.dtype
        for each in (*arguments, options.get("dtype"), options.get("device")):
            if isinstance(each, (Tensor, TorchTraced, torch.dtype)):
                dtype = each if isinstance(each, torch.dtype) else each.dtype
            elif isinstance(each, (str, torch.device)) and torch.device(each).type != self.device.type:
                raise untraceable("a move to another device", "move the arrays before the call")
        return self if dtype == self.dtype else self.trace.converted(self, _NAMES.get(dtype, str(dtype)))

    type = type_as = to

    def where(self, condition: Any, other: Any) -> TracedArray:
        return self.trace.apply("where", condition, self, other)

    def contiguous(self) -> TracedArray:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return _called(_name_of(function), arguments, options or {})


def _called(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    traces = [each.trace for each in (*arguments, *options.values()) if isinstance(each, TracedArray)]
    if options.get("out") is not None or options.get("inplace"):
        raise untraceable(f"{name} in place", "use its result")
    options = {key: value for key, value in options.items() if key not in ("out", "inplace")}
    if traces and name in _COMPOSITES:
        return _COMPOSITES[name](traces[0].apply, *arguments, **options)
    function, form = OPERATOR_METHODS.get(name.replace("__rdiv", "__rtruediv"), (_NUMPY_NAMES.get(name, name), ""))
    if not traces or function not in _KINDS or form == "i" or name == "equal":
        raise untraceable(name)
    operands = [
        *arguments,
        *[options.pop(key) for key in ("input", "other", "exponent", "min", "max") if key in options],
    ]
    if options or len(operands) != FUNCTIONS[function].arity:
        raise untraceable(f"{name} with these arguments")
    return traces[0].apply(function, *(operands[::-1] if form == "r" else operands))


def _clamp(f: Any, input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else f("at_least", input, min)
    return input if max is None else f("at_most", input, max)


def _divide(f: Any, input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return f("floor_divide", f("subtract", input, f("fmod", input, other)), other)
    return f("floor_divide" if rounding_mode else "divide", input, other)


def _scaled(name: str) -> Callable[..., Any]:
    return lambda f, input, other, alpha=1: f(name, input, other if alpha == 1 else other * alpha)


def _binary_only(name: str) -> Callable[..., Any]:
    def function(f: Any, input: Any, other: Any = None, *others: Any, **options: Any) -> Any:
        if not isinstance(other, (Tensor, TracedArray)):
            raise untraceable(f"{name[:3]} as a reduction")
        return f(name, input, other)

    return function


def _round(f: Any, input: Any, decimals: int = 0) -> Any:
    return f("rint", input * 10.0**decimals) / 10.0**decimals if decimals else f("rint", input)


def _nan_to_num(f: Any, input: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if input.type_name not in FLOATS:
        return f("positive", input)
    high = _LARGEST[input.type_name]
    return f("nan_to_num", input, nan or 0.0, high if posinf is None else posinf, -high if neginf is None else neginf)


def _gelu(f: Any, input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * input * (1 + f("tanh", math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return 0.5 * input * (1 + f("erf", input * math.sqrt(0.5)))


def _softplus(f: Any, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return f(
        "where", input * beta > threshold, input, f("log1p", f("exp", f("at_most", input * beta, threshold))) / beta
    )


def _full_like(f: Any, input: Any, fill_value: Any, dtype: Any = None) -> Any:
    like = f("detach", input).to(dtype or input.dtype)
    return f("where", f("logical_or", like, True), fill_value, like).to(like.dtype)


def _unsqueeze(f: Any, input: Any, dim: int) -> Any:
    place = range(input.ndim + 1)[dim]
    return input.with_axes([*range(place), None, *range(place, input.ndim)])


_LARGEST = {dtype: float(float_info(dtype).max) for dtype in FLOATS}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("sub", "subtract"), _scaled("subtract")),
    "add": _scaled("add"),
    "max": _binary_only("maximum"),
    "min": _binary_only("minimum"),
    "round": _round,
    "nan_to_num": _nan_to_num,
    "gelu": _gelu,
    "softplus": _softplus,
    "silu": lambda f, input: input * f("sigmoid", input),
    "leaky_relu": lambda f, input, negative_slope=0.01: f("where", input > 0, input, input * negative_slope),
    "lerp": lambda f, input, end, weight: input + weight * (end - input),
    "masked_fill": lambda f, input, mask, value: f("where", mask, value, input).to(input.dtype),
    **dict.fromkeys(("sign", "sgn"), lambda f, input: f("where", f("isnan", input), False, f("sign", input))),
    "clone": lambda f, input: f("positive", input),
    "unsqueeze": _unsqueeze,
    "full_like": _full_like,
    "zeros_like": lambda f, input, dtype=None: _full_like(f, input, 0, dtype),
    "ones_like": lambda f, input, dtype=None: _full_like(f, input, 1, dtype),
}


def _method(name: str) -> Callable[..., Any]:
    if name in _CONVERSIONS:
        return lambda self: self.to(_DTYPES[_CONVERSIONS[name]])
    if name.endswith("_"):
        return lambda self, *arguments, **options: self.assign(_called(name[:-1], (self, *arguments), options))
    return lambda self, *arguments, **options: _called(name, (self, *arguments), options)


for _name in {*_KINDS, *_NUMPY_NAMES, *_COMPOSITES, *_CONVERSIONS} - {"where"}:
    for _form in (form for form in (_name, f"{_name}_") if hasattr(Tensor, form)):
        setattr(TorchTraced, _form, _method(_form))


@constant_result
def _default_type_name() -> str:
    return _NAMES[torch.get_default_dtype()]


@constant_result
def _prepare_dynamo() -> None:
    compare_with_symbols(TorchTraced)


class TorchTrace(Trace):
    array_class = TorchTraced

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        if is_compiling():
            _prepare_dynamo()

    def describe(self, operand: Any) -> tuple[str, int]:
        if isinstance(operand, TracedArray):
            return operand.type_name, 0 if operand.shape else 1
        return "float64" if isinstance(operand, float) else "bool" if isinstance(operand, bool) else "int64", 2

    def types(self, name: str, operands: tuple[Any, ...]) -> tuple[tuple[str, ...], str]:
        return (_types if is_compiling() else _remembered_types)(name, operands, _default_type_name())

    def lifted(self, value: Any) -> Any:
        if isinstance(value, (np.generic, int, float)):
            return value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, Tensor):
            raise untraceable(f"a {type_name(value)} among tensors", "convert it with torch.as_tensor")
        return self.array(value.to(self.like.device) if value.dim() == 0 and value.is_cpu else value)

    def beside(self, value: Any) -> TracedArray:
        return self.array(value if isinstance(value, Tensor) else torch.as_tensor(value, device=self.like.device))

    def resolved(self, arguments: Any, arrays: Sequence[TracedArray]) -> tuple[Request, list[tuple[Shape, str]]]:
        if not is_compiling():
            return super().resolved(arguments, arrays)
        request = arguments.request(arrays)
        shape = request.window.output_shape(arrays[0].shape)
        return request, [(shape, dtype) for dtype in _result_dtypes(encode(request)[0], arrays[0].type_name).split(" ")]

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(order)

    def tensors(self) -> list[Tensor]:
        """The arrays, and then the numbers, which stay in host memory."""
        numbers = [(self.reals, torch.float64), (self.integers, torch.int64)]
        return [*self.arrays, *[torch.tensor(values, dtype=dtype, device="cpu") for values, dtype in numbers if values]]


def is_exported(arrays: Sequence[Any]) -> bool:
    """ONNX has no such operator, and torch.fx and torch.jit.trace cannot follow the shapes that a trace needs."""
    return export.is_under_way() or is_tracing() or any(isinstance(each, torch.fx.Proxy) for each in arrays)


def run(trace: TorchTrace, results: Sequence[int], target: str | None) -> Sequence[Tensor]:
    if not is_compiling():
        return run_chain(trace.chain(results), trace.tensors(), target)
    encoded = [encode(request) for request in trace.requests]
    text = _text(tuple(trace.rows), tuple(results), tuple([(each, len(sizes)) for each, sizes in encoded]))
    return list(FUSED(trace.tensors(), text, [size for _, sizes in encoded for size in sizes], target))


def explanation(trace: TorchTrace, chain: TermChain, target: str | None) -> Iterator[str]:
    if not (any(with_gradients(tensors := trace.tensors())) and chain.pools):
        return explaining.explanation(chain, tensors, target)
    resolved = explaining.target_for(target, dispatch.memory_of(trace.like).device)
    shapes = [tuple(x.shape) for x in tensors]
    return explaining.step_lines(chain, training_steps(chain), shapes, resolved, "the backward pass needs them")
