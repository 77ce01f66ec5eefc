"""This module looks for the structure that a random split would leak: groups of like rows, and rows in time.

A column's name and values only make it a candidate. It is reported when the targets show that the split matters:
when a row's group, or its neighbour in time, tells its target. Each such effect is a share of the targets' variance,
and must be both large and far beyond chance. docs/data.md has the measured error rates.

- A group has 20 or more words or whole numbers that repeat, or 5 under a name such as `subject` or `user_id`. It
  matters if it all but gives the target, if a row's nearest neighbour tells the target better when it may be of the
  same group, or if 20 groups under such a name hold a fifth of the target's variance.
- A time has 10 or more dates, or numbers that are named as dates or show two of three signs: they are sorted or evenly
  spaced, in the range of serial dates or Unix times, or named like `step`. It matters if a target correlates by 0.1 or
  more with the one before it, in the table or within a category.

Each effect must exceed 4.5 standard errors. A column that is named as a kind of thing, such as `species`, `region` or
`year`, is no group, and a year is a time only if it has one row in each series.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actbench.data.suspects import MIN_ROWS, ranks, words_in_order, words_of

_ID_WORDS = {"id", "uid", "uuid", "pid"}
_LABEL_WORDS = {"no", "nr", "num", "number", "code", "key", "name", "index", "idx", "ref", "hash", "identifier"}
_SUBJECT_WORDS = {
    *("subject", "subj", "patient", "participant", "person", "individual", "user"),
    *("customer", "client", "speaker", "author", "writer", "donor", "animal", "household", "session", "group"),
}
_KIND_WORDS = {
    *("species", "island", "year", "yr", "region", "country", "state", "province", "continent", "month", "hour"),
    *("type", "kind", "class", "category", "breed", "variety", "genre", "age"),
}
"""A column with such a name holds categories, which a model is meant to meet again after training."""
_COUNT_WORDS = {"count", "counts", "n", "num", "number", "total", "visits", "children"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_STEP_WORDS = {"time", "t", "ts", "step", "timestep", "tick", "period", "day", "week", "month", "quarter", "year", "yr"}
_BIRTH_WORDS = {"birth", "birthday", "birthdate", "born", "dob"}
_CODE_WORDS = _ID_WORDS | _LABEL_WORDS | _SUBJECT_WORDS | {"zip", "zipcode", "postcode", "row"}
"""Numbers with such a name are no dates, though they may lie in the range of a spreadsheet's."""
_STAMPS = (
    (18_264, 54_789, 31),  # A spreadsheet's serial numbers from 1950 to 2050.
    (19_500_101, 20_500_101, 100),  # Dates written as 20240131.
    *((3e8 * unit, 2.6e9 * unit, 2.7e6 * unit) for unit in (1, 1e3, 1e6, 1e9)),  # Unix times from 1979 to 2052.
)
"""The least value, the greatest, and the longest usual step of each kind of number that stands for a date."""

WIDEST_TABLE = 256
"""Inputs with more columns than this are signals or pixels, and their numbers are not searched one by one."""
_FEWEST_GROUPS, _FEWEST_NAMED_GROUPS, _FEWEST_TIMES = 20, 5, 10
_SURE = 4.5
"""How many standard errors an effect must reach."""
_SAMPLE_ROWS, _SERIES_ROWS, _MOST_COLUMNS, _MOST_CLASSES, _MOST_PANELS = 2000, 50_000, 64, 32, 8


