"""What `plan` prints."""

import json

from actbench.records import Arm, Manifest
from actbench.report import numbers, terminal
from actbench.report.table import Table

_MATCHED = {"params": "Parameters are matched", "flops": "FLOPs are matched", "none": "No budget is matched"}


def plan_json(manifest: Manifest, new: int, reused: int, unknown: int) -> str:
    """Format the plan as JSON.

    `unknown` is the number of new runs whose settings depend on unfinished tuning. Some of them may turn out to exist
    already.
    """
    fields = {"model", "activation", "ablation", "baseline", "width", "params", "flops", "steps", "init", "notes"}
    fields |= {"mismatch", "params_mismatch", "flops_mismatch", "passes"}
    arms = [{**arm.model_dump(include=fields), "name": arm.name, "trials": len(arm.trials)} for arm in manifest.arms]
    runs = {"new": new, "reused": reused, "awaiting_selection": unknown}
    return json.dumps({"arms": arms, "runs": runs, "warnings": manifest.warnings}, indent=2, allow_nan=False)


def plan_text(manifest: Manifest, new: int, reused: int, unknown: int, width: int) -> str:
    settings, data = manifest.settings, manifest.data
    groups: dict[str, list[Arm]] = {}
    for arm in manifest.arms:
        groups.setdefault(arm.model + (f" [{arm.ablation}]" if arm.ablation else ""), []).append(arm)
    by_steps = settings.budget.adjust == "steps" and settings.budget.match != "none"
    trials = settings.tune.trial_count
    runs = f"Runs: {new:,} new, {reused:,} reused."
    if unknown:
        runs += f" Up to {unknown:,} fewer are trained where tuning picks a setting that has been run."
    paragraphs = [
        f"* Baseline. {'Total training FLOPs are matched' if by_steps else _MATCHED[settings.budget.match]}. "
        + (f"Matched widths are multiples of {multiple}. " if (multiple := settings.budget.multiple_of) > 1 else "")
        + "Percentages are the excess over the model as written.",
        f"Data: {data.source} ({data.task}); {data.sizes}.{_passes(manifest)}",
        f"Each arm: {len(settings.seeds)} reported seeds, "
        + (f"and {trials} trials on {len(settings.tune.seeds)} tuning seeds." if trials else "and no tuning."),
        runs,
        *(f"Warning: {warning}" for warning in manifest.warnings),
    ]
    tables = [terminal.table(_table(title, arms), width) for title, arms in groups.items()]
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
