"""Gives a user's reducer machine types and operators in which it computes what its Python says.

Python's integers do not overflow, `/` gives a float, and `//` and `%` round down. So every integer expression gets an
interval, and a type that holds it. Where 64 bits may not be enough, the kernel checks, and the call fails.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graph_ops.definitions.dtypes import FLOATS, INTEGERS, limits, numpy_dtype, stored_as, value_range, widened
from graph_ops.definitions.reducers.traced import SIDES, WEIGHT, TracedReducer, TypedValue
from graph_ops.definitions.terms import Term, leaves, number_of, subterms, term
from graph_ops.definitions.terms.operators import OPERATORS
from graph_ops.errors import ArgumentError

Interval = tuple[int, int]
_BIT_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "invert": "~"}


@dataclass(frozen=True)
class Typed:
    term: Term
    dtype: str  # "bool" for a condition, and empty for a Python number, which takes the type of what it meets
    interval: Interval | None = None  # None for a float
    overflow: Term | None = None  # the condition under which an integer that it depends on overflowed

    def to(self, dtype: str) -> Term:
        if not self.dtype:
            number = number_of(self.term)
            return Term.constant(float(number) if dtype in FLOATS else int(number), dtype)
        return self.term if dtype == self.dtype else Term("cast", dtype, (self.term,))


def _any(*conditions: Term | None) -> Term | None:
    given = list(dict.fromkeys(filter(None, conditions)))
    return functools.reduce(functools.partial(term, "logical_or"), given) if given else None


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


def _leaf(node: Term, dtype: str) -> Typed:
    return Typed(node, widened(dtype)) if dtype in FLOATS else Typed(node, stored_as(dtype), _range_of(dtype))


def _constant(node: Term) -> Typed:
    number = number_of(node)
    is_whole = not isinstance(number, float) and -(2**63) <= number < 2**64
    return Typed(Term.constant(number), "", (int(number), int(number)) if is_whole else None)


def _result_interval(op: str, intervals: Sequence[Interval]) -> Interval:
    if OPERATORS[op].is_monotonic:
        corners = list(itertools.starmap(OPERATORS[op].evaluate, itertools.product(*intervals)))
        return min(corners), max(corners)
    (low, high), (other_low, other_high) = intervals[0], intervals[-1]
    if op == "abs":
        return max(low, -high, 0), max(-low, high)
    if op == "mod":
        return min(other_low + 1, 0), max(other_high - 1, 0)
    if op in ("floordiv", "div"):
        divisors = {n for n in (other_low, other_high, -1, 1) if n and other_low <= n <= other_high}
        quotients = [q for a in (low, high) for b in divisors for q in (a // b, -(-a // b))]
        return min(0, *quotients, 0), max(0, *quotients, 0)
    if op == "and" and max(low, other_low) >= 0:
        return 0, min(each[1] for each in intervals if each[0] >= 0)
    bound = 1 << max(end.bit_length() if end >= 0 else (~end).bit_length() for end in _hull(*intervals))
    return -bound if min(low, other_low) < 0 else 0, bound - 1


def _floored(op: str, a: Term, b: Term, dtype: str) -> Term:
    """Python's `%` or `//`, from the machine's operators, which round towards zero."""
    zero, rest = Term.constant(0, dtype), term("rem", a, b)
    is_below = term("logical_and", term("ne", rest, zero), term("ne", term("lt", rest, zero), term("lt", b, zero)))
    if op == "mod":
        return term("where", is_below, term("add", rest, b), rest)
    quotient = term("round", term("div", term("sub", a, rest), b)) if dtype in FLOATS else term("div", a, b)
    return term("where", is_below, term("sub", quotient, Term.constant(1, dtype)), quotient)


def _shifted(op: str, a: Term, count: Term, most: int, dtype: str) -> Term:
    """The machine's shifts are undefined from the type's width on."""
    bits = 8 * numpy_dtype(dtype).itemsize
    if most < bits:
        return term(op, a, count)
    last = Term.constant(bits - 1, dtype)
    shifted = term(op, a, term("min", count, last))
    return term("where", term("lt", last, count), term(op, shifted, Term.constant(1, dtype)), shifted)


def _has_wrapped(result: Term, op: str, operands: Sequence[Typed]) -> Term:
    """Wrapping moves a result by a multiple of 2**64, which is far more than float64 rounds the true result by."""
    a, b = (operand.to("float64") for operand in (operands[0], operands[-1]))
    if op == "lshift":
        op, b = "mul", term("pow", Term.constant(2.0, "float64"), b)
    estimate = term("div" if op == "floordiv" else op, *[a, b][: len(operands)])
    gap = term("abs", term("sub", Term("cast", "float64", (result,)), estimate))
    return term("lt", Term.constant(2.0**62, "float64"), gap)


class _Typing:
    """Assigns types to terms. `real` is the float type of arithmetic that has no float operand to follow."""

    def __init__(self, real: str, known: Mapping[Term, Typed]) -> None:
        self._real, self._found = real, dict(known)

    def __call__(self, roots: Sequence[Term]) -> list[Typed]:
        for node in subterms(roots):
            if node not in self._found:
                self._found[node] = self._typed(node, [self._found[arg] for arg in node.args])
        return [self._found[root] for root in roots]

    def common(self, operands: Sequence[Typed], result: Interval | None = None) -> tuple[str, Term | None]:
        """The type to compute in, and the condition that an operand does not fit it."""
        if not all(operand.interval for operand in operands):
            floats = [operand.dtype for operand in operands if operand.dtype in FLOATS]
            return max(floats, key=FLOATS.index, default=self._real), None
        dtype = _integer_type(_hull(result, *(each.interval for each in operands)), [each.dtype for each in operands])
        too_large = [each for each in operands if each.interval and not _holds(dtype, each.interval)]
        return dtype, _any(*(term("lt", each.to(dtype), Term.constant(0, dtype)) for each in too_large))

    def _condition(self, value: Typed) -> Term:
        return value.term if value.dtype else Term.constant(int(bool(number_of(value.term))))

    def _cast(self, value: Typed, dtype: str) -> Typed:
        """An explicit cast wraps or truncates, as NumPy's `astype` does."""
        node = Term("cast", dtype, (value.to(value.dtype or self.common([value])[0]),))
        if dtype in FLOATS or dtype == "bool":
            return Typed(node, widened(dtype), None if dtype in FLOATS else (0, 1), value.overflow)
        fits = value.interval is not None and _holds(dtype, value.interval)
        return Typed(node, dtype, value.interval if fits else _range_of(dtype), value.overflow)

    def _chosen(self, condition: Typed, a: Typed, b: Typed) -> Typed:
        (dtype, misfit), test, never = self.common([a, b]), self._condition(condition), Term.constant(0)
        taken = term("where", test, a.overflow or never, b.overflow or never) if a.overflow or b.overflow else None
        interval = None if dtype in FLOATS else _clipped(_hull(a.interval, b.interval), dtype)
        node = term("where", test, a.to(dtype), b.to(dtype))
        return Typed(node, dtype, interval, _any(condition.overflow, taken, misfit))

    def _typed(self, node: Term, args: Sequence[Typed]) -> Typed:
        op, overflow = node.op, _any(*(arg.overflow for arg in args))
        if op == "constant":
            return self._cast(_constant(node), node.dtype) if node.dtype else _constant(node)
        if op == "cast":
            return self._cast(args[0], node.dtype)
        if op == "where":
            return self._chosen(*args)
        kind = OPERATORS[op].kind
        if kind == "logic":
            return Typed(term(op, *map(self._condition, args)), "bool", (0, 1), overflow)
        if kind == "comparison":
            dtype, misfit = self.common(args)
            return Typed(term(op, *(arg.to(dtype) for arg in args)), "bool", (0, 1), _any(overflow, misfit))
        if kind == "float" or not all(arg.interval for arg in args):
            if kind == "bits":
                raise ArgumentError(f"{_BIT_SYMBOLS[op]} is applied to a float; use graph_ops.scalar.cast first")
            dtype = self.common([*args, Typed(node, "")])[0]
            operands = [arg.to(dtype) for arg in args]
            if op in ("floordiv", "mod"):
                return Typed(_floored(op, operands[0], operands[1], dtype), dtype, None, overflow)
            return Typed(term("div" if op == "truediv" else op, *operands), dtype, None, overflow)
        whole = self._on_integers(op, args)
        return replace(whole, overflow=_any(overflow, whole.overflow))

    def _on_integers(self, op: str, args: Sequence[Typed]) -> Typed:
        intervals = [arg.interval for arg in args if arg.interval]
        interval = _result_interval(op, intervals)
        dtype, misfit = self.common(args, interval)
        operands = [arg.to(dtype) for arg in args]
        if op in ("floordiv", "mod") and _hull(*intervals)[0] < 0:
            node = _floored(op, operands[0], operands[1], dtype)
        elif op in ("lshift", "rshift"):
            node = _shifted(op, operands[0], operands[1], intervals[1][1], dtype)
        else:
            node = term({"floordiv": "div", "mod": "rem"}.get(op, op), *operands)
        if not _holds(dtype, interval) and op in ("add", "sub", "mul", "neg", "abs", "lshift", "floordiv", "div"):
            misfit = _has_wrapped(node, op, args)  # this covers an operand that wrapped, too
        return Typed(node, dtype, _clipped(interval, dtype), misfit)


