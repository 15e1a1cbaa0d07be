"""Steps through a kernel's real sm_90 machine code, for every thread of some blocks, and counts what it does.

Only what decides addresses and control is computed. A loaded value is unknown unless the caller gives the memory's
contents, and so is all that follows from it. An instruction whose guard is unknown counts as run, and such a branch as
not taken.
"""

import io
import re
import subprocess
import tempfile
from dataclasses import dataclass

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from elftools.elf.elffile import ELFFile
from graph_ops._schedules.cuda.cost import LINE_BYTES, SECTOR_BYTES, WARP
from machine_arithmetic import ARITHMETIC, TABLE_BITS, TABLES, UNKNOWN, WORD, Operands

_PARAMETERS_AT = 0x210  # in constant bank 0
_SHARED_BYTES = 1 << 18
_MOST_STEPS = 500_000
_FINISHED = 1 << 30
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_REGISTER = re.compile(r"\bU?[RP]\d+\b")
_PREDICATE = re.compile(r"U?P[\dT]$")
_NO_RESULT = {"NOP", "BSSY", "BSYNC", "WARPSYNC", "YIELD", "DEPBAR", "BREAK", "ENDCOLLECTIVE"}
_ONLY_PREDICATES = {"ISETP", "FSETP", "DSETP", "HSETP2", "PLOP3"}
_FLOAT64 = {"DADD", "DMUL", "DFMA", "DSETP"}
_WIDE_RESULTS = {"F2F": {"F64"}, "F2I": {"U64", "S64"}, "I2F": {"F64"}, "FRND": {"F64"}}  # by the first flag
_HALF_RATE = {"FMNMX", "VIMNMX", "VIMNMX3", "ISETP", "FSETP", "SEL", "FSEL", "LOP3", "SHF", "PRMT", "IADD3", "LEA"}
_MEMORY = {"LDG", "STG", "LDS", "STS", "RED", "REDG", "ATOMG", "ATOMS", "LDL", "STL"}


@dataclass
class Instruction:
    address: int
    guard: str
    opcode: str
    flags: list
    operands: list


def disassemble(cubin):
    """Each kernel's instructions, and the number of the instruction at each label."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    kernels = {}
    for line in listing.splitlines():
        if section := re.match(r"\s*\.section\s+\.text\.(\w+)", line):
            code, labels = kernels[section[1]] = [], {}
        elif label := re.fullmatch(r"(\S+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s*/\*([0-9a-f]+)\*/\s+(?:@(\S+) )?(\S+) ?(.*?) ?;", line):
            opcode, *flags = found[3].split(".")
            operands = [text.strip() for text in re.sub(r"\.reuse|\(\*.*", "", found[4]).split(",") if text]
            code.append(Instruction(int(found[1], 16), found[2] or "PT", opcode.removeprefix("U"), flags, operands))
    return kernels


def tables_of(cubin):
    """The bytes of each constant table, by its address."""
    file, found = ELFFile(io.BytesIO(cubin)), {}
    relocations = file.get_section_by_name(".rela.nv.constant4") or file.get_section_by_name(".rel.nv.constant4")
    for relocation in relocations.iter_relocations() if relocations else ():
        symbol = file.get_section(relocations["sh_link"]).get_symbol(relocation["r_info_sym"])
        content = file.get_section(symbol["st_shndx"]).data()[symbol["st_value"] :][: symbol["st_size"]]
        found[TABLES + (relocation["r_offset"] // 8 << TABLE_BITS)] = np.frombuffer(content, np.uint8)
    return found


@dataclass
class Counts:
    """Summed over the blocks, but for `dependent_loads`, which is the mean of each block's longest chain."""

    instructions: int = 0
    float64_instructions: int = 0
    half_rate_instructions: int = 0  # those of the integer and comparing unit
    shared_accesses: int = 0  # instructions, like the next
    global_accesses: int = 0
    passes: int = 0
    sectors_read: int = 0  # each once for each block
    sectors_stored: int = 0  # each once for each access of a warp
    dependent_loads: float = 0


