"""This module defines a formula's syntax tree, the functions that walk and change it, and its canonical text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
CONDITIONS = (*COMPARISONS, "and", "or", "not")
WHERE, OR, AND, NOT, COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(1, 11)
INFIX = {"or": OR, "and": AND, "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "^": POWER}
INFIX |= dict.fromkeys(COMPARISONS, COMPARISON)
_LEVELS = INFIX | {"where": WHERE, "not": NOT, "neg": SIGN}


class Node(NamedTuple):
    """An operation on other nodes, or a leaf.

    A leaf is a `number`, `constant` or `knob` with its value or name, or an input. Every input has the operation `z`.
    Its value is None for z itself, and "g" or "u" in a formula of two inputs.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None


Z = Node("z")
GATED_INPUTS = ("g", "u")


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


def input_names(node: Node) -> tuple[str, ...]:
    """Return the inputs that occur in the tree, in alphabetical order."""
    return tuple(sorted({part.value or "z" for part in walk(node) if part.op == "z"}))


def in_z(slope: Node) -> tuple[str, Node]:
    """Return the one input that an integral's slope depends on, and the slope with that input renamed to z."""
    (name,) = input_names(slope) or ("z",)
    return name, substitute(slope, {name: Z})


def rebuild(node: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to every node, from the leaves up."""
    return change(node._replace(args=tuple(rebuild(arg, change) for arg in node.args)))


def substitute(node: Node, leaves: Mapping[str, Node | float]) -> Node:
    """Replace knobs and inputs by name."""

    def change(part: Node) -> Node:
        new = leaves.get(part.value or "z", part) if part.op in ("knob", "z") else part
        return new if isinstance(new, Node) else number(new)

    return rebuild(node, change)


def level(node: Node) -> int:
    """Return the precedence of the node's operator. A higher one binds more tightly."""
    return SIGN if node.op == "number" and node.value < 0 else _LEVELS.get(node.op, ATOM)


def digits(value: float) -> str:
    """Return the shortest text that parses back to exactly this number."""
    return repr(value).removesuffix(".0")


def to_text(node: Node, floor: int = WHERE) -> str:
    """Return the canonical text of a tree, in brackets if its operator has a lower precedence than `floor`."""
    own, args = level(node), node.args
    match node.op:
        case "z" | "knob" | "constant":
            text = node.value or "z"
        case "number":
            text = digits(node.value)
        case "where":
            text = f"{to_text(args[1], OR)} if {to_text(args[0], OR)} else {to_text(args[2])}"
        case "not":
            text = f"not {to_text(args[0], NOT)}"
        case "neg":
            text = f"-{to_text(args[0], POWER)}"
        case "^":
            text = f"{to_text(args[0], ATOM)}^{to_text(args[1], ATOM)}"
        case op if own < ATOM:
            text = f"{to_text(args[0], own + (own == COMPARISON))} {op} {to_text(args[1], own + 1)}"
        case op:
            text = f"{op}({', '.join(map(to_text, args))})"
    return f"({text})" if own < floor else text