def uses_integers(reducer: TracedReducer, dtypes: Sequence[str]) -> bool:
    """Whether the state needs integers. If not, counts are kept in the input's float type, which vectorises better."""
    terms = subterms((*reducer.element, *reducer.combined, *reducer.results))
    has_integer_input = dtypes[0] not in FLOATS or any(dtype in INTEGERS for dtype in dtypes)
    shows_last_digits = any(node.op in (*_BIT_SYMBOLS, "mod", "floordiv") or node.dtype in INTEGERS for node in terms)
    return has_integer_input or shows_last_digits or _has_wide_result(reducer, dtypes)


def _has_wide_result(reducer: TracedReducer, dtypes: Sequence[str]) -> bool:
    """Whether the result's type holds whole numbers that the first input's float type would round."""
    result = reducer.result_dtypes[0] if reducer.result_dtypes else dtypes[0]
    is_wide_integer = result in INTEGERS and numpy_dtype(result).itemsize >= 4
    return is_wide_integer or (result == "float64" and dtypes[0] != "float64")


class StateTypes:
    """Infers the types of a reducer's state, for these input types and for windows of at most `taps` elements.

    An identity that is infinite, where its part of the state is an integer, becomes the end of that part's interval.
    """

    def __init__(self, traced: TracedReducer, dtypes: Sequence[str], taps: int) -> None:
        dtype, parameters = dtypes[0], traced.parameter_dtypes
        is_narrow = dtype in FLOATS and not _has_wide_result(traced, dtypes)
        self._traced, self._real = traced, widened(dtype) if is_narrow else "float64"
        count = Typed(Term("count"), widened(dtype)) if dtype in FLOATS else Typed(Term("count"), "int64", (1, taps))
        self._known = {
            leaf: _leaf(leaf, leaf_dtype)
            for leaf, leaf_dtype in zip(leaves("parameter", len(parameters)), parameters, strict=True)
        }
        for kind in ("x", "center"):
            self._known |= {x: _leaf(x, own) for x, own in zip(leaves(kind, len(dtypes)), dtypes, strict=True)}
        self._known |= {Term("count"): count, WEIGHT: Typed(WEIGHT, self._real)}
        self._element = self._typing()(traced.element)
        has_integers = uses_integers(traced, dtypes)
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
        sides = (Term(side, value=number) for side in SIDES for number in range(len(state)))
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

    def lowered(self) -> TypedValue:
        """The reducer in the machine's types and operators."""
        typing, dtypes = self._typing(self._state), self.state_dtypes
        combined, values = typing(self._traced.combined), typing(self._traced.results)
        dtype, misfit = (values[0].dtype, None) if len(values) == 1 and values[0].dtype else typing.common(values)
        flag = _any(misfit, *(value.overflow for value in values))
        reducer = replace(
            self._traced,
            state_dtypes=dtypes,
            identity=tuple(map(self._identity, self._traced.identity, self._state)),
            element=tuple(map(Typed.to, self._element, dtypes)),
            combined=tuple(map(Typed.to, combined, dtypes)),
        )
        overflows = [_any(*(part.overflow for part in state)) for state in (self._element, combined)]
        if any(overflows):  # one more part of the state carries an overflow to the result
            (earlier, later, total), zero = reducer.next_part, Term.constant(0, "int64")
            entering, combining = (
                term("ne", overflow, Term.constant(0)).cast("int64") if overflow else zero for overflow in overflows
            )
            carried = term("or", term("or", earlier, later), combining)
            reducer, flag = (
                reducer.with_part("int64", Term.constant(0), entering, carried),
                _any(flag, term("ne", total, zero)),
            )
        results = *(value.to(dtype) for value in values), *([flag.cast("bool")] if flag else [])
        bounds = None if dtype in FLOATS else _hull(*(value.interval for value in values))
        return TypedValue(replace(reducer, results=results), dtype, bounds, weight_dtype=self._real)
