"""From a table's cells to its runs. A cell that cannot be used is refused with its place, and never left out."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from actbench.analysis.imported import ScoredRun
from actbench.config import DataSettings
from actbench.config.fields import MAX_RUNS
from actbench.data.tables.columns import read_column
from actbench.data.tables.sheet import Sheet, column_key
from actbench.errors import InputError

_REQUIRED = ("activation", "seed", "score")
_NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def scored_runs(sheet: Sheet, settings: DataSettings, diverged: float | None) -> tuple[list[ScoredRun], list[str]]:
    """The runs and the warnings. `diverged` is the score that stands for one that is missing or not finite."""
    for name in _REQUIRED:
        if not _has(sheet, name):
            raise InputError(
                f"{sheet.file} has no column {name!r}. It needs activation, seed and score. {sheet.listing}"
            )
    if not 0 < (count := len(sheet.cells[0])) <= MAX_RUNS:
        raise InputError(f"{sheet.file} has {count:,} rows, and needs one for each run, up to {MAX_RUNS:,}")
    settings = settings.model_copy(update={"missing": (*settings.missing, *_NOT_FINITE)})
    scores, warnings = _numbers(sheet, "score", settings), []
    if (lost := np.isnan(scores)).any():
        if diverged is None or not math.isfinite(diverged):
            raise InputError(
                f"{sheet.locate(sheet.find('score', 'score'), int(lost.argmax()))}: the score is missing or not finite "
                f"({lost.sum():,} in all). A run that diverged is a result, and leaving it out would favour its arm. "
                "Give such runs a constant predictor's score with --diverged, or `diverged=` in Python."
            )
        scores = np.where(lost, diverged, scores)
        warnings.append(
            f"Scores that are missing or not finite count as diverged runs, at {diverged:g}: {lost.sum():,}."
        )
    names, seeds = _labels(sheet, "activation"), _labels(sheet, "seed")
    models, rungs = (_labels(sheet, name, optional=True) for name in ("model", "rung"))
    flops, steps, seconds = (_amounts(sheet, name, settings) for name in ("flops", "steps", "step_seconds"))
    marked, numbers = _marked(sheet), _seed_numbers(seeds)
    first: dict[tuple, int] = {}
    rows = []
    for row in range(count):
        key = models[row], rungs[row] or None, names[row], numbers[row]
        if first.setdefault(key, row) != row:
            raise InputError(
                f"{sheet.file}, {sheet.place(row)}: {names[row]} has seed {seeds[row]} twice, first on "
                f"{sheet.place(first[key])}. Keep one score for each run, or tell them apart in a model or rung column."
            )
        sizes = flops[row], max(1, round(steps[row] or 1)), seconds[row]
        rows.append(ScoredRun(*key, float(scores[row]), bool(lost[row]) or marked[row], *sizes))
    return rows, warnings


def _has(sheet: Sheet, name: str) -> bool:
    return column_key(name) in map(column_key, sheet.names)


def _words(sheet: Sheet, name: str) -> list[str]:
    cells = sheet.cells[sheet.find(name, name)]
    try:
        return [(cell or "").strip() for cell in cells.cast(pa.string()).to_pylist()]
    except pa.ArrowException:
        raise InputError(f"{sheet.file}: column {name!r} holds {cells.type}, and needs names or numbers") from None


def _labels(sheet: Sheet, name: str, optional: bool = False) -> list[str]:
    """An optional column that is absent or wholly empty gives empty labels."""
    words = _words(sheet, name) if _has(sheet, name) else [""] * len(sheet.cells[0])
    if "" in words and (any(words) or not optional):
        raise InputError(f"{sheet.locate(sheet.find(name, name), words.index(''))}: the {name} is missing")
    return words


def _seed_numbers(seeds: Sequence[str]) -> list[int]:
    """`1`, `01` and `1.0` are one seed. Seeds with other names are numbered in their order."""
    wholes = [seed.removesuffix(".0") for seed in seeds]
    if all(seed.isdecimal() and len(seed) < 40 for seed in wholes):
        return list(map(int, wholes))
    numbers = {seed: number for number, seed in enumerate(dict.fromkeys(seeds))}
    return [numbers[seed] for seed in seeds]


def _numbers(sheet: Sheet, name: str, settings: DataSettings) -> np.ndarray:
    index = sheet.find(name, name)
    try:
        column = read_column(sheet, index, settings)
    except InputError as error:
        # Its first sentence has the place and the cause. The mends that follow are for training data.
        cause = str(error).partition(". ")[0]
        raise InputError(f"{cause}. Write plain numbers, or give --decimal , for a decimal comma.") from None
    if column.labels is not None:
        row = int(np.argmax(column.values >= 0))
        raise InputError(f"{sheet.locate(index, row)}: {_words(sheet, name)[row][:60]!r} is not a number")
    return column.values


def _amounts(sheet: Sheet, name: str, settings: DataSettings) -> list[float | None]:
    values = _numbers(sheet, name, settings) if _has(sheet, name) else np.full(len(sheet.cells[0]), np.nan)
    if (wrong := values <= 0).any():
        raise InputError(f"{sheet.locate(sheet.find(name, name), int(wrong.argmax()))}: {name} must be above 0")
    return [None if math.isnan(value) else value for value in values.tolist()]


def _marked(sheet: Sheet) -> list[bool]:
    words = _words(sheet, "diverged") if _has(sheet, "diverged") else [""] * len(sheet.cells[0])
    for row, word in enumerate(words):
        if word and word.lower() not in _TRUTHS:
            raise InputError(
                f"{sheet.locate(sheet.find('diverged', 'diverged'), row)}: {word[:60]!r} is not true or false"
            )
    return [_TRUTHS.get(word.lower(), False) for word in words]
