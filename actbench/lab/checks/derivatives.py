"""Compares autodiff with finite differences in float64, and reports the corners and jumps that have no derivative."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import precision
from actbench.activations.definition import call_with
from actbench.errors import brief
from actbench.lab.breaks import Function, near
from actbench.lab.checks.subject import MOST_BREAKS, Subject, finding
from actbench.lab.differences import Derivative, differentiate, slope_of
from actbench.records.lab import Finding

WRONG_RULE = "A custom derivative or a stop_gradient does not match the value."
_TIE = (
    "Two kinks cancel in the value here but not under autodiff, which picks a side for each max, min or abs. "
    "Choose the branch once, with a single jnp.where."
)


def slope(subject: Subject) -> Iterator[Finding]:
    z, curve = subject.inputs, subject.exact
    got, estimate = curve.slope(z), slope_of(curve.value, z, curve.epsilon, subject.size)
    wrong = estimate.contradicts(got)
    if wrong.any():
        isolated = np.isin(z[wrong], subject.special).all()
        at = _clearest(wrong, got, estimate, z)
        what = f"{subject.found('slope', z[at], got[at])}, but differences give {estimate.slope[at]:.6g}"
        yield finding("fault", "slope", what, _TIE if isolated else WRONG_RULE, z[at], "float64")
    elif not (got.any() or subject.activation.two_inputs):
        yield finding("note", "slope", "the slope is 0 everywhere, so no gradient reaches earlier layers")


def curvature(subject: Subject) -> Iterator[Finding]:
    curve = subject.exact
    yield from _second_derivative(subject, subject.called("second derivative"), curve.curvature, curve.slope)
    if subject.activation.two_inputs:
        yield from _second_derivative(subject, "mixed second derivative", curve.mixed_curvature, curve.held_slope)


def _second_derivative(subject: Subject, name: str, second: Function, first: Function) -> Iterator[Finding]:
    z = subject.inputs
    try:
        got = second(z)
    except Exception as error:
        yield finding("warning", "curvature", f"autodiff gives no {name}: {brief(error)}")
        return
    estimate = slope_of(first, z, subject.exact.slope_epsilon, subject.size)
    wrong = estimate.contradicts(got) | (~np.isfinite(got) & (estimate.error < 1e-3) & (np.abs(z) < 100))
    if wrong.any():
        # Training almost never meets one exact input, so an error there is only a warning.
        isolated = np.isin(z[wrong], subject.special).all()
        at = _clearest(wrong, got, estimate, z)
        what = f"the {name} at {subject.at(z[at])} is {got[at]:.6g}, but differences give {estimate.slope[at]:.6g}"
        cause = "Autodiff takes another branch at this one input." if isolated else WRONG_RULE
        yield finding("warning" if isolated else "fault", "curvature", what, cause, z[at], "float64")


def knob_slopes(subject: Subject) -> Iterator[Finding]:
    if not subject.activation.traceable_knobs:
        knobs = "fixed knobs" if subject.activation.learn else "knobs"
        what = f"the function needs its {knobs} as Python numbers, so they cannot be learned, and each value recompiles"
        yield finding("note", "knob slopes", what)
    z, curve = subject.inputs, subject.exact
    for name in subject.activation.traced_knobs:
        got, estimate = curve.knob_slope(z, name), in_knob(subject, name, z)
        wrong, where = estimate.contradicts(got), f"the derivative in {name} at"
        if wrong.any():
            at = _clearest(wrong, got, estimate, z)
            what = f"{where} {subject.at(z[at])} is {got[at]:.6g}, but differences give {estimate.slope[at]:.6g}"
            yield finding("fault", "knob slopes", what, WRONG_RULE, z[at], "float64")
        single = subject.in_dtype("float32").knob_slope(z, name)
        for at in np.flatnonzero(
            ~np.isfinite(single) & (np.abs(estimate.slope) < 1e30) & (np.abs(curve.value(z)) < 1e30)
        )[:1]:
            what = f"{where} {subject.at(z[at])} is {single[at]} in float32, not {estimate.slope[at]:.6g}"
            cause = "A pole, a logarithm of 0 or an overflow lies on the knob's path. It matters with learn=True."
            yield finding(
                "fault" if name in subject.activation.learned else "warning",
                "knob slopes",
                what,
                cause,
                z[at],
                "float32",
            )


def in_knob(subject: Subject, name: str, z: np.ndarray) -> Derivative:
    """Finite differences in a knob, with steps that stay inside its range.

    If z is a matrix, each row's outputs are summed with the weights of `Curve.knob_rows`.
    """
    value, knob = subject.activation.knobs[name], subject.definition.knobs[name]
    scale = min(max(abs(value), 1), value - knob.low, knob.high - value)

    def at(t: float) -> np.ndarray:
        curve = subject.exact.at(**{name: value + t * scale})
        return curve.value(z) if z.ndim == 1 else curve.rows(z) @ np.arange(1, z.shape[1] + 1)

    size = subject.size + np.abs(z).reshape(len(z), -1).max(axis=1)
    return differentiate(lambda ts: np.stack([at(t) for t in ts.tolist()]), scale, subject.exact.epsilon, size)


def declared_slope(subject: Subject) -> Iterator[Finding]:
    assert subject.definition.slope is not None
    z = subject.inputs[np.abs(subject.inputs) < 100]
    z = z[~near(z, [found.z for found in subject.breaks], 1e-6)]
    axis, two_inputs = subject.exact.axis, subject.activation.two_inputs
    with precision():
        inputs = [jnp.asarray(z), jnp.full(z.shape, subject.exact.held)][: 1 + two_inputs]
        declared = call_with(subject.definition.slope, subject.activation.keywords, *inputs[:: -1 if axis else 1])
    if two_inputs:
        if not (isinstance(declared, tuple | list) and len(declared) == 2):
            yield finding("fault", "declared slope", "`slope` must return a pair: the derivatives in g and in u")
            return
        declared = declared[axis]
    declared, got = np.broadcast_to(np.asarray(declared, np.float64), z.shape), subject.exact.slope(z)
    tolerance = max(1e-6, 100 * subject.exact.epsilon)
    wrong = np.isfinite(got) & ~np.isclose(declared, got, tolerance, tolerance * subject.size)
    for at in np.flatnonzero(wrong)[:1]:
        what = f"{subject.found('declared slope', z[at], declared[at])}, but autodiff gives {got[at]:.6g}"
        cause = "The code and the derivation describe different functions."
        yield finding("fault", "declared slope", what, cause, z[at], "float64")


def corners(subject: Subject) -> Iterator[Finding]:
    declared = list(subject.definition.claims.at(subject.activation.keywords).get("jumps", ()))
    for kind in ("corner", "jump"):
        found = [item for item in subject.breaks if item.kind == kind][:MOST_BREAKS]
        z = np.array([item.z for item in found])
        more = f" (and {'at least ' * (len(found) == MOST_BREAKS)}{len(found) - 4} more)" if len(found) > 4 else ""
        rows = list(zip(found, subject.exact.slope(z), near(z, declared, 1e-6), strict=True))
        rows.sort(key=lambda row: bool(row[2]))
        for index, (item, got, on_purpose) in enumerate(rows[:4]):
            sides = f"{item.left:.6g} on the left and {item.right:.6g} on the right"
            end = more if index == 3 else ""
            if kind == "jump":
                cause = "" if on_purpose else f"No gradient sees a jump. If it is meant, declare jumps=[{item.z:.6g}]."
                what = f"a jump at {subject.at(item.z)}: the value is {sides}{end}"
                yield finding("note" if on_purpose else "warning", "corners and jumps", what, cause, item.z)
                continue
            slack = 1e-3 * (1 + abs(got))
            between = min(item.left, item.right) - slack <= got <= max(item.left, item.right) + slack
            cause = "" if between else "Autodiff's slope lies outside the one-sided slopes, at this one input."
            what = f"a corner at {subject.at(item.z)}: the {subject.called('slope')} is {sides}"
            what += f", and autodiff takes {got:.6g}{end}"
            yield finding("note" if between else "warning", "corners and jumps", what, cause, item.z)


def _clearest(wrong: np.ndarray, got: np.ndarray, estimate: Derivative, z: np.ndarray) -> int:
    """The index of the failure that is best to show in a message: a large error at a moderate input."""
    gap = np.nan_to_num(np.abs(got - estimate.slope) / (1 + np.abs(estimate.slope)) / (1 + z**2), nan=1.0)
    return int(np.argmax(np.where(wrong, gap, -1)))
