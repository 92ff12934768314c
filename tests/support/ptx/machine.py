"""The state of a launch. A register is an array over all threads of the grid, and global memory is the CPU's own."""

import ctypes
import re
from typing import NamedTuple

import numpy as np

_GARBAGE = np.uint64(2**64 - 1)  # NaN in every floating-point type
_SMALLEST_NORMAL = 2.0**-126


class Fault(Exception):
    """What would stop or hang a card."""


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list  # each a string, or a list of them for a vector


def parse(ptx):
    """The kernel's instructions, and where its labels are."""
    text = re.sub(r"//.*|^\s*\.(loc|file|section)\s.*", "", ptx, flags=re.M)
    body = text[text.index("{", text.index(".entry")) :]
    instructions, labels = [], {}
    for statement in body.split(";")[:-1]:
        while found := re.match(r"\s*(?:[{}]|([$\w]+):(?!:))", statement):
            labels[found[1]], statement = len(instructions), statement[found.end() :]
        guard, opcode, rest = re.fullmatch(r"\s*(?:@(\S+)\s+)?(\S*)(.*)", statement, re.S).groups()
        if opcode and not opcode.startswith("."):
            name, *modifiers = (part.partition("::")[0] for part in opcode.split("."))
            parts = re.findall(r"\{[^}]*\}|[^,]+", "".join(rest.split()))
            operands = [part[1:-1].split(",") if part[0] == "{" else part for part in parts]
            instructions.append(Instruction(guard, name, modifiers, operands))
    return instructions, labels


def width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def is_float(kind):
    return kind.startswith(("f", "bf"))


def decode(bits, kind):
    """Numbers in float64, int64 or uint64, from the low bits of registers."""
    if kind == "bf16":
        bits, kind = bits << np.uint64(16), "f32"
    if is_float(kind):
        return bits.astype(f"u{width(kind) // 8}").view(f"f{width(kind) // 8}").astype(np.float64)
    if kind.startswith("s"):
        return bits.astype(f"i{width(kind) // 8}").astype(np.int64)
    return bits & np.uint64(2 ** width(kind) - 1)


def encode(values, kind, towards_zero=False):
    if kind == "bf16":
        bits = encode(values, "f32")
        rounded = bits if towards_zero else bits + 0x7FFF + (bits >> 16 & 1)
        return np.where(np.isnan(values), np.uint64(0x7FFF), rounded >> 16)
    if is_float(kind):
        narrow = values.astype(f"f{width(kind) // 8}")
        return narrow.view(f"u{width(kind) // 8}").astype(np.uint64) - (towards_zero & (abs(narrow) > abs(values)))
    return values.astype(np.uint64) & np.uint64(2 ** width(kind) - 1)


def flushed(values):
    return np.where(abs(values) < _SMALLEST_NORMAL, values * 0, values)


class Machine:
    def __init__(self, grid, threads, shared_bytes, parameters, extents):
        """`parameters` has the bits of each by name, and `extents` the ranges of addresses that may be touched."""
        grid = (*grid, 1, 1)[:3]
        self.threads, self.size = threads, threads * int(np.prod(grid))
        self.index = np.arange(self.size)
        self.block, self.active = self.index // threads, np.ones(self.size, bool)
        special = {"%tid.x": self.index % threads, "%laneid": self.index % 32, "global_smem": 0}
        special |= {name: 8 * index for index, name in enumerate(parameters)}  # a name stands for an address
        self.parameters = np.array(list(parameters.values()), np.uint64)
        for axis, ids, count in zip("xyz", np.unravel_index(self.block, grid, order="F"), grid, strict=True):
            special |= {f"%ctaid.{axis}": ids, f"%nctaid.{axis}": count}
        self.registers = {name: np.full(self.size, bits, np.uint64) for name, bits in special.items()}
        self.may_be_early = np.zeros(self.size, bool)  # while the kernel before may still be running
        self._shared_bytes = shared_bytes
        self._shared = np.full(self.size // threads * shared_bytes, 0xFF, np.uint8)
        self._starts, ends = np.array(sorted(extents)).T
        self._ends = np.maximum.accumulate(ends)
        span = ctypes.c_uint8 * int(self._ends[-1] - self._starts[0])
        self._global = np.frombuffer(span.from_address(int(self._starts[0])), np.uint8)

    def bits(self, operand):
        if operand not in self.registers:
            if operand[0] == "!":
                return self.bits(operand[1:]) ^ np.uint64(1)
            is_number = operand[0] in "-0123456789"
            number = int(re.sub("^0[fd]", "0x", operand.removesuffix("U")), 0) % 2**64 if is_number else _GARBAGE
            self.registers[operand] = np.full(self.size, number, np.uint64)
        return self.registers[operand]

    def read(self, operand, kind):
        return decode(self.bits(operand), kind)

    def write(self, operand, values, kind="b64"):
        self.registers[operand] = np.where(self.active, encode(values, kind), self.bits(operand))

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return self.read(base, "s64") + int(offset or "0", 0)

    def load(self, space, addresses, count, where):
        """`count` bytes from each address, and zeros for the threads that are not in `where`."""
        memory, places = self._places(space, addresses, count, where)
        data = np.zeros((*addresses.shape, count), np.uint8)
        data[where] = memory[places]
        return data

    def store(self, space, addresses, data):
        memory, places = self._places(space, addresses, data.shape[-1], self.active)
        memory[places] = data[self.active]

    def _places(self, space, addresses, count, where):
        at = addresses[where]
        if (at % count).any():
            raise Fault(f"a misaligned access to {count} bytes of {space} memory")
        if space == "shared":
            at = at % 2**32
            is_inside, memory = at + count <= self._shared_bytes, self._shared
            at = (at.T + self.block[where] * self._shared_bytes).T
        elif self.may_be_early[where].any():
            raise Fault("global memory is touched before the wait for the kernel before")
        else:
            extent = np.searchsorted(self._starts, at, "right") - 1
            is_inside, memory = (extent >= 0) & (at + count <= self._ends[extent]), self._global
            at = at - self._starts[0]
        if not is_inside.all():
            raise Fault(f"an access outside the kernel's {space} memory")
        return memory, at[..., None] + np.arange(count)
