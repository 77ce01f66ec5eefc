"""These checks run an activation in float32, bfloat16 and float16, and at NaN and infinite inputs.

A loss of accuracy and a missed limit are only warnings. Most sound functions, as they are usually written, have one of
them and train well.

Each dtype is compared with float64 on the same inputs. A function that casts to float32 inside is widened for that, so
that it is not its own reference. An overflow is a fault up to an input of 1e18, or 3e4 in float16, and a warning
beyond. Limits are judged from float64 results out to 1e8, and a function that has none is passed over.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import precision
from actbench.lab.anatomy import Function, limit
from actbench.lab.checks.subject import DTYPES, TOLERANCES, WIDTH, Subject, finding, outwards, row_text, sample_rows
from actbench.records.lab import Accuracy, Finding, Level

FAULT_REACH = {"float32": 1e18, "bfloat16": 1e18, "float16": 3e4}
"""The largest input at which a result that is not finite is a fault. Beyond it, squaring or doubling overflows.

For two inputs the limit applies to their product, which the gradient of even a plain gate times u passes through.
"""
HALF_FIX = "Compute in float32 and cast back to z.dtype."
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_CAUSES = {
    "cancellation": "Nearly equal terms cancel. Use expm1, log1p or a series there.",
    "a lost tail": "A small result is the difference of large terms, such as 1 + erf(z) or 1 - tanh(z)^2.",
    "lost accuracy": "An intermediate value is rounded coarsely, or overflows to a finite result.",
}
CURVATURE_TOLERANCE = 1e-2
"""The relative error of a float32 second derivative from which it counts as lost."""
_OTHER_CHANNELS = (-1.0, 0.5, 2.0)
_PROMOTED = "A NumPy constant such as np.log(2) promotes it, or a cast is not undone. Use math, or .astype(z.dtype)."
_HIDDEN_NAN = (
    "Comparisons with NaN are false, so a where() hides it, and a diverged run looks healthy. "
    "Let the last branch depend on z, as in where(z <= 0, 0, z)."
)
_NO_NUMBER = (
    "Infinity is multiplied by 0, divided by infinity or subtracted from it. It matters only once a layer's input has "
    "overflowed. Clip z where it meets a factor that vanishes, as in max(z, -1e3) * sigmoid(z)."
)
_WRONG_NUMBER = (
    "An overflow, or a special case for infinite inputs, gives a number that the function does not approach."
)
_ON_DERIVATIVES = "It matters for a loss on derivatives, as in physics-informed networks."


def dtypes(subject: Subject) -> Iterator[Finding]:
    """Check that the result has the input's dtype."""
    results = {}
    for name in DTYPES:
        inputs = [jax.ShapeDtypeStruct((3, 8), name) for _ in subject.definition.inputs]
        with precision("float32"):
            results[name] = jax.eval_shape(subject.activation.function, *inputs).dtype
    for name in [name for name, result in results.items() if result != jnp.dtype(name)][:1]:
        yield finding("fault", "dtype", f"a {name} input gives a {results[name]} result", _PROMOTED, dtype=name)


def hidden_nan(subject: Subject) -> Iterator[Finding]:
    """Check that NaN in an input gives NaN, since a number in its place would hide a diverged run.

    Hiding it in every section along that input is a fault, and in only some a warning.
    """
    z = np.array([[np.nan, *_OTHER_CHANNELS]])
    for name in subject.definition.inputs:
        results = {each: each.in_dtype("float32").rows(z)[0] for each in subject.sections if each.variable == name}
        hiding = [section for section, result in results.items() if not np.isnan(result).any()]
        for section in hiding[:1]:
            given = section.at(np.nan).replace("nan", "NaN") if subject.activation.two_inputs else "NaN"
            what = f"the input {given} gives {results[section][0]:g}, not NaN"
            level: Level = "fault" if len(hiding) == len(results) else "warning"
            yield from section.label([finding(level, "NaN", what, _HIDDEN_NAN, dtype="float32")])


