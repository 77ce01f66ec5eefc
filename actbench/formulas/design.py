"""This module designs an activation from its derivative, which the user gives as `--slope`.

The slope is integrated with f(0) = 0, in closed form where possible. The result is then checked and described, and
written as a plugin file that a person can read and edit.

SymPy's closed form is used only if it passes the checker and agrees with quadrature within 1e-5 of the value plus 1e-7.
That is tested on 2,000 inputs out to 1e6 in size: in float32 at the given knobs, and in float64 with each knob moved.
Requirements are judged from samples, which are evidence and not proof.
"""

import contextlib
import json
import keyword
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actbench.activations import Activation, Knob
from actbench.activations.curve import Curve
from actbench.errors import InputError, concerning
from actbench.formulas.define import definition_of, knobs_of, prepared
from actbench.formulas.evaluation import BUILT_INS, UNARY, constant_value
from actbench.formulas.integral import Integral, integral_at
from actbench.formulas.parser import MAX_LENGTH, parse
from actbench.formulas.rewrite import stabilise
from actbench.formulas.tree import (
    ATOM,
    COMPARISON,
    COMPARISONS,
    POWER,
    SIGN,
    SUM,
    Node,
    call,
    digits,
    has,
    knob_names,
    level,
    rebuild,
    substitute,
    to_text,
    walk,
)
from actbench.formulas.typeset import to_latex
from actbench.lab import check
from actbench.lab.anatomy import anatomy, limit
from actbench.lab.inspection import gaussian_moments
from actbench.records.lab import Anatomy, Bound, Design, Requirement

RELATIVE, ABSOLUTE = 1e-5, 1e-7
"""A closed form in float32 may differ from quadrature by this share of its value, plus this much."""
_LONGEST_WAIT = 600
_SECONDS_TO_START = 30
_WORKER = Path(__file__).with_name("symbolic.py")
_SIZES = np.concatenate([np.geomspace(1e-6, 1e6, 600), np.linspace(0.01, 20, 400)])
_INPUTS = np.concatenate([_SIZES, -_SIZES]).astype(np.float32).astype(np.float64)
_SLACK = 2e-6
"""The tolerance of each comparison. The measured figures are rounded to six decimals."""

