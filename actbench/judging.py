"""Reads scores that were trained elsewhere, checks that they make a comparison, and returns their score table."""

import json
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from actbench.analysis.scores import Cell, ComparisonGroup, Row, Rules, ScoredArm, ScoreTable, Stop, grouped
from actbench.config import DataSettings, DecisionSettings
from actbench.config.fields import MAX_RUNS
from actbench.config.loading import validate_section
from actbench.data.columns import read_column
from actbench.data.request import Request, refuse_disguised, text_suffixes
from actbench.data.sheets import Sheet, column_key, read_delimited, read_parquet
from actbench.errors import InputError, unknown
from actbench.records import Cost, GroupKey, Scores, digest
from actbench.specs import split_list
from actbench.tasks.metrics import known_metrics

if TYPE_CHECKING:
    import pandas as pd


METRIC = "score"
LABELS = ("activation", "seed", "model", "rung")
MOST_BYTES = 2**26
_MOST_NAMED = 5
_REQUIRED = ("activation", "seed", "score")
_NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


@dataclass(frozen=True)
class ScoredRun:
    """One row of the user's table."""

    model: str
    rung: str | None
    activation: str
    seed: int
    score: float
    diverged: bool
    flops: float | None
    """The training FLOPs of the whole run."""
    steps: int
    step_seconds: float | None


Group = dict[str, list[ScoredRun]]
"""The runs of one model and rung, by activation."""


def sheet_of_file(settings: DataSettings) -> Sheet:
    """Read a file of scores. No cell counts as missing yet, since `NA` may be an activation's name."""
    changes = {"target": "activation", "categorical": LABELS, "missing": ()}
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
        return read_delimited(request)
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
    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{file}, line {number}: JSON Lines has one whole object on each line, and this is none"
                )
            records.append(record)
            lines.append(number)
    names = list(dict.fromkeys(name for record in records for name in record))
    return _sheet(
        file, names, [[record.get(name) for record in records] for name in names], lambda row: f"line {lines[row]}"
    )


def _sheet(file: str, names: list[str], columns: Sequence[Sequence[Any]], name_row: Callable[[int], str]) -> Sheet:
    """Cells are kept as text, which a mixed column needs and which loses no digit of a float."""
    cells = [
        pa.chunked_array([[None if cell is None else str(cell) for cell in column]], pa.string()) for column in columns
    ]
    return Sheet(file, [name.strip() for name in names], cells, name_row)


def scored_runs(sheet: Sheet, settings: DataSettings, diverged: float | None) -> tuple[list[ScoredRun], list[str]]:
    """Parse the runs, and return them with any warnings. `diverged` stands for a score that is not finite."""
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
                f"{_locate(sheet, 'score', int(lost.argmax()))}: the score is missing or not finite "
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


def _locate(sheet: Sheet, name: str, row: int) -> str:
    return sheet.locate(sheet.find(name, name), row)


def _words(sheet: Sheet, name: str) -> list[str]:
    """Read a column as text. One that is absent is empty in every row."""
    if not _has(sheet, name):
        return [""] * len(sheet.cells[0])
    cells = sheet.cells[sheet.find(name, name)]
    try:
        return [(cell or "").strip() for cell in cells.cast(pa.string()).to_pylist()]
    except pa.ArrowException:
        raise InputError(f"{sheet.file}: column {name!r} holds {cells.type}, and needs names or numbers") from None


def _labels(sheet: Sheet, name: str, optional: bool = False) -> list[str]:
    """An optional column that is absent or wholly empty gives empty labels."""
    words = _words(sheet, name)
    if "" in words and (any(words) or not optional):
        raise InputError(f"{_locate(sheet, name, words.index(''))}: the {name} is missing")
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
        # Its first sentence has the cell and the cause. The advice that follows is for training data.
        cause = str(error).partition(". ")[0]
        raise InputError(f"{cause}. Write plain numbers, or give --decimal , for a decimal comma.") from None
    if column.labels is not None:
        row = int(np.argmax(column.values >= 0))
        raise InputError(f"{_locate(sheet, name, row)}: {_words(sheet, name)[row][:60]!r} is not a number")
    return column.values


def _amounts(sheet: Sheet, name: str, settings: DataSettings) -> list[float | None]:
    values = _numbers(sheet, name, settings) if _has(sheet, name) else np.full(len(sheet.cells[0]), np.nan)
    if (wrong := values <= 0).any():
        raise InputError(f"{_locate(sheet, name, int(wrong.argmax()))}: {name} must be above 0")
    return [None if math.isnan(value) else value for value in values.tolist()]


