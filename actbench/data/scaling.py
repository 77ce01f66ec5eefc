"""Standardising arrays in float64, a block of rows at a time, so that no float64 copy of the data is ever whole."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from actbench.config import DataSettings
from actbench.data.extremes import Namer, check_extremes, rounded_constants
from actbench.data.spill import empty

_BLOCK_VALUES = 2**18


def blocks(x: np.ndarray) -> Iterator[slice]:
    """Slices of rows that are small enough to stay in the processor's cache."""
    rows = max(1, _BLOCK_VALUES // max(1, math.prod(x.shape[1:])))
    return (slice(start, start + rows) for start in range(0, len(x), rows))


def first_not_finite(x: np.ndarray) -> tuple[int, ...] | None:
    """The place of the first NaN or infinity."""
    for rows in blocks(x) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(x[rows])).all():
            row, *rest = np.unravel_index(finite.argmin(), finite.shape)
            return rows.start + int(row), *map(int, rest)
    return None


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each entry of the last axis. An overflow gives NaN."""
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
    """What to subtract from each input column and what to divide it by, fitted on `train`; and warnings.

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
    """(x - mean) / deviation in float32. What overflows is not finite."""
    result = empty(x.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in blocks(x):
            result[rows] = (x[rows] - np.asarray(mean, np.float64)) / deviation
    return result
