"""What `plan` prints, part of which `run` shows before it trains."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from actbench.analysis.extents import Extent, extents
from actbench.analysis.scores import bracketed, grouped
from actbench.records import Arm, Manifest
from actbench.records.study import CardOutlook, Outlook, RungCost, TimeEstimate
from actbench.report import forecast, numbers
from actbench.report.commands.choices import Choice, choices
from actbench.report.table import Column, Table, as_text, headed, listing, paragraph, tabulate

_MATCHED = {"params": "Parameters are matched", "flops": "FLOPs are matched", "none": "No budget is matched"}


def plan_json(outlook: Outlook | Mapping[str, Outlook]) -> str:
    """Format the plan of a study or a suite as JSON.

    Fields:
        arms: Each arm's `width`, `params`, `flops` per step, `steps`, `mismatch` and `trials`, among others.
        choices: For each `topic`, its `text`, the values that were `given`, and the `defaults`, by config key.
        runs: The numbers of `new` and `reused` runs, and of the new ones `awaiting_selection` by tuning.
        least, most: Bounds on the `runs`, `steps` and `flops` of the whole study.
        estimate: `least_seconds`, and `most_seconds`, which includes `--test`.
        estimate_details: `most_seconds_without_test`, the `device`, a CPU's `cores`, and the `untimed` models.
        rungs: The sizes and times of a ladder's rungs.
        warnings: What planning noticed.
        forecast: With `--on`, each arm's `device`, `devices`, `packing`, `memory_bytes`, `fits`, `step_seconds` and
            `time_ratio`, among others.
        hours, forecast_details: With `--on`, the `least` and `most` hours, and the `fixes` for arms that do not fit.
        tasks: For a suite, each task's own plan by name. The suite's totals are then sums, its rows have a `task`, and
            the details are only here.
    """
    return json.dumps(
        _fields(outlook) if isinstance(outlook, Outlook) else _of_suite(outlook), indent=2, allow_nan=False
    )


def _of_suite(outlooks: Mapping[str, Outlook]) -> dict[str, Any]:
    """Return each task's plan under `tasks`, with their sums, and their rows with a `task` field."""
    tasks = {name: _fields(outlook) for name, outlook in outlooks.items()}
    first, found = next(iter(tasks.values())), dict[str, Any](tasks=tasks)
    for key in filter(first.__contains__, ("runs", "least", "most", "estimate", "hours")):
        parts = {field: [own[key][field] for own in tasks.values()] for field in first[key]}
        found[key] = {field: None if None in values else sum(values) for field, values in parts.items()}
    for key in filter(first.__contains__, ("arms", "choices", "rungs", "forecast")):
        found[key] = [{"task": name, **row} for name, own in tasks.items() for row in own[key]]
    return found | {"warnings": [f"In {name}: {text}" for name, own in tasks.items() for text in own["warnings"]]}


def _fields(outlook: Outlook) -> dict[str, Any]:
    manifest, estimate = outlook.resolved.manifest, outlook.estimate
    fields = {"model", "activation", "ablation", "baseline", "width", "params", "flops", "steps", "init", "notes"}
    fields |= {"mismatch", "params_mismatch", "flops_mismatch", "passes", "rung", "timing"}
    arms = [{**arm.model_dump(include=fields), "name": arm.name, "trials": _first_trials(arm)} for arm in manifest.arms]
    least, most = map(asdict, extents(manifest, manifest.arms))
    bounds = {"least_seconds", "most_seconds"}
    found = {
        "arms": arms,
        "choices": [asdict(choice) for choice in _choices(outlook)],
        "runs": {"new": outlook.new, "reused": outlook.reused, "awaiting_selection": outlook.awaiting_selection},
        "least": least,
        "most": most,
        "estimate": estimate.model_dump(include=bounds),
        "estimate_details": estimate.model_dump(exclude={*bounds, "rungs"}),
        "rungs": [_rung(manifest, cost) for cost in estimate.rungs],
        "warnings": manifest.warnings,
    }
    if cards := outlook.cards:
        found |= {
            "forecast": forecast.forecast_rows(manifest, cards.forecast, manifest.arms),
            "hours": {"least": cards.whole.least_seconds / 3600, "most": cards.whole.most_seconds / 3600},
            "forecast_details": {
                **cards.forecast.model_dump(exclude={"arms"}),
                "fixes": [fix.model_dump(exclude={"largest": {"compared_seconds"}}) for fix in cards.fixes],
                "assumed": forecast.assumption(manifest) if cards.lacks_data else None,
                "method": forecast.METHOD,
            },
        }
    return found


