"""Reads a user's table of scores into runs, and refuses a row that is not one finished run."""

import contextlib
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actbench.analysis.paired import SCORE_RANGE, is_in_range
from actbench.analysis.scores import grouped
from actbench.config import DataSettings
from actbench.config.fields import MAX_RUNS
from actbench.data.columns import read_numbers
from actbench.data.request import Request, refuse_disguised, text_suffixes
from actbench.data.sheets import STATISTIC, SUMMARY, Sheet, column_key, read_delimited, read_parquet
from actbench.errors import InputError
from actbench.judging.options import Options, some

MOST_BYTES = 2**26
_LABELS = ("activation", "seed", "model", "rung")
_REQUIRED = ("activation", "seed", "score")
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
_WHOLE = re.compile(r"([+-]?\d{1,39})(?:[.,]0{1,2})?")
_STATE_COLUMN = re.compile(r"(?:(?:run|trial|job|sys)[ ./-]?)?(?:state|status)")
_FINISHED = re.compile(r"finished|completed?|done|succe(?:ss(?:ful)?|eded)|ok|terminated|diverged")
"""The states of a run that ended by itself, in W&B, MLflow, Optuna, Ray Tune, Sacred, Slurm and a study's own runs."""
_UNFINISHED = re.compile(
    r"pruned|crash(?:ed)?|(?:node )?fail(?:ed|ure)?|error(?:ed)?|killed|cancell?ed(?: by .*)?|aborted|interrupted"
    r"|preempt(?:ed|ing)|timeout|timed out|out of memory|oom|running|paused|pending|waiting|queued|scheduled"
    r"|incomplete|unfinished"
)
_YES_IF_FINISHED = {
    **dict.fromkeys(("finished", "complete", "completed", "done"), True),
    **dict.fromkeys(("crashed", "failed", "pruned"), False),
}
"""The columns of true and false that give a run's state, each with the value that a finished run has."""


@dataclass(frozen=True)
class ScoredRun:
    """One row of the user's table. A size that the table does not give is None."""

    model: str
    rung: str | None
    activation: str
    seed: int
    seed_name: str
    score: float
    diverged: bool
    has_own_score: bool
    """False if `Options.diverged` stands for its score."""
    flops: float | None
    """The training FLOPs of the whole run."""
    steps: float | None
    params: float | None
    step_seconds: float | None
    place: Callable[[], str] = field(compare=False)
    """A function that says where the row is, such as `scores.csv, line 12`."""


def sheet_of_file(settings: DataSettings, options: Options) -> Sheet:
    """Read a file of scores. No cell counts as missing yet, since `NA` may be an activation's name."""
    changes = {"target": "activation", "categorical": (*_LABELS, *options.where), "missing": ()}
    request, file = Request(settings.model_copy(update=changes), Path()), settings.source
    if not request.path.is_file():
        hint = ". For a study, `actbench export` writes its scores as data/scores.csv" * request.path.is_dir()
        raise InputError(f"{file}: no such file{hint}")
    if request.path.stat().st_size > MOST_BYTES:
        raise InputError(f"{file} is over {MOST_BYTES >> 20} MiB. A table of scores has one row for each run.")
    if request.suffix == ".parquet":
        return read_parquet(request.path, file)
    if request.suffix in text_suffixes(".jsonl", ".ndjson", ".json"):
        return _json_lines(request.read_text(), file)
    if request.suffix in text_suffixes(".csv", ".tsv", ".txt"):
        return read_delimited(request, target="the column 'activation'")
    refuse_disguised(file, request.path)
    raise InputError(f"{file}: scores are read from .csv, .tsv, .parquet and .jsonl files. Save it as one of those.")


def sheet_of_frame(frame: Any) -> Sheet:
    """Read a DataFrame, or whatever makes one. An index that has names counts as columns."""
    import pandas as pd

    try:
        frame = pd.DataFrame(frame)
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    except (TypeError, ValueError):
        raise InputError(f"scores are a DataFrame or a file's path, not {type(frame).__name__}") from None
    columns = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return _sheet("the table", list(map(str, frame.columns)), columns, lambda row: f"row {frame.index[row]}")


def _json_lines(text: str, file: str) -> Sheet:
    def record_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{file}, line {number}: the key {repeated[0][:60]!r} stands twice. Keep one.")
        return dict(pairs)

    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line, object_pairs_hook=record_of)
            except InputError:
                raise
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file}, line {number}: JSON Lines has one whole object on each line, and this is none. pandas "
                    "writes that with to_json(orient='records', lines=True)."
                )
            records.append(record)
            lines.append(number)
    if not records:
        raise InputError(f"{file} is empty")
    names = list(dict.fromkeys(name for record in records for name in record))
    return _sheet(
        file, names, [[record.get(name) for record in records] for name in names], lambda row: f"line {lines[row]}"
    )


