"""Flattens a tree into a sum of terms or a product of powers, so that rewrite rules need not care about brackets."""

import functools
import math
from dataclasses import dataclass, field

from actbench.formulas.tree import Node, call, number


@dataclass
class Product:
    scale: float = 1.0
    powers: list[tuple[Node, int]] = field(default_factory=list)
    """Each factor with its exponent, in the order written.

    Equal factors are not cancelled, since z / z is not 1 at 0.
    """

    @classmethod
    def of(cls, node: Node) -> "Product":
        product = cls()
        product.multiply(node, 1)
        return product

    def multiply(self, node: Node, power: int) -> None:
        args = node.args
        if node.op == "number" and (scale := _power(node.value, power)) and 1e-30 < abs(self.scale * scale) < 1e30:
            self.scale *= scale
        elif node.op in ("*", "/"):
            self.multiply(args[0], power)
            self.multiply(args[1], power if node.op == "*" else -power)
        elif node.op == "neg":
            self.scale *= -1 if power % 2 else 1
            self.multiply(args[0], power)
        elif node.op == "^" and args[1].op == "number" and args[1].value in range(-8, 9) and abs(power) <= 8:
            self.multiply(args[0], power * int(args[1].value))
        elif power:
            self.powers.append((node, power))

    def node(self) -> Node:
        def raised(base: Node, power: int) -> Node:
            return base if power == 1 else call("^", base, power)

        above = [raised(base, power) for base, power in self.powers if power > 0]
        below = [raised(base, -power) for base, power in self.powers if power < 0]
        top = scaled(self.scale, functools.reduce(functools.partial(call, "*"), above)) if above else number(self.scale)
        return functools.reduce(functools.partial(call, "/"), below, top)


@dataclass
class Sum:
    constant: float = 0.0
    terms: list[tuple[float, Node]] = field(default_factory=list)

    @classmethod
    def of(cls, node: Node) -> "Sum":
        total = cls()
        total.add(node, 1.0)
        return total

    def add(self, node: Node, factor: float) -> None:
        if node.op in ("+", "-"):
            self.add(node.args[0], factor)
            self.add(node.args[1], factor if node.op == "+" else -factor)
            return
        product = Product.of(node)
        factor, rest = factor * product.scale, Product(1.0, product.powers).node()
        if rest.op == "number":
            self.constant += factor * rest.value
        elif rest.op in ("+", "-"):
            self.add(rest, factor)
        else:
            self.terms.append((factor, rest))

    def node(self) -> Node:
        parts = [scaled(*term) for term in self.terms] + [number(self.constant)] * bool(self.constant or not self.terms)
        return functools.reduce(functools.partial(call, "+"), parts)


def scaled(factor: float, node: Node) -> Node:
    """Multiply the node by a number, merging that with any leading constant or minus sign."""
    if node.op == "neg":
        return scaled(-factor, node.args[0])
    if node.op == "*" and node.args[0].op == "number":
        return scaled(factor * node.args[0].value, node.args[1])
    return node if close(factor, 1) else call("neg", node) if close(factor, -1) else call("*", factor, node)


def ratio(node: Node, other: Node) -> float:
    """The constant r for which `node` is r times `other`, term by term, or NaN if there is none."""
    ours, theirs = _coefficients(node), _coefficients(other)
    ratios = [ours[key] / theirs[key] for key in ours] if ours.keys() == theirs.keys() else []
    return ratios[0] if ratios and all(close(found, ratios[0]) for found in ratios) else math.nan


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-14)


def _coefficients(node: Node) -> dict[str, float]:
    total = Sum.of(node)
    found = {"": total.constant}
    for factor, term in total.terms:
        key = str(sorted(map(str, Product.of(term).powers)))
        found[key] = found.get(key, 0.0) + factor
    return {key: factor for key, factor in found.items() if factor}


def _power(base: float, power: int) -> float | None:
    try:
        return math.pow(base, power)
    except (OverflowError, ValueError):
        return None
