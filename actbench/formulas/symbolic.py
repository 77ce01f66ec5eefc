"""This script integrates a slope with SymPy, in a process of its own that ends when it has used its time.

It reads a tree as JSON lists, [operation, arguments, value], and writes one. Knobs are numbered, so none of a user's
text is here, and expressions are built from SymPy's classes, never from strings.
"""

import itertools
import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import sympy as sp

Tree = list[Any]
z = sp.Symbol("z", real=True)


class sigmoid(sp.Function):
    @classmethod
    def eval(cls, u: Any) -> Any:
        return sp.S.Half if u.is_zero else None


class softplus(sp.Function):
    @classmethod
    def eval(cls, u: Any) -> Any:
        return sp.log(2) if u.is_zero else None


class Phi(sp.Function):
    @classmethod
    def eval(cls, u: Any) -> Any:
        return sp.S.Half if u.is_zero else None


_SPELLED_OUT = {
    sigmoid: lambda u: 1 / (1 + sp.exp(-u)),
    softplus: lambda u: sp.log(1 + sp.exp(u)),
    Phi: lambda u: (1 + sp.erf(u / sp.sqrt(2))) / 2,
}
_KNOWN = {
    sigmoid: softplus,
    sp.tanh: lambda u: sp.log(sp.cosh(u)),
    Phi: lambda u: u * Phi(u) + sp.exp(-(u**2) / 2) / sp.sqrt(2 * sp.pi),
}
"""Antiderivatives that SymPy would give in a form that cancels in a tail."""
_NAMES = ("exp", "log", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
_BOTH_WAYS: dict[str, Any] = {
    **{name: getattr(sp, name) for name in (*_NAMES, "sech", "erf", "erfc", "sign")},
    **{"sigmoid": sigmoid, "softplus": softplus, "Phi": Phi, "abs": sp.Abs, "max": sp.Max, "min": sp.Min},
    **{"<": sp.Lt, "<=": sp.Le, ">": sp.Gt, ">=": sp.Ge, "==": sp.Eq, "!=": sp.Ne},
    **{"and": sp.And, "or": sp.Or, "not": sp.Not},
}
_ONE_WAY: dict[str, Callable[..., Any]] = {
    "+": sp.Add,
    "*": sp.Mul,
    "^": sp.Pow,
    "-": lambda a, b: a - b,
    "/": lambda a, b: a / b,
    "neg": lambda u: -u,
    "sqrt": sp.sqrt,
    "log1p": lambda u: sp.log(1 + u),
    "expm1": lambda u: sp.exp(u) - 1,
    "relu": lambda u: sp.Max(u, 0),
    "step": lambda u: sp.Piecewise((1, u > 0), (0, True)),
    "clip": lambda u, low, high: sp.Min(sp.Max(u, low), high),
    "silu": lambda u: u * sigmoid(u),
    "gelu": lambda u: u * Phi(u),
}


def to_sympy(tree: Tree, as_condition: bool = False) -> Any:
    op, args, value = tree
    match op:
        case "z":
            return z
        case "number":
            return sp.Rational(*value)
        case "constant":
            return {"pi": sp.pi, "e": sp.E}[value]
        case "knob":
            index, is_positive = value
            return sp.Symbol(f"k{index:03d}", **{"positive" if is_positive else "real": True})
        case "where":
            return sp.Piecewise((to_sympy(args[1]), to_sympy(args[0], True)), (to_sympy(args[2]), True))
    result = (_BOTH_WAYS | _ONE_WAY)[op](*(to_sympy(arg, op in ("and", "or", "not")) for arg in args))
    return result if as_condition or isinstance(result, sp.Expr) else sp.Piecewise((1, result), (0, True))


def integral(slope: Any) -> Any:
    """Integrate from 0 to z, term by term, so that the result keeps the structure of the slope."""
    if slope.has(sp.Piecewise, sp.Abs, sp.Max, sp.Min, sp.sign):
        return _piece_by_piece(sp.piecewise_fold(slope.rewrite(sp.Piecewise)))
    factor, rest = slope.as_independent(z, as_Add=False)
    if rest.is_Add:
        return _product(factor, sp.Add(*map(integral, rest.args)))
    if rest.func in _KNOWN and not (rate := rest.args[0].diff(z)).has(z):
        whole, factor = _KNOWN[rest.func](rest.args[0]), factor / rate
    else:
        for function, spelled in _SPELLED_OUT.items():
            rest = rest.replace(function, spelled)
        whole = sp.integrate(rest, z, conds="none")
        scale, whole = whole.as_independent(z, as_Add=False)
        factor *= scale
    return _product(factor, whole - whole.subs(z, 0))


def _product(factor: Any, rest: Any) -> Any:
    """Multiply without distributing a number over a sum, which SymPy would do by default."""
    return sp.Mul(factor, rest, evaluate=False) if rest.is_Add and factor.is_Number and factor != 1 else factor * rest


def _piece_by_piece(slope: Any) -> Any:
    """Integrate a piecewise slope. Each piece gets the constant that joins it to its neighbour nearer to 0."""
    roots = {root for test in slope.atoms(sp.Rel) for root in sp.solve(test.lhs - test.rhs, z)}
    periodic = any(test.has(sp.sin, sp.cos, sp.tan) for test in slope.atoms(sp.Rel))
    if periodic or not roots:
        raise ValueError("the pieces cannot be listed")
    cuts = sorted({sp.S.Zero, *roots})  # Sorting raises if their order depends on a knob.
    inside = [cuts[0] - 1, *((low + high) / 2 for low, high in itertools.pairwise(cuts)), cuts[-1] + 1]
    pieces = [integral(_piece_at(slope, point)) for point in inside]
    middle = cuts.index(0)
    outwards = [(i, i - 1, cuts[i - 1]) for i in range(middle + 2, len(pieces))]
    for own, inner, cut in outwards + [(i, i + 1, cuts[i]) for i in range(middle - 1, -1, -1)]:
        pieces[own] += sp.expand((pieces[inner] - pieces[own]).subs(z, cut))
    changes = [
        (left, z <= cut) for (left, right), cut in zip(itertools.pairwise(pieces), cuts, strict=True) if left != right
    ]
    return sp.Piecewise(*changes, (pieces[-1], True))


def _piece_at(slope: Any, point: Any) -> Any:
    return slope.xreplace({test: sp.true if test.subs(z, point) else sp.false for test in slope.atoms(sp.Rel)})


def from_sympy(found: Any) -> Tree:
    if found.is_Symbol:
        return ["z", [], None] if found == z else ["knob", [], int(found.name[1:])]
    if found in (sp.pi, sp.E):
        return ["constant", [], "pi" if found == sp.pi else "e"]
    if found.is_Rational and (found.is_Integer or 10**20 % found.q == 0):
        return ["number", [], float(found)]
    if found.is_Add:
        first, *others = sorted(found.args, key=_term_order)
        tree = from_sympy(first)
        for term in others:
            op, size = ("-", _negated(term)) if _is_negative(term) else ("+", term)
            tree = _node(op, tree, from_sympy(size))
        return tree
    if found.is_Mul or found.is_Rational or (found.is_Pow and found.exp.is_negative):
        return _fraction(found)
    if found.is_Pow:
        base, exponent = map(from_sympy, found.args)
        return _node("sqrt", base) if found.exp == sp.S.Half else _node("^", base, exponent)
    if isinstance(found, sp.Piecewise):
        (value, condition), *rest = found.args
        return _node("where", from_sympy(condition), from_sympy(value), from_sympy(sp.Piecewise(*rest)))
    return _node({function: name for name, function in _BOTH_WAYS.items()}[found.func], *map(from_sympy, found.args))


def _node(op: str, *args: Tree) -> Tree:
    return [op, list(args), None]


def _is_negative(term: Any) -> bool:
    return bool(term.as_coeff_Mul()[0].is_negative)


def _negated(term: Any) -> Any:
    scale, rest = term.as_coeff_Mul()
    return _product(-scale, rest)


def _term_order(term: Any) -> tuple[Any, ...]:
    return _is_negative(term), not term.has(z), sp.count_ops(term), sp.default_sort_key(term)


def _fraction(found: Any) -> Tree:
    scale, rest = found.as_coeff_Mul()
    is_decimal = 10**20 % scale.q == 0 and (abs(scale.p) != 1 or scale.q > 4)
    top, bottom = ([abs(scale)], []) if is_decimal else ([abs(sp.Integer(scale.p))], [sp.Integer(scale.q)])
    for factor in sorted(sp.Mul.make_args(rest), key=lambda part: (part.has(z), sp.count_ops(part), str(part))):
        is_below = factor.is_Pow and factor.exp.is_negative
        (bottom if is_below else top).append(1 / factor if is_below else factor)
    above, below = ([from_sympy(factor) for factor in side if factor != 1] for side in (top, bottom))
    above = above or [["number", [], 1.0]]
    above[0] = _node("neg", above[0]) if scale.is_negative else above[0]
    return _node("/", _multiplied(above), _multiplied(below)) if below else _multiplied(above)


def _multiplied(factors: list[Tree]) -> Tree:
    return factors[0] if len(factors) == 1 else _node("*", _multiplied(factors[:-1]), factors[-1])


def main() -> None:
    if hasattr(signal, "setitimer"):
        # Counting processor time gives the same answer on a busy machine. The signal's default action ends the process.
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
    try:
        answer = from_sympy(integral(to_sympy(json.loads(sys.argv[1]))))
    except Exception:
        answer = None  # SymPy gives up in many ways, and an answer may hold a function that formulas lack.
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
