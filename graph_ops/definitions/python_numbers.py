"""Gives a user's reducer machine types and operators in which it computes what its Python says.

Python's integers do not overflow, `/` gives a float, and `//` and `%` round down. So every integer expression gets an
interval, and a type that holds it. Where 64 bits may not be enough, the kernel checks, and the call fails.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from graph_ops.definitions.arithmetic import Arithmetic
from graph_ops.definitions.dtypes import FLOATS, INTEGERS, limits, numpy_dtype, widened
from graph_ops.definitions.statistics import value_range
from graph_ops.definitions.terms import Term, leaves, number_of, parts_of
from graph_ops.definitions.tracing import COMPARISONS
from graph_ops.errors import ArgumentError

Interval = tuple[int, int]
_NAMES = {"add": "Add", "sub": "Sub", "mul": "Mul"}  # these spellings are never folded, so `nan * 0` stays NaN
_COMPARISONS = (*COMPARISONS, "Less", "LessOrEqual", "Equal", "Xor")
_FLOAT_FUNCTIONS = ("Sqrt", "exp", "log", "log1p", "pow", "truediv")
_ON_BITS = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "BitwiseNot": "~"}
# On a box of intervals, each of these takes its extremes at the corners.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "BitwiseNot": operator.invert,
    "Max": max,
    "Min": min,
    "lshift": lambda a, b: a << min(max(b, 0), 64),
    "rshift": lambda a, b: a >> min(max(b, 0), 64),
}


@dataclass(frozen=True)
class Typed:
    term: Term
    dtype: str  # "bool" for a condition, and empty for a Python number, which takes the type of what it meets
    interval: Interval | None = None  # None for a float
    overflow: Term | None = None  # the condition that an integer behind it did not fit 64 bits

    def to(self, dtype: str) -> Term:
        if not self.dtype:
            number = number_of(self.term)
            return Term.constant(float(number) if dtype in FLOATS else int(number), dtype)
        return self.term if dtype == self.dtype else Term("Cast", dtype, (self.term,))


def _term(op: str, *args: Term) -> Term:
    return Term(op, args=args)


def _any(*conditions: Term | None) -> Term | None:
    given = list(dict.fromkeys(filter(None, conditions)))
    return functools.reduce(functools.partial(_term, "Or"), given) if given else None


def _range_of(dtype: str) -> Interval:
    low, high = value_range(dtype)
    return int(low), int(high)


def _hull(*intervals: Interval | None) -> Interval:
    ends = [end for interval in intervals for end in interval or ()]
    return min(ends), max(ends)


def _holds(dtype: str, interval: Interval) -> bool:
    return limits(dtype)[0] <= interval[0] and interval[1] <= limits(dtype)[1]


def _clipped(interval: Interval, dtype: str) -> Interval:
    low, high = _range_of(dtype)
    return min(max(interval[0], low), high), max(min(interval[1], high), low)


def _integer_type(interval: Interval, operands: Sequence[str]) -> str:
    """The narrowest type that holds the interval and narrows no operand, or failing that one of 64 bits."""
    given = [dtype for dtype in operands if dtype in INTEGERS]
    width = max((numpy_dtype(dtype).itemsize for dtype in given), default=1)
    others = [f"{'u' * (interval[0] >= 0)}int{bits}" for bits in (8, 16, 32, 64)]
    fitting = (d for d in (*given, *others) if numpy_dtype(d).itemsize >= width and _holds(d, interval))
    return next(fitting, others[-1])


def _leaf(term: Term, dtype: str) -> Typed:
    return (
        Typed(term, widened(dtype))
        if dtype in FLOATS
        else Typed(term, dtype.replace("bool", "uint8"), _range_of(dtype))
    )


def _constant(term: Term) -> Typed:
    number = number_of(term)
    is_whole = not isinstance(number, float) and -(2**63) <= number < 2**64
    return Typed(Term.constant(number), "", (int(number), int(number)) if is_whole else None)


def _result_interval(op: str, intervals: Sequence[Interval]) -> Interval:
    if op in _MONOTONIC:
        corners = list(itertools.starmap(_MONOTONIC[op], itertools.product(*intervals)))
        return min(corners), max(corners)
    (low, high), (other_low, other_high) = intervals[0], intervals[-1]
    if op == "Abs":
        return max(low, -high, 0), max(-low, high)
    if op == "mod":
        return min(other_low + 1, 0), max(other_high - 1, 0)
    if op in ("floordiv", "Div"):
        divisors = {n for n in (other_low, other_high, -1, 1) if n and other_low <= n <= other_high}
        quotients = [q for a in (low, high) for b in divisors for q in (a // b, -(-a // b))]
        return min(0, *quotients, 0), max(0, *quotients, 0)
    if op == "and" and max(low, other_low) >= 0:
        return 0, min(each[1] for each in intervals if each[0] >= 0)
    bound = 1 << max(end.bit_length() if end >= 0 else (~end).bit_length() for end in _hull(*intervals))
    return -bound if min(low, other_low) < 0 else 0, bound - 1


def _floored(op: str, a: Term, b: Term, dtype: str) -> Term:
    """Python's `%` or `//`, from the machine's operators, which round towards zero."""
    zero, rest = Term.constant(0, dtype), _term("Rem", a, b)
    is_below = _term("And", _term("ne", rest, zero), _term("Xor", _term("Less", rest, zero), _term("Less", b, zero)))
    if op == "mod":
        return _term("Where", is_below, _term("Add", rest, b), rest)
    quotient = _term("round", _term("Div", _term("Sub", a, rest), b)) if dtype in FLOATS else _term("Div", a, b)
    return _term("Where", is_below, _term("Sub", quotient, Term.constant(1, dtype)), quotient)


def _shifted(op: str, a: Term, count: Term, most: int, dtype: str) -> Term:
    """The machine's shifts are undefined from the type's width on."""
    bits = 8 * numpy_dtype(dtype).itemsize
    if most < bits:
        return _term(op, a, count)
    last = Term.constant(bits - 1, dtype)
    shifted = _term(op, a, _term("Min", count, last))
    return _term("Where", _term("Less", last, count), _term(op, shifted, Term.constant(1, dtype)), shifted)


def _has_wrapped(result: Term, op: str, operands: Sequence[Typed]) -> Term:
    """Wrapping moves a result by a multiple of 2**64, which is far more than float64 rounds the true result by."""
    a, b = (operand.to("float64") for operand in (operands[0], operands[-1]))
    if op == "lshift":
        op, b = "Mul", _term("pow", Term.constant(2.0, "float64"), b)
    estimate = _term("Div" if op == "floordiv" else op, *[a, b][: len(operands)])
    gap = _term("Abs", _term("Sub", Term("Cast", "float64", (result,)), estimate))
    return _term("Less", Term.constant(2.0**62, "float64"), gap)


class _Typing:
    """`real` is the type of a float that meets no other: the input's, or for integers Python's own."""

    def __init__(self, real: str, known: Mapping[Term, Typed]) -> None:
        self._real, self._found = real, dict(known)

    def __call__(self, roots: Sequence[Term]) -> list[Typed]:
        for term in parts_of(roots):
            if term not in self._found:
                self._found[term] = self._typed(term, [self._found[arg] for arg in term.args])
        return [self._found[root] for root in roots]

    def common(self, operands: Sequence[Typed], result: Interval | None = None) -> tuple[str, Term | None]:
        """The type to compute in, and the condition that an operand does not fit it."""
        if not all(operand.interval for operand in operands):
            floats = [operand.dtype for operand in operands if operand.dtype in FLOATS]
            return max(floats, key=FLOATS.index, default=self._real), None
        dtype = _integer_type(_hull(result, *(each.interval for each in operands)), [each.dtype for each in operands])
        too_large = [each for each in operands if each.interval and not _holds(dtype, each.interval)]
        return dtype, _any(*(_term("Less", each.to(dtype), Term.constant(0, dtype)) for each in too_large))

    def _condition(self, value: Typed) -> Term:
        return value.term if value.dtype else Term.constant(int(bool(number_of(value.term))))

    def _cast(self, value: Typed, dtype: str) -> Typed:
        """An explicit cast wraps or truncates, as NumPy's `astype` does."""
        term = Term("Cast", dtype, (value.to(value.dtype or self.common([value])[0]),))
        if dtype in FLOATS or dtype == "bool":
            return Typed(term, widened(dtype), None if dtype in FLOATS else (0, 1), value.overflow)
        fits = value.interval is not None and _holds(dtype, value.interval)
        return Typed(term, dtype, value.interval if fits else _range_of(dtype), value.overflow)

    def _chosen(self, condition: Typed, a: Typed, b: Typed) -> Typed:
        (dtype, misfit), test, never = self.common([a, b]), self._condition(condition), Term.constant(0)
        taken = _term("Where", test, a.overflow or never, b.overflow or never) if a.overflow or b.overflow else None
        interval = None if dtype in FLOATS else _clipped(_hull(a.interval, b.interval), dtype)
        term = _term("Where", test, a.to(dtype), b.to(dtype))
        return Typed(term, dtype, interval, _any(condition.overflow, taken, misfit))

    def _typed(self, term: Term, args: Sequence[Typed]) -> Typed:
        op, overflow = _NAMES.get(term.op, term.op), _any(*(arg.overflow for arg in args))
        if op == "constant":
            return self._cast(_constant(term), term.dtype) if term.dtype else _constant(term)
        if op == "Cast":
            return self._cast(args[0], term.dtype)
        if op == "Where":
            return self._chosen(*args)
        if op in ("And", "Or", "Not"):
            return Typed(_term(op, *map(self._condition, args)), "bool", (0, 1), overflow)
        if op in _COMPARISONS:
            dtype, misfit = self.common(args)
            return Typed(_term(op, *(arg.to(dtype) for arg in args)), "bool", (0, 1), _any(overflow, misfit))
        if op in _FLOAT_FUNCTIONS or not all(arg.interval for arg in args):
            if op in _ON_BITS:
                raise ArgumentError(f"{_ON_BITS[op]} is applied to a float; use graph_ops.scalar.cast first")
            dtype = self.common([*args, Typed(term, "")])[0]
            operands = [arg.to(dtype) for arg in args]
            if op in ("floordiv", "mod"):
                return Typed(_floored(op, operands[0], operands[1], dtype), dtype, None, overflow)
            return Typed(_term("Div" if op == "truediv" else op, *operands), dtype, None, overflow)
        whole = self._on_integers(op, args)
        return replace(whole, overflow=_any(overflow, whole.overflow))

    def _on_integers(self, op: str, args: Sequence[Typed]) -> Typed:
        intervals = [arg.interval for arg in args if arg.interval]
        interval = _result_interval(op, intervals)
        dtype, misfit = self.common(args, interval)
        operands = [arg.to(dtype) for arg in args]
        if op in ("floordiv", "mod") and _hull(*intervals)[0] < 0:
            term = _floored(op, operands[0], operands[1], dtype)
        elif op in ("lshift", "rshift"):
            term = _shifted(op, operands[0], operands[1], intervals[1][1], dtype)
        else:
            term = _term({"floordiv": "Div", "mod": "Rem"}.get(op, op), *operands)
        if not _holds(dtype, interval) and op in ("Add", "Sub", "Mul", "Neg", "Abs", "lshift", "floordiv", "Div"):
            misfit = _has_wrapped(term, op, args)  # this covers an operand that wrapped, too
        return Typed(term, dtype, _clipped(interval, dtype), misfit)