def plan_text(outlook: Outlook | Mapping[str, Outlook], width: int) -> str:
    """Format the plan of a study or a suite for a terminal."""
    if isinstance(outlook, Outlook):
        return _text(outlook, width)
    return f"{headed({name: _text(own, width) for name, own in outlook.items()})}\n\n\n{_totals(outlook, width)}"


def _totals(outlooks: Mapping[str, Outlook], width: int) -> str:
    """Tabulate the runs and the time that each task of a suite lacks, and their sums."""
    first, each = next(iter(outlooks.values())), list(outlooks.values())
    whole = _in_turn([own.estimate for own in each])
    rows = [(name, own.new, own.reused, own.estimate) for name, own in outlooks.items()]
    rows += [("all tasks", sum(own.new for own in each), sum(own.reused for own in each), whole)]
    entries = [
        [name, f"{new:,}", f"{reused:,}", _times(time, False), _times(time, True)] for name, new, reused, time in rows
    ]
    place = forecast.machine(first.cards.forecast) if first.cards else "this machine"
    note = f"The times are estimates for {place}, with one task after another."
    return as_text(
        Table("The whole suite", ["task", "new runs", "reused", "time", "with --test"], entries, [note]), width
    )


def suite_estimate_text(estimates: Sequence[TimeEstimate], test: bool) -> str:
    """Say how long the tasks of a suite may take together."""
    return f"Estimated time of all tasks: {_times(_in_turn(estimates), test)}."


def _in_turn(estimates: Sequence[TimeEstimate]) -> TimeEstimate:
    bounds = "least_seconds", "most_seconds_without_test", "most_seconds"
    return estimates[0].model_copy(update={key: sum(getattr(own, key) for own in estimates) for key in bounds})


def _text(outlook: Outlook, width: int) -> str:
    manifest = outlook.resolved.manifest
    settings, groups = manifest.settings, grouped(manifest.arms, lambda arm: arm.setting)
    by_steps = settings.budget.adjust == "steps" and settings.budget.sizes.match != "none"
    runs = f"Runs: {outlook.new:,} new, {outlook.reused:,} reused."
    if unknown := outlook.awaiting_selection:
        runs += f" Up to {unknown:,} fewer are trained where tuning picks a setting that has been run."
    multiple = settings.budget.multiple_of or 1
    matching = [
        f"* Baseline. {'Total training FLOPs are matched' if by_steps else _MATCHED[settings.budget.sizes.match]}. "
        + (f"Matched widths are multiples of {multiple}. " if multiple > 1 else "")
        + "Percentages are the excess over the model as written.",
        *_matched_time(manifest),
    ]
    cost = [
        runs,
        "The whole study takes at least {}, and at most {}.".format(*map(_cost, extents(manifest, manifest.arms))),
        *(_on_cards(outlook, outlook.cards) if outlook.cards else [estimate_text(outlook.estimate)]),
        *(f"Warning: {warning}" for warning in manifest.warnings),
    ]
    tables = [as_text(_table(title, arms), width) for title, arms in groups.items()]
    if cards := outlook.cards:
        tables += [as_text(forecast.forecast_table(manifest, cards.forecast, arms), width) for arms in groups.values()]
    tables += [as_text(table, width) for table in _ladder_tables(outlook)]
    blocks = matching, [choice.line for choice in _choices(outlook)], cost
    return "\n\n".join([*tables, *("\n".join(paragraph(text, width, "  ") for text in block) for block in blocks)])


def estimate_text(estimate: TimeEstimate, test: bool | None = None) -> str:
    """Say how long the rest of a study may take.

    Args:
        estimate: The time that is left.
        test: Whether the command looks at the test set. None describes both commands, as `plan` does.
    """
    cores = f" with {numbers.count(estimate.cores, 'core')}" if estimate.cores else ""
    text = f"Estimated time on this machine ({estimate.device}{cores}): {_times(estimate, test)}"
    if estimate.untimed:
        models = listing(estimate.untimed)
        return f"{text}. That is rough, because {models} could not be timed here, and only FLOPs were counted."
    return f"{text}."


