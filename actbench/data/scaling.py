"""This module standardises arrays a block of rows at a time, and finds the columns that scaling would distort.

A column is an entry of the last axis: a feature, a channel or a target.

A column is constant if its relative range in training is at most 1e-13, or 5e-7 among float32 values. Whole numbers are
taken as exact. A held-out value that is over 100 times as large as any in training, after scaling, draws a warning, and
over a million times it is refused. So is a training value beyond 1e15, while one that is a million interquartile ranges
from the others draws a warning.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from actbench.config import DataSettings
from actbench.data.memory import empty
from actbench.errors import InputError

_FLOAT64_NOISE = 1e-13
"""The relative error that a long sum, or a spreadsheet's 15 digits, may leave in a value."""
_FLOAT32_NOISE = 4 * float(np.finfo(np.float32).eps)
_LARGEST = 1e15
"""The largest scaled value that is accepted. Beyond it, a sum of squares may overflow float32."""
_DOUBTFUL, _ABSURD = 1e2, 1e6
"""A value that is this many times further out than the rest of its column draws a warning, or is refused."""
_BLOCK_VALUES = 2**18
_SAMPLE_ROWS = 256
_FIX = "Correct it, or remove its row. In a table, data.missing can name a value that stands for a missing one."

Namer = Callable[[int], str]
"""A function that names a column by its index, for a message."""


def blocks(x: np.ndarray) -> Iterator[slice]:
    """Return slices of the rows of `x` that are small enough to stay in the processor's cache."""
    rows = max(1, _BLOCK_VALUES // max(1, math.prod(x.shape[1:])))
    return (slice(start, start + rows) for start in range(0, len(x), rows))


def first_not_finite(x: np.ndarray) -> tuple[int, ...] | None:
    """Return the index of the first NaN or infinity, or None if there is none."""
    for rows in blocks(x) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(x[rows])).all():
            row, *rest = np.unravel_index(finite.argmin(), finite.shape)
            return rows.start + int(row), *map(int, rest)
    return None


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each column. The latter is NaN if it overflows."""
    flat, channels = x.reshape(len(x), -1), x.shape[-1]

    def average(centre: np.ndarray, power: int) -> np.ndarray:
        row = np.tile(centre, flat.shape[1] // channels)
        total = sum((((flat[rows] - row) ** power).sum(axis=0) for rows in blocks(flat)), np.zeros_like(row))
        return total.reshape(-1, channels).sum(axis=0) / (x.size // channels)

    # Measured from the first value, a constant's mean is exact, and its deviation is 0 and not rounding error.
    first = flat[0, :channels].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = first + average(first, 1)
        deviation = np.sqrt(average(mean, 2))
    return mean, np.where(np.isinf(deviation), np.nan, deviation)


def fit_scaling(
    splits: Mapping[str, np.ndarray], name: Namer, settings: DataSettings
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Fit the scaling of inputs on `splits["train"]`, and return each column's offset and divisor, and warnings.

    A constant column is only centred. Dividing by its rounding error would magnify any other value without limit.
    """
    train, warnings = splits["train"], []
    mean, deviation = np.zeros(train.shape[-1]), np.ones(train.shape[-1])
    if settings.scale:
        mean, deviation = moments(train)
        rounded = rounded_constants(train, mean, deviation)
        deviation = np.where(rounded, np.maximum(np.abs(mean), 1), np.where(deviation == 0, 1.0, deviation))
        if rounded.any():
            first = int(rounded.argmax())
            warnings.append(
                f"In training, {name(first)} differs from {mean[first]:g} by rounding error only, and is taken as "
                "constant. If the differences are real, subtract that value from it."
            )
    return mean, deviation, warnings + check_extremes(splits, mean, deviation, name, settings.source)


def standardised(x: np.ndarray, mean: np.ndarray | float, deviation: np.ndarray | float) -> np.ndarray:
    """Return (x - mean) / deviation in float32. An entry that overflows is not finite."""
    result = empty(x.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in blocks(x):
            result[rows] = (x[rows] - np.asarray(mean, np.float64)) / deviation
    return result


def rounded_constants(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that vary by rounding error alone, as 0.3 and 0.1 + 0.2 do."""
    found = np.zeros(len(mean), bool)
    if x.dtype.kind == "f":
        for index in np.flatnonzero(deviation <= _FLOAT32_NOISE * np.abs(mean)):
            found[index] = _is_rounding(np.unique(x[..., index]).astype(np.float64))
    return found


def _is_rounding(values: np.ndarray) -> bool:
    """Return whether these distinct, sorted values are one number, rounded in several ways."""
    width, size = values[-1] - values[0], np.abs(values).max()
    if not 0 < width <= _FLOAT32_NOISE * size or (size < 2**53 and (values == np.round(values)).all()):
        return False
    # A float32 arrives as its exact value, or from a text file as its shortest decimal.
    with np.errstate(over="ignore"):
        were_float32 = all(value in (float(np.float32(value)), float(str(np.float32(value)))) for value in values)
    return bool(were_float32 or width <= _FLOAT64_NOISE * size)


def check_extremes(
    splits: Mapping[str, np.ndarray], mean: np.ndarray, deviation: np.ndarray, name: Namer, source: str
) -> list[str]:
    """Refuse a value that would overflow a model, or decide a score by itself, and return warnings of milder ones.

    `splits` are unscaled, and may hold NaN where a value is missing.
    """
    values, sizes = {}, {}
    for split, x in splits.items():
        values[split], sizes[split] = _furthest(x, mean, deviation)
    if (overflows := ~(sizes["train"] <= _LARGEST)).any():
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
        if ratios[index] > _ABSURD:
            raise InputError(f"{source}: {problem}, and would decide every score. {_FIX}")
        if ratios[index] > _DOUBTFUL:
            warnings.append(f"{problem[0].upper()}{problem[1:]}. That row may decide the {split} scores.")
    return warnings


def _furthest(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each column the value that lies furthest from the mean, and its size after scaling."""
    flat = x.reshape(len(x), -1)
    low, high = (end.reduce(end.reduce(flat).reshape(-1, len(mean))).astype(np.float64) for end in (np.fmin, np.fmax))
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.where(np.abs(low - mean) > np.abs(high - mean), low, high)
        return values, np.abs(values - mean) / deviation


def _swamped(train: np.ndarray, furthest: np.ndarray, name: Namer) -> list[str]:
    """Return a warning if one training value is so far out that the rest of its column is nearly constant beside it."""
    rows = train.reshape(-1, len(furthest))
    low, high = np.quantile(rows[:: len(rows) // _SAMPLE_ROWS + 1].astype(np.float64), (0.25, 0.75), axis=0)
    swamped = (high - low > _FLOAT32_NOISE * np.abs(high)) & (np.abs(furthest - low) / _ABSURD > high - low)
    return [
        f"In training, {name(index)} reaches {furthest[index]:g}, though half of its values lie between "
        f"{low[index]:g} and {high[index]:g}. A model can hardly tell those apart. Is that value an error?"
        for index in np.flatnonzero(swamped).tolist()[:1]
    ]
