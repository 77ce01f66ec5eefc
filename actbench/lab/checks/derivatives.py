"""These checks compare autodiff with finite differences in float64, for pointwise, gated and vector activations.

Differences are taken at several step sizes: at zero, in the transition, in both tails, and on both sides of the
constants in the function's code. Each derivative is also compared with those 1e-4 to either side, which finds a guard
such as expm1(minimum(z, -1e-6)) that cuts off the gradient at 0. A true corner is only a note.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import precision
from actbench.activations.declare import mixes
from actbench.activations.definition import call_with
from actbench.errors import brief
from actbench.lab.anatomy import Function, near
from actbench.lab.checks.subject import MOST_BREAKS, WIDTH, Subject, finding, row_text, sample_rows
from actbench.records.lab import Finding, Level

STEPS = 8.0 ** -np.arange(1, 12)
_STENCIL = np.arange(-2, 3)
_BESIDE = 1e-4
"""The relative distance at which a derivative counts as that on one side of an input."""
WRONG_RULE = "A custom derivative or a stop_gradient does not match the value."
_WRONG_DERIVATION = "The code and the derivation describe different functions."
_TIE = (
    "Two kinks cancel in the value here but not under autodiff, which picks a side for each max, min or abs. "
    "Choose the branch once, with a single `where`."
)
_SLIVER = (
    "A clamp that guards one branch cuts off its gradient where that branch is still chosen. Clamp at the point where "
    "the branches meet, with a `where` on the same condition."
)


class Derivative(NamedTuple):
    """A derivative estimated by centred differences."""

    centred: np.ndarray
    error: np.ndarray
    """The estimated error of `centred`. It is large at a corner or a jump, where no derivative exists."""

    def contradicts(self, claimed: np.ndarray) -> np.ndarray:
        """Return a mask of where the claimed derivative differs from the estimate by much more than its error."""
        allowed = 10 * self.error + 1e-5 * np.abs(self.centred) + 1e-7
        return np.isfinite(allowed) & (np.abs(claimed - self.centred) > allowed)


def differentiate(shifted: Function, scale: np.ndarray | float, epsilon: float, size: np.ndarray | float) -> Derivative:
    """Take centred differences at several step sizes, and return those with the least estimated error.

    `shifted(t)[i]` is the function at its argument plus t[i] times `scale`. `epsilon` is the machine epsilon of its
    computation, and `size` is the magnitude of its intermediate values, which can exceed that of the result.
    """
    steps = STEPS[32 * epsilon < STEPS] if epsilon < 1e-4 else STEPS[:2]
    values = shifted(np.outer(_STENCIL, steps).ravel())
    far_left, near_left, middle, near_right, far_right = values.reshape(5, len(steps), *values.shape[1:])
    with np.errstate(all="ignore"):
        h = steps.reshape(-1, *[1] * (values.ndim - 1)) * scale
        centred = (8 * (near_right - near_left) - (far_right - far_left)) / (12 * h)
        left = (3 * middle - 4 * near_left + far_left) / (2 * h)
        right = (4 * near_right - 3 * middle - far_right) / (2 * h)
        rounding = 4 * epsilon * (np.abs(near_left) + np.abs(near_right) + np.abs(centred) * scale + size) / h
        change = np.abs(np.diff(centred, axis=0))
        # A long step can span a whole feature and still look converged. So its error includes any corner that a
        # shorter step sees, and it is discarded if a shorter step contradicts it.
        corner = np.fmax.accumulate(np.maximum(np.abs(right - left) - 4 * rounding, 0)[::-1])[::-1]
        error = np.concatenate([change, change[-1:]]) + rounding + corner
        for k in range(len(steps) - 1):
            refuted = (np.abs(centred[k + 1 :] - centred[k]) > 4 * (error[k + 1 :] + error[k])).any(axis=0)
            error[k] = np.where(refuted, np.inf, error[k])
    best = np.argmin(np.where(np.isnan(error), np.inf, error), axis=0)[None]
    return Derivative(*(np.take_along_axis(part, best, axis=0)[0] for part in (centred, error)))


def derivative_of(function: Function, z: np.ndarray, epsilon: float, size: float) -> Derivative:
    """Estimate the derivative of a pointwise function at each z."""
    scale = np.maximum(np.abs(z), 1)
    return differentiate(lambda t: function(z + np.outer(t, scale)), scale, epsilon, size)


def slope(subject: Subject) -> Iterator[Finding]:
    """Check autodiff's first derivative against differences of the value."""
    z, curve = subject.inputs, subject.exact
    got, estimate = curve.slope(z), derivative_of(curve.value, z, curve.epsilon, subject.size)
    if (wrong := estimate.contradicts(got)).any():
        what, at = _clearest(subject, subject.called("slope"), wrong, got, estimate)
        isolated = np.isin(z[wrong], subject.special).all()
        yield finding("fault", "slope", what, _TIE if isolated else WRONG_RULE, at, "float64")
    elif stray := next(_stray_derivatives(subject), None):
        yield stray
    elif not (got.any() or subject.activation.two_inputs):
        yield finding("note", "slope", "the derivative is 0 everywhere, so no gradient reaches earlier layers")


