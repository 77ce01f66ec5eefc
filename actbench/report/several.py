"""Reports on more than one source: studies pooled, and a study against another or against published figures."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actbench.analysis import across as agreement
from actbench.analysis import across as pooled
from actbench.analysis.results import Analysis
from actbench.errors import InputError, unknown
from actbench.report import across, rows, terminal
from actbench.report.formats import csv as csv_format
from actbench.report.formats import latex, md
from actbench.report.table import Table
from actbench.store import StudyFolder

_FORMATS = ("text", "md", "csv", "json", "latex")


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
    found = pooled.pool({str(folder): Analysis(StudyFolder(folder).read()) for folder in folders})
    summary = asdict(found)
    return _render(across.pooled(found), summary, summary["standings"], format, width)


def diff(folder: Path, other: Path, tolerance: float | None, format: str, width: int) -> tuple[str, bool]:
    """Check the study against `other`, a study folder or a CSV file.

    Returns the rendered table, and whether every row agrees. The tolerance defaults to the study's margin.
    """
    results = Analysis(StudyFolder(folder).read())
    tolerance = min(map(results.margin, results.last_groups)) if tolerance is None else tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be zero or above, and is {tolerance}")
    if other.is_dir():
        expected = list(agreement.expectations(Analysis(StudyFolder(other).read()), results, tolerance))
    else:
        expected = _published(other, tolerance, results.study.manifest.data.metrics)
    if not expected:
        raise InputError(f"{other} has no figure to compare with")
    found = list(agreement.agreements(results, expected))
    listed = [
        {key: value for key, value in asdict(row.expected).items() if key != "fault"}
        | ({"fault": row.fault} if row.fault else {})
        | {"stage": row.stage, "split": row.split, "metric": row.metric}
        | {"found": row.found.mean if row.found else None, "difference": row.difference, "agrees": row.agrees}
        for row in found
    ]
    agrees = all(row.agrees for row in found)
    return _render(across.agreement(found), {"agrees": agrees, "rows": listed}, listed, format, width), agrees


def _render(table: Table, summary: rows.Row, listed: Sequence[rows.Row], format: str, width: int) -> str:
    match format:
        case "text":
            return terminal.table(table, width) + "\n"
        case "md":
            return md.table(table) + "\n"
        case "latex":
            return "\n\n".join([latex.PREAMBLE, *latex.floats(table)]) + "\n"
        case "csv":
            return csv_format.write(listed)
        case "json":
            return json.dumps(summary, indent=2, allow_nan=False) + "\n"
    raise unknown("format", format, _FORMATS)


def _published(file: Path, tolerance: float, metrics: Sequence[str]) -> list[agreement.Expected]:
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
        expected.append(agreement.Expected(**row.model_dump()))
    return expected