def _times(estimate: TimeEstimate, test: bool | None = None) -> str:
    untested, most = estimate.most_seconds_without_test, estimate.most_seconds
    text = _span(estimate.least_seconds, most if test else untested)
    if test is not True and numbers.duration(most) != numbers.duration(untested):
        text += f", and up to {numbers.duration(most)} with --test"
    return text


def _on_cards(outlook: Outlook, cards: CardOutlook) -> Iterator[str]:
    manifest = outlook.resolved.manifest
    rest = f" The runs that the folder lacks take {_times(outlook.estimate)}." * bool(outlook.reused and outlook.new)
    yield f"Estimated time of the whole study on {forecast.machine(cards.forecast)}: {_times(cards.whole)}.{rest}"
    yield from forecast.fitting(manifest, cards)
    yield from [forecast.assumption(manifest)] * cards.lacks_data
    yield forecast.METHOD


def _choices(outlook: Outlook) -> list[Choice]:
    """Return what the defaults chose. Nothing is known of the splits or the tokenizer of data that is missing."""
    unknown = ("split", "tokenizer") if outlook.cards and outlook.cards.lacks_data else ()
    return [choice for choice in choices(outlook.resolved) if choice.topic not in unknown]


def _first_trials(arm: Arm) -> int:
    """Count the trials that an arm gets before its grid is extended."""
    return sum(not trial.spare for trial in arm.trials)


def _matched_time(manifest: Manifest) -> Iterator[str]:
    if any(arm.timing == "pending" for arm in manifest.arms):
        yield "Time is matched: `run` will set the steps above to those that fit the first baseline's time."
    elif any(arm.timing for arm in manifest.arms):
        yield "Time is matched, by the step times that this folder measured."


def _cost(extent: Extent) -> str:
    flops = "" if extent.flops is None else f", {numbers.flops(extent.flops)} FLOPs"
    return f"{numbers.count(extent.runs, 'run')} ({extent.steps:,} steps{flops})"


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
        "seconds_least": cost.least_seconds,
        "seconds_most": cost.most_seconds,
        "measured": cost.measured,
    }


def _ladder_tables(outlook: Outlook) -> Iterator[Table]:
    manifest = outlook.resolved.manifest
    for ladder, costs in grouped(outlook.estimate.rungs, lambda cost: cost.group_key._replace(rung=None)).items():
        found = [_rung(manifest, cost) | {"by_flops": not (cost.measured or outlook.cards)} for cost in costs]
        length = "tokens" if found[0]["tokens"] else "steps"
        columns = [
            Column("rung", lambda rung: rung["rung"] + "\N{DAGGER}" * rung["by_flops"]),
            Column("params", "params", numbers.amount),
            Column(length, length, numbers.amount),
            Column("FLOPs", "flops", numbers.flops),
            Column("memory", "peak_bytes", numbers.size),
            Column("runs", "{runs_least:,} to {runs_most:,}".format_map),
            Column("time", lambda rung: _span(rung["seconds_least"], rung["seconds_most"])),
        ]
        notes = ["Sizes and memory are those of one run. Runs and estimated times are those of a new folder."]
        if any(rung["by_flops"] for rung in found):
            notes.append("\N{DAGGER} Too large to time here. Its time follows from its FLOPs.")
        title = bracketed(manifest.settings.models[ladder.model_index], ladder.ablation)
        yield tabulate(f"{title}: the ladder", found, columns, notes)


def _span(least: float, most: float) -> str:
    low, high = map(numbers.duration, (least, most))
    return f"about {low}" if low == high else f"{low} to {high}"


def _table(title: str, arms: list[Arm]) -> Table:
    has_experts = any(arm.active_params for arm in arms)
    rows = [
        [
            arm.name + "*" * arm.baseline,
            "n/a" if arm.width is None else str(arm.width),
            numbers.excess(arm.params, arm.params_mismatch),
            *[f"{arm.active_params or arm.params:,}"] * has_experts,
            numbers.excess(arm.flops, arm.flops_mismatch),
            f"{arm.steps:,}",
            f"{arm.mismatch:+.1%}",
        ]
        for arm in arms
    ]
    notes = [f"{arm.name}: {note}." for arm in arms for note in arm.notes]
    header = ["activation", "width", "params", *["active"] * has_experts, "FLOPs/step", "steps", "mismatch"]
    return Table(title, header, rows, notes)
