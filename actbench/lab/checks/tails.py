"""Checks the results at infinite inputs, and the second derivative where it is small.

Both give warnings only. Most sound functions, as they are usually written, fail one of them and train well.
"""

import math
from collections.abc import Iterator

import numpy as np

from actbench.lab.breaks import Function
from actbench.lab.checks import floats
from actbench.lab.checks.sections import TwoInputs
from actbench.lab.checks.subject import Subject, finding
from actbench.lab.landmarks import limit
from actbench.records.lab import Finding

CURVATURE_TOLERANCE = 1e-2
"""The relative error of a float32 second derivative from which it counts as lost."""
_OTHER_CHANNELS = (-1.0, 0.5, 2.0)
_NO_NUMBER = (
    "Infinity is multiplied by 0, divided by infinity or subtracted from it. It matters only once a layer's input has "
    "overflowed. Clip z where it meets a factor that vanishes, as in jnp.maximum(z, -1e3) * sigmoid(z)."
)
_WRONG_NUMBER = (
    "An overflow, or a special case for infinite inputs, gives a number that the function does not approach."
)
_ON_DERIVATIVES = "It matters for a loss on derivatives, as in physics-informed networks."


def limits(subject: Subject) -> Iterator[Finding]:
    """At each infinity, the first of the value and the slope that is not the limit of its finite results."""
    single = subject.in_dtype("float32")
    for z in (-math.inf, math.inf):
        for name in ("value", "slope"):
            if missed := _missed(getattr(single, name), getattr(subject.exact, name), z):
                yield _warning(subject.found(name, z, missed[0]), *missed)
                break


def limits_of_two_inputs(subject: Subject) -> Iterator[Finding]:
    """The other input is held at 1 only. Where it makes a factor 0, even a plain product has no value at infinity."""
    assert isinstance(subject, TwoInputs)
    for section in subject.sections:
        if section.exact.held == 1:
            yield from section.label(limits(section))


def limits_of_vectors(subject: Subject) -> Iterator[Finding]:
    """The same for the outputs of a vector activation when one channel is infinite, as a masked logit is."""

    def output(dtype: str, channel: int) -> Function:
        rows = subject.in_dtype(dtype).rows
        return lambda z: rows(np.column_stack([z, np.tile(_OTHER_CHANNELS, (len(z), 1))]))[:, channel]

    for z in (-math.inf, math.inf):
        for channel in range(1 + len(_OTHER_CHANNELS)):
            if missed := _missed(output("float32", channel), output("float64", channel), z):
                row = ", ".join(f"{value:g}" for value in (z, *_OTHER_CHANNELS))
                yield _warning(f"output {channel} at z = [{row}] is {missed[0]:.6g}", *missed)
                break


def _missed(single: Function, exact: Function, z: float) -> tuple[float, float] | None:
    """The float32 result at an infinite z and the limit there, if a limit exists and the result is not it."""
    expected = limit(exact, int(np.sign(z)))
    if expected == "none":
        return None
    got = float(single(np.array([z]))[0])
    if np.isclose(got, float(expected), rtol=1e-3, atol=1e-4):
        return None
    # The limit is judged from inputs up to 1e8, and a function may level off only beyond them.
    if math.isfinite(got) and np.isclose(got, exact(np.array([math.copysign(1e38, z)]))[0], rtol=1e-3, atol=1e-4):
        return None
    return got, float(expected)


def _warning(found: str, got: float, expected: float) -> Finding:
    """The finding has no `z`, since JSON cannot hold an infinity."""
    cause = _NO_NUMBER if math.isnan(got) else _WRONG_NUMBER
    return finding("warning", "limits", f"{found} in float32, but its limit is {expected:.6g}", cause, dtype="float32")


def curvature(subject: Subject) -> Iterator[Finding]:
    """Compare autodiff's second derivative in float32 with that in float64.

    The reference cancels too, but only after nine more digits, so the failure nearest to 0 is the one to report.
    """
    z = floats.ladder(subject, "float32")
    z = z[(np.abs(z) >= 1e-4) & (np.abs(z) <= 3e4)]
    try:
        got = subject.in_dtype("float32").curvature(z)
        true, *nudged = subject.exact.curvature(np.outer([1, 1 - 1e-6, 1 + 1e-6], z))
    except Exception:
        return  # `derivatives.curvature` says that autodiff gives no second derivative.
    # Near a zero crossing or a change of branch, rounding the input alone would explain an error.
    steady = np.abs(np.array(nudged) - true).max(axis=0) <= CURVATURE_TOLERANCE / 10 * np.abs(true)
    counted = steady & (np.abs(true) < 1e30)
    for at in np.flatnonzero(counted & ~np.isfinite(got) & np.isfinite(subject.in_dtype("float32").slope(z)))[:1]:
        what = f"{subject.found('second derivative', z[at], got[at])} in float32, where float64 gives {true[at]:.6g}"
        cause = f"An intermediate value overflows, perhaps in the unused branch of a where(). {_ON_DERIVATIVES}"
        yield finding("warning", "curvature tails", what, cause, z[at], "float32")
    error = np.where(counted & np.isfinite(got) & (np.abs(true) >= 1e-25), np.abs(got / true - 1), 0)
    if error.max() > CURVATURE_TOLERANCE:
        at = np.argmax(np.minimum(error, 0.99))
        kind = "cancellation" if abs(z[at]) < 0.1 else "a lost tail"
        what = f"{kind}: {subject.found('second derivative', z[at], got[at])} in float32, not {true[at]:.6g}"
        mend = "Write the function in exp(-|z|), or give its slope a jax.custom_jvp."
        cause = f"Nearly equal terms cancel when autodiff differentiates the slope. {_ON_DERIVATIVES} {mend}"
        yield finding("warning", "curvature tails", what, cause, z[at], "float32")
