"""Seeded tables whose right split is known, and test splits of dependent rows, for tests and for a benchmark."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.stats import t

from actbench.analysis.jackknife import leave_out, sample_noise
from actbench.data.division import time_blocks
from actbench.tasks.metrics import METRICS

Maker = Callable[[np.random.Generator], pd.DataFrame]


def _frame(x: np.ndarray, y: np.ndarray, **columns: object) -> pd.DataFrame:
    return pd.DataFrame({**columns, **{f"x{index}": each.round(4) for index, each in enumerate(x.T)}, "y": y})


def _shuffled(rng: np.random.Generator, frame: pd.DataFrame) -> pd.DataFrame:
    return frame.iloc[rng.permutation(len(frame))]


def patients(
    rng: np.random.Generator, name: str = "patient_id", count: int = 100, rows: int = 12, noise: float = 0.1
) -> pd.DataFrame:
    """Similar rows for each patient, and a label that is one coin flip a patient."""
    who = np.repeat(np.arange(count), rows)
    x = rng.normal(size=(count, 8))[who] + noise * rng.normal(size=(len(who), 8))
    return _frame(x, rng.permutation(np.arange(count) % 2)[who], **{name: who})


def random_walk(rng: np.random.Generator, rows: int = 600, name: str = "date") -> pd.DataFrame:
    """A random walk by day, with a spreadsheet's serial dates and two inputs that wander too."""
    x = rng.normal(size=(rows, 2)).cumsum(axis=0)
    return _frame(x, rng.normal(size=rows).cumsum().round(4), **{name: 45000 + np.arange(rows)})


def tripled(rng: np.random.Generator, rows: int = 300) -> pd.DataFrame:
    """Rows with random labels, each three times."""
    return _shuffled(rng, pd.concat([_frame(rng.normal(size=(rows, 8)), rng.integers(0, 2, rows))] * 3))


def independent(
    rng: np.random.Generator, effect: Callable[[int], tuple[dict, np.ndarray]] | None = None
) -> pd.DataFrame:
    """Independent rows of a random size and task. `effect` gives further columns, and what they add to the target."""
    rows = int(rng.choice([100, 300, 1000, 3000]))
    x = rng.normal(size=(rows, rng.integers(2, 12)))
    columns, added = effect(rows) if effect else ({}, 0)
    y = x[:, 0] + np.tanh(2 * x[:, 1]) + added + rng.choice([0.1, 0.5, 1]) * rng.normal(size=rows)
    return _frame(x, y.round(4) if rng.random() < 0.5 else (y > np.median(y)).astype(int), **columns)


def dated(serials: np.ndarray, form: str = "%Y-%m-%d") -> np.ndarray:
    """Write a spreadsheet's serial numbers as dates."""
    return pd.to_datetime(np.asarray(serials), unit="D", origin="1899-12-30").strftime(form).to_numpy()


def _with_category(name: str, levels: int, label: Callable[[int], object] = "k{}".format) -> Maker:
    """A category that moves the target as much as an input does, and whose rows are not otherwise alike."""

    def make(rng: np.random.Generator) -> pd.DataFrame:
        def effect(rows: int) -> tuple[dict, np.ndarray]:
            level = rng.integers(0, levels, rows)
            return {name: [label(each) for each in level]}, rng.normal(size=levels)[level]

        return independent(rng, effect)

    return make


def _with_amount(name: str, low: int, high: int) -> Maker:
    """A whole number with which the target and another input rise."""

    def make(rng: np.random.Generator) -> pd.DataFrame:
        def effect(rows: int) -> tuple[dict, np.ndarray]:
            share = rng.random(rows)
            columns = {name: (low + (high - low) * share).astype(int), "with": share + 0.1 * rng.normal(size=rows)}
            return columns, 4 * share

        return independent(rng, effect)

    return make