def _marked(sheet: Sheet) -> list[bool]:
    words = _words(sheet, "diverged")
    for row, word in enumerate(words):
        if word and word.lower() not in _TRUTHS:
            raise InputError(f"{_locate(sheet, 'diverged', row)}: {word[:60]!r} is not true or false")
    return [_TRUTHS.get(word.lower(), False) for word in words]


def checked(
    rows: Sequence[ScoredRun], baselines: Sequence[str], decision: DecisionSettings
) -> tuple[list[Group], list[str], list[str]]:
    """Check the design. Return its groups with each model's rungs from small to large, baselines and warnings."""
    names = list(dict.fromkeys(row.activation for row in rows))
    named = list(
        dict.fromkeys(part for text in map(str, baselines) for part in ([text] if text in names else split_list(text)))
    )
    for name in named:
        if name not in names:
            raise InputError(f"the table does not hold the baseline: {unknown('activation', name, names)}")
    if not named or set(named) == set(names):
        raise InputError(f"a comparison needs a baseline and another activation, and the table has {', '.join(names)}")
    by_rung = grouped(rows, lambda row: (row.model, row.rung))
    groups = {key: grouped(own, lambda row: row.activation) for key, own in by_rung.items()}
    models = list(dict.fromkeys(row.model for row in rows))
    for model, name in product(models, named):
        if not any(name in group for (own, _), group in groups.items() if own == model):
            raise InputError(f"the table does not hold the baseline {name} for the model {model}")
    warnings = list(_spellings(rows))
    if rows[0].rung and not all(row.flops for row in rows):
        warnings.append(
            "Speed-ups need every run's training FLOPs in a flops column, so each rung has its findings only."
        )
    elif rows[0].rung:
        groups = dict(sorted(groups.items(), key=lambda item: (models.index(item[0][0]), _flops(item[1], named))))
        if any(row.step_seconds for row in rows) and all(row.steps == 1 for row in rows):
            warnings.append(
                "Time speed-ups take the arms of a rung to have equal steps. A steps column says otherwise."
            )
    for key, group in groups.items():
        where = f" in {' '.join(filter(None, key))}" if any(key) else ""
        _check_counts(group, named, decision.settle_at, where)
        warnings += _gaps(group, named, bool(decision.settle_at), where)
    return list(groups.values()), named, warnings


def _spellings(rows: Sequence[ScoredRun]) -> Iterator[str]:
    for column in ("activation", "model", "rung"):
        distinct = filter(None, dict.fromkeys(getattr(row, column) for row in rows))
        alike = grouped(distinct, lambda name: column_key(unicodedata.normalize("NFKC", name)).strip("."))
        for first, second, *_ in (names for names in alike.values() if len(names) > 1):
            yield f"The {column}s {first!r} and {second!r} are kept apart. If they are one, spell them alike."


def _flops(group: Group, baselines: Sequence[str]) -> float:
    own = next((group[name] for name in baselines if name in group), next(iter(group.values())))
    return median(row.flops or 0 for row in own)


def _check_counts(group: Group, baselines: Sequence[str], counts: Sequence[int], where: str) -> None:
    """Check that a sequential design stopped each arm at one of its counts, on the first of the baselines' seeds."""
    for name, own in group.items() if counts else ():
        if len(own) not in counts:
            raise InputError(
                f"{name} has {len(own)} seeds{where}, and the design stops at {list(counts)}, its cap last"
            )
        for baseline in (baseline for baseline in baselines if name not in baselines and baseline in group):
            if [row.seed for row in own] != [row.seed for row in group[baseline][: len(own)]]:
                raise InputError(f"with interim counts, {name}'s seeds{where} must be {baseline}'s first, in order")


def _gaps(group: Group, baselines: Sequence[str], is_sequential: bool, where: str) -> Iterator[str]:
    seeds = {name: {row.seed for row in own} for name, own in group.items()}
    for name, baseline in product(group, baselines):
        if name not in baselines and baseline in group and not is_sequential:
            shared, alone = seeds[name] & seeds[baseline], sorted(seeds[name] ^ seeds[baseline])
            if len(shared) > 1 and alone:
                listed = ", ".join(map(str, alone[:_MOST_NAMED])) + ", ..." * (len(alone) > _MOST_NAMED)
                yield (
                    f"{name} and {baseline}{where} are paired on {len(shared)} seeds, and only one has {listed}. "
                    "A run that diverged belongs in the table, and seeds that were added until a verdict appeared need "
                    "--settle-at."
                )
    for name, own in group.items():
        flops = [row.flops for row in own if row.flops and row.rung]
        if flops and max(flops) > 1.01 * min(flops):
            yield f"The runs of {name}{where} differ in their FLOPs, and their median is used."
    if 0 < sum(any(row.step_seconds for row in own) for own in group.values()) < len(group):
        yield f"Some arms{where} have no step time, so their cost is not compared."