def finiteness(subject: Subject) -> Iterator[Finding]:
    """Report values and derivatives that are not finite, but only where the true result would fit the dtype."""
    reported = set()
    for dtype in subject.dtypes:
        z, low = _exact_inputs(subject, dtype), subject.in_dtype(dtype)
        value_fits = _fits(subject.exact.value(z), z, dtype)
        for name in ("value", "slope"):
            got, true = getattr(low, name)(z), getattr(subject.exact, name)(z)
            for at in np.flatnonzero(~np.isfinite(got) & value_fits & _fits(true, z, dtype))[:1]:
                known = bool(np.isfinite(true[at]))
                level: Level = "fault" if abs(z[at]) * max(abs(low.held), 1) <= FAULT_REACH[dtype] else "warning"
                # Report each flaw once: bfloat16 overflows where float32 does, and a float64 flaw shows in all dtypes.
                if (key := (level, known and dtype == "float16")) not in reported:
                    reported.add(key)
                    truth = f"where float64 gives {true[at]:.6g}" if known else "and in float64 too"
                    what = f"{subject.found(name, z[at], got[at])} in {dtype}, {truth}"
                    yield finding(level, "finite", what, _why_not_finite(name, dtype, known), z[at], dtype)


def accuracy(subject: Subject) -> Iterator[Finding]:
    """Warn of relative errors above each dtype's tolerance.

    An error is excused if rounding the input to float32 could cause it, which is the case near a zero crossing.
    """
    reported = set()
    for dtype in subject.dtypes:
        info, low, exact = jnp.finfo(dtype), subject.in_dtype(dtype), subject.exact
        z = _exact_inputs(subject, dtype)
        z = z[(np.abs(z) >= 1e-4) & (np.abs(z) <= 3e4) & ~subject.is_at_break(z, 2 * float(info.eps))]
        worst = {}
        for name in ("value", "slope"):
            got, (true, *nudged) = getattr(low, name)(z), getattr(exact, name)(np.outer([1, 1 - 1e-6, 1 + 1e-6], z))
            size = np.abs(true)
            counted = np.isfinite(got) & (size >= max(1e-25, float(info.tiny))) & (size < float(info.max))
            error = np.where(counted, np.abs(got - true) / size, 0)
            excuse = np.abs(np.array(nudged) - true).max(axis=0) / size * (4 * _SINGLE_EPSILON / 1e-6)
            error = np.where(excuse > TOLERANCES[dtype] / 2, np.where(error > 2 * excuse, error, 0), error)
            worst[name] = float(error.max(initial=0))
            small = size < 0.1
            kinds = np.select([small & (np.abs(z) < 0.1), small & (np.abs(z) > 3)], [*_CAUSES][:2], "lost accuracy")
            for kind, cause in _CAUSES.items():
                bad = (error > TOLERANCES[dtype]) & (kinds == kind)
                if bad.any() and kind not in reported:
                    reported.add(kind)
                    at = np.argmax(np.where(bad, np.minimum(error, 0.99), 0))
                    what = f"{kind}: {subject.found(name, z[at], got[at])} in {dtype}, not {true[at]:.6g}"
                    fix = "" if dtype == "float32" else f" {HALF_FIX}"
                    yield finding("warning", "accuracy", what, cause + fix, z[at], dtype)
        subject.accuracy.append(Accuracy(dtype=dtype, tolerance=TOLERANCES[dtype], **worst))


def whole_rows(subject: Subject) -> Iterator[Finding]:
    """Check that a unit's outputs and Jacobians are finite, and accurate relative to their largest entry.

    Only the first finding of each kind is reported.
    """
    found = {(item.level, item.check): item for item in reversed(list(_whole_rows(subject)))}
    yield from reversed(found.values())


def overflow(subject: Subject) -> Iterator[Finding]:
    """Check that a gated unit stays finite when both of its inputs are large at once, which no section tests."""
    return (item for item in whole_rows(subject) if item.check == "finite")