def _sheet(file: str, names: list[str], columns: Sequence[Sequence[Any]], name_row: Callable[[int], str]) -> Sheet:
    """Cells are kept as text, which a mixed column needs and which loses no digit of a float."""

    def text(cell: object) -> str:
        return str(cell).encode(errors="replace").decode()  # JSON can spell half of a surrogate pair.

    cells = [
        pa.chunked_array([[None if cell is None else text(cell) for cell in column]], pa.string()) for column in columns
    ]
    return Sheet(file, [text(name).strip() for name in names], cells, name_row)


def scored_runs(sheet: Sheet, settings: DataSettings, options: Options) -> tuple[list[ScoredRun], list[str]]:
    """Parse the runs that `options.where` keeps, and return them with what a reader of the report should know."""
    for name in _REQUIRED:
        if not _has(sheet, name):
            raise InputError(
                f"{sheet.file} has no column {name!r}. It needs activation, seed and score. {sheet.listing}"
            )
    sheet, notes = _kept(sheet, settings, options)
    if not 0 < (count := len(sheet.cells[0])) <= MAX_RUNS:
        raise InputError(f"{sheet.file} has {count:,} rows, and needs one for each run, up to {MAX_RUNS:,}")
    _refuse_summaries(sheet)
    names, seeds = _labels(sheet, "activation"), _labels(sheet, "seed")
    models, rungs = (_labels(sheet, name, optional=True) for name in ("model", "rung"))
    (numbers, seeds), marked = _numbered(sheet, seeds), _marked(sheet, settings)
    _refuse_unfinished(sheet, marked, settings, options)
    scores, lost = _scores(sheet, settings, options)
    if lost.any():
        notes.append(
            f"Scores that are missing or not finite count as diverged runs, at {options.diverged:g}: {lost.sum():,}."
        )
    groups = list(grouped(range(count), lambda row: (models[row], rungs[row])).values())
    flops, steps = (_sizes(sheet, name, groups, settings, options) for name in ("flops", "steps"))
    params = _sizes(sheet, "params", groups, settings, options) if _counts_params(sheet) else [None] * count
    seconds = _amounts(sheet, "step_seconds", settings, options)

    def place(row: int) -> str:
        return f"{sheet.file}, {sheet.place(row)}"

    first: dict[tuple, int] = {}
    runs = []
    for row in range(count):
        key = models[row], rungs[row] or None, names[row], numbers[row]
        if first.setdefault(key, row) != row:
            raise InputError(
                f"{place(row)}: {names[row]} has seed {seeds[row]} twice, first on {sheet.place(first[key])}. Keep one "
                f"score for each run, as {options.spelled('where')} can, or tell them apart in a model or rung column."
            )
        result = float(scores[row]), bool(lost[row]) or marked[row], not lost[row]
        sizes = flops[row], steps[row], params[row], seconds[row]
        runs.append(ScoredRun(*key, seeds[row], *result, *sizes, functools.partial(place, row)))
    return runs, notes


# Cells


def _has(sheet: Sheet, name: str) -> bool:
    return column_key(name) in map(column_key, sheet.names)


def _locate(sheet: Sheet, name: str, row: int) -> str:
    return sheet.locate(sheet.find(name, name), row)


def _words(sheet: Sheet, name: str) -> list[str]:
    """Read a column as text. One that is absent is empty in every row."""
    if not _has(sheet, name):
        return [""] * len(sheet.cells[0])
    cells = sheet.cells[sheet.find(name, name)]
    try:
        words = [" ".join((cell or "").split()) for cell in cells.cast(pa.string()).to_pylist()]
    except pa.ArrowException:
        raise InputError(f"{sheet.file}: column {name!r} holds {cells.type}, and needs names or numbers") from None
    # An export puts an apostrophe before text that a spreadsheet would run as a formula.
    return [word[1:] if word[:2] in ("'=", "'+", "'-", "'@") else word for word in words]


def _labels(sheet: Sheet, name: str, optional: bool = False) -> list[str]:
    """An optional column that is absent or wholly empty gives empty labels."""
    words = _words(sheet, name)
    if "" in words and (any(words) or not optional):
        place = _locate(sheet, name, words.index(""))
        raise InputError(f"{place}: the {name} is missing. Fill it in, or remove the row if it is no run.")
    return words


