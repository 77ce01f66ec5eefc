"""Reports on more than one source: studies pooled, and a study against another or against published figures."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actbench.analysis import across
from actbench.analysis.results import Analysis
from actbench.analysis.scores import bracketed
from actbench.errors import InputError, unknown
from actbench.report import numbers, tables
from actbench.report.formats import render_table
from actbench.report.rows import Row, public
from actbench.report.table import Column, Strong, Table, tabulate
from actbench.store import StudyFolder


class _Published(BaseModel):
    """One row of a table of published figures. Other columns, such as a citation, are ignored."""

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


def pool(folders: Sequence[Path], format: str, width: int) -> str:
    """Rank the activations that all models of these studies share."""
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a study folder is given twice, and its tasks would count twice")
    found = across.pool({str(folder): Analysis(StudyFolder(folder).read()) for folder in folders})
    summary = asdict(found)
    return render_table(tables.pooled(found), summary, summary["standings"], format, width)


def diff(folder: Path, other: Path, tolerance: float | None, format: str, width: int) -> tuple[str, bool]:
    """Check the study against `other`, a study folder or a CSV file.

    Returns the rendered table, and whether every row agrees. The tolerance defaults to the study's margin.
    """
    results = Analysis(StudyFolder(folder).read())
    tolerance = min(map(results.margin, results.last_groups)) if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be zero or above, and is {tolerance}")
    if other.is_dir():
        expected = list(across.expectations(Analysis(StudyFolder(other).read()), results, tolerance))
    else:
        expected = _published(other, tolerance, results.table.metrics)
    if not expected:
        raise InputError(f"{other} has no figure to compare with")
    rows = list(map(_row, across.agreements(results, expected)))
    agrees, listed = all(row["agrees"] for row in rows), list(map(public, rows))
    return render_table(_table(rows), {"agrees": agrees, "rows": listed}, listed, format, width), agrees


def _row(found: across.Agreement) -> Row:
    return {
        **{key: value for key, value in vars(found.expected).items() if key != "fault"},
        **{key: getattr(found, key) for key in ("stage", "split", "metric")},
        "found": found.found and found.found.mean,
        "difference": found.difference,
        "agrees": found.agrees,
        **({"fault": found.fault} if found.fault else {}),
        "_found": found.found,
    }


def _table(rows: Sequence[Row]) -> Table:
    def outcome(row: Mapping[str, Any]) -> str:
        return "yes" if row["agrees"] else Strong("faulty" if "fault" in row else "no" if row["_found"] else "missing")

    columns = [
        Column("arm", lambda row: f"{row['activation']} in {bracketed(row['model'], row['rung'], row['ablation'])}"),
        Column("figure", "{stage} {split} {metric}".format_map),
        Column("expected", "value", "{:.4g}".format),
        Column("found", "_found", lambda found: numbers.plus_minus(found, "")),
        Column("off by", "difference", "{:+.2g}".format),
        Column("within", "tolerance", "{:g}".format),
        Column("agrees", outcome),
    ]
    notes = [
        f"An earlier version of actbench {fault}, so a faulty row shows nothing. `actbench run` trains its runs again."
        for fault in dict.fromkeys(row["fault"] for row in rows if "fault" in row)
    ]
    title = f"{sum(row['agrees'] for row in rows)} of {numbers.count(len(rows), 'row')} agree"
    return tabulate(title, rows, columns, notes, labels=2)


def _published(file: Path, tolerance: float, metrics: Sequence[str]) -> list[across.Expected]:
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
            row = _Published.model_validate({"tolerance": tolerance, **given})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file}, line {number}, column {problem['loc'][0]!r}: {problem['msg']}") from None
        if row.metric and row.metric not in metrics:
            raise InputError(f"{file}, line {number}: {unknown('metric', row.metric, metrics)}")
        expected.append(across.Expected(**row.model_dump()))
    return expected