_CALLS = {name: f"jnp.{name}" for name in UNARY if name != "sech"} | {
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
_PLAIN = {"z", "number", "constant", "knob", "neg", "+", "-", "*", "/", "^", *COMPARISONS, *_CALLS, *_HELPERS}
"""The operations that a plugin can spell in plain jax.numpy."""
_TAKEN = ("actbench", "jax", "jnp", "math", "dtype", "text", "either", "formula", "gated", "float", *_HELPERS)
"""The names that a plugin file uses itself, or that no activation may have."""


class NoClosedForm(Exception):
    """No usable closed form was found. The message gives the reason."""


@dataclass(frozen=True)
class Wishes:
    """The requirements that the user sets on a design. Each is named after its command-line option."""

    min_slope: float | None = None
    max_slope: float | None = None
    left_slope: float | None = None
    right_slope: float | None = None
    max_curvature: float | None = None
    monotonic: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not math.isfinite(value):
                raise InputError(f"--{name.replace('_', '-')} must be a finite number")


class Integrated(NamedTuple):
    """The integral of a slope, as a tree and as an activation."""

    tree: Node
    activation: Activation
    obstacle: str | None
    """The reason why there is no closed form, or None if the tree is one."""


def design(
    slope_text: str,
    values: Mapping[str, float],
    ranges: Mapping[str, Any] | None = None,
    wishes: Wishes | None = None,
    name: str | None = None,
    seconds: float = 3.0,
) -> Design:
    """Design an activation from its derivative.

    Args:
        slope_text: The derivative, as a formula in z.
        values: The value of each knob in that formula.
        ranges: The open interval (low, high) of any knob that has one.
        wishes: The requirements to test.
        name: The activation's label, and the name of its plugin function. It may hide a built-in.
        seconds: The processor time that SymPy gets to find a closed form. With 0 the integral is numerical.

    Returns:
        The formula, its anatomy, the result of `check`, which requirements hold, and the source of a plugin.
    """
    if not 0 <= seconds <= _LONGEST_WAIT:
        raise InputError(f"--time-limit must be between 0 and {_LONGEST_WAIT} seconds")
    if name is not None:
        require_identifier(name)
    with concerning("--slope"):
        slope = parse(slope_text, values)
        if has(slope, "integral"):
            raise InputError("a slope cannot hold an integral")
        knobs = knobs_of(slope, values, ranges or {})
        if len(to_text(slope)) > MAX_LENGTH - len("integral()"):
            raise InputError(f"its integral would have over {MAX_LENGTH:,} characters, which is the limit")
        # The integral adds a level, which must fit the depth limit too.
        parse(to_text(call("integral", slope)), values)
    tree, activation, obstacle = integrate(slope, knobs, seconds)
    report = check(activation, "f")
    if not (obstacle or report.passed):
        fault = next(finding.what for finding in report.findings if finding.level == "fault")
        tree, activation, obstacle = _numerical(slope, knobs, f"SymPy's closed form fails the checker ({fault})")
        report = check(activation, "f")
    curve = Curve(activation)
    parts = anatomy(curve)
    return Design(
        slope=to_text(slope),
        formula=to_text(tree),
        latex=to_latex(tree),
        activation=spell(tree, knobs, name),
        closed_form=obstacle is None,
        knobs={key: knob.default for key, knob in knobs.items()},
        anatomy=parts,
        gaussian=gaussian_moments(curve),
        check=report,
        requirements=tuple(assess(wishes or Wishes(), curve, parts)),
        notes=tuple(_notes(slope, values, obstacle)) if obstacle else (),
        plugin=plugin_source(name or "designed", tree, slope, knobs),
    )


def integrate(slope: Node, knobs: Mapping[str, Knob], seconds: float) -> Integrated:
    """Integrate in closed form if SymPy finds one in time that agrees with quadrature, and otherwise numerically."""
    if not seconds:
        return _numerical(slope, knobs, "SymPy was not asked")
    try:
        with asking_sympy(rebuild(slope, _as_sigmoid), knobs, seconds) as answer:
            definition_of(call("integral", slope), knobs)  # This refuses a slope that has no integral.
            tree = answer()
        if knob_names(tree) != list(knobs) or not has(tree, "z"):
            raise NoClosedForm("SymPy's closed form lacks the input or a knob")
        activation = _activation(tree, knobs)
        verify(activation, slope)
    except NoClosedForm as obstacle:
        return _numerical(slope, knobs, str(obstacle))
    return Integrated(tree, activation, None)


def _numerical(slope: Node, knobs: Mapping[str, Knob], obstacle: str) -> Integrated:
    """Fall back to a numerical integral, with the knobs replaced by their values.

    Each value of a knob needs its own table and compilation, so checking extreme knobs would be slow.
    """
    tree = call("integral", slope)
    fixed = substitute(tree, {name: knob.default for name, knob in knobs.items()})
    return Integrated(tree, _activation(fixed, {}), obstacle)


def _notes(slope: Node, values: Mapping[str, float], obstacle: str) -> Iterator[str]:
    yield f"{obstacle}, so the integral is numerical."
    if values:
        yield "It was checked at these knobs only. `actbench check` also tries extreme ones."
    if math.isfinite(reach := table_of(substitute(slope, values), {}).reach):
        yield f"The slope oscillates. Beyond |z| = {reach:g} the value follows its trend and not its turns."


def _as_sigmoid(node: Node) -> Node:
    """Rewrite a spelled-out sigmoid, such as 1 / (1 + exp(-z)), so that it gets the stable antiderivative softplus."""
    if node.op in ("/", "^") and has(node, "exp") and has(stable := stabilise(node), "sigmoid", "tanh"):
        return stable
    return node


def _activation(tree: Node, knobs: Mapping[str, Knob]) -> Activation:
    definition = definition_of(tree, knobs)
    return Activation(definition, definition.defaults)


@contextlib.contextmanager
def asking_sympy(slope: Node, knobs: Mapping[str, Knob], seconds: float) -> Iterator[Callable[[], Node]]:
    """Start SymPy on the slope in a process of its own, and give a function that waits for its answer."""
    names = list(knobs)

    def encode(node: Node) -> list[Any]:
        value = node.value
        if node.op == "number":
            value = Fraction(repr(value)).as_integer_ratio()
        elif node.op == "knob":
            value = names.index(value), knobs[value].low >= 0
        return [node.op, [encode(arg) for arg in node.args], value]

    def decode(op: str, args: list[Any], value: Any) -> Node:
        return Node(op, tuple(decode(*arg) for arg in args), names[value] if op == "knob" else value)

    def answer() -> Node:
        try:
            output, _ = process.communicate(timeout=_SECONDS_TO_START + 10 * seconds)
        except subprocess.TimeoutExpired:
            output = ""
        if not output or (tree := json.loads(output)) is None:
            within = "in the functions that formulas have" if output else f"within {seconds:g} s"
            raise NoClosedForm(f"SymPy found no closed form {within}")
        try:
            return parse(to_text(decode(*tree)), names)
        except InputError:
            raise NoClosedForm("SymPy's closed form is beyond the limits of a formula") from None

    # -P keeps a file in the current folder from standing in for a library.
    command = [sys.executable, "-P", str(_WORKER), json.dumps(encode(slope)), str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield answer
        finally:
            process.kill()


def table_of(slope: Node, knobs: Mapping[str, float]) -> Integral:
    return integral_at(prepared(call("integral", slope)).args[0], knobs, learned=False)


def verify(closed: Activation, slope: Node) -> None:
    """Raise NoClosedForm unless the closed form agrees with quadrature.

    It is compared in float32 at the knobs given, and in float64 with each knob changed, since knobs may be tuned or
    learned.
    """
    curves = [Curve(closed, "float32"), Curve(closed)]
    for name, value in closed.knobs.items():
        knob = closed.definition.knobs[name]
        tried = 0.7 * value or 0.3, (value + knob.low) / 2, (value + knob.high) / 2
        moved = next(other for other in tried if knob.low < other < knob.high)
        curves.append(Curve(closed).at(**{name: moved}))
    for curve in curves:
        table = table_of(slope, curve.activation.knobs)
        z = _INPUTS[np.abs(_INPUTS) < table.reach]
        got, true = curve.value(z), table.on_host(z)
        with np.errstate(all="ignore"):
            wrong = (np.abs(true) < 1e30) & ~(np.abs(got - true) <= RELATIVE * np.abs(true) + ABSOLUTE)
        if wrong.any():
            at = np.flatnonzero(wrong)[np.argmin(np.abs(z[wrong]))]
            raise NoClosedForm(
                f"SymPy's closed form gives {got[at]:.7g} in {curve.dtype} at z = {z[at]:.4g}, "
                f"where quadrature gives {true[at]:.7g}"
            )


def assess(wishes: Wishes, curve: Curve, parts: Anatomy) -> Iterator[Requirement]:
    """Yield for each of the user's requirements whether it holds, and what was measured."""
    least, greatest = parts.slope_range
    for wanted, bound, sign, word in ((wishes.min_slope, least, -1, "least"), (wishes.max_slope, greatest, 1, "most")):
        if wanted is not None:
            holds = bound.value is not None and _at_most(sign * bound.value, sign * wanted)
            yield Requirement(asked=f"slope at {word} {wanted:g}", holds=holds, found=_describe(bound))
    for wanted, side in ((wishes.left_slope, -1), (wishes.right_slope, 1)):
        if wanted is not None:
            end = limit(curve.slope, side)
            holds = isinstance(end, float) and _at_most(end, wanted) and _at_most(wanted, end)
            found = f"{end:.6g}" if isinstance(end, float) else "no limit" if end == "none" else end
            yield Requirement(asked=f"slope tends to {wanted:g} at {side * math.inf:+}", holds=holds, found=found)
    if wishes.monotonic:
        found = parts.monotonicity or "it rises and falls"
        yield Requirement(asked="monotonic", holds=parts.monotonicity is not None, found=found)
    if (wanted := wishes.max_curvature) is not None:
        peak = parts.curvature_peak
        holds = not parts.breaks and peak.value is not None and _at_most(abs(peak.value), wanted)
        found = f"a {parts.breaks[0].kind} at {parts.breaks[0].z:.6g}" if parts.breaks else _describe(peak)
        yield Requirement(asked=f"curvature at most {wanted:g} in size", holds=holds, found=found)


def _at_most(value: float, bound: float) -> bool:
    return value <= bound + _SLACK * max(1, abs(bound))


def _describe(bound: Bound) -> str:
    if bound.value is None:
        return "unbounded"
    return f"{bound.value:.6g}" + (" in the limit" if bound.z is None else f" at z = {bound.z:.6g}")


def spell(tree: Node, knobs: Mapping[str, Knob], name: str | None) -> str:
    """Return the text that spells this formula in a config."""
    ends = {key: ["None" if end is None else digits(end) for end in knob.ends] for key, knob in knobs.items()}
    ranges = ", ".join(f"{key}=({', '.join(ends[key])})" for key, knob in knobs.items() if knob.is_bounded)
    parts = [f'"{to_text(tree)}"', *(f"{key}={digits(knob.default)}" for key, knob in knobs.items())]
    parts += [f"ranges=dict({ranges})"] * bool(ranges) + [f'name="{name}"'] * bool(name)
    return f"formula({', '.join(parts)})"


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
    ranges = ", ".join(f'"{key}": {knob.ends}' for key, knob in knobs.items() if knob.is_bounded)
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
    args, own = node.args, level(node)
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
            branches = ", ".join(f"lambda z: {_python(branch)}" for branch in args[1:])
            return f"either({_python(args[0], COMPARISON)}, {branches}, z)"
        case op if own < ATOM:
            text = f"{_python(args[0], max(own, SUM))} {op} {_python(args[1], own + 1)}"
        case op:
            is_constant = hasattr(math, op) and not has(node, "z", "knob", *BUILT_INS)
            text = f"{f'math.{op}' if is_constant else _CALLS.get(op, op)}({', '.join(map(_python, args))})"
    return f"({text})" if own < floor else text
