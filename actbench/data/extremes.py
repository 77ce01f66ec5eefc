"""Columns that scaling would distort: constants with rounding error, and values far from all others.

A column is an entry of the last axis: a feature, a channel or a target.
"""

from collections.abc import Callable, Mapping

import numpy as np

from actbench.data.mends import mended
from actbench.errors import InputError

_FLOAT64_NOISE = 1e-13
"""The relative error that a long sum, or a spreadsheet's 15 digits, may leave."""
_FLOAT32_NOISE = 4 * float(np.finfo(np.float32).eps)
_LARGEST = 1e15
"""Beyond this, a sum of squares may overflow float32."""
_DOUBTFUL, _ABSURD = 1e2, 1e6
"""How many times further out than its column's other values a value lies."""
_SAMPLE_ROWS = 256
_MEND = "Correct it, or remove its row. In a table, data.missing can name a value that stands for a missing one."

Namer = Callable[[int], str]
"""Names a column by its index, for a message."""


def rounded_constants(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Which columns vary by rounding error alone, as 0.3 and 0.1 + 0.2 do."""
    found = np.zeros(len(mean), bool)
    if mended() and x.dtype.kind == "f":
        for index in np.flatnonzero(deviation <= _FLOAT32_NOISE * np.abs(mean)):
            found[index] = _is_rounding(np.unique(x[..., index]).astype(np.float64))
    return found


def _is_rounding(values: np.ndarray) -> bool:
    """Whether these distinct, sorted values are one number, rounded in several ways."""
    spread, size = values[-1] - values[0], np.abs(values).max()
    if not 0 < spread <= _FLOAT32_NOISE * size or (size < 2**53 and (values == np.round(values)).all()):
        return False
    # A float32 arrives as its exact value, or from a text file as its shortest decimal.
    with np.errstate(over="ignore"):
        were_float32 = all(value in (float(np.float32(value)), float(str(np.float32(value)))) for value in values)
    return bool(were_float32 or spread <= _FLOAT64_NOISE * size)


def check_extremes(
    splits: Mapping[str, np.ndarray], mean: np.ndarray, deviation: np.ndarray, name: Namer, source: str
) -> list[str]:
    """Refuse a value that would overflow a model, or decide a score by itself, and return warnings of milder ones.

    `splits` are unscaled, and may hold NaN where a value is missing.
    """
    values, sizes = {}, {}
    for split, x in splits.items():
        values[split], sizes[split] = _furthest(x, mean, deviation)
    if (overflows := ~(sizes["train"] <= _LARGEST)).any() and mended():
        index = int(overflows.argmax())
        raise InputError(
            f"{source}: {name(index)} is too large for float32: it reaches {values['train'][index]:g}. "
            "Correct that value, or give the column in another unit."
        )
    warnings = _swamped(splits["train"], values["train"], name)
    for split in [split for split in splits if split != "train"]:
        ratios = np.nan_to_num(sizes[split] / np.maximum(sizes["train"], 1))
        index = int(ratios.argmax())
        problem = (
            f"{name(index)} has the value {values[split][index]:g} in the {split} split, which after scaling is "
            f"{ratios[index]:.3g} times as large as any in training"
        )
        if ratios[index] > _ABSURD and mended():
            raise InputError(f"{source}: {problem}, and would decide every score. {_MEND}")
        if ratios[index] > _DOUBTFUL:
            warnings.append(f"{problem[0].upper()}{problem[1:]}. That row may decide the {split} scores.")
    return warnings


def _furthest(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's value that lies furthest from the mean, and its size after scaling."""
    flat = x.reshape(len(x), -1)
    low, high = (end.reduce(end.reduce(flat).reshape(-1, len(mean))).astype(np.float64) for end in (np.fmin, np.fmax))
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.where(np.abs(low - mean) > np.abs(high - mean), low, high)
        return values, np.abs(values - mean) / deviation


def _swamped(train: np.ndarray, furthest: np.ndarray, name: Namer) -> list[str]:
    """A warning if a training value is so far out that the bulk of its column is as good as constant beside it."""
    rows = train.reshape(-1, len(furthest))
    low, high = np.quantile(rows[:: len(rows) // _SAMPLE_ROWS + 1].astype(np.float64), (0.25, 0.75), axis=0)
    swamped = (high - low > _FLOAT32_NOISE * np.abs(high)) & (np.abs(furthest - low) / _ABSURD > high - low)
    return [
        f"In training, {name(index)} reaches {furthest[index]:g}, though half of its values lie between "
        f"{low[index]:g} and {high[index]:g}. A model can hardly tell those apart. Is that value an error?"
        for index in np.flatnonzero(swamped).tolist()[:1]
    ]
