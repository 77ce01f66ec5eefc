"""Prints a tree as text that parses back to the same tree."""

from actbench.formulas.tree import COMPARISONS, Node

WHERE, OR, AND, NOT, COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(10)
_LEVELS = {"where": WHERE, "or": OR, "and": AND, "not": NOT, "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT}
_LEVELS |= {"neg": SIGN, "^": POWER} | dict.fromkeys(COMPARISONS, COMPARISON)


def level(node: Node) -> int:
    """How tightly the node's operator binds."""
    return SIGN if node.op == "number" and node.value < 0 else _LEVELS.get(node.op, ATOM)


def digits(value: float) -> str:
    """The shortest text that parses back to exactly this number."""
    return repr(value).removesuffix(".0")


def to_text(node: Node, floor: int = WHERE) -> str:
    """The canonical text of a tree. It is put in brackets if its operator has a lower precedence than `floor`."""
    own, args = level(node), node.args
    match node.op:
        case "z":
            text = node.value or "z"
        case "number":
            text = digits(node.value)
        case "knob" | "constant":
            text = node.value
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
