"""A formula as a tree."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
CONDITIONS = (*COMPARISONS, "and", "or", "not")


class Node(NamedTuple):
    """An operation on other nodes, or a leaf: `z`, or a `number`, `constant` or `knob` with its value or name."""

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None


Z = Node("z")


def number(value: float) -> Node:
    return Node("number", value=float(value) + 0.0)


def call(op: str, *args: Node | float) -> Node:
    return Node(op, tuple(arg if isinstance(arg, Node) else number(arg) for arg in args))


def walk(node: Node) -> Iterator[Node]:
    yield node
    for arg in node.args:
        yield from walk(arg)


def has(node: Node, *ops: str) -> bool:
    return any(part.op in ops for part in walk(node))


def knob_names(node: Node) -> list[str]:
    return sorted({part.value for part in walk(node) if part.op == "knob"})


def rebuild(node: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to every node, from the leaves up."""
    return change(node._replace(args=tuple(rebuild(arg, change) for arg in node.args)))


def substitute(node: Node, leaves: Mapping[str, Node | float]) -> Node:
    """Replace knobs, and `z`, by name."""

    def change(part: Node) -> Node:
        new = leaves.get(part.value if part.op == "knob" else "z", part) if part.op in ("knob", "z") else part
        return new if isinstance(new, Node) else number(new)

    return rebuild(node, change)
