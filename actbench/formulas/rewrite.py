"""This module rewrites common expressions into mathematically equal ones that neither overflow nor cancel.

The rewrites hold for any expression u and under any numeric factor:

- log(1 + exp(u)), log(exp(u) + exp(v)), log(sigmoid(u)) and log(cosh(u)) become softplus and its kin.
- 1 / (1 + exp(-u)), exp(u) / (1 + exp(u)), 1 + tanh(u) and 1 - sigmoid(u) become a sigmoid.
- The quotient that defines tanh, 1 - tanh(u)^2 and 1 + erf(u) become tanh, sech and Phi.
- exp(u) - 1, log(1 + u), 1 - cos(u), sqrt(1 + u) - 1 and softplus(u) - log(2) keep their digits near 0.
- z * sigmoid(b * z), z * Phi(z) and z * tanh(softplus(z)) become the catalogue's own code.

A knob's sign is unknown, so log(1 + a * exp(z)) stays as it is and can overflow. A product that is not in the
catalogue, such as z * sigmoid(z + 1), is NaN at -inf.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from actbench.formulas.evaluation import constant_value
from actbench.formulas.tree import CONDITIONS, Node, call, has, number, rebuild

_ROOT_2 = math.sqrt(2)


@dataclass
class Product:
    """A tree flattened into a number times powers of factors."""

    scale: float = 1.0
    powers: list[tuple[Node, int]] = field(default_factory=list)
    """Each factor with its exponent, in the order written. Equal factors do not cancel, since z / z is not 1 at 0."""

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
    """A tree flattened into a constant plus multiples of terms."""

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
    """Return the constant r for which `node` is r times `other`, term by term, or NaN if there is none."""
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


def _of(op: str, factor: float, inner: float = 1.0) -> Callable[[Node], Node]:
    """Return the function that builds factor * op(inner * u) from u."""
    return lambda u: scaled(factor, call(op, scaled(inner, u)))


_WITH_CONSTANT: list[tuple[str, int, float, Callable[[Node], Node]]] = [
    ("exp", 1, -1, _of("expm1", 1)),
    ("tanh", 1, 1, _of("sigmoid", 2, 2)),
    ("tanh", 1, -1, _of("sigmoid", -2, -2)),
    ("tanh", 2, -1, lambda u: call("neg", call("^", call("sech", u), 2))),
    ("erf", 1, 1, _of("Phi", 2, _ROOT_2)),
    ("erf", 1, -1, _of("Phi", -2, -_ROOT_2)),
    ("sigmoid", 1, -1, _of("sigmoid", -1, -1)),
    ("sigmoid", 1, -0.5, _of("tanh", 0.5, 0.5)),
    ("Phi", 1, -1, _of("Phi", -1, -1)),
    ("Phi", 1, -0.5, _of("erf", 0.5, 1 / _ROOT_2)),
    ("softplus", 1, -math.log(2), _of("centred_softplus", 1)),
    ("cos", 1, -1, lambda u: scaled(-2, call("^", call("sin", scaled(0.5, u)), 2))),
    ("cosh", 1, -1, lambda u: scaled(2, call("^", call("sinh", scaled(0.5, u)), 2))),
]
"""The rules for f(u)^n + k. Each holds f, n, k and a function that builds the stable form from u."""
_PAIRS: list[tuple[str, str, float, Callable[[Node], Node]]] = [
    ("exp", "sigmoid", -1, _of("sigmoid", 1)),
    ("expm1", "sigmoid", -1, _of("tanh", 1, 0.5)),
    ("sigmoid", "sigmoid", -1, lambda u: scaled(0.25, call("^", call("sech", scaled(0.5, u)), 2))),
    ("exp", "sech", 1, _of("sigmoid", 2, 2)),
    ("exp", "sech", -1, _of("sigmoid", 2, 2)),
    ("sinh", "sech", 1, _of("tanh", 1)),
    ("sinh", "sech", -1, _of("tanh", 1)),
]
"""The rules for f(u) g(r u). Each holds f, g, r and a function that builds the stable form from u."""


def stabilise(node: Node) -> Node:
    """Apply the rewrite rules throughout the tree. A part that no rule matches stays as it was written."""
    return rebuild(node, _improve)


def fuse(node: Node) -> Node:
    """Replace a product such as z * sigmoid(z) by the built-in, whose value and derivative share one exponential."""

    def change(part: Node) -> Node:
        product = Product.of(part) if part.op in ("*", "/") else Product()
        inputs = [base for base, power in product.powers if base.op == "z" and power == 1]
        for z, (gate, power) in itertools.product(inputs, product.powers):
            if power == 1 and (fused := _self_gated(gate, z)):
                product.powers.remove((z, 1))
                product.powers[product.powers.index((gate, 1))] = (fused, 1)
                return product.node()
        return part

    return rebuild(node, change)


def _self_gated(gate: Node, z: Node) -> Node | None:
    """Return the built-in that equals the input z times this gate, if there is one."""
    whole = {call("sigmoid", z): "silu", call("Phi", z): "gelu", call("tanh", call("softplus", z)): "mish"}
    if gate in whole:
        return call(whole[gate], z)
    if gate.op == "Phi" and close(ratio(gate.args[0], z), 1):
        return call("gelu", z)
    if gate.op == "sigmoid" and (z, 1) in (inner := Product.of(gate.args[0])).powers:
        inner.powers.remove((z, 1))
        if not has(beta := inner.node(), "z", "integral"):
            return call("swish", z, beta)
    return None


def _improve(node: Node) -> Node:
    value, args = constant_value(node), node.args
    if value is not None and math.isfinite(value):
        return number(value)
    match node.op:
        case "+" | "-":
            return _sum(node)
        case "*" | "/" | "^":
            return _product(node)
        case "log":
            return _logarithm(args[0]) or node
        case "log1p":
            return _logarithm(call("+", 1, args[0])) or node
        case "logaddexp":
            return _log_sum(*args)
        case "relu":
            return call("max", args[0], 0)
        case "clip":
            return call("min", call("max", args[0], args[1]), args[2])
    return node


def _sum(node: Node) -> Node:
    total = Sum.of(node)
    for index, (factor, term) in enumerate(total.terms):
        if better := _with_constant(term, total.constant / factor if factor else 0):
            total.constant, total.terms[index] = 0.0, (factor, better)
            return total.node()
    if not total.constant and [term.op for _, term in total.terms] == ["exp", "exp"]:
        (a, first), (b, second) = total.terms
        if close(abs(a), abs(b)) and close(ratio(first.args[0], second.args[0]), -1):
            return scaled(2 * a, call("cosh" if a * b > 0 else "sinh", first.args[0]))
    return node


def _with_constant(term: Node, constant: float) -> Node | None:
    base, power = (term.args[0], term.args[1].value) if term.op == "^" else (term, 1)
    for op, wanted_power, wanted_constant, better in _WITH_CONSTANT:
        if (base.op, power, len(base.args)) == (op, wanted_power, 1) and close(constant, wanted_constant):
            return better(base.args[0])
    if term.op == "sqrt" and close(constant, -1) and (inner := Sum.of(term.args[0])).constant == 1:
        return call("expm1", scaled(0.5, call("log1p", Sum(0.0, inner.terms).node())))
    return None


def _product(node: Node) -> Node:
    product = Product.of(node)
    before = list(product.powers)
    for base, power in before:
        switched = call("where", base, 1, 0) if base.op in CONDITIONS else base
        if switched.op == "where" and switched.args[2] == number(0) and power == 1 and len(before) > 1:
            # A factor that is 0 in one branch makes the product 0 there, even if the other factors are infinite.
            product.powers.remove((base, power))
            product.multiply(switched.args[1], 1)
            return call("where", switched.args[0], _product(product.node()), 0)
        if power < 0 and (inverse := _inverse(base)):
            product.powers.remove((base, power))
            product.multiply(inverse, -power)
    while _join_pair(product):
        pass
    return node if product.powers == before else product.node()


def _inverse(node: Node) -> Node | None:
    """Return a stable form of 1 / node, if there is one."""
    if node.op in ("cosh", "exp"):
        return call("sech", *node.args) if node.op == "cosh" else call("exp", scaled(-1, *node.args))
    total = Sum.of(node) if node.op in ("+", "-") else Sum()
    match total.terms:
        case [(factor, Node(op="exp", args=(u,)))] if factor * total.constant > 0:
            return scaled(1 / total.constant, call("sigmoid", scaled(-1, _plus_log(u, factor / total.constant))))
    return None


def _join_pair(product: Product) -> bool:
    """Replace one pair of factors by a rule of `_PAIRS`, and return whether there was such a pair."""
    for (i, (first, m)), (j, (second, n)) in itertools.permutations(enumerate(product.powers), 2):
        for f, g, wanted, better in _PAIRS:
            if (first.op, second.op) == (f, g) and min(m, n) > 0 and close(ratio(*second.args, *first.args), wanted):
                shared = min(m, n)
                product.powers[i], product.powers[j] = (first, m - shared), (second, n - shared)
                product.powers = [pair for pair in product.powers if pair[1]]
                product.multiply(better(first.args[0]), shared)
                return True
    return False


def _logarithm(inner: Node) -> Node | None:
    """Return a stable form of log(inner), if there is one."""
    total = Sum.of(inner)
    constant = total.constant
    match total.terms:
        case [(a, Node(op="exp", args=(u,)))] if a > 0 and constant > 0:
            return _sum(_plus_log(call("softplus", _plus_log(u, a / constant)), constant))
        case [(a, Node(op="exp" | "sigmoid" | "cosh" | "sech" as op, args=(u,)))] if a > 0 and not constant:
            forms = {"sigmoid": _of("softplus", -1, -1), "cosh": _of("log_cosh", 1), "sech": _of("log_cosh", -1)}
            return _plus_log(forms[op](u) if op in forms else u, a)
        case [(a, Node(op="exp", args=(u,))), (b, Node(op="exp", args=(v,)))] if min(a, b) > 0 and not constant:
            return _log_sum(_plus_log(u, a), _plus_log(v, b))
    return call("log1p", Sum(0.0, total.terms).node()) if constant == 1 and total.terms else None


def _log_sum(u: Node, v: Node) -> Node:
    return call("softplus", v) if u == number(0) else call("softplus", u) if v == number(0) else call("logaddexp", u, v)


def _plus_log(node: Node, factor: float) -> Node:
    return node if close(factor, 1) else call("+", node, math.log(factor))
