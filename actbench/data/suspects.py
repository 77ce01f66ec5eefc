"""This module recognises row numbers, copies of the target, and labels that are spelled in two ways.

An input restates classes if it matches them one to one in 99% of rows, under any labels, and words restate a number
with at most 20 values in the same way. Numbers restate a number if their correlation is above 0.9999, or if that of
their ranks is and the input is named after the target, as `log_price` is.
"""

import re
from collections.abc import Iterable

import numpy as np

MIN_ROWS = 20
"""With fewer rows than this, any column may be distinct or follow the target by chance."""
_SAMPLE_ROWS = 20_000
_IDENTIFIER_WORDS = {"id", "uid", "uuid", "index", "idx", "key", "row", "serial", "no", "nr", "number"}
_FEW_AMOUNTS = 20


def words_in_order(name: str) -> list[str]:
    """Return the words of a column's name in lower case, such as `patient` and `id` for `PatientID`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def words_of(name: str) -> set[str]:
    return set(words_in_order(name))


def is_numbering(name: str, values: np.ndarray) -> bool:
    """Return whether a column looks like row numbers.

    It does if it holds distinct whole numbers that are named like a key, ordered, or nearly gapless.
    """
    if len(values) < MIN_ROWS:
        return False
    for part in (values[:1000], values):  # Most columns are ruled out by their first rows.
        if (part != np.round(part)).any() or len(np.unique(part)) < len(part):
            return False
    values = values.astype(np.float64)
    return bool(words_of(name) & _IDENTIFIER_WORDS or np.ptp(values) < 3 * len(values) or (np.diff(values) > 0).all())


def copies_target(values: np.ndarray, y: np.ndarray, is_category: bool = False, is_namesake: bool = False) -> bool:
    """Return whether a column restates the targets.

    Args:
        values: The column's numbers, with NaN where one is missing, or its categories' indices, with -1.
        y: Class indices, or a regression's targets of shape (rows, outputs).
        is_category: Whether `values` are categories.
        is_namesake: Whether the column is named after the target, as `log_price` is after `price`. It then is a copy
            if it has the target's order. Any other column with that order may be the cause that a model is to learn.
    """
    every = -(-len(y) // _SAMPLE_ROWS)
    values, y = values[::every].astype(np.float64), y[::every]
    is_present = values >= 0 if is_category else ~np.isnan(values)
    values, y = values[is_present], y[is_present]
    if len(y) < MIN_ROWS or values.min() == values.max():
        return False
    if y.ndim > 1 and is_category:  # Words can restate a number that has few values, such as a rating.
        amounts, y = np.unique(y[:, 0], return_inverse=True)
        if len(amounts) > _FEW_AMOUNTS:
            return False
    if y.ndim > 1:
        pairs = [(values, column) for column in y.T if column.min() < column.max()]
        if is_namesake:
            pairs += [(ranks(ours), ranks(theirs)) for ours, theirs in pairs]
        with np.errstate(all="ignore"):
            return any(abs(np.corrcoef(pair)[0, 1]) > 0.9999 for pair in pairs)
    sizes = np.bincount(y)
    if not 1 < np.count_nonzero(sizes) <= len(y) / 2 or len(np.unique(values[:500])) > 2 * len(sizes):
        return False
    codes = np.unique(values, return_inverse=True)[1]
    cells, counts = np.unique(codes * len(sizes) + y, return_counts=True)
    agreeing = len(y)
    for side in np.divmod(cells, len(sizes)):  # The value must tell the class, and the class the value.
        best = np.zeros(side.max() + 1, int)
        np.maximum.at(best, side, counts)
        agreeing = min(agreeing, int(best.sum()))
    # Measured against always guessing the commonest class, which is nearly always right when the others are rare.
    return bool(len(y) - agreeing <= 0.01 * (len(y) - sizes.max()))


def ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes]


def spelled_twice(labels: Iterable[str]) -> str | None:
    """Describe the first two labels that differ only in case, spacing or a closing mark, or return None."""
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault("".join(label.casefold().split()).rstrip(".,;"), label)
        if first != label:
            return f"{first!r} and {label!r} may be two spellings of one value, and are kept apart"
    return None