def _whole_rows(subject: Subject) -> Iterator[Finding]:
    gated = subject.activation.gated
    for dtype in subject.dtypes:
        info, low, worst = jnp.finfo(dtype), subject.in_dtype(dtype), {}
        x = sample_rows(WIDTH * (1 + gated), (1, 1e-3, 10, 100, 1e3, 1e4, float(info.max) / 2))
        x = x.astype(jnp.dtype(dtype)).astype(np.float64)
        reach = np.abs(x).max(axis=1)
        if subject.activation.two_inputs:
            reach = np.maximum(reach, np.abs(x[:, :WIDTH] * x[:, WIDTH:]).max(axis=1))
        for name, quantity, method in (("value", "value", "unit"), ("slope", "derivative", "jacobians")):
            got, true = (getattr(curve, method)(x).reshape(len(x), -1) for curve in (low, subject.exact))
            size, finite = np.abs(true).max(axis=1), np.isfinite(got).all(axis=1)
            for at in np.flatnonzero(~finite & ~(size > 0.9 * float(info.max)))[:1]:
                cause = "An intermediate value overflows, or 0 is divided by 0." + f" {HALF_FIX}" * (dtype == "float16")
                what = f"a {quantity} at {row_text(x[at])} is not finite in {dtype}"
                level: Level = "fault" if reach[at] <= FAULT_REACH[dtype] else "warning"
                yield finding(level, "finite", what, cause, dtype=dtype)
            counted = finite & (size > max(1e-25, float(info.tiny))) & (size < float(info.max)) & (reach <= 3e4)
            error = np.where(counted, np.abs(got - true).max(axis=1) / size, 0)
            worst[name] = float(error.max())
            if worst[name] > TOLERANCES[dtype]:
                row = row_text(x[error.argmax()])
                what = f"a {quantity} at {row} has a relative error of {worst[name]:.2g} in {dtype}"
                cause = "Nearly equal terms cancel, or an intermediate value is rounded coarsely."
                yield finding("warning", "accuracy", what, cause, dtype=dtype)
        subject.accuracy.append(Accuracy(dtype=dtype, tolerance=TOLERANCES[dtype], **worst))


def _exact_inputs(subject: Subject, dtype: str) -> np.ndarray:
    """Return inputs that the dtype holds exactly, from its smallest normal number to its largest."""
    info = jnp.finfo(dtype)
    wide = np.geomspace(float(info.tiny), float(info.max), 300)
    sizes = np.concatenate([wide, np.geomspace(1e-4, 3e4, 800), np.arange(1, 200)])
    return outwards(np.concatenate([sizes, -sizes, subject.special]).astype(jnp.dtype(dtype)).astype(np.float64))


def _fits(true: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
    """Return a mask of the inputs at which the true result fits the dtype.

    Where float64 is not finite either, the decision is taken from the last finite result on the way out from 0.
    """
    fits = np.ones(len(z), bool)
    for side in (np.flatnonzero(z <= 0), np.flatnonzero(z >= 0)):
        known = np.isfinite(true[side])
        last = np.maximum.accumulate(np.where(known, np.arange(len(side)), 0))
        fits[side] = np.where(known, np.abs(true[side]), 0)[last] < 0.9 * float(jnp.finfo(dtype).max)
    return fits


def _why_not_finite(name: str, dtype: str, finite_in_float64: bool) -> str:
    branch = "The unused branch of a where() still enters the gradient, so give it a safe input too."
    if not finite_in_float64:
        cause = "A pole, 0 / 0, or a root or logarithm outside its domain."
        return f"{cause} {branch}" if name == "slope" else cause
    if dtype == "float16":
        return f"An intermediate value overflows or underflows half precision. {HALF_FIX}"
    fix = branch if name == "slope" else "Rearrange the formula, or clip it."
    return f"An intermediate value overflows. {fix}"


def limits(subject: Subject) -> Iterator[Finding]:
    """Check that the value and the derivative at each infinity are the limits of the finite results.

    A second input is held at 1. At 0, even a plain product has no value at infinity.
    """
    sections = [section for section in subject.sections if section.exact.held == 1]
    for section, z in itertools.product(sections, (-math.inf, math.inf)):
        for name in ("value", "slope"):
            if missed := _missed(getattr(section.in_dtype("float32"), name), getattr(section.exact, name), z):
                yield from section.label([_warning(section.found(name, z, missed[0]), *missed)])
                break


def limits_of_vectors(subject: Subject) -> Iterator[Finding]:
    """Check the limits of a vector activation's outputs when one channel is infinite, as a masked logit is."""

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
    """Return the float32 result at an infinite z and the limit there, if a limit exists and the result is not it."""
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
    """Return the warning of a missed limit. It has no `z`, since JSON cannot hold an infinity."""
    cause = _NO_NUMBER if math.isnan(got) else _WRONG_NUMBER
    return finding("warning", "limits", f"{found} in float32, but its limit is {expected:.6g}", cause, dtype="float32")


def curvature(subject: Subject) -> Iterator[Finding]:
    """Compare autodiff's second derivative in float32 with that in float64.

    The reference cancels too, but only after nine more digits, so the failure nearest to 0 is the one to report.
    """
    z = _exact_inputs(subject, "float32")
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
        fix = "Write the function in exp(-|z|), or write its derivative out, in a jax.custom_jvp or its like."
        cause = f"Nearly equal terms cancel when autodiff differentiates twice. {_ON_DERIVATIVES} {fix}"
        yield finding("warning", "curvature tails", what, cause, z[at], "float32")
