"""Verdicts on scores that were trained elsewhere. Nothing here imports JAX."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actbench.analysis.imported import ImportedAnalysis, analyse
from actbench.config import DataSettings, DecisionSettings
from actbench.config.loading import validate_section
from actbench.errors import InputError
from actbench.judging.checks import checked
from actbench.judging.rows import scored_runs
from actbench.judging.sheets import sheet_of_file, sheet_of_frame

if TYPE_CHECKING:
    import pandas as pd


def judged(
    table: "pd.DataFrame | str | os.PathLike[str]",
    baselines: str | Iterable[str],
    higher_is_better: bool,
    diverged: float | None,
    rules: Mapping[str, object],
    reading: Mapping[str, object],
) -> ImportedAnalysis:
    """`rules` are keys of a config's `decision`, and `reading` are keys of its `data`."""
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
    rows, named, more = checked(rows, [baselines] if isinstance(baselines, str) else list(baselines), decision)
    source = Path(settings.source).name
    return analyse(rows, source, named, decision, bool(higher_is_better), [*sheet.warnings, *warnings, *more])


def _in_options(message: str) -> str:
    for key in ("encoding", "delimiter", "decimal"):
        message = message.replace(f"data.{key}", f"--{key}")
    return message.replace("data.target", "the column")
