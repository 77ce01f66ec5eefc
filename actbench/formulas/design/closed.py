"""Asks SymPy for a closed form of the integral, and verifies its answer against numerical quadrature."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from actbench.activations import Activation, Knob
from actbench.activations.curve import Curve
from actbench.errors import InputError
from actbench.formulas.compiling import prepared
from actbench.formulas.integral import Integral, integral_at
from actbench.formulas.parser import parse
from actbench.formulas.printing import to_text
from actbench.formulas.tree import Node, call

RELATIVE, ABSOLUTE = 1e-5, 1e-7
"""A closed form in float32 may differ from quadrature by this share of its value, plus this much."""
_SECONDS_TO_START = 30
_WORKER = Path(__file__).with_name("symbolic.py")
_SIZES = np.concatenate([np.geomspace(1e-6, 1e6, 600), np.linspace(0.01, 20, 400)])
_INPUTS = np.concatenate([_SIZES, -_SIZES]).astype(np.float32).astype(np.float64)


class NoClosedForm(Exception):
    """No usable closed form was found. The message gives the reason."""


@contextlib.contextmanager
def asking_sympy(slope: Node, knobs: Mapping[str, Knob], seconds: float) -> Iterator[Callable[[], Node]]:
    """Start SymPy, and give a function that waits for its answer."""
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
        moved = next(
            v for v in (0.7 * value or 0.3, (value + knob.low) / 2, (value + knob.high) / 2) if knob.low < v < knob.high
        )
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