def uses_integers(arithmetic: Arithmetic, dtype: str) -> bool:
    """If not, whole numbers such as counts are kept in the input's float type, which suits vectors and gradients."""
    terms = parts_of((*arithmetic.element, *arithmetic.combined, *arithmetic.results))
    return dtype not in FLOATS or any(term.op in _ON_BITS or term.dtype in INTEGERS for term in terms)


class TypedReducer:
    """A traced reducer for one input type, and for windows of at most `taps` elements.

    An identity that is infinite, where its part of the state is an integer, becomes the end of that part's interval.
    """

    def __init__(self, traced: Arithmetic, dtype: str, parameters: Sequence[str], taps: int) -> None:
        self._traced, self._real = traced, widened(dtype) if dtype in FLOATS else "float64"
        count = Typed(Term("count"), self._real) if dtype in FLOATS else Typed(Term("count"), "int64", (1, taps))
        self._known = {
            leaf: _leaf(leaf, own) for leaf, own in zip(leaves("parameter", len(parameters)), parameters, strict=True)
        }
        self._known |= {Term("x"): _leaf(Term("x"), dtype), Term("count"): count}
        self._element = self._typing()(traced.element)
        has_integers = uses_integers(traced, dtype)
        state = [self._first_state(*pair, has_integers) for pair in zip(self._element, traced.identity, strict=False)]
        # Any state of up to 2 ** (n + 1) taps is two states of up to 2 ** n, since `combine` is associative.
        doublings = (taps - 1).bit_length()
        while True:
            wider = self._after_combining(state)
            has_new_floats = any(
                (a.dtype in FLOATS or b.dtype in FLOATS) and a.dtype != b.dtype
                for a, b in zip(state, wider, strict=True)
            )
            if wider == state or not (doublings or has_new_floats):
                break
            state, doublings = wider, doublings - (not has_new_floats)
        self._state = [replace(part, dtype=widest.dtype) for part, widest in zip(state, wider, strict=True)]
        self.state_dtypes = tuple(part.dtype for part in self._state)

    def _typing(self, state: Sequence[Typed] = ()) -> _Typing:
        sides = (Term(side, value=number) for side in ("earlier", "later", "total") for number in range(len(state)))
        return _Typing(self._real, self._known | {leaf: replace(state[int(leaf.value)], term=leaf) for leaf in sides})

    def _first_state(self, element: Typed, identity: Term, has_integers: bool) -> Typed:
        if element.interval is None or not has_integers:
            return Typed(Term("total"), element.dtype if element.dtype in FLOATS else self._real)
        number = number_of(identity)
        interval = _hull(element.interval, (int(number), int(number)) if abs(number) < 2**63 else None)
        dtype = _integer_type(interval, [element.dtype if element.dtype in INTEGERS else "int32"])
        return Typed(Term("total"), dtype, _clipped(interval, dtype))

    def _after_combining(self, state: Sequence[Typed]) -> list[Typed]:
        typing, joined = self._typing(state), []
        for part, combined in zip(state, typing(self._traced.combined), strict=True):
            dtype = typing.common([part, combined])[0]
            interval = None if dtype in FLOATS else _clipped(_hull(part.interval, combined.interval), dtype)
            joined.append(Typed(part.term, dtype, interval))
        return joined

    def _identity(self, given: Term, part: Typed) -> Term:
        number = number_of(given)
        if part.interval is None:
            return given
        return Term.constant(0 if math.isnan(number) else int(min(max(number, part.interval[0]), part.interval[1])))

    def lowered(self) -> tuple[Arithmetic, Typed]:
        """The arithmetic in machine types, and its result. A second result, if there is one, flags an overflow."""
        typing, dtypes = self._typing(self._state), self.state_dtypes
        combined, (result,) = typing(self._traced.combined), typing(self._traced.results)
        result = replace(result, term=result.to(dtype := result.dtype or typing.common([result])[0]), dtype=dtype)
        identity = list(map(self._identity, self._traced.identity, self._state))
        element_terms, combined_terms = ([*map(Typed.to, own, dtypes)] for own in (self._element, combined))
        entering, combining = (_any(*(part.overflow for part in own)) for own in (self._element, combined))
        flag = result.overflow
        if entering or combining:  # one more part of the state carries it to the result
            earlier, later, total = (Term(side, value=len(dtypes)) for side in ("earlier", "later", "total"))
            zero, dtypes = Term.constant(0, "int64"), (*dtypes, "int64")
            own = [
                _term("ne", each, Term.constant(0)).cast("int64") if each else zero for each in (entering, combining)
            ]
            identity.append(Term.constant(0))
            element_terms.append(own[0])
            combined_terms.append(_term("or", _term("or", earlier, later), own[1]))
            flag = _any(flag, _term("ne", total, zero))
        results = (result.term, *([flag.cast("bool")] if flag else []))
        methods = tuple(identity), tuple(element_terms), tuple(combined_terms), results
        return Arithmetic(dtypes, *methods, self._traced.commutative, self._traced.idempotent), result