def _stray_derivatives(subject: Subject) -> Iterator[Finding]:
    """Yield a fault for each special input whose derivative is far from those on both sides of it.

    Short differences miss this if the odd derivative holds on a sliver, as from -1e-6 to 0 after `min(z, -1e-6)`.
    """
    z, curve = subject.special, subject.exact
    scale = np.maximum(np.abs(z), 1)
    got, (left, right) = curve.slope(z), curve.slope(z + np.outer([-_BESIDE, _BESIDE], scale))
    below, above = curve.value(z + np.outer([-10 * _BESIDE, 10 * _BESIDE], scale))
    gap = np.maximum(np.minimum(left, right) - got, got - np.maximum(left, right))
    # Across a steep and true rise, the values would not follow the derivatives on its sides.
    misfit = np.abs((above - below) / (20 * _BESIDE * scale) - (left + right) / 2)
    slack = 1e-2 * (1 + np.maximum(np.abs(left), np.abs(right)))
    offsets = np.geomspace(1e-13, _BESIDE, 500)
    for at in np.flatnonzero((gap > slack) & (misfit < slack)):
        nearby = curve.slope(z[at] + scale[at] * np.concatenate([-offsets[::-1], [0], offsets]))
        is_abrupt = np.abs(np.diff(nearby)).max() > gap[at] / 2
        is_sliver = np.abs(nearby[[len(offsets) - 1, len(offsets) + 1]] - got[at]).min() < gap[at] / 2
        is_corner = abs(left[at] - right[at]) > slack[at]
        if is_abrupt and (is_sliver or not is_corner):  # `corners` reports what autodiff takes at a plain corner.
            sides = f"{left[at]:.3g} on the left and {right[at]:.3g} on the right"
            sides = sides if is_corner else f"{(left[at] + right[at]) / 2:.3g} on both sides"
            what = f"{subject.found('slope', z[at], round(got[at], 5))}, and {sides}"
            yield finding("fault", "slope", what, _SLIVER if is_sliver else _TIE, z[at], "float64")


def flat_derivatives(subject: Subject) -> Iterator[Finding]:
    """Yield a note for an input of f(g, u) whose derivative is 0 in every section."""
    for name in subject.definition.inputs:
        if not any(np.any(s.exact.slope(s.inputs)) for s in subject.sections if s.variable == name):
            what = f"the derivative in {name} is 0 everywhere, so that projection gets no gradient"
            yield finding("note", "slope", what)


def curvature(subject: Subject) -> Iterator[Finding]:
    """Check autodiff's second derivatives against differences of its first, which is taken in each input."""
    z, curve = subject.inputs, subject.exact
    names = subject.called("second derivative"), "mixed second derivative"
    for variable, name in enumerate(names[: len(subject.definition.inputs)]):
        try:
            got = curve.derivative(z, (variable, 0))
        except Exception as error:
            yield finding("warning", "curvature", f"autodiff gives no {name}: {brief(error)}")
            continue
        first = functools.partial(curve.derivative, variables=(variable,))
        estimate = derivative_of(first, z, curve.derivative_epsilon, subject.size)
        wrong = estimate.contradicts(got) | (~np.isfinite(got) & (estimate.error < 1e-3) & (np.abs(z) < 100))
        if wrong.any():
            what, at = _clearest(subject, name, wrong, got, estimate)
            # Training almost never meets one exact input, so an error there is only a warning.
            isolated = np.isin(z[wrong], subject.special).all()
            cause = "Autodiff takes another branch at this one input." if isolated else WRONG_RULE
            yield finding("warning" if isolated else "fault", "curvature", what, cause, at, "float64")


def knob_derivatives(subject: Subject) -> Iterator[Finding]:
    """Check autodiff's derivative in each knob against differences, and check that it is finite in float32."""
    if not subject.activation.can_trace(subject.activation.knobs):
        knobs = "fixed knobs" if subject.activation.learn else "knobs"
        what = f"the function needs its {knobs} as Python numbers, so they cannot be learned, and each value recompiles"
        yield finding("note", "knob slopes", what)
    z, curve = subject.inputs, subject.exact
    for name in subject.activation.traced_knobs:
        got, estimate = curve.derivative(z, (name,)), in_knob(subject, name, z)
        if (wrong := estimate.contradicts(got)).any():
            what, place = _clearest(subject, f"derivative in {name}", wrong, got, estimate)
            yield finding("fault", "knob slopes", what, WRONG_RULE, place, "float64")
        single = subject.in_dtype("float32").derivative(z, (name,))
        fits = (np.abs(estimate.centred) < 1e30) & (np.abs(curve.value(z)) < 1e30)
        for at in np.flatnonzero(fits & ~np.isfinite(single))[:1]:
            where = f"the derivative in {name} at {subject.at(z[at])}"
            what = f"{where} is {single[at]} in float32, not {estimate.centred[at]:.6g}"
            cause = "A pole, a logarithm of 0 or an overflow lies on the knob's path. It matters with learn=True."
            level: Level = "fault" if name in subject.activation.learned else "warning"
            yield finding(level, "knob slopes", what, cause, z[at], "float32")


