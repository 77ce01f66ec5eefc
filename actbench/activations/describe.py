"""Activations as plain data, for listings and for reports that run without JAX."""

import math

import numpy as np

from actbench.activations.catalogue import ACTIVATIONS
from actbench.activations.curve import Curve
from actbench.activations.declare import settle
from actbench.activations.definition import Activation, Definition
from actbench.records import Shape


def describe_catalogue() -> list[dict[str, str]]:
    """The name, kind, knobs and formula of each activation, with users' own last."""
    return [describe(settle(definition)) for definition in ACTIVATIONS.values()]


def describe(definition: Definition) -> dict[str, str]:
    knobs = [
        f"{name}={knob.default:g}" + (f" ({knob.rule(name)})" if math.isfinite(min(-knob.low, knob.high)) else "")
        for name, knob in definition.knobs.items()
    ]
    options = [f"{name}={default!r}" for name, default in definition.options.items()]
    formula = definition.formula
    if definition.kind == "gated" and not formula.startswith("f("):
        formula = f"f(g, u) = {formula}" if formula else "f(g, u)"
    return {
        "name": definition.name,
        "kind": "gated" if definition.gated else definition.kind,
        "knobs": ", ".join(knobs + options + ["learned"] * definition.learn),
        "formula": formula,
    }


def sample_shape(activation: Activation, z: np.ndarray | None = None) -> Shape:
    """Sample the values and slopes, by default at 101 points of [-5, 5].

    A vector activation is given two channels, with the second held at 0, and the first is sampled. A function of two
    inputs is sampled in g at u = 1.
    """
    z = np.linspace(-5, 5, 101).round(6) if z is None else z
    curve = Curve(activation)
    if activation.definition.kind == "vector":
        value, above, below = (curve.rows(np.stack([z + h, 0 * z], axis=1))[:, 0] for h in (0, 1e-3, -1e-3))
        slope = (above - below) / 2e-3
    else:
        value, slope = curve.value(z), curve.slope(z)
    return Shape(z=tuple(z.tolist()), value=rounded(value), slope=rounded(slope))


def rounded(values: np.ndarray, digits: int = 6) -> tuple[float | None, ...]:
    """Round numbers for storing in a record, with None for those that are not finite."""
    return tuple(float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values.tolist())
