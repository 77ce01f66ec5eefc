"""Checks the function in float32, bfloat16 and float16 against float64 on the same inputs."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from actbench.activations.curve import precision
from actbench.lab.breaks import near
from actbench.lab.checks.subject import TOLERANCES, Subject, finding, outwards
from actbench.records.lab import Accuracy, Finding, Level

FAULT_REACH = {"float32": 1e18, "bfloat16": 1e18, "float16": 3e4}
"""Beyond this, squaring or doubling the input overflows, so a result that is not finite is only a warning.

For two inputs the limit applies to their product, which the gradient of even a plain gate times u passes through."""
HALF_MEND = "Compute in float32 and cast back to z.dtype."
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_CAUSES = {
    "cancellation": "Nearly equal terms cancel. Use expm1, log1p or a series there.",
    "a lost tail": "A small result is the difference of large terms, such as 1 + erf(z) or 1 - tanh(z)^2.",
    "lost accuracy": "An intermediate value is rounded coarsely, or overflows to a finite result.",
}


def dtypes(subject: Subject) -> Iterator[Finding]:
    activation = subject.activation
    function = functools.partial(subject.definition.function, **activation.options, **activation.knobs)
    with precision("float32"):
        inputs = {name: [jax.ShapeDtypeStruct((3, 8), name) for _ in subject.definition.inputs] for name in TOLERANCES}
        results = {name: jax.eval_shape(function, *inputs[name]).dtype for name in TOLERANCES}
    for name in [name for name, result in results.items() if result != jnp.dtype(name)][:1]:
        cause = (
            "A NumPy constant such as np.log(2) promotes it, or a cast is not undone. Use math, or .astype(z.dtype)."
        )
        yield finding("fault", "dtype", f"a {name} input gives a {results[name]} result", cause, dtype=name)


def hidden_nan(subject: Subject) -> Iterator[Finding]:
    z = np.array([[np.nan, -1.0, 0.5, 2.0]])
    result = subject.in_dtype("float32").rows(z)
    if not np.isnan(result).any():
        cause = "Comparisons with NaN are false, so a where() hides it, and a diverged run looks healthy. "
        mend = "Let the last branch depend on z, as in where(z <= 0, 0, z)."
        given = subject.at(np.nan).replace("nan", "NaN") if subject.activation.two_inputs else "NaN"
        yield finding(
            "fault", "NaN", f"the input {given} gives {result[0, 0]:g}, not NaN", cause + mend, dtype="float32"
        )


def finiteness(subject: Subject) -> Iterator[Finding]:
    """Report values and slopes that are not finite, but only where the true result would fit the dtype."""
    reported = set()
    for dtype in subject.dtypes:
        z, low = ladder(subject, dtype), subject.in_dtype(dtype)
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
        z = ladder(subject, dtype)
        z = z[(np.abs(z) >= 1e-4) & (np.abs(z) <= 3e4)]
        z = z[~near(z, [found.z for found in subject.breaks], 2 * float(info.eps))]
        worst = {}
        for name in ("value", "slope"):
            got, (true, *nudged) = getattr(low, name)(z), getattr(exact, name)(np.outer([1, 1 - 1e-6, 1 + 1e-6], z))
            counted = (
                np.isfinite(got) & (np.abs(true) >= max(1e-25, float(info.tiny))) & (np.abs(true) < float(info.max))
            )
            error = np.where(counted, np.abs(got - true) / np.abs(true), 0)
            excuse = np.abs(np.array(nudged) - true).max(axis=0) / np.abs(true) * (4 * _SINGLE_EPSILON / 1e-6)
            error = np.where(excuse > TOLERANCES[dtype] / 2, np.where(error > 2 * excuse, error, 0), error)
            worst[name] = float(error.max(initial=0))
            small = np.abs(true) < 0.1
            kinds = np.select([small & (np.abs(z) < 0.1), small & (np.abs(z) > 3)], [*_CAUSES][:2], "lost accuracy")
            for kind, cause in _CAUSES.items():
                bad = (error > TOLERANCES[dtype]) & (kinds == kind)
                if bad.any() and kind not in reported:
                    reported.add(kind)
                    at = np.argmax(np.where(bad, np.minimum(error, 0.99), 0))
                    what = f"{kind}: {subject.found(name, z[at], got[at])} in {dtype}, not {true[at]:.6g}"
                    mend = "" if dtype == "float32" else f" {HALF_MEND}"
                    yield finding("warning", "accuracy", what, cause + mend, z[at], dtype)
        subject.accuracy.append(Accuracy(dtype=dtype, tolerance=TOLERANCES[dtype], **worst))


def ladder(subject: Subject, dtype: str) -> np.ndarray:
    """Inputs that the type holds exactly, from its smallest normal number to its largest."""
    info = jnp.finfo(dtype)
    wide = np.geomspace(float(info.tiny), float(info.max), 300)
    sizes = np.concatenate([wide, np.geomspace(1e-4, 3e4, 800), np.arange(1, 200)])
    return outwards(np.concatenate([sizes, -sizes, subject.special]).astype(jnp.dtype(dtype)).astype(np.float64))


def _fits(true: np.ndarray, z: np.ndarray, dtype: str) -> np.ndarray:
    """A mask of the inputs at which the true result fits the dtype.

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
        return f"An intermediate value overflows or underflows half precision. {HALF_MEND}"
    return "An intermediate value overflows." + (
        f" {branch}" if name == "slope" else " Rearrange the formula, or clip it."
    )