def _with_column(name: str, values: Callable[[np.random.Generator, int], object], sort: bool = False) -> Maker:
    """A column that says nothing of a row, in a table that may be sorted by its target."""

    def make(rng: np.random.Generator) -> pd.DataFrame:
        frame = independent(rng)
        return (frame.sort_values("y") if sort else frame).assign(**{name: values(rng, len(frame))})

    return make


def _clusters(rng: np.random.Generator, name: str, count: int) -> pd.DataFrame:
    """Kinds of thing whose rows are alike in their inputs and their target."""
    kind = rng.integers(0, count, 600)
    x = rng.normal(size=(count, 5))[kind] + 0.4 * rng.normal(size=(600, 5))
    return _frame(x, rng.normal(size=count)[kind] + 0.3 * rng.normal(size=600), **{name: [f"k{each}" for each in kind]})


def _labels(rng: np.random.Generator) -> pd.DataFrame:
    """From 3 to 10 numbered classes, of which the commonest may be twice as common as the rarest."""
    shares = rng.uniform(1, 2, rng.integers(3, 11))
    y = rng.choice(len(shares), rng.choice([300, 3000]), p=shares / shares.sum())
    return _frame(rng.normal(size=(10, 6))[y] + rng.normal(size=(len(y), 6)), y)


def _counts(rng: np.random.Generator) -> pd.DataFrame:
    """A Poisson count with a mean between 0.5 and 5."""
    x = rng.normal(size=(rng.choice([100, 1000]), 4))
    return _frame(x, rng.poisson(rng.uniform(0.5, 5) * np.exp(0.1 * x[:, 0])))


def _subjects(rng: np.random.Generator, name: str, noise: float = 0.3, text: bool = False) -> pd.DataFrame:
    """Shuffled patients of a random number, with unequal numbers of rows."""
    frame = patients(rng, name, int(rng.choice([30, 100, 400])), int(rng.choice([4, 12])), noise)
    frame = _shuffled(rng, frame[rng.random(len(frame)) < 0.8])
    return frame.assign(**{name: frame[name].map("S{:03}".format)}) if text else frame


def _subject_effects(rng: np.random.Generator, name: str) -> pd.DataFrame:
    """A regression in which a patient's own level is a third of the target's variance."""
    frame = _subjects(rng, name)
    return frame.assign(y=frame["x0"] + rng.normal(size=400)[frame[name]] + rng.normal(size=len(frame)))


def _activities(rng: np.random.Generator) -> pd.DataFrame:
    """Ten people, who each do four activities in a way of their own."""
    who, what = rng.integers(0, 10, 800), rng.integers(0, 4, 800)
    x = (rng.normal(size=(10, 1, 6)) + rng.normal(size=(4, 6)) + rng.normal(size=(10, 4, 6)))[who, what]
    return _frame(x + 0.4 * rng.normal(size=x.shape), np.array(list("abcd"))[what], subject=who)


def _walk(rng: np.random.Generator, name: str, times: Callable[[np.ndarray], object]) -> pd.DataFrame:
    frame = random_walk(rng, int(rng.choice([60, 300, 2000])), name)
    frame[name] = times(frame[name].to_numpy())
    return _shuffled(rng, frame) if rng.random() < 0.5 else frame


