"""What `plan` prints."""

import json
from collections.abc import Sequence

from actbench.records import Arm, Manifest
from actbench.records.study import RungCost
from actbench.report import numbers, terminal
from actbench.report.commands import outlook
from actbench.report.table import Table

_MATCHED = {"params": "Parameters are matched", "flops": "FLOPs are matched", "none": "No budget is matched"}


def plan_json(manifest: Manifest, new: int, reused: int, unknown: int, rungs: Sequence[RungCost] = ()) -> str:
    """Format the plan as JSON.

    `unknown` is the number of new runs whose settings depend on unfinished tuning. Some of them may turn out to exist
    already.
    """
    fields = {"model", "activation", "ablation", "baseline", "width", "params", "flops", "steps", "init", "notes"}
    fields |= {"mismatch", "params_mismatch", "flops_mismatch", "passes", "rung", "timing"}
    arms = [
        {**arm.model_dump(include=fields), "name": arm.name, "trials": outlook.trials(arm)} for arm in manifest.arms
    ]
    runs = {"new": new, "reused": reused, "awaiting_selection": unknown}
    found = {"arms": arms, "runs": runs, **outlook.fields(manifest, rungs), "warnings": manifest.warnings}
    return json.dumps(found, indent=2, allow_nan=False)


def plan_text(
    manifest: Manifest, new: int, reused: int, unknown: int, width: int, rungs: Sequence[RungCost] = ()
) -> str:
    settings, data = manifest.settings, manifest.data
    groups: dict[str, list[Arm]] = {}
    for arm in manifest.arms:
        groups.setdefault(arm.setting, []).append(arm)
    by_steps = settings.budget.adjust == "steps" and settings.budget.sizes.match != "none"
    runs = f"Runs: {new:,} new, {reused:,} reused."
    if unknown:
        runs += f" Up to {unknown:,} fewer are trained where tuning picks a setting that has been run."
    paragraphs = [
        f"* Baseline. {'Total training FLOPs are matched' if by_steps else _MATCHED[settings.budget.sizes.match]}. "
        + (f"Matched widths are multiples of {multiple}. " if (multiple := settings.budget.multiple_of) > 1 else "")
        + "Percentages are the excess over the model as written.",
        f"Data: {data.source} ({data.task}); {data.sizes}.{_passes(manifest)}",
        *outlook.design(manifest),
        runs,
        *outlook.bounds(manifest),
        *(f"Warning: {warning}" for warning in manifest.warnings),
    ]
    tables = [terminal.table(_table(title, arms), width) for title, arms in groups.items()]
    tables += [terminal.table(table, width) for table in outlook.ladder_tables(manifest, rungs)]
    return "\n\n".join([*tables, "\n".join(terminal.paragraph(text, width, "  ") for text in paragraphs)])


def _passes(manifest: Manifest) -> str:
    counts = sorted(arm.passes for arm in manifest.arms if arm.passes)
    ends = dict.fromkeys(numbers.figure(count) for count in (*counts[:1], *counts[-1:]))
    return f" A run makes {' to '.join(ends)} passes over the training split." if counts else ""


def _table(title: str, arms: list[Arm]) -> Table:
    rows = [
        [
            arm.name + "*" * arm.baseline,
            "n/a" if arm.width is None else str(arm.width),
            f"{arm.params:,} ({arm.params_mismatch:+.1%})",
            f"{arm.flops:,} ({arm.flops_mismatch:+.1%})",
            f"{arm.steps:,}",
            f"{arm.mismatch:+.1%}",
        ]
        for arm in arms
    ]
    notes = [f"{arm.name}: {note}." for arm in arms for note in arm.notes]
    return Table(title, ["activation", "width", "params", "FLOPs/step", "steps", "mismatch"], rows, notes)