def judged(
    table: "pd.DataFrame | str | os.PathLike[str]",
    baselines: str | Iterable[str],
    higher_is_better: bool,
    diverged: float | None,
    rules: Mapping[str, object],
    reading: Mapping[str, object],
) -> ScoreTable:
    """Read a user's scores into a score table, which holds no evidence beside them.

    Args:
        table: A DataFrame or a file, with one row for each run.
        baselines: The activations that the others must beat.
        higher_is_better: The direction of the scores.
        diverged: The score of a run that has no finite one. If it is None, such a run is refused.
        rules: Keys of a config's `decision`.
        reading: Keys of a config's `data`, which say how a CSV file is read.
    """
    if not isinstance(higher_is_better, bool | np.bool_):
        raise InputError(f"higher_is_better must be True or False, and is {higher_is_better!r}")
    decision = validate_section(DecisionSettings, rules)
    is_file = isinstance(table, str | os.PathLike)
    settings = validate_section(DataSettings, {**reading, "source": table if is_file else "the table"})
    try:
        sheet = sheet_of_file(settings) if is_file else sheet_of_frame(table)
        rows, warnings = scored_runs(sheet, settings, diverged)
    except InputError as error:
        # The readers are those of training data, whose settings are options here.
        raise InputError(_in_options(str(error))) from None
    groups, named, more = checked(rows, [baselines] if isinstance(baselines, str) else list(baselines), decision)
    applied = Rules(known_metrics({METRIC: bool(higher_is_better)})[METRIC], decision, holds=frozenset())
    models = list(dict.fromkeys(row.model for row in rows))
    compared = tuple(_compared(group, applied, models, named) for group in groups)
    return ScoreTable(
        source=Path(settings.source).name,
        rules=applied,
        metrics=(METRIC,),
        rows=tuple(row for group in compared for cell in group.cells for row in cell.rows.values()),
        groups=compared,
        splits=("test",),
        warnings=(*sheet.warnings, *warnings, *more),
    )


def _compared(group: Group, rules: Rules, models: list[str], baselines: list[str]) -> ComparisonGroup:
    cells = {name: _cell(runs, rules, models.index(runs[0].model), name in baselines) for name, runs in group.items()}
    present = tuple(cells[name] for name in baselines if name in cells)
    return ComparisonGroup(tuple(cells.values()), present, lacks_baseline=len(present) < len(baselines))


def _cell(runs: Sequence[ScoredRun], rules: Rules, model_index: int, is_baseline: bool) -> Cell:
    """An arm's runs stand where a study has those that decide: in the tuned stage and on the test split."""
    first, stops = runs[0], rules.decision.settle_at or (len(runs),)
    arm = ScoredArm(
        name=first.activation,
        activation=first.activation,
        model=first.model,
        written_model=first.model,
        group_key=GroupKey(None, first.rung, model_index),
        baseline=is_baseline,
        model_key=digest(first.model),
        activation_key=digest(first.activation),
        steps=first.steps,
        total_flops=float(median(run.flops or 0 for run in runs)),
    )
    rows = {}
    for run in runs:
        test = Scores(metrics={METRIC: run.score}, n=1)
        rows[run.seed] = Row(arm, "tuned", run.seed, "diverged" if run.diverged else "done", None, test, run.diverged)
    stop: Stop | None = None if len(stops) == 1 or is_baseline else "cap" if len(runs) == stops[-1] else "found"
    return Cell(rules, arm, "tuned", tuple(rows), rows, stops, arm, _cost(runs), stop)


def _cost(runs: Sequence[ScoredRun]) -> Cost | None:
    """A time that is the same in every row is one measurement, and has no interval."""
    seconds = [run.step_seconds for run in sorted(runs, key=lambda run: run.seed) if run.step_seconds]
    if not seconds:
        return None
    rounds = tuple(seconds) if len(set(seconds)) > 1 else ()
    return Cost(
        step_seconds=median(seconds), step_seconds_low=min(seconds), step_seconds_high=max(seconds), rounds=rounds
    )


def _in_options(message: str) -> str:
    for key in ("encoding", "delimiter", "decimal"):
        message = message.replace(f"data.{key}", f"--{key}")
    return message.replace("data.target", "the column")
