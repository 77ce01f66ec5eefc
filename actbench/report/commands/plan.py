"""What `plan` prints."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from actbench.analysis.extents import Extent, extents
from actbench.analysis.scores import bracketed, grouped
from actbench.records import Arm, Manifest
from actbench.records.study import RungCost
from actbench.report import numbers
from actbench.report.table import Column, Table, as_text, listing, paragraph, tabulate

_MATCHED = {"params": "Parameters are matched", "flops": "FLOPs are matched", "none": "No budget is matched"}


def plan_json(manifest: Manifest, new: int, reused: int, unknown: int, rungs: Sequence[RungCost] = ()) -> str:
    """Format the plan as JSON.

    `unknown` is the number of new runs whose settings depend on unfinished tuning. Some of them may turn out to exist
    already.
    """
    fields = {"model", "activation", "ablation", "baseline", "width", "params", "flops", "steps", "init", "notes"}
    fields |= {"mismatch", "params_mismatch", "flops_mismatch", "passes", "rung", "timing"}
    arms = [{**arm.model_dump(include=fields), "name": arm.name, "trials": _first_trials(arm)} for arm in manifest.arms]
    runs = {"new": new, "reused": reused, "awaiting_selection": unknown}
    least, most = map(asdict, extents(manifest, manifest.arms))
    costs = {"least": least, "most": most, "rungs": [_rung(manifest, cost) for cost in rungs]}
    found = {"arms": arms, "runs": runs, **costs, "warnings": manifest.warnings}
    return json.dumps(found, indent=2, allow_nan=False)


def plan_text(
    manifest: Manifest, new: int, reused: int, unknown: int, width: int, rungs: Sequence[RungCost] = ()
) -> str:
    """Format the plan for a terminal, from the arguments of `plan_json`."""
    settings, data = manifest.settings, manifest.data
    groups = grouped(manifest.arms, lambda arm: arm.setting)
    by_steps = settings.budget.adjust == "steps" and settings.budget.sizes.match != "none"
    runs = f"Runs: {new:,} new, {reused:,} reused."
    if unknown:
        runs += f" Up to {unknown:,} fewer are trained where tuning picks a setting that has been run."
    paragraphs = [
        f"* Baseline. {'Total training FLOPs are matched' if by_steps else _MATCHED[settings.budget.sizes.match]}. "
        + (
            f"Matched widths are multiples of {multiple}. "
            if (multiple := settings.budget.multiple_of or 1) > 1
            else ""
        )
        + "Percentages are the excess over the model as written.",
        f"Data: {data.source} ({data.task}); {data.sizes}.{_passes(manifest)}",
        *_design(manifest),
        runs,
        "The whole study takes at least {}, and at most {}.".format(*map(_cost, extents(manifest, manifest.arms))),
        *(f"Warning: {warning}" for warning in manifest.warnings),
    ]
    tables = [as_text(_table(title, arms), width) for title, arms in groups.items()]
    tables += [as_text(table, width) for table in _ladder_tables(manifest, rungs)]
    return "\n\n".join([*tables, "\n".join(paragraph(text, width, "  ") for text in paragraphs)])


def _first_trials(arm: Arm) -> int:
    """Count the trials that an arm gets before its grid is extended."""
    return sum(not trial.spare for trial in arm.trials)


def _design(manifest: Manifest) -> Iterator[str]:
    """Say how many seeds and trials each arm gets, and what may be added."""
    settings, tune = manifest.settings, manifest.settings.tune
    counts = listing(map(str, settings.seed_counts), "or")
    seeds = f"{counts} reported seeds" + ", as many as settle it" * (len(settings.seed_counts) > 1)
    tuning = f"{tune.trial_count} trials on {len(tune.seeds)} tuning seeds" if tune.trial_count else "no tuning"
    yield f"Each arm: {seeds}, and {tuning}" + ", unless its rung says otherwise" * bool(settings.ladder) + "."
    if tune.trial_count and (tune.extend or len(tune.seed_counts) > 1):
        wider = [f"{numbers.count(tune.extend, 'rate')} beyond each end of the grid"] * bool(tune.extend)
        longer = [f"{tune.max_seeds} tuning seeds for the leading trials"] * (len(tune.seed_counts) > 1)
        yield f"Tuning may take up to {listing([*wider, *longer])}, for all arms alike."
    if any(arm.timing == "pending" for arm in manifest.arms):
        yield "Time is matched: `run` will set the steps above to those that fit the first baseline's time."
    elif any(arm.timing for arm in manifest.arms):
        yield "Time is matched, by the step times that this folder measured."


def _cost(extent: Extent) -> str:
    return f"{numbers.count(extent.runs, 'run')} ({extent.steps:,} steps, {numbers.flops(extent.flops)} FLOPs)"


def _rung(manifest: Manifest, cost: RungCost) -> dict[str, Any]:
    """Return what one rung may cost. Its sizes are those of one run of its first arm."""
    arms = manifest.groups()[cost.group_key]
    (least, most), first = extents(manifest, arms), arms[0]
    return {
        "rung": first.rung,
        "model": first.model,
        "ablation": first.ablation,
        "params": first.params,
        "steps": first.steps,
        "tokens": first.tokens_per_step and first.tokens_per_step * first.steps,
        "flops": first.total_flops,
        "peak_bytes": cost.peak_bytes,
        "runs_least": least.runs,
        "runs_most": most.runs,
        "seconds_least": least.steps * cost.seconds_per_step,
        "seconds_most": most.steps * cost.seconds_per_step,
        "measured": cost.measured,
    }


def _ladder_tables(manifest: Manifest, rungs: Sequence[RungCost]) -> Iterator[Table]:
    for ladder, costs in grouped(rungs, lambda cost: cost.group_key._replace(rung=None)).items():
        found = [_rung(manifest, cost) for cost in costs]
        length = "tokens" if found[0]["tokens"] else "steps"
        columns = [
            Column("rung", lambda rung: rung["rung"] + "\N{DAGGER}" * (not rung["measured"])),
            Column("params", "params", numbers.amount),
            Column(length, length, numbers.amount),
            Column("FLOPs", "flops", numbers.flops),
            Column("memory", "peak_bytes", numbers.size),
            Column("runs", "{runs_least:,} to {runs_most:,}".format_map),
            Column("time", lambda rung: _span(rung["seconds_least"], rung["seconds_most"])),
        ]
        total = _span(*(sum(rung[f"seconds_{end}"] for rung in found) for end in ("least", "most")))
        notes = [
            f"Sizes and memory are those of one run. All rungs take about {total} on {rungs[0].device}, by a few steps "
            "of each rung's first arm, without compiling and without what the folder holds already."
        ]
        if not all(rung["measured"] for rung in found):
            notes.append(
                "\N{DAGGER} Too large to time here. Its time follows from its FLOPs, and its memory is a bound."
            )
        title = bracketed(manifest.settings.models[ladder.model_index], ladder.ablation)
        yield tabulate(f"{title}: the ladder", found, columns, notes)


def _span(least: float, most: float) -> str:
    return " to ".join(dict.fromkeys(map(numbers.duration, (least, most))))


def _passes(manifest: Manifest) -> str:
    counts = sorted(arm.passes for arm in manifest.arms if arm.passes)
    ends = dict.fromkeys(numbers.figure(count) for count in (*counts[:1], *counts[-1:]))
    return f" A run makes {' to '.join(ends)} passes over the training split." if counts else ""


def _table(title: str, arms: list[Arm]) -> Table:
    rows = [
        [
            arm.name + "*" * arm.baseline,
            "n/a" if arm.width is None else str(arm.width),
            numbers.excess(arm.params, arm.params_mismatch),
            numbers.excess(arm.flops, arm.flops_mismatch),
            f"{arm.steps:,}",
            f"{arm.mismatch:+.1%}",
        ]
        for arm in arms
    ]
    notes = [f"{arm.name}: {note}." for arm in arms for note in arm.notes]
    return Table(title, ["activation", "width", "params", "FLOPs/step", "steps", "mismatch"], rows, notes)
