"""How estimates for other cards are shown, in a plan and in a report."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from actbench.records import Arm, Manifest
from actbench.records.study import CardOutlook, Fix, Forecast
from actbench.report import numbers
from actbench.report.table import Column, Table, listing, tabulate

METHOD = (
    "These are estimates, and decide nothing. XLA compiled each arm for the card. Memory is the compiler's, and a step "
    "is the sum of its kernels' times at usual shares of the card's peak rates. On the only three workloads that were "
    "measured, on one H200, the method was 14% to 19% low in time, and within 3% in memory on two. Communication "
    "between cards is costed from the links' bandwidth, and has never been checked against a measurement."
)


def machine(forecast: Forecast) -> str:
    return f"{forecast.devices} × {forecast.device}" if forecast.devices > 1 else f"one {forecast.device}"


def forecast_rows(manifest: Manifest, forecast: Forecast, arms: Sequence[Arm]) -> list[dict[str, Any]]:
    """Return a row for each of these arms that the forecast has. Its ratio is to the first baseline of its group."""
    rows, groups = [], manifest.groups()
    for arm, found in ((arm, forecast.arms[arm.cost_key]) for arm in arms if arm.cost_key in forecast.arms):
        first = next((forecast.arms.get(each.cost_key) for each in manifest.baselines(groups[arm.group_key])), None)
        rows.append(
            {
                **arm.model_dump(include={"model", "rung", "ablation", "activation", "baseline"}),
                "name": arm.name,
                "device": forecast.device,
                **found.model_dump(exclude={"compared_seconds"}),
                "time_ratio": first and found.compared_seconds / first.compared_seconds,
            }
        )
    return rows


def forecast_table(manifest: Manifest, forecast: Forecast, arms: Sequence[Arm]) -> Table:
    """Make the plan's table of one comparison group."""
    rows = forecast_rows(manifest, forecast, arms)
    columns = [
        Column("activation", lambda row: row["name"] + "*" * row["baseline"]),
        Column("memory per card", "memory_bytes", numbers.size),
        Column("fits", "fits", lambda fits: "yes" if fits else "NO"),
        Column("step", "step_seconds", step_time),
        Column("ratio", "time_ratio", "{:.2f}".format, any(row["time_ratio"] for row in rows)),
        Column(
            "communicating",
            lambda row: row["communication_seconds"] / row["step_seconds"],
            "{:.0%}".format,
            any(row["communication_seconds"] for row in rows),
        ),
    ]
    return tabulate(f"{arms[0].setting}: estimates for {machine(forecast)}", rows, columns, list(packings(rows)))


def step_time(seconds: float) -> str:
    """Format the time of a step. A run's share of a stack's step can be far below a millisecond."""
    return numbers.seconds(seconds) if seconds >= 1e-3 else f"{numbers.figure(seconds * 1e6)} µs"


def packings(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Say how the runs of these arms would share the cards, in one sentence if all do so alike."""
    names: dict[str, list[str]] = {}
    for row in rows:
        cards = numbers.count(row["devices"], "card")
        text = {
            "solo": "Each run trains on one card",
            "sharded": f"Each run divides its batch over {cards}",
            "fsdp": f"Each run divides its batch, weights and optimiser over {cards} (FSDP)",
            "stacked": f"Runs train in stacks of {row['stack_size']} on {cards}",
        }[row["packing"]]
        text += f", {row['packs_at_once']} at a time" * (row["packs_at_once"] > 1)
        text += ", and the step is one run's share of its stack's" * (row["stack_size"] > 1)
        names.setdefault(text, []).append(row["name"])
    for text, own in names.items():
        yield f"{text}{f' ({listing(own)})' * (len(names) > 1)}."


def assumption(manifest: Manifest) -> str:
    """Say what stands in for missing data."""
    held_out = max((manifest.data.tokens.get(name, 0) for name in ("val", "test")), default=0)
    text = (
        f"The data was not read, because there is none at data.source. The estimates assume streamed tokens of a "
        f"vocabulary of {manifest.arms[0].out_dim:,}, more of them than a run takes"
    )
    if not held_out:
        return f"{text}, and no held-out split."
    return f"{text}, and held-out splits of {held_out:,} tokens. A larger validation split adds to the hours."


def fitting(manifest: Manifest, cards: CardOutlook) -> Iterator[str]:
    """Say whether the study fits, and name the settings under which each rung that does not would."""
    forecast, limit = cards.forecast, numbers.size(cards.forecast.memory_limit_bytes)
    rungs = dict.fromkeys(arm.rung for arm in manifest.arms if not forecast.arms[arm.cost_key].fits)
    if not rungs:
        yield f"Every arm fits into the {limit} that JAX may use of a card."
    for rung in rungs:
        problem = f"{f'Rung {rung}' if rung else 'The study'} does not fit into the {limit} that JAX may use of a card."
        if fix := next((fix for fix in cards.fixes if fix.rung == rung), None):
            yield f"{problem} {_fix(fix, forecast)}"
        else:
            yield f"{problem} No setting or machine that was tried makes it fit. Give a smaller model."


def _fix(fix: Fix, forecast: Forecast) -> str:
    own = {key: value for key, value in fix.changes.items() if fix.rung and key.startswith("train.")}
    flags = [f"--on {fix.on}"] * (fix.on != forecast.on)
    flags += [f"--set {shlex.quote(f'{key}={value}')}" for key, value in fix.changes.items() if key not in own]
    ways = [" ".join(flags)] * bool(flags)
    ways += [f"{listing(f'{key}={value}' for key, value in own.items())} in that rung"] * bool(own)
    cost = f"{numbers.size(fix.largest.memory_bytes)} and {step_time(fix.largest.step_seconds)} a step"
    warnings = "".join(f" Then: {warning}" for warning in fix.warnings)
    return f"It fits with {listing(ways)}: compiled so, its largest arm takes {cost}.{warnings}"