def _numbers(sheet: Sheet, name: str, settings: DataSettings, options: Options) -> np.ndarray:
    if not _has(sheet, name):
        return np.full(len(sheet.cells[0]), np.nan)
    fix = "Correct it, or remove the row if it is no run."
    if name == "score":
        fix = (
            f"If the run diverged, empty the cell and give {options.spelled('diverged')} a constant predictor's score. "
            "If it did not finish, or the row is no run, remove the row."
        )
    return read_numbers(sheet, sheet.find(name, name), settings, fix, lambda mark: options.spelled("decimal", mark))


def _scores(sheet: Sheet, settings: DataSettings, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's score, and whether it has no finite one of its own."""
    scores = _numbers(sheet, "score", settings, options)
    lost, option = ~np.isfinite(scores), options.spelled("diverged")
    if (wrong := ~lost & ~is_in_range(scores)).any():
        raise InputError(
            f"{_locate(sheet, 'score', int(wrong.argmax()))}: {scores[wrong][0]:g} is outside {SCORE_RANGE}. If the "
            f"run diverged, empty the cell and give {option} a constant predictor's score. If not, rescale the scores."
        )
    if not lost.any():
        return scores, lost
    if options.diverged is None:
        raise InputError(
            f"{_locate(sheet, 'score', int(lost.argmax()))}: the score is missing or not finite "
            f"({lost.sum():,} in all). A run that diverged is a result, and leaving it out would favour its arm. "
            f"Give such runs a constant predictor's score with {option}."
        )
    return np.where(lost, options.diverged, scores), lost


def _amounts(sheet: Sheet, name: str, settings: DataSettings, options: Options) -> list[float | None]:
    """Read a column of positive numbers. Earlier exports have `flops` of 0 where they were unknown."""
    values = _numbers(sheet, name, settings, options)
    if name == "flops":
        values = np.where(values == 0, np.nan, values)
    known = np.nan_to_num(values, nan=1, posinf=math.inf)
    for wrong, rule in (
        (known <= 0, "must be above 0"),
        (~is_in_range(known), f"must lie within {SCORE_RANGE}"),
        ((known != np.round(known)) & (name == "steps"), "must be a whole number, with no thousands separator"),
    ):
        if wrong.any():
            raise InputError(f"{_locate(sheet, name, int(wrong.argmax()))}: {name} {rule}, and is {known[wrong][0]:g}")
    return [None if math.isnan(value) else value for value in values.tolist()]


def _sizes(
    sheet: Sheet, name: str, groups: Sequence[Sequence[int]], settings: DataSettings, options: Options
) -> list[float | None]:
    """Read a part of the runs' budgets, which all rows of a model and rung must have if any has it."""
    values = _amounts(sheet, name, settings, options)
    for rows in groups:
        if 0 < len(empty := [row for row in rows if values[row] is None]) < len(rows):
            raise InputError(
                f"{_locate(sheet, name, empty[0])}: this run has no {name}, and those that it is compared with do. "
                "Fill the cell in, with the planned number if the run diverged, or remove the column."
            )
    return values


def _counts_params(sheet: Sheet) -> bool:
    """Whether the `params` column is meant as a count. Some trackers have a run's settings under this name."""
    try:
        return any(word[:1].isdigit() for word in _words(sheet, "params"))
    except InputError:
        return False


def _marked(sheet: Sheet, settings: DataSettings) -> list[bool]:
    """Return whether each run is marked as diverged, in a column of its own or by its state."""
    words = [word.lower().replace(settings.decimal, ".") for word in _words(sheet, "diverged")]
    for row, word in enumerate(words):
        if word and word not in _TRUTHS:
            raise InputError(f"{_locate(sheet, 'diverged', row)}: {word[:60]!r} is not true or false")
    states = [_words(sheet, name) for name in sheet.names if _STATE_COLUMN.fullmatch(column_key(name))]
    return [
        _TRUTHS.get(word, False) or any(state[row].lower() == "diverged" for state in states)
        for row, word in enumerate(words)
    ]


# Rows


def _kept(sheet: Sheet, settings: DataSettings, options: Options) -> tuple[Sheet, list[str]]:
    """Return the rows that `options.where` keeps, and a note if it leaves any out."""
    if not options.where:
        return sheet, []

    @functools.cache
    def value_of(word: str) -> Decimal | str:
        """`1e-3` and `0.001` are one value, as `True` and `true` are."""
        with contextlib.suppress(InvalidOperation):
            if (number := Decimal(word.replace(settings.decimal, "."))).is_finite() and "_" not in word:
                return number
        return word.lower() if word.lower() in ("true", "false") else " ".join(word.split())

    columns: dict[str, list[str]] = {}
    for name, values in options.where.items():
        columns.setdefault(sheet.names[sheet.find(name, options.spelled("where"))], []).extend(values)
    keep = np.ones(len(sheet.cells[0]), bool)
    for name, values in columns.items():
        words = _words(sheet, name)
        present = set(map(value_of, words))
        for value in (value for value in values if value_of(value) not in present):
            held = some((repr(word[:60]) for word in words), 10)
            raise InputError(f"{sheet.file} has no row whose {name} is {value!r}. That column has {held or 'no rows'}.")
        wanted = set(map(value_of, values))
        keep &= [value_of(word) in wanted for word in words]
    rule = " and ".join(f"{name} is {' or '.join(value or 'empty' for value in own)}" for name, own in columns.items())
    if not len(rows := np.flatnonzero(keep)):
        raise InputError(f"{sheet.file} has no row where {rule}, though it has each of these values. Ask for fewer.")
    kept = replace(sheet, cells=[cells.take(rows) for cells in sheet.cells], place=lambda row: sheet.place(rows[row]))
    return kept, [f"Only the rows where {rule} are judged: {len(rows):,} of {len(keep):,}."] * (len(rows) < len(keep))


def _refuse_summaries(sheet: Sheet) -> None:
    """Refuse a row that sums up others. An activation may well be named `max`, and a seed is not."""
    for name, patterns in (("seed", (SUMMARY, STATISTIC)), ("activation", (SUMMARY,))):
        words = _words(sheet, name)
        for word in dict.fromkeys(words):
            if any(pattern.fullmatch(word) for pattern in patterns):
                place = _locate(sheet, name, words.index(word))
                raise InputError(f"{place}: {word!r} marks a summary, which is no run. Remove such rows.")


def _numbered(sheet: Sheet, seeds: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return each row's seed as a number and as a name. `1`, `01` and `1.0` are one seed."""
    keys = [int(found[1]) if (found := _WHOLE.fullmatch(seed)) else seed for seed in seeds]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if not (names := [key for key in numbers if isinstance(key, str)]):
        return list(map(int, keys)), list(map(str, keys))
    if 2 * len(names) <= len(numbers):
        raise InputError(
            f"{_locate(sheet, 'seed', keys.index(names[0]))}: {names[0][:60]!r} stands among seeds that are whole "
            "numbers. Remove the row if it is a summary or a header, and number its seed if it is a run."
        )
    return [numbers[key] for key in keys], list(map(str, keys))


def _refuse_unfinished(sheet: Sheet, marked: Sequence[bool], settings: DataSettings, options: Options) -> None:
    """Refuse the runs that some column shows not to have finished, unless they are marked as diverged.

    A state that no known tracker writes passes only if no other row has another that may mean finished.
    """
    for name in sheet.names:
        if not ((key := column_key(name)) in _YES_IF_FINISHED or _STATE_COLUMN.fullmatch(key)):
            continue
        words = _words(sheet, name)
        states = {
            word: _has_finished(key, word.replace(settings.decimal, "."))
            for word, diverged in zip(words, marked, strict=True)
            if not diverged
        }
        unknown = [word for word, state in states.items() if state is None and key not in _YES_IF_FINISHED]
        has_finished = any(states.values())
        if len(unknown) > 1 and not has_finished:
            raise InputError(
                f"{sheet.file}: column {name!r} has the states {some(repr(word[:60]) for word in unknown)}, and it is "
                f"not clear which runs finished. Keep those that did, as with {options.keeping(name, unknown[:1])}, or "
                "rename the column if all did."
            )
        wrong = {word for word, state in states.items() if state is False}.union(unknown if has_finished else ())
        if not (rows := [row for row, word in enumerate(words) if word in wrong and not marked[row]]):
            continue
        good = [word for word in dict.fromkeys(words) if word not in wrong]
        ways = [
            "Finish them",
            "give any that diverged a constant predictor's score, and true in a diverged column",
        ]
        if good:
            ways.append(f"leave them out with {options.keeping(name, good)}")
        if wrong.intersection(unknown):
            ways.append("rename the column if they did finish")
        raise InputError(
            f"{_locate(sheet, name, rows[0])}: {words[rows[0]][:60]!r} does not mark a finished run "
            f"({len(rows):,} of {len(words):,} rows), and the score of a run that was cut short says little about its "
            f"activation. {'; '.join(ways[:-1])}; or {ways[-1]}."
        )


def _has_finished(column: str, word: str) -> bool | None:
    """Whether a run with this cell has finished, or None if the cell does not say."""
    state = column_key(word)
    if column in _YES_IF_FINISHED:
        return _TRUTHS[state] == _YES_IF_FINISHED[column] if state in _TRUTHS else None
    state = state.rpartition(".")[2]  # An enum prints as `TrialState.PRUNED`.
    return True if _FINISHED.fullmatch(state) else False if _UNFINISHED.fullmatch(state) else None
