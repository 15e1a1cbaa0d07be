"""The sm_90 instructions that addresses, loop counts and keys are made with, on every lane at once.

Each takes its flags and source operands, and gives its results in the order that the listing names them.
"""

import operator
import re

import numpy as np

UNKNOWN = -1
WORD = 0xFFFFFFFF
TABLES, TABLE_BITS = 1 << 35, 24  # where a kernel's constant tables are taken to lie, and the bits of an offset in one
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Operands:
    """Each lane's registers, as unsigned numbers. A uniform register is kept for each lane too."""

    def __init__(self, lanes, constants, special):
        self._lanes, self._constants, self._met_unknown = lanes, np.frombuffer(constants, np.uint32), False
        self._registers = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, **special}

    @staticmethod
    def following(text):
        """The upper half of a 64-bit operand."""
        if text.endswith("]"):
            text = re.sub(r"U?RZ", "0x0", text)
            return re.sub(r"(0x\w+)\]$", lambda found: f"{int(found[1], 16) + 4:#x}]", text)
        return re.sub(r"\d+$", lambda found: str(int(found[0]) + 1), text)

    def value(self, text):
        if text[0] in "!-~":
            inner = self.value(text[1:])
            changed = {"!": 1 - inner, "-": -inner & WORD, "~": ~inner & WORD}[text[0]]
            return np.where(inner == UNKNOWN, UNKNOWN, changed)
        if text in self._registers:
            return np.broadcast_to(np.int64(self._registers[text]), self._lanes)
        if constant := re.fullmatch(r"c\[0x([04])\]\[(0x\w+|U?RZ)\]", text):
            word = 0 if constant[2].endswith("Z") else int(constant[2], 16) // 4
            found = (
                self._constants[word]
                if constant[1] == "0"
                else (TABLES + (word // 2 << TABLE_BITS)) >> word % 2 * 32 & WORD
            )
        else:
            found = int(text, 16) if text.startswith("0x") else 0 if re.fullmatch(r"U?[RP]\d+", text) else UNKNOWN
        return np.broadcast_to(np.int64(found), self._lanes)

    def __call__(self, text):
        """A source of the instruction being evaluated."""
        found = self.value(text)
        self._met_unknown = self._met_unknown | (found == UNKNOWN)
        return found

    def number(self, text, is_double=False):
        """A floating-point source."""
        if text[0] == "-":
            return -self.number(text[1:], is_double)
        if text[0] == "|":
            return abs(self.number(text.strip("|"), is_double))
        if text[0] in "+0123456789":
            return np.full(self._lanes, float(text.replace("QNAN", "NAN")))
        return self.pair(text).view(np.float64) if is_double else _as_float(self(text))

    def pair(self, text):
        return self(text) | self(self.following(text)) << 32

    def evaluate(self, function, flags, sources):
        self._met_unknown = False
        with np.errstate(all="ignore"):
            results = function(self, flags, *sources) if function else ()
        return [np.where(self._met_unknown, UNKNOWN, np.int64(result) & WORD) for result in results]

    def assign(self, name, value, active):
        if name[-1] not in "ZT":
            self._registers[name] = np.where(active, value, self.value(name))

    def address(self, text):
        self._met_unknown, total = False, 0
        for term in text[text.rindex("[") + 1 : -1].split("+"):
            name, _, form = term.partition(".")
            part = self.pair(name) if form == "64" else int(name, 16) if "0x" in name else self(name)
            total = total + part * (int(form[1:]) if form.startswith("X") else 1)
        return np.where(self._met_unknown, UNKNOWN, total if ".64" in text else total & WORD)


def _typed(value, flags):
    return value if "U32" in flags else value.astype(np.int32).astype(np.int64)


def _addend(read, text):
    """A negated operand is its complement plus one, which carries."""
    return (~read(text[1:]) & WORD) + 1 if text[0] == "-" and "0x" not in text[:3] else read(text)


def _with_carries(total):
    return total, total >> 32 > 0, total >> 32 > 1


def _add(read, flags, *sources):
    return _with_carries(sum(_addend(read, text) for text in sources))


def _multiply_add(read, flags, a, b, c, carry="RZ"):
    product = _typed(read(a), flags) * _typed(read(b), flags)
    if not {"WIDE", "HI"} & set(flags):
        return (product + read(c) + read(carry),)
    total = product + (-read.pair(c[1:]) if c[0] == "-" else read.pair(c)) + read(carry)
    overflow = total.astype(np.uint64) < product.astype(np.uint64)
    return (total >> 32, overflow) if "HI" in flags else (total, total >> 32, overflow)


def _shift_add(read, flags, a, b, *rest):
    sign, a = (a[0], a[1:]) if a[0] in "-~" else ("", a)
    low = read(a)
    if "SX32" in flags:
        shifted, rest = _typed(low, ()) << read(rest[0]) >> 32, rest[1:]
    elif "HI" in flags:
        shifted, rest = (low | read(rest[0]) << 32) << read(rest[1]) >> 32, rest[2:]
    else:
        shifted, rest = low << read(rest[0]), rest[1:]
    shifted = (~shifted & WORD) + (sign == "-") if sign else shifted & WORD
    return _with_carries(shifted + _addend(read, b) + sum(map(read, rest)))


def _funnel_shift(read, flags, low, count, high):
    both, count = read(low) | read(high) << 32, read(count)
    count = count % 32 if "W" in flags else np.minimum(count, 63 if {"U64", "S64"} & set(flags) else 32)
    if "L" in flags:
        shifted = both << count
    else:
        shifted = both >> count if {"S32", "S64"} & set(flags) else both.astype(np.uint64) >> count.astype(np.uint64)
    return (shifted.astype(np.int64) >> (32 if "HI" in flags else 0),)


def _by_table(table, a, b, c):
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return sum((term for row, term in enumerate(terms) if int(table, 16) >> row & 1), a * 0) & WORD


def _logic(read, flags, a, b, c, table, _):
    result = _by_table(table, read(a), read(b), read(c))
    return (result != 0, result) if "P" in flags else (result,)


def _compare(read, flags, a, b, other, lower="RZ"):
    a, b = _typed(read(a), flags), _typed(read(b), flags)
    holds = _COMPARISONS[flags[0]](a, b)
    holds = np.where(a == b, read(lower) == 1, holds) if "EX" in flags else holds
    join = next(_JOINS[flag] for flag in flags if flag in _JOINS)
    return join(holds, read(other) == 1), join(~holds, read(other) == 1)


def _extreme(read, flags, *sources, adds=False):
    *values, is_least = map(read, sources)
    values = [_typed(value, flags) for value in ([(values[0] + values[1]) & WORD, values[2]] if adds else values)]
    result = np.where(is_least == 1, np.min(values, axis=0), np.max(values, axis=0))
    return (np.maximum(result, 0) if "RELU" in flags else result,)


def _permute_bytes(read, flags, a, selector, b):
    both, selector, result = read(a) | read(b) << 32, read(selector), 0
    for byte in range(4):
        code = selector >> 4 * byte
        chosen = both >> 8 * (code & 7) & 0xFF
        result = result | np.where(code & 8, (chosen >> 7) * 0xFF, chosen) << 8 * byte
    return (result,)


def _as_float(bits):
    return bits.astype(np.uint32).view(np.float32)


def _to_float(read, flags, source):
    exact = read.pair(source) if {"U64", "S64"} & set(flags) else _typed(read(source), () if "S32" in flags else flags)
    if "F64" in flags:
        return _words(exact, True)
    nearest = exact.astype(np.float32)
    return (nearest.view(np.uint32) + (("RP" in flags) & (nearest < exact)),)


def _to_integer(read, flags, source):
    whole = np.nan_to_num(read.number(source, "F64" in flags).astype(np.float64))
    if {"U64", "S64"} & set(flags):
        whole = np.clip(whole, 0, 2.0**64 - 2048).astype(np.uint64).astype(np.int64)
        return whole, whole >> 32
    return (np.clip(whole, 0, WORD).astype(np.int64),)


def _words(number, is_double):
    bits = np.float64(number).view(np.int64) if is_double else np.float32(number).view(np.uint32)
    return (bits, bits >> 32) if is_double else (bits,)


def _on_floats(function, is_double):
    return lambda read, flags, *sources: _words(function(*(read.number(s, is_double) for s in sources)), is_double)


def _compare_floats(read, flags, a, b, other, is_double=False):
    a, b, name = read.number(a, is_double), read.number(b, is_double), flags[0]
    is_unordered = np.isnan(a) | np.isnan(b)
    holds = (
        _COMPARISONS[name[:2]](a, b) & ~is_unordered if name[:2] in _COMPARISONS else ~is_unordered & (name == "NUM")
    )
    holds = holds | is_unordered & (name == "NAN" or name.endswith("U"))
    join = next(_JOINS[flag] for flag in flags if flag in _JOINS)
    return join(holds, read(other) == 1), join(~holds, read(other) == 1)


def _select_float(read, flags, a, b, condition):
    a, b = (read(text) if text[0] in "RUc" else _words(read.number(text), False)[0] for text in (a, b))
    return (np.where(read(condition) == 1, a, b),)


def _float_extreme(read, flags, a, b, is_least):
    a, b, (least, most) = (
        read.number(a),
        read.number(b),
        (np.minimum, np.maximum) if "NAN" in flags else (np.fmin, np.fmax),
    )
    return _words(np.where(read(is_least) == 1, least(a, b), most(a, b)), False)


def _round(read, flags, source):
    function = (
        np.floor if "FLOOR" in flags else np.ceil if "CEIL" in flags else np.trunc if "TRUNC" in flags else np.rint
    )
    return _words(function(read.number(source, "F64" in flags)), "F64" in flags)


def _widen_half(read, flags, zero, source):
    name, _, half = source.partition(".")
    return _words((read(name) >> 16 * half.startswith("H1")).astype(np.uint16).view(np.float16), False)


def _dot_product(read, flags, a, b, total):
    a, b, bits = read(a), read(b), 8 if "4A" in flags else 16
    return (sum((a >> bits * n & (1 << bits) - 1) * (b >> 8 * n & 255) for n in range(32 // bits)) + read(total),)


def _highest_bit(read, flags, source):
    place = np.frexp(read(source).astype(np.float64))[1] - 1
    return (np.where(place < 0, WORD, 31 - place if "SH" in flags else place),)


def _shuffle(read, flags, source, lanes, _):
    own, lanes = np.arange(len(read(source))), read(lanes)
    return 1, read(source)[own ^ lanes if "BFLY" in flags else own - lanes * (own % 32 >= lanes)]


def _move(read, flags, source, *_):
    return (read(source), read(read.following(source))) if "64" in flags else (read(source),)


def _half_constants(read, flags, a, b, *halves):
    """The assembler loads constants this way, to spare the integer units."""
    if (a, b, len(halves)) != ("-RZ", "RZ", 2):
        return ()
    high, low = (int(np.float16(half.replace("QNAN", "NAN")).view(np.uint16)) for half in halves)
    return (high << 16 | low,)


def _predicates_to_register(read, flags, _, rest, mask):
    """Only the predicates that are known matter later."""
    return (sum((read.value(f"P{bit}") != 0) << bit for bit in range(7)) & read(mask) | read(rest) & ~read(mask),)


ARITHMETIC = {
    **dict.fromkeys(("MOV", "LDC", "S2R", "S2UR", "R2UR"), _move),
    **dict.fromkeys(("IADD3", "VIADD"), _add),
    **dict.fromkeys(("IMNMX", "VIMNMX", "VIMNMX3"), _extreme),
    **dict.fromkeys(("I2F", "I2FP"), _to_float),
    "CS2R": lambda read, flags, source: (read(source), read(source)),
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "LOP3": _logic,
    "PLOP3": lambda read, flags, a, b, c, *tables: [_by_table(t, read(a), read(b), read(c)) & 1 for t in tables],
    "ISETP": _compare,
    "VIADDMNMX": lambda read, flags, *sources: _extreme(read, flags, *sources, adds=True),
    "SEL": lambda read, flags, a, b, condition: (np.where(read(condition) == 1, read(a), read(b)),),
    "IABS": lambda read, flags, a: (abs(_typed(read(a), ())),),
    "SGXT": lambda read, flags, a, bits: (_typed(read(a) << 32 - read(bits) & WORD, flags) >> 32 - read(bits),),
    "PRMT": _permute_bytes,
    "F2I": _to_integer,
    "MUFU": lambda read, flags, a: ((1 / _as_float(read(a))).view(np.uint32),) if "RCP" in flags else (),
    **{
        f"{kind}{name}": _on_floats(function, kind == "D")
        for kind in "FD"
        for name, function in (("ADD", operator.add), ("MUL", operator.mul), ("FMA", lambda a, b, c: a * b + c))
    },
    "FSETP": _compare_floats,
    "DSETP": lambda *given: _compare_floats(*given, is_double=True),
    "FSEL": _select_float,
    "FMNMX": _float_extreme,
    "FRND": _round,
    "HADD2": lambda read, flags, *sources: _widen_half(read, flags, *sources) if "F32" in flags else (),
    "IDP": _dot_product,
    "POPC": lambda read, flags, a: (np.bitwise_count(read(a)),),
    "FLO": _highest_bit,
    "BREV": lambda read, flags, a: (sum((read(a) >> bit & 1) << 31 - bit for bit in range(32)),),
    "BMSK": lambda read, flags, first, count: ((1 << read(count)) - 1 << read(first),),
    "SHFL": _shuffle,
    "HFMA2": _half_constants,
    "P2R": _predicates_to_register,
    "FCHK": lambda read, flags, a, b: (0,),  # a division's operands are ordinary numbers
}
