"""The part of `plan` that says what a study may cost: its design, its bounds, and its ladder's rungs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from actbench.analysis.course import Extent, extents
from actbench.records import Arm, Manifest, Place
from actbench.records.study import RungCost
from actbench.report import numbers
from actbench.report.table import Table, listing


def trials(arm: Arm) -> int:
    """Those that it starts with."""
    return sum(not trial.spare for trial in arm.trials)


def design(manifest: Manifest) -> Iterator[str]:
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


def bounds(manifest: Manifest) -> Iterator[str]:
    least, most = extents(manifest, manifest.arms)
    yield f"The whole study takes at least {_cost(least)}, and at most {_cost(most)}."


def _cost(extent: Extent) -> str:
    return f"{numbers.count(extent.runs, 'run')} ({extent.steps:,} steps, {numbers.flops(extent.flops)} FLOPs)"


def fields(manifest: Manifest, rungs: Sequence[RungCost]) -> dict[str, Any]:
    least, most = extents(manifest, manifest.arms)
    return {"least": asdict(least), "most": asdict(most), "rungs": [_rung(manifest, cost) for cost in rungs]}


def _rung(manifest: Manifest, cost: RungCost) -> dict[str, Any]:
    """The sizes are those of one run of the first arm."""
    arms = manifest.places()[cost.place]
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


def ladder_tables(manifest: Manifest, rungs: Sequence[RungCost]) -> Iterator[Table]:
    ladders: dict[Place, list[dict[str, Any]]] = {}
    for cost in rungs:
        ladders.setdefault(cost.place._replace(rung=None), []).append(_rung(manifest, cost))
    for place, found in ladders.items():
        rows = [
            [
                rung["rung"] + "\N{DAGGER}" * (not rung["measured"]),
                numbers.amount(rung["params"]),
                numbers.amount(rung["tokens"] or rung["steps"]),
                numbers.flops(rung["flops"]),
                numbers.size(rung["peak_bytes"]),
                f"{rung['runs_least']:,} to {rung['runs_most']:,}",
                _span(rung["seconds_least"], rung["seconds_most"]),
            ]
            for rung in found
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
        title = manifest.settings.models[place.model_index] + (f" [{place.ablation}]" if place.ablation else "")
        header = ["rung", "params", "tokens" if found[0]["tokens"] else "steps", "FLOPs", "memory", "runs", "time"]
        yield Table(f"{title}: the ladder", header, rows, notes)


def _span(least: float, most: float) -> str:
    return " to ".join(dict.fromkeys(map(numbers.duration, (least, most))))