def _distinct(values, present):
    """For each row, how many different values are present."""
    ordered = np.sort(np.where(present, values, -1), axis=1)
    return (np.diff(ordered, axis=1, prepend=-1) > 0).sum(axis=1)


def _bank_passes(addresses, present, length):
    """Accesses of 8 and 16 bytes are served a half and a quarter of the warp at a time."""
    lanes = WARP // max(length // 4, 1)
    slots = np.sort(np.where(present, addresses // max(length, 4), -1).reshape(-1, lanes), axis=1)
    is_new = np.diff(slots, axis=1, prepend=-1) > 0  # one word is broadcast
    return int(((slots[..., None] % lanes == np.arange(lanes)) & is_new[..., None]).sum(axis=1).max(axis=1).sum())


class _Machine:
    def __init__(self, kernel, arguments, blocks, threads, contents):
        (self.code, self.labels), self.threads, lanes = kernel, threads, len(blocks) * threads
        self.block = np.repeat(np.int64(blocks), threads)
        self.special = {"SR_TID.X": np.arange(lanes) % threads, "SR_CTAID.X": self.block, "SR_CgaCtaId": 0}
        self.operands = Operands(lanes, bytes(_PARAMETERS_AT) + np.int64(arguments).tobytes(), self.special)
        self.next, self.depth = np.zeros(lanes, np.int64), np.zeros(lanes, np.int64)
        self.dependent_loads = np.zeros(lanes // WARP, np.int64)  # that each warp has waited for
        self.arrives = {}  # the trip after which a register holds its value
        self.counts, self.read, self.contents = Counts(), set(), contents
        self.shared = np.full(len(blocks) * _SHARED_BYTES if contents else 0, UNKNOWN, np.int16)
        self.is_waiting = np.zeros(lanes, bool)  # at a barrier

    def run(self):
        """The threads that are furthest behind go first, so that those which branched apart meet again."""
        for _ in range(_MOST_STEPS):
            order = self.next - self.depth * len(self.code) + self.is_waiting * (_FINISHED // 4)
            if (number := order.min()) >= _FINISHED // 2:
                break
            active = order == number
            if self.is_waiting[active].any():
                self.is_waiting[:] = False
            else:
                self._step(self.code[number % len(self.code)], active)
        else:
            unknown = {each.opcode for each in self.code} - {*ARITHMETIC, *_MEMORY, *_NO_RESULT}
            raise RuntimeError(f"a loop does not end, perhaps because one of {sorted(unknown)} decides it")
        self.counts.dependent_loads = self.dependent_loads.reshape(-1, self.threads // WARP).max(axis=1).mean()
        self.counts.sectors_read = len(self.read)
        return self.counts

    def _step(self, instruction, active):
        warps = active.reshape(-1, WARP).any(axis=1)
        self.counts.instructions += int(warps.sum())
        self.counts.float64_instructions += int(warps.sum()) * (instruction.opcode in _FLOAT64)
        self.counts.half_rate_instructions += int(warps.sum()) * (instruction.opcode in _HALF_RATE)
        self.next[active] += 1
        for name in _REGISTER.findall(" ".join(instruction.operands)):
            if name in self.arrives:
                self.dependent_loads = np.where(
                    warps, np.maximum(self.dependent_loads, self.arrives[name]), self.dependent_loads
                )
        guard, opcode = self.operands.value(instruction.guard), instruction.opcode
        if opcode in ("BRA", "CALL", "RET", "EXIT"):
            self._jump(instruction, active & (guard == 1))
        elif opcode == "B2R":
            self.operands.assign(instruction.operands[-1], self.vote, active)
        elif opcode == "VOTE" and len(instruction.operands) == 3:
            votes = np.where(active, self.operands.value(instruction.operands[2]), 0).reshape(-1, WARP)
            bits = np.where((votes == UNKNOWN).any(axis=1), UNKNOWN, (votes << np.arange(WARP)).sum(axis=1))
            self.operands.assign(instruction.operands[0], bits.repeat(WARP), active)
        elif opcode == "BAR":
            self.is_waiting |= active
            if "RED" in instruction.flags:  # an unknown condition is one that asks for a repair, which is seldom needed
                holds = self.operands.value(instruction.operands[-1]) == 1
                self.vote = holds.reshape(-1, self.threads).any(axis=1).repeat(self.threads)
            self.dependent_loads = (
                self.dependent_loads.reshape(-1, self.threads // WARP).max(axis=1).repeat(self.threads // WARP)
            )
        elif opcode in _MEMORY:
            self._access(instruction, active & (guard != 0))
        elif opcode == "R2P":
            _, source, mask = instruction.operands
            bits = self.operands.value(source)
            for bit in (bit for bit in range(7) if int(mask, 16) >> bit & 1):
                self.operands.assign(
                    f"P{bit}", np.where(bits == UNKNOWN, UNKNOWN, bits >> bit & 1), active & (guard != 0)
                )
        elif opcode not in _NO_RESULT:
            self._compute(instruction, active & (guard != 0), guard == UNKNOWN)

    def _jump(self, instruction, taken):
        if instruction.opcode == "EXIT":
            self.next[taken] = _FINISHED
        elif instruction.opcode == "RET":
            self.next[taken] = self.operands.value(instruction.operands[0].split()[0])[taken] // 16
            self.depth[taken] -= 1
        elif "DIV" not in instruction.flags:
            *conditions, label = instruction.operands
            for condition in conditions:
                taken = taken & (self.operands.value(condition) == 1)
            # A subroutine for rare floating-point values cannot be followed, and is not usually called.
            if instruction.opcode == "BRA" or re.search(r"(div|rem)_[su]\d+", label):
                self.next[taken] = self.labels[label[2:-1]]
                self.depth[taken] += instruction.opcode == "CALL"

    def _compute(self, instruction, active, is_unsure):
        opcode, operands, flags = instruction.opcode, instruction.operands, instruction.flags
        count = 2 if opcode in _ONLY_PREDICATES or (opcode in ("LOP3", "SHFL") and _PREDICATE.match(operands[0])) else 1
        while opcode in ("IADD3", "IMAD", "LEA") and _PREDICATE.match(operands[count]):
            count += 1
        targets = operands[:count]
        is_double = opcode in ("DADD", "DMUL", "DFMA", "CS2R") or {"WIDE", "64"} & set(flags)
        if is_double or (opcode in _WIDE_RESULTS and flags and flags[0] in _WIDE_RESULTS[opcode]):
            targets.insert(1, Operands.following(targets[0]))
        flags = [*flags, "P"] if opcode == "LOP3" and count == 2 else flags
        results = self.operands.evaluate(ARITHMETIC.get(opcode), flags, operands[count:])
        for number, target in enumerate(targets):
            value = results[number] if number < len(results) else UNKNOWN
            self.operands.assign(target, np.where(is_unsure, UNKNOWN, value), active)

    def _spilled(self, instruction, address, active, words):
        """Each word of the stack is kept as one more register."""
        slots, name = [f"stack{address + 4 * word}" for word in range(words)], instruction.operands[-1]
        for slot in slots if instruction.opcode == "STL" else ():
            self.operands.assign(slot, self.operands.value(name), active)
            name = Operands.following(name)
        return [*map(self.operands.value, slots)]

    def _moved(self, instruction, addresses, active, length, is_shared):
        """Carries out an access. For a load, returns the words."""
        if instruction.opcode in ("STL", "LDL"):
            return self._spilled(instruction, int(addresses.max()), active, max(length // 4, 1))
        opcode, lanes = instruction.opcode, np.flatnonzero(active & (addresses != UNKNOWN))
        places, shifts = addresses[lanes, None] + np.arange(length), 8 * np.arange(min(length, 4))
        found = np.full((len(active), length), UNKNOWN)
        if is_shared:
            places = places % _SHARED_BYTES + (lanes // self.threads * _SHARED_BYTES)[:, None]
            found[lanes] = self.shared[places]
        elif len(lanes) and (start := max((at for at in self.contents if at <= places.min()), default=None)):
            found[lanes] = self.contents[start][(places - start) % len(self.contents[start])]
        found = found.reshape(len(active), -1, len(shifts))
        words = np.where((found == UNKNOWN).any(axis=2), UNKNOWN, (found << shifts).sum(axis=2)).T
        if opcode in ("STS", "ATOMS"):
            names = [instruction.operands[-1]]
            while len(names) < len(words):
                names.append(Operands.following(names[-1]))
            values = np.array([self.operands.value(name) for name in names])
            if opcode == "ATOMS":  # only additions to a thread's own words are followed
                values = (words + (1 if "INC" in instruction.flags else values)) & WORD
            stored = np.where(values.T[..., None] == UNKNOWN, UNKNOWN, values.T[..., None] >> shifts & 255)
            self.shared[places] = stored.reshape(len(active), length)[lanes]
        sign = 1 << 8 * length - 1 if {"S8", "S16"} & set(instruction.flags) else 0
        return np.where(words == UNKNOWN, UNKNOWN, ((words ^ sign) - sign) & WORD)

    def _access(self, instruction, active):
        opcode, present = instruction.opcode, active.reshape(-1, WARP)
        length = next((_ACCESS_BYTES[flag] for flag in instruction.flags if flag in _ACCESS_BYTES), 4)
        addresses = self.operands.address(next(text for text in instruction.operands if "[" in text))
        # Where the data chooses an address, each lane is taken to have a sector of its own.
        scattered = (1 << 39) + (self.counts.instructions * len(active) + np.arange(len(active))) * SECTOR_BYTES
        is_shared = opcode in ("LDS", "STS", "ATOMS")
        loaded = self._moved(instruction, addresses, active, length, is_shared) if self.contents else ()
        self.counts.shared_accesses += int(present.any(axis=1).sum()) * is_shared
        self.counts.global_accesses += int(present.any(axis=1).sum()) * (not is_shared)
        addresses = np.where(addresses == UNKNOWN, scattered // (8 if is_shared else 1), addresses).reshape(-1, WARP)
        if is_shared:
            self.counts.passes += _bank_passes(addresses, present, length)
        else:
            for_bytes = -(-present.sum(axis=1) * length // LINE_BYTES)
            self.counts.passes += int(np.maximum(_distinct(addresses // LINE_BYTES, present), for_bytes).sum())
        if opcode in ("LDG", "LDL"):
            sectors = np.arange(len(active)) // self.threads << 44 | addresses.ravel() // SECTOR_BYTES
            self.read.update(np.unique(sectors[active]).tolist())
        elif not is_shared:
            self.counts.sectors_stored += int(_distinct(addresses // SECTOR_BYTES, present).sum())
        name = instruction.operands[0]
        for word in range(max(length // 4, 1) if opcode.startswith("LD") else 0):
            self.operands.assign(name, loaded[word] if len(loaded) else UNKNOWN, active)
            if not is_shared:
                self.arrives[name] = np.where(present.any(axis=1), self.dependent_loads + 1, self.arrives.get(name, 0))
            name = Operands.following(name)


def step_through(kernel, arguments, blocks, threads, contents=None):
    """`arguments` are the addresses and sizes of a launch, and `blocks` the numbers of those to run.

    `contents` has the bytes at some global addresses. Each array repeats up to the next one's address.
    """
    return _Machine(kernel, arguments, blocks, threads, contents).run()