def in_knob(subject: Subject, name: str, z: np.ndarray) -> Derivative:
    """Estimate the derivative in a knob, with steps that stay inside its range.

    If z is a matrix, each row's outputs are summed with the weights of `Curve.rows`.
    """
    value, knob = subject.activation.knobs[name], subject.definition.knobs[name]
    scale = min(max(abs(value), 1), value - knob.low, knob.high - value)

    def at(t: float) -> np.ndarray:
        curve = subject.exact.at(**{name: value + t * scale})
        return curve.value(z) if z.ndim == 1 else curve.rows(z) @ np.arange(1, z.shape[1] + 1)

    size = subject.size + np.abs(z).reshape(len(z), -1).max(axis=1)
    return differentiate(lambda ts: np.stack([at(t) for t in ts.tolist()]), scale, subject.exact.epsilon, size)


def declared_derivative(subject: Subject) -> Iterator[Finding]:
    """Check the derivative that the author declared as `slope=` against autodiff's."""
    assert subject.definition.slope is not None
    z = subject.inputs[(np.abs(subject.inputs) < 100) & ~subject.is_at_break(subject.inputs)]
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
        yield finding("fault", "declared slope", what, _WRONG_DERIVATION, z[at], "float64")


def corners(subject: Subject) -> Iterator[Finding]:
    """Report corners and jumps. An undeclared jump is a warning, as is a derivative outside the one-sided ones."""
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
            cause = "" if between else "Autodiff's derivative lies outside the one-sided ones, at this one input."
            what = f"a corner at {subject.at(item.z)}: the {subject.called('slope')} is {sides}"
            what += f", and autodiff takes {got:.6g}{end}"
            yield finding("note" if between else "warning", "corners and jumps", what, cause, item.z)


def _clearest(subject: Subject, name: str, wrong: np.ndarray, got: np.ndarray, estimate: Derivative) -> tuple[str, Any]:
    """Describe the failure that is best to show, a large error at a moderate input, and return that input too."""
    z, expected = subject.inputs, estimate.centred
    gap = np.nan_to_num(np.abs(got - expected) / (1 + np.abs(expected)) / (1 + z**2), nan=1.0)
    at = np.argmax(np.where(wrong, gap, -1))
    return f"the {name} at {subject.at(z[at])} is {got[at]:.6g}, but differences give {expected[at]:.6g}", z[at]


def independence(subject: Subject) -> Iterator[Finding]:
    """Check that an example's output does not depend on the other examples of its batch."""
    if mixes(subject.exact, axis=0):
        cause = "A reduction runs over the whole batch. Give it axis=-1 and keepdims=True."
        yield finding("fault", "independent examples", "one example's output depends on the others in its batch", cause)


def jacobian(subject: Subject) -> Iterator[Finding]:
    """Check a vector or gated unit's Jacobian against differences, and against the declared one."""
    curve, gated = subject.exact, subject.activation.gated
    x = sample_rows(WIDTH * (1 + gated))
    got, width = curve.jacobians(x), x.shape[1]
    scale = np.maximum(np.abs(x).max(axis=1), 1)[:, None, None]

    def shifted(t: np.ndarray) -> np.ndarray:
        moved = x[:, None] + t[:, None, None, None] * scale * np.eye(width)
        return curve.unit(moved.reshape(-1, width)).reshape(len(t), len(x), width, WIDTH).swapaxes(2, 3)

    estimate = differentiate(shifted, scale, curve.epsilon, subject.size * scale)
    rivals = [(estimate.contradicts(got), estimate.centred, "differences give", WRONG_RULE)]
    if subject.definition.slope and not gated:
        with precision():
            keywords = subject.activation.keywords
            declared = np.stack([call_with(subject.definition.slope, keywords, jnp.asarray(row)) for row in x])
        rivals.append((~np.isclose(got, declared, 1e-6, 1e-6), declared, "the declared one has", _WRONG_DERIVATION))
    for wrong, expected, source, cause in rivals:
        for row, i, j in np.argwhere(wrong)[:1]:
            entry = f"at {row_text(x[row])} entry ({i}, {j})"
            what = f"{entry} is {got[row, i, j]:.6g}, but {source} {expected[row, i, j]:.6g}"
            yield finding("fault", "Jacobian", what, cause, dtype="float64")


def vector_knob_derivatives(subject: Subject) -> Iterator[Finding]:
    z = sample_rows()
    for name in subject.activation.traced_knobs:
        got, estimate = subject.exact.rows(z, (name,)), in_knob(subject, name, z)
        for at in np.flatnonzero(estimate.contradicts(got) | (np.isnan(got) & np.isfinite(estimate.centred)))[:1]:
            what = f"at {row_text(z[at])} a derivative in {name} is {got[at]:.6g}, not {estimate.centred[at]:.6g}"
            yield finding("fault", "knob slopes", what, WRONG_RULE, dtype="float64")
