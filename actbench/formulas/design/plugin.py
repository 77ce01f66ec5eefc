"""This module writes a designed activation as a plugin file."""

import keyword
import math
import re
from collections.abc import Mapping

from actbench.activations import Knob
from actbench.errors import InputError
from actbench.formulas import tree as printing
from actbench.formulas.evaluation import UNARY, catalogue, constant_value
from actbench.formulas.rewrite import stabilise
from actbench.formulas.tree import ATOM, COMPARISON, COMPARISONS, POWER, SIGN, SUM, Node, has, rebuild, to_text, walk

_CALLS = {name: f"jnp.{name}" for name in UNARY} | {
    **{name: f"jax.nn.{name}" for name in ("sigmoid", "softplus")},
    **{name: f"jax.scipy.special.{name}" for name in ("erf", "erfc")},
    **{"Phi": "jax.scipy.special.ndtr", "tanh": "jnp.tanh", "logaddexp": "jnp.logaddexp"},
}
_HELPERS = {
    "centred_softplus": '''def centred_softplus(u):
    """softplus(u) - log 2, which near 0 would cancel."""
    near = jnp.log1p(jnp.expm1(jnp.clip(u, -2, 2)) / 2)
    return jnp.where(jnp.abs(u) < 1, near, jax.nn.softplus(u) - math.log(2))''',
    "log_cosh": '''def log_cosh(u):
    """Without overflow, and without cancellation near 0."""
    near = jnp.log1p(2 * jnp.sinh(jnp.clip(u, -2, 2) / 2) ** 2)
    return jnp.where(jnp.abs(u) < 1, near, jnp.logaddexp(u, -u) - math.log(2))''',
    "where": '''def either(condition, first, second, z):
    """first(z) where the condition holds, else second(z). An unused branch sends no gradient back, not even NaN."""
    held = jax.lax.stop_gradient(z)
    chosen = jnp.where(condition, first(jnp.where(condition, z, held)), second(jnp.where(condition, held, z)))
    return jnp.where(jnp.isnan(z), z, chosen)''',
}
_PLAIN = {"z", "number", "constant", "knob", "neg", "+", "-", "*", "/", "^", *COMPARISONS, *_CALLS, *_HELPERS} - {
    "sech"
}
"""The operations that a plugin can spell in plain jax.numpy."""
_TAKEN = ("actbench", "jax", "jnp", "math", "dtype", "text", "either", "formula", "gated", "float", *_HELPERS)
"""The names that a plugin file uses itself, or that no activation may have."""


def require_identifier(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,59}", name, re.ASCII) or keyword.iskeyword(name) or name in _TAKEN:
        raise InputError(f"--name {name!r} cannot name a new activation. Use a word such as my_act.")


def plugin_source(name: str, tree: Node, slope: Node, knobs: Mapping[str, Knob]) -> str | None:
    """Return the source of the plugin: plain jax.numpy if possible, and otherwise a call of the formula.

    The result is None if a knob's name clashes with a name that the file uses.
    """
    if knobs.keys() & set(_TAKEN):
        return None
    stable = _stable_keeping_constants(tree)
    ops = {node.op for node in walk(stable)}
    if ops <= _PLAIN:
        helpers = [text for op, text in _HELPERS.items() if op in ops]
        body = [
            "dtype = z.dtype",
            "z = z.astype(jnp.promote_types(dtype, jnp.float32))  # Half precision would overflow and cancel.",
            f"return ({_python(stable)}).astype(dtype)",
        ]
    else:
        helpers, values = [], "".join(f", {key}={{float({key})}}" for key in knobs)
        body = [
            "# actbench compiles this text. Each setting of the knobs is compiled anew, so they cannot be learned.",
            f"""text = {"f" * bool(knobs)}'formula("{to_text(tree)}"{values})'""",
            "return actbench.get_activation(text)(z)",
        ]
    ends = {key: [end if math.isfinite(end) else None for end in (knob.low, knob.high)] for key, knob in knobs.items()}
    ranges = ", ".join(f'"{key}": ({low}, {high})' for key, (low, high) in ends.items() if (low, high) != (None, None))
    function = [
        f"@actbench.activation({f'ranges={{{ranges}}}, ' * bool(ranges)}zero_at_zero=True)",
        f"def {name}({', '.join(['z', *(f'{key}={knob.default!r}' for key, knob in knobs.items())])}):",
        *(f"    {line}" for line in (f'"""{to_text(tree)}."""', *body)),
    ]
    code = "\n\n\n".join([*helpers, "\n".join(function)])
    libraries = ["import jax"] * ("jax." in code) + ["import jax.numpy as jnp"] * ("jnp." in code)
    heads = [
        f'"""{name}: the function with f(0) = 0 whose slope is {to_text(slope)}."""',
        "import math" * ("math." in code),
        "\n".join(libraries),
        "import actbench",
    ]
    return "\n\n".join(filter(None, heads)) + f"\n\n\n{code}\n"


def _stable_keeping_constants(tree: Node) -> Node:
    """Stabilise the tree, then restore the spelling of constants, such as sqrt(pi), that became plain numbers."""
    spelled = {constant_value(node): node for node in walk(tree) if node.args and constant_value(node)}
    return rebuild(stabilise(tree), lambda node: spelled.get(node.value, node) if node.op == "number" else node)


def _python(node: Node, floor: int = SUM) -> str:
    args, own = node.args, printing.level(node)
    match node.op:
        case "z" | "number" | "knob":
            text = to_text(node)
        case "constant":
            text = f"math.{node.value}"
        case "neg":
            text = f"-{_python(args[0], POWER)}"
        case "^":
            text = f"{_python(args[0], ATOM)} ** {_python(args[1], SIGN)}"
        case "where":
            return (
                f"either({_python(args[0], COMPARISON)}, lambda z: {_python(args[1])}, lambda z: {_python(args[2])}, z)"
            )
        case op if own < ATOM:
            text = f"{_python(args[0], max(own, SUM))} {op} {_python(args[1], own + 1)}"
        case op:
            is_constant = hasattr(math, op) and not has(node, "z", "knob", *catalogue())
            text = f"{f'math.{op}' if is_constant else _CALLS.get(op, op)}({', '.join(map(_python, args))})"
    return f"({text})" if own < floor else text
