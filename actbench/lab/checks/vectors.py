"""Checks of activations that take several inputs at once: vector activations and gated units."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import Curve, precision
from actbench.activations.definition import call_with
from actbench.activations.own import mixes
from actbench.lab.checks.derivatives import WRONG_RULE, in_knob
from actbench.lab.checks.floats import FAULT_REACH, HALF_MEND
from actbench.lab.checks.subject import TOLERANCES, Subject, finding
from actbench.lab.differences import differentiate
from actbench.records.lab import Accuracy, Finding

WIDTH = 4


def sample_rows(width: int = WIDTH, sizes: tuple[float, ...] = (1, 0.01, 10, 100)) -> np.ndarray:
    """Random normal rows at each scale in `sizes`, then a row of zeros and a row of equal entries."""
    normal = np.random.default_rng(0).normal(size=(len(sizes), 6, width)).round(2).clip(-2, 2)
    return np.vstack(
        [*(size * rows for size, rows in zip(sizes, normal, strict=True)), np.zeros(width), np.ones(width)]
    )


def independence(subject: Subject) -> Iterator[Finding]:
    if mixes(subject.exact, axis=0):
        cause = "A reduction runs over the whole batch. Give it axis=-1 and keepdims=True."
        yield finding("fault", "independent examples", "one example's output depends on the others in its batch", cause)


def jacobian(subject: Subject) -> Iterator[Finding]:
    curve, gated = subject.exact, subject.activation.gated
    x = sample_rows(WIDTH * (1 + gated))
    got, width = curve.jacobians(x), x.shape[1]
    scale = np.maximum(np.abs(x).max(axis=1), 1)[:, None, None]

    def shifted(t: np.ndarray) -> np.ndarray:
        moved = x[:, None] + t[:, None, None, None] * scale * np.eye(width)
        return curve.unit(moved.reshape(-1, width)).reshape(len(t), len(x), width, WIDTH).swapaxes(2, 3)

    estimate = differentiate(shifted, scale, curve.epsilon, subject.size * scale)
    rivals = [(estimate.contradicts(got), estimate.slope, "differences give", WRONG_RULE)]
    if subject.definition.slope and not gated:
        with precision():
            keywords = subject.activation.keywords
            declared = np.stack([call_with(subject.definition.slope, keywords, jnp.asarray(row)) for row in x])
        cause = "The code and the derivation describe different functions."
        rivals.append((~np.isclose(got, declared, 1e-6, 1e-6), declared, "the declared one has", cause))
    for wrong, expected, source, cause in rivals:
        for row, i, j in np.argwhere(wrong)[:1]:
            what = f"at {_row(x[row])} entry ({i}, {j}) is {got[row, i, j]:.6g}, but {source} {expected[row, i, j]:.6g}"
            yield finding("fault", "Jacobian", what, cause, dtype="float64")


def knob_slopes(subject: Subject) -> Iterator[Finding]:
    z = sample_rows()
    for name in subject.activation.traced_knobs:
        got, estimate = subject.exact.knob_rows(z, name), in_knob(subject, name, z)
        for at in np.flatnonzero(estimate.contradicts(got) | (np.isnan(got) & np.isfinite(estimate.slope)))[:1]:
            what = f"at {_row(z[at])} a derivative in {name} is {got[at]:.6g}, not {estimate.slope[at]:.6g}"
            yield finding("fault", "knob slopes", what, WRONG_RULE, dtype="float64")


def floats(subject: Subject) -> Iterator[Finding]:
    """Check that results are finite and accurate, relative to the largest entry of each row or Jacobian.

    Only the first finding of each kind is reported.
    """
    found = {(item.level, item.check): item for item in reversed(list(_floats(subject)))}
    yield from reversed(found.values())


def overflow(subject: Subject) -> Iterator[Finding]:
    """Only the results that are not finite. Here both inputs of a gated unit are large at once, as in no section."""
    return (item for item in floats(subject) if item.check == "finite")


def _floats(subject: Subject) -> Iterator[Finding]:
    gated = subject.activation.gated
    for dtype in subject.dtypes:
        info, low, worst = jnp.finfo(dtype), Curve(subject.activation, dtype), {}
        x = sample_rows(WIDTH * (1 + gated), (1, 1e-3, 10, 100, 1e3, 1e4, float(info.max) / 2))
        x = x.astype(jnp.dtype(dtype)).astype(np.float64)
        reach = np.abs(x).max(axis=1)
        if subject.activation.two_inputs:
            reach = np.maximum(reach, np.abs(x[:, :WIDTH] * x[:, WIDTH:]).max(axis=1))
        for name, method in (("value", "unit"), ("slope", "jacobians")):
            got, true = (getattr(curve, method)(x).reshape(len(x), -1) for curve in (low, subject.exact))
            size, finite = np.abs(true).max(axis=1), np.isfinite(got).all(axis=1)
            for at in np.flatnonzero(~finite & ~(size > 0.9 * float(info.max)))[:1]:
                cause = "An intermediate value overflows, or 0 is divided by 0." + f" {HALF_MEND}" * (
                    dtype == "float16"
                )
                what = f"a {name} at {_row(x[at])} is not finite in {dtype}"
                yield finding(
                    "fault" if reach[at] <= FAULT_REACH[dtype] else "warning", "finite", what, cause, dtype=dtype
                )
            counted = finite & (size > max(1e-25, float(info.tiny))) & (size < float(info.max)) & (reach <= 3e4)
            error = np.where(counted, np.abs(got - true).max(axis=1) / size, 0)
            worst[name] = float(error.max())
            if worst[name] > TOLERANCES[dtype]:
                what = f"a {name} at {_row(x[error.argmax()])} has a relative error of {worst[name]:.2g} in {dtype}"
                cause = "Nearly equal terms cancel, or an intermediate value is rounded coarsely."
                yield finding("warning", "accuracy", what, cause, dtype=dtype)
        subject.accuracy.append(Accuracy(dtype=dtype, tolerance=TOLERANCES[dtype], **worst))


def _row(row: np.ndarray) -> str:
    """A row of inputs as messages give it. A gated unit's row holds both of its projections."""
    parts = zip(("g", "u") if len(row) > WIDTH else ("z",), row.reshape(-1, WIDTH), strict=True)
    return ", ".join(f"{name} = [{', '.join(f'{value:.3g}' for value in part)}]" for name, part in parts)
