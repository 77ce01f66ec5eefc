"""A table of scalar expressions, in which equal expressions have the same index."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from actbench.records.translation import LEAVES

_MOST_ENTRIES = 3_000_000
ZERO, ONE = 0, 1
"""The indices of these two constants in every table."""
CHOSEN = "chosen"
"""The operator of (mask, value): an element of `x[mask]`, which exists only where the mask holds."""
Entry = tuple[Any, ...]


class Untranslatable(Exception):
    """The reason why a module cannot be imported, as a clause that follows the module's name."""


class Expressions:
    """Expressions as tuples of an operator and its operands' indices. An operand has a lower index than its user.

    The operators of `LEAVES` have other arguments. A constant is kept as text, so that NaN equals itself.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._indices: dict[Entry, int] = {}
        self.constant(0)
        self.constant(1)

    def __getitem__(self, index: int) -> Entry:
        return self.entries[index]

    def entry(self, *entry: Any) -> int:
        """Return the index of exactly this expression."""
        index = self._indices.setdefault(entry, len(self.entries))
        if index == len(self.entries):
            if index > _MOST_ENTRIES:
                raise Untranslatable(f"takes over {_MOST_ENTRIES:,} operations on a few examples, which is too many")
            self.entries.append(entry)
        return index

    def constant(self, value: float) -> int:
        return self.entry("const", repr(float(value) + 0.0))

    def value_of(self, index: int) -> float | None:
        """Return the number that an expression is, or None if it is no constant."""
        return float(self[index][1]) if self[index][0] == "const" else None

    def apply(self, operator: str, *operands: int) -> int:
        """Return the operator's result on these operands, without steps that change no number."""
        for operand in operands:
            if self[operand][0] == CHOSEN and operator != CHOSEN:
                mask = self[operand][1]
                return self.entry(CHOSEN, mask, self.apply(operator, *(self.within(mask, each) for each in operands)))
        if operator == "where" and (condition := self.value_of(operands[0])) is not None:
            return operands[1 if condition else 2]
        if operator == "where" and operands[1] == operands[2]:
            return operands[1]
        neutral = {"add": ZERO, "sub": ZERO, "mul": ONE, "div": ONE, "pow": ONE}.get(operator)
        if neutral is not None and operands[1:] == (neutral,):
            return operands[0]
        if operator in ("add", "mul") and operands[0] == neutral:
            return operands[1]
        return self.entry(operator, *operands)

    def within(self, mask: int, index: int) -> int:
        """Return an expression's value where the mask holds."""
        return self[index][2] if self[index][:2] == (CHOSEN, mask) else index

    def operands(self, index: int) -> Sequence[int]:
        return () if self[index][0] in LEAVES else self[index][1:]

    def needed(self, results: Iterable[int]) -> list[int]:
        """List the results and all that they use, each after its operands, in an order that their structure decides."""
        order: dict[int, None] = {}
        pending = [(index, False) for index in reversed(list(results))]
        while pending:
            index, is_ready = pending.pop()
            if is_ready:
                order[index] = None
            elif index not in order:
                pending += [(index, True), *((each, False) for each in reversed(self.operands(index)))]
        return list(order)

    def leaves(self, results: Iterable[int], operator: str) -> list[Entry]:
        """Return the leaves of one kind that the results use."""
        return [self[index] for index in self.needed(results) if self[index][0] == operator]

    def rewritten(self, results: Sequence[int], rule: Callable[[int, list[int]], int | None]) -> list[int]:
        """Build the results again. The rule gets each index with its new operands, and may return a replacement."""
        new: dict[int, int] = {}
        for index in self.needed(results):
            operands = [new[each] for each in self.operands(index)]
            if (replacement := rule(index, operands)) is None:
                replacement = self.apply(self[index][0], *operands) if operands else index
            new[index] = replacement
        return [new[index] for index in results]

    def is_linear(self, result: int, leaf: int) -> bool:
        """Return whether the form of an expression shows it to be the leaf times something that does not use it."""
        users, linear = {leaf}, {leaf, ZERO}
        for index in self.needed([result]):
            operator, operands = self[index][0], self.operands(index)
            if users.intersection(operands):
                users.add(index)
            match operator, operands:
                case "add" | "sub" | "neg" | "sum" | "bfloat16" | "float16" | "float64", _:
                    holds = linear.issuperset(operands)
                case "mul" | "div", (a, b):
                    holds = (a in linear and b not in users) or (operator == "mul" and b in linear and a not in users)
                case "where", (condition, *branches):
                    holds = condition not in users and linear.issuperset(branches)
                case _:
                    holds = False
            if holds:
                linear.add(index)
        return result in linear

    def listing(self, results: Sequence[int]) -> tuple[tuple[Entry, ...], list[int]]:
        """Return the results' expressions as the nodes of a `Translation`, and the place of each result among them."""
        nodes: list[Entry] = []
        places: dict[int, int] = {}
        for index in self.needed(results):
            value = self.value_of(index)
            if value is None:
                operands = self.operands(index)
                nodes.append((self[index][0], *(places[each] for each in operands)) if operands else self[index])
            elif value == -math.inf:
                nodes += [("inf",), ("neg", len(nodes))]
            else:
                nodes.append(("const", value) if math.isfinite(value) else (repr(value),))
            places[index] = len(nodes) - 1
        return tuple(nodes), [places[index] for index in results]