@dataclass(frozen=True)
class Variable:
    """One value for each row: a column of a table or of an array, whether or not it is an input."""

    name: str
    values: np.ndarray
    """Numbers, with NaN where one is missing, or the indices of categories, with -1."""
    is_category: bool = False
    dates: Callable[[], Iterable[np.ndarray]] = tuple
    """A function that gives the categories as days, in each way in which they can be read as dates."""

    def at(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the values in these rows as float64, with NaN where one is missing."""
        values = self.values[rows].astype(np.float64)
        return np.where(values < 0, np.nan, values) if self.is_category else values


@dataclass(frozen=True)
class Evidence:
    """The rows in which structure is looked for.

    Attributes:
        inputs: The variables that a model sees.
        y: Class indices, or a regression's targets of shape (rows, outputs).
        rows: The rows to use. They must have distinct inputs, since equal rows would be alike in every column.
    """

    inputs: Sequence[Variable]
    y: np.ndarray
    rows: np.ndarray

    def group_among(self, candidates: Sequence[Variable]) -> tuple[Variable, int] | None:
        """Return the variable that is likeliest to name groups, and their number, or None if none does."""
        found = [(each, count) for each in candidates if (count := self._groups_of(each))]
        return max(found, key=lambda pair: (_names_subjects(pair[0].name), pair[1]), default=None)

    def time_among(self, candidates: Sequence[Variable]) -> Variable | None:
        """Return the first variable that is a time along which the targets move, or None."""
        return next((each for each in candidates if self._is_time(each, candidates)), None)

    def looks_like_count(self, name: str) -> bool:
        """Return whether class indices, in the order of their whole numbers, may be amounts instead.

        Amounts have many values, or the name of a count, or thin out towards the largest, or lie in order among the
        inputs. Three classes often do the last two as well, so three values must thin out steeply.
        """
        sizes = np.bincount(self.y)
        if len(sizes) < 3:
            return False
        if len(sizes) > 10 or words_of(name) & _COUNT_WORDS:
            return True
        rest = sizes[1:]  # Zero is often far commoner than the shape of the other counts would have it.
        against = np.diff(rest) * np.where(np.arange(len(rest) - 1) < rest.argmax(), -1, 1)
        has_one_peak = (against <= 2.5 * np.sqrt(rest[1:] + rest[:-1])).all()
        if has_one_peak and (3 if len(sizes) > 3 else 8) * sizes[-1] < sizes.max():
            return True
        if len(sizes) == 3:
            return False
        # The inputs' means by class lie on a line, in order, if a linear trend explains nearly all their differences.
        rows = self.rows[:: -(-len(self.rows) // _SERIES_ROWS)]
        x, y = self._features(rows), self.y[rows]
        members = (y[:, None] == np.unique(y)).astype(np.float32)
        between = (np.square(members.T @ x).sum(axis=1) / members.sum(axis=0)).sum()
        trend = np.square(_standardised(y.astype(np.float64)) @ x).sum() / len(y)
        noise = x.var(axis=0).sum()
        return bool(trend > 10 * noise and trend > 0.9 * (between - (len(sizes) - 2) * noise))

    @cached_property
    def _input_ids(self) -> set[int]:
        return set(map(id, self.inputs))

    def _groups_of(self, variable: Variable) -> int:
        """Return the number of groups that the variable names, or 0 if a random split would not leak through them."""
        is_named = _names_subjects(variable.name)
        is_measure = not (variable.is_category or is_named)
        if is_measure and len(self.inputs) > WIDEST_TABLE and id(variable) in self._input_ids:
            return 0
        head = variable.at(self.rows[:1000])
        if words_of(variable.name) & _KIND_WORDS or (is_measure and (np.abs(head - np.round(head)) > 0).any()):
            return 0
        values = variable.at(self.rows)
        rng = np.random.default_rng(0)
        levels, sizes = np.unique(values[~np.isnan(values)], return_counts=True)
        share = sizes[sizes > 1].sum() / len(values)
        if len(levels) < (_FEWEST_NAMED_GROUPS if is_named else _FEWEST_GROUPS) or share * len(values) < MIN_ROWS:
            return 0

        # The sample has whole groups, or as much of each as fits, so that its rows keep their mates.
        shuffled = rng.permutation(len(values))
        ordered = self.rows[shuffled[np.argsort(values[shuffled], kind="stable")]]
        starts, chosen = np.cumsum(sizes) - sizes, rng.permutation(np.flatnonzero(sizes > 1))
        if len(chosen) < _FEWEST_NAMED_GROUPS:
            return 0
        # One common value, such as the 0 of an amount that few rows have, must not be most of the sample.
        most = min(max(20, _SAMPLE_ROWS // len(chosen)), 3 * int(np.median(sizes[chosen])))
        taken = np.minimum(sizes[chosen], most)
        taken = taken[np.cumsum(taken) <= _SAMPLE_ROWS]
        group, first = np.repeat(chosen[: len(taken)], taken), np.repeat(np.cumsum(taken) - taken, taken)
        place = np.arange(len(group)) - first
        mates = first + (place + 1) % np.repeat(taken, taken)
        # Rows that share a measurement are alike too, but no more so than rows with the next value of it.
        beside = np.where(group + 1 < len(sizes), group + 1, group - 1)
        strangers = (
            starts[beside] + rng.integers(sizes[beside]) if is_measure else rng.integers(len(values), size=len(group))
        )
        rows = ordered[np.concatenate([starts[group] + place, strangers])]

        y, y_strangers = np.split(self._targets(rows), 2)
        told = (_distance(y, y_strangers) - _distance(y, y[mates])) / 2
        is_told = _distance(y, y[mates]).mean() / 2 < 0.1 and told.mean() > 0.5  # The group alone gives the target.
        if _is_sure(told, 0.2 / share) and (is_told or (is_named and len(levels) >= _FEWEST_GROUPS)):
            return len(levels)
        x, x_strangers = np.split(self._features(rows, without=variable), 2)
        if not _is_sure(_distance(x, x_strangers) - _distance(x, x[mates]), 0.1 * x.var(axis=0).sum()):
            return 0
        # A model can tell these groups apart. Does the nearest row tell more of the target if it may be of the group?
        far = np.square(x).sum(axis=1) - 2 * x @ x.T
        np.fill_diagonal(far, np.inf)
        nearest = far.argmin(axis=1)
        far[group[:, None] == group] = np.inf
        gain = (_distance(y, y[far.argmin(axis=1)]) - _distance(y, y[nearest])) / 2
        return len(levels) if _is_sure(gain, 0.1 / share) else 0

    def _is_time(self, variable: Variable, candidates: Sequence[Variable]) -> bool:
        """Return whether the variable gives times, and the targets of rows that follow each other in it are alike."""
        words = words_of(variable.name)
        is_date = variable.is_category or bool(words & _DATE_WORDS)
        head = variable.at(self.rows[:100])
        may_be_stamps = not words & _CODE_WORDS and any(
            ((low <= head) & (head <= high)).any() for low, high, _ in _STAMPS
        )
        if words & _BIRTH_WORDS or not (is_date or may_be_stamps or words & _STEP_WORDS):
            return False
        for times in variable.dates() if variable.is_category else [variable.at(slice(None))]:
            rows = self.rows[~np.isnan(times[self.rows])]
            if len(np.unique(times[rows])) < _FEWEST_TIMES or len(rows) < max(MIN_ROWS, len(self.rows) / 2):
                continue
            if (may_repeat := is_date or _counts_time(times[rows], words)) is None:
                continue
            rows = np.random.default_rng(0).permutation(rows)
            rows = rows[np.argsort(times[rows], kind="stable")][-_SERIES_ROWS:]
            y = self._targets(rows)
            if any(_drifts(y, times[rows], series, may_repeat) for series in _series(rows, candidates, variable)):
                return True
        return False

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows' targets as vectors with a mean of 0 and a total variance of 1. Numbers become ranks."""
        y = self.y[rows]
        if y.ndim == 1:
            y = np.eye(_MOST_CLASSES)[y % _MOST_CLASSES][:, : y.max() + 1]
        else:
            y = np.column_stack([ranks(column) for column in y.T[:_MOST_COLUMNS]])
        return (y - y.mean(axis=0)) / (np.sqrt(y.var(axis=0).sum()) or 1)

    def _features(self, rows: np.ndarray, without: Variable | None = None) -> np.ndarray:
        """Return these rows' inputs, or some of very many, centred and scaled roughly as a model would see them."""
        inputs = [each for each in self.inputs if each is not without]
        columns = [np.zeros((len(rows), 1))]
        for variable in inputs[:: len(inputs) // _MOST_COLUMNS + 1]:
            if variable.is_category:
                levels, counts = np.unique(values := variable.values[rows], return_counts=True)
                marks = values[:, None] == levels[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]
                columns.append(marks - marks.mean(axis=0))
            else:
                columns.append(_standardised(variable.at(rows))[:, None])
        return np.hstack(columns).astype(np.float32)


def _names_subjects(name: str) -> bool:
    """Return whether a name says who or what a row is of, as `patient_no` does and `patient_weight` does not."""
    words = [word for word in words_in_order(name) if word not in _LABEL_WORDS]
    if not words or "per" in words:
        return False
    return bool(_ID_WORDS & set(words)) or re.sub(r"(id|no|name)$", "", words[-1]) in _SUBJECT_WORDS


def _counts_time(numbers: np.ndarray, words: set[str]) -> bool | None:
    """Return None unless these numbers count time, and otherwise whether rows of one series may share one of them.

    They count time if two of these hold: they are sorted or evenly spaced, they are in the range of dates, and their
    name has one of these `words` for a step. A year that many rows of a series share is a category.
    """
    levels, moves = np.unique(numbers), np.diff(numbers)
    step = np.median(np.diff(levels))
    is_sorted = bool((moves >= 0).all() or (moves <= 0).all())
    is_even = bool((np.abs(np.diff(levels) - step) <= 0.1 * step).mean() > 0.6)
    are_stamps = any(low <= levels[0] and levels[-1] <= high and step <= most for low, high, most in _STAMPS)
    if (is_sorted or is_even) + are_stamps + bool(words & _STEP_WORDS) < 2:
        return None
    return are_stamps or (is_sorted and len(levels) >= 50 and not words & _KIND_WORDS)


def _series(rows: np.ndarray, candidates: Sequence[Variable], time: Variable) -> Iterator[np.ndarray]:
    """Yield ways to number the series that these rows may belong to: all in one, and then by each repeating column."""
    yield np.zeros(len(rows), int)
    found = 0
    for variable in candidates:
        if variable is not time and found < _MOST_PANELS:
            levels, series = np.unique(variable.at(rows), return_inverse=True)
            if 1 < len(levels) <= len(rows) / _FEWEST_TIMES:
                found += 1
                yield series


def _drifts(y: np.ndarray, times: np.ndarray, series: np.ndarray, may_repeat: bool) -> bool:
    """Return whether each target resembles the one before it in its series. The rows are in the order of time."""
    order = np.argsort(series, kind="stable")
    y, times, series = y[order], times[order], series[order]
    follows = series[1:] == series[:-1]
    if not may_repeat and (times[1:] == times[:-1])[follows].mean() > 0.01:
        return False
    means = np.column_stack([np.bincount(series, column) / np.bincount(series) for column in y.T])
    y = y - means[series]
    return _is_sure((y[1:] * y[:-1]).sum(axis=1)[follows], 0.1 * y.var(axis=0).sum() + 1e-9)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Return the values with a mean of 0 and a variance of 1, and 0 in place of NaN."""
    present = values[~np.isnan(values)]
    with np.errstate(all="ignore"):
        return (
            np.nan_to_num((values - present.mean()) / (present.std() or 1)) if len(present) else np.zeros(len(values))
        )


def _distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.square(ours - theirs).sum(axis=1)


def _is_sure(effects: np.ndarray, least: float) -> bool:
    """Return whether the mean of these effects, one for each row, is above `least` and far beyond chance."""
    return bool(effects.mean() > max(least, _SURE * effects.std() / np.sqrt(len(effects))))
