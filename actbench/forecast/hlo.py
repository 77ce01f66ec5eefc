"""Parses the text of an optimised HLO module into computations of instructions, in the order in which they run."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"([a-z][a-z0-9]*)\[([0-9,<=]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else self.dtype == "pred")

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False)
class Instruction:
    """One line of HLO. `attributes` is the text that follows its operands."""

    name: str
    opcode: str
    result_type: str
    operands: list["Instruction"]
    attributes: str

    @functools.cached_property
    def results(self) -> list[Array]:
        """The arrays of the result, with any tuples flattened."""
        found = _ARRAY.findall(self.result_type)
        return [Array(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found]

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.results)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    def find(self, pattern: str) -> str:
        """Return the first group of a regular expression in the attributes, or "" if it is not there."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, key: str) -> list[int]:
        """Return a list of whole numbers among the attributes, whether HLO or JSON spells it."""
        return list(map(int, re.findall(r"\d+", self.find(rf'{key}"?[=:] ?[\[{{]([^\]}}]*)'))))

    def called(self, *keys: str) -> list[str]:
        """Return the names of the computations that these attributes give."""
        return [name for key in keys for name in _NAME.findall(self.find(rf"\b{key}=(\{{[^}}]*|\S+)"))]


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str
    partitions: int
    """The number of devices that run the module together."""


def parse(text: str) -> Module:
    """Parse what `jax.stages.Compiled.as_text` returns."""
    computations: dict[str, Computation] = {}
    named: dict[str, Instruction] = {}
    roots: list[Instruction] = []
    name = entry = ""
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            is_root, own, result_type, opcode, operands, attributes = found.groups("")
            named[own] = Instruction(own, opcode, result_type, [named[o] for o in _NAME.findall(operands)], attributes)
            roots += [named[own]] * bool(is_root)
        elif found := _HEADER.match(line):
            name, named, roots = found[2], {}, []
            entry = name if found[1] else entry
        elif line.startswith("}") and roots:
            computations[name] = Computation(list(named.values()), roots[0])
    if entry not in computations:
        raise ValueError("this is not the text of an HLO module")
    partitions = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
    return Module(computations, entry, int(partitions[1]) if partitions else 1)
