"""Integrates a slope with f(0) = 0, in closed form where possible, and then checks and describes the result."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from actbench.activations import ACTIVATIONS, Activation, Knob
from actbench.activations.curve import Curve
from actbench.errors import InputError, concerning
from actbench.formulas.define import definition_of, knobs_of, spell
from actbench.formulas.design.closed import NoClosedForm, asking_sympy, table_of, verify
from actbench.formulas.design.plugin import plugin_source, require_identifier
from actbench.formulas.design.requirements import Wishes, judge
from actbench.formulas.parser import MAX_LENGTH, parse
from actbench.formulas.printing import to_text
from actbench.formulas.rewrite import stabilise
from actbench.formulas.tree import Node, call, has, knob_names, rebuild, substitute
from actbench.formulas.typeset import to_latex
from actbench.lab import check
from actbench.lab.anatomy import anatomy
from actbench.lab.inspection import gaussian_moments
from actbench.records.design import Design

_LONGEST_WAIT = 600


class Integrated(NamedTuple):
    tree: Node
    activation: Activation
    obstacle: str | None
    """Why there is no closed form."""


def design(
    slope_text: str,
    values: Mapping[str, float],
    ranges: Mapping[str, Any] | None = None,
    wishes: Wishes | None = None,
    name: str | None = None,
    seconds: float = 3.0,
) -> Design:
    """Design an activation from its slope. `seconds` is the processor time that SymPy gets, and 0 skips it."""
    if not 0 <= seconds <= _LONGEST_WAIT:
        raise InputError(f"--time-limit must be between 0 and {_LONGEST_WAIT} seconds")
    if name is not None:
        require_identifier(name, [key for key, found in ACTIVATIONS.builtin.items() if found.reserved])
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
        requirements=tuple(judge(wishes or Wishes(), curve, parts)),
        notes=tuple(_notes(slope, values, obstacle)) if obstacle else (),
        plugin=plugin_source(name or "designed", tree, slope, knobs),
    )


def integrate(slope: Node, knobs: Mapping[str, Knob], seconds: float) -> Integrated:
    """Integrate in closed form if SymPy finds one in time that agrees with quadrature, and otherwise numerically."""
    if not seconds:
        return _numerical(slope, knobs, "SymPy was not asked")
    try:
        with asking_sympy(rebuild(slope, _as_sigmoid), knobs, seconds) as answer:
            definition_of(call("integral", slope), knobs)  # It refuses a slope that has no integral.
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
    return Activation(definition_of(tree, knobs), {name: knob.default for name, knob in knobs.items()})