def _stores(rng: np.random.Generator) -> pd.DataFrame:
    """Twelve stores, each with a level and a random walk of its own."""
    y = (30 * rng.normal(size=(12, 1)) + rng.normal(size=(12, 80)).cumsum(axis=1)).ravel()
    return _frame(rng.normal(size=(960, 3)), y, date=dated(45000 + np.arange(960) % 80), shop=np.arange(960) // 80)


ORDINARY: dict[str, Maker] = {
    "numbers only": independent,
    "numbered classes": _labels,
    "a year, with a trend": _with_amount("year", 1990, 2024),
    "an age": _with_amount("age", 18, 90),
    "a whole measurement": _with_amount("length", 170, 230),
    "a salary in the range of serial dates": _with_amount("salary", 30000, 50000),
    "a duration called time": _with_amount("time", 1, 300),
    "a patient's weight": _with_amount("patient_weight", 50, 110),
    "a user's city": _with_category("user_city", 30),
    "an amount that is mostly 0": _with_column(
        "gain", lambda rng, rows: rng.integers(1, 30 * rows, rows) * (rng.random(rows) < 0.2)
    ),
    "8 regions": _with_category("region", 8),
    "40 categories": _with_category("job", 40),
    "100 zip codes": _with_category("zip", 100, lambda level: 30001 + level),
    "3 clusters": lambda rng: _clusters(rng, "colony", 3),
    "30 species": lambda rng: _clusters(rng, "species", 30),
    "a unique ID, sorted by the target": _with_column("id", lambda rng, rows: 40000 + np.arange(rows), sort=True),
    "a unique name": _with_column("name", lambda rng, rows: [f"n{row}" for row in range(rows)]),
    "a patient whose rows are not alike": _with_column("patient", lambda rng, rows: rng.integers(0, rows // 5, rows)),
    "a date that tells nothing": _with_column("date", lambda rng, rows: dated(45000 + rng.integers(0, 400, rows))),
}
"""Tables that must pass with no question. The target is `y`."""

COUNT = ('data.task to "regression"', _counts)
"""A table whose target is a count, with the answer that the question about it must offer."""

STRUCTURED: dict[str, tuple[str, Maker]] = {
    "patient_id": ('data.group = "patient_id"', lambda rng: _subjects(rng, "patient_id")),
    "subject, as text": ('data.group = "subject"', lambda rng: _subjects(rng, "subject", text=True)),
    "a group with no telling name": ('data.group = "c7"', lambda rng: _subjects(rng, "c7")),
    "the same, with rows that differ widely": ('data.group = "c7"', lambda rng: _subjects(rng, "c7", noise=2)),
    "pid, with a third of the variance": ('data.group = "pid"', lambda rng: _subject_effects(rng, "pid")),
    "the same, with no telling name": ('data.group = "c7"', lambda rng: _subject_effects(rng, "c7")),
    "10 subjects who each have every class": ('data.group = "subject"', _activities),
    "serial dates with no telling name": ('data.time = "c7"', lambda rng: _walk(rng, "c7", lambda days: days)),
    "dates, day first": ('data.time = "on"', lambda rng: _walk(rng, "on", lambda days: dated(days, "%d/%m/%Y"))),
    "Unix times": ('data.time = "at"', lambda rng: _walk(rng, "at", lambda days: (days - 25569) * 86400)),
    "steps from 0": ('data.time = "step"', lambda rng: _walk(rng, "step", lambda days: days - 45000)),
    "a series for each of 12 shops": ('data.time = "date"', _stores),
}
"""Tables that a random split would leak, each with the answer that the question about it must offer."""

Sample = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""A function that draws two arms' difference on each test row, whose true mean is 0, and the rows' blocks."""


def in_groups(count: int) -> Sample:
    """Groups of 1 to 23 rows, which hold half of the variance."""

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        groups = np.repeat(np.arange(count), rng.integers(1, 24, count))
        return rng.normal(size=count)[groups] + rng.normal(size=len(groups)), groups

    return draw


def in_time(rows: int, correlation: float) -> Sample:
    """A stationary series in which each row has this correlation with the last."""
    return lambda rng: (
        lfilter([1], [1, -correlation], rng.normal(size=rows + 500))[500:],
        time_blocks(np.arange(rows)),
    )


def coverage(draw: Sample, studies: int, blocked: bool) -> float:
    """Return the share of test splits whose 95% interval over examples holds the true difference."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(studies):
        differences, blocks = draw(rng)
        ours = leave_out(METRICS["loss"], {"loss": differences} | ({"block": blocks} if blocked else {}), text=False)
        noise = sample_noise([ours] * 2, [np.zeros_like(ours)] * 2)
        assert noise is not None
        covered += abs(differences.mean()) <= t.ppf(0.975, noise.blocks - 1) * noise.variance**0.5
    return covered / studies
