"""Reports on more than one source: studies pooled, and a study against another or against published figures."""

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actbench.analysis import across
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell, ScoredArm, SplitName, bracketed
from actbench.errors import InputError, unknown
from actbench.records import Study
from actbench.report import numbers
from actbench.report.formats import render_overall, render_table
from actbench.report.privacy import Redactor
from actbench.report.rows import Row, public
from actbench.report.shown import Render
from actbench.report.table import Column, Strong, Table, tabulate
from actbench.specs import parse_spec
from actbench.store import StudyFolder


class _Expected(BaseModel):
    """A score that a study should reproduce. A stage, split or metric of None means the one that its decisions use.

    Other columns of a table of published figures, such as a citation, are ignored.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    model: str
    activation: str
    value: float
    tolerance: Annotated[float, Field(ge=0)]
    stage: Literal["swap", "tuned"] | None = None
    split: Literal["val", "test"] | None = None
    metric: str | None = None
    ablation: str | None = None
    rung: str | None = None
    _fault: str | None = None
    """What a fault of an earlier release did to the runs that gave the value."""


def pool(folders: Sequence[Path]) -> Render:
    """Make the main table of all models of these studies, and return what writes it in each format.

    LaTeX, Markdown and HTML are for others to read, so there a study goes by its position and its data's public name.
    """
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a study folder is given twice, and its tasks would count twice")
    studies = {str(folder): StudyFolder(folder).read() for folder in folders}

    def pooled(named: Mapping[str, Study]) -> across.Pooled:
        return across.pool({name: Analysis(study) for name, study in named.items()})

    own = pooled(studies)

    def render(format: str, width: int) -> str:
        found = own
        if format in ("latex", "md", "html"):
            shared = enumerate(map(Redactor().study, studies.values()), 1)
            found = pooled({f"study {number} ({study.manifest.data.source})": study for number, study in shared})
        return render_overall(found, format, width, ranks=True)

    return render


def diff(folder: Path, other: Path, tolerance: float | None, format: str, width: int) -> tuple[str, bool]:
    """Check the study against `other`, a study folder or a CSV file.

    Returns the rendered table, and whether every row agrees. The tolerance defaults to the study's margin.
    """
    results = Analysis(StudyFolder(folder).read())
    tolerance = min(map(results.margin, results.last_groups)) if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be zero or above, and is {tolerance}")
    if other.is_dir():
        expected = list(_expectations(Analysis(StudyFolder(other).read()), results, tolerance))
    else:
        expected = _published(other, tolerance, results.table.metrics)
    if not expected:
        raise InputError(f"{other} has no figure to compare with")
    rows = list(_agreements(results, expected))
    agrees, listed = all(row["agrees"] for row in rows), list(map(public, rows))
    return render_table(_table(rows), {"agrees": agrees, "rows": listed}, listed, format, width), agrees


def _expectations(other: Analysis, results: Analysis, tolerance: float) -> Iterator[_Expected]:
    """Turn the scores of `other` into expected values, in the metric that decides `results`.

    They are test scores if both studies have been tested, and otherwise validation scores. Where a published copy has a
    stand-in in a name, the digests say which arm of `results` is meant, and a metric goes by its function's name.
    """
    arms = [cell.arm for group in results.groups for cell in group.cells]
    split: SplitName = "test" if other.split == results.split == "test" else "val"
    metric = results.metric.name
    alike = [name for name in other.table.metrics if name.partition("(")[0] == metric.partition("(")[0]]
    theirs = alike[0] if len(alike) == 1 and "<private " in alike[0] + metric else metric
    for cell in (cell for group in other.groups for cell in group.cells):
        if score := cell.estimate(split, theirs, other.alpha):
            names = {name: getattr(cell.arm, name) for name in ("model", "activation", "ablation", "rung")}
            for name in ("model", "activation"):
                same = (arm for arm in arms if getattr(arm, f"{name}_key") == getattr(cell.arm, f"{name}_key"))
                texts = [getattr(arm, name) for arm in same]
                if texts and "<private " in names[name] + texts[0]:
                    names[name] = texts[0]
            found = _Expected.model_construct(
                value=score.mean, tolerance=tolerance, stage=cell.stage, split=split, metric=metric, **names
            )
            found._fault = cell.arm.fault
            yield found


def _agreements(results: Analysis, expected: Sequence[_Expected]) -> Iterator[Row]:
    """Check each expected score. Names match whatever their spacing and order of arguments.

    Nothing is found if the study has no such arm, or has not finished it. A row never agrees if a fault of an earlier
    release touched the runs on either side. The sign of a difference is not flipped where lower is better.
    """
    cells: dict[tuple[object, ...], Cell] = {}
    for cell in (cell for group in results.groups for cell in group.cells):
        for key in _keys(cell.arm):
            cells[key, cell.stage] = cells[key, None] = cell
    for row in expected:
        split, metric = row.split or results.split, row.metric or results.metric.name
        match = next((cells[key, row.stage] for key in _keys(row) if (key, row.stage) in cells), None)
        is_finished = match and len(match.scores[split]) == len(match.seeds)
        found = match.estimate(split, metric, results.alpha) if match and is_finished else None
        difference, fault = found.mean - row.value if found else None, (match and match.arm.fault) or row._fault
        is_within = difference is not None and abs(difference) <= row.tolerance + 1e-12 * abs(row.value)
        yield row.model_dump() | {
            "stage": match.stage if match else row.stage or results.last_groups[0].stage,
            "split": split,
            "metric": metric,
            "found": found and found.mean,
            "difference": difference,
            "agrees": is_within and not fault,
            **({"fault": fault} if fault else {}),
            "_found": found,
        }


def _keys(arm: ScoredArm | _Expected) -> list[tuple[object, ...]]:
    """Return the keys that match an arm: first by its activation as written, and then by any spelling of that."""
    model = arm.ablation, arm.rung, _canonical(arm.model)
    return [(*model, arm.activation), (*model, _canonical(arm.activation))]


def _canonical(text: str) -> tuple[object, ...]:
    """Return a key for a model or activation that ignores spacing, keyword order, and 1 versus 1.0."""
    try:
        spec = parse_spec(text)
    except InputError:
        return (text,)

    def show(value: object) -> object:
        return value if isinstance(value, int | float) else repr(value)

    return spec.name, tuple(map(show, spec.args)), tuple((key, show(spec.kwargs[key])) for key in sorted(spec.kwargs))


def _table(rows: Sequence[Row]) -> Table:
    def outcome(row: Mapping[str, Any]) -> str:
        return "yes" if row["agrees"] else Strong("faulty" if "fault" in row else "no" if row["_found"] else "missing")

    columns = [
        Column("arm", lambda row: f"{row['activation']} in {bracketed(row['model'], row['rung'], row['ablation'])}"),
        Column("figure", "{stage} {split} {metric}".format_map),
        Column("expected", "value", "{:.4g}".format),
        Column("found", "_found", lambda found: numbers.plus_minus(found, "")),
        Column("off by", "difference", lambda off: f"{abs(off):.2g} {numbers.direction(off)}" if off else "0"),
        Column("within", "tolerance", "{:g}".format),
        Column("agrees", outcome),
    ]
    notes = [
        f"An earlier version of actbench {fault}, so a faulty row shows nothing. `actbench run` trains its runs again."
        for fault in dict.fromkeys(row["fault"] for row in rows if "fault" in row)
    ]
    title = f"{sum(row['agrees'] for row in rows)} of {numbers.count(len(rows), 'row')} agree"
    return tabulate(title, rows, columns, notes, labels=2)


def _published(file: Path, tolerance: float, metrics: Sequence[str]) -> list[_Expected]:
    try:
        reader = csv.reader(io.StringIO(file.read_text(encoding="utf-8-sig")), skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in line]) for line in reader if "".join(line).strip()]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{file} is neither a study folder nor a CSV file in UTF-8") from None
    header = [name.lower() for name in lines[0][1]] if lines else []
    if missing := [name for name in ("model", "activation", "value") if name not in header]:
        raise InputError(f"{file} has no column {missing[0]!r}. It needs model, activation and value, with commas.")
    expected = []
    for number, cells in lines[1:]:
        if len(cells) != len(header):
            raise InputError(
                f"{file}, line {number}: {len(cells)} cells under {len(header)} columns. Quote a name that has a comma."
            )
        given = {name: cell for name, cell in zip(header, cells, strict=True) if cell}
        try:
            row = _Expected.model_validate({"tolerance": tolerance, **given})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file}, line {number}, column {problem['loc'][0]!r}: {problem['msg']}") from None
        if row.metric and row.metric not in metrics:
            raise InputError(f"{file}, line {number}: {unknown('metric', row.metric, metrics)}")
        expected.append(row)
    return expected
