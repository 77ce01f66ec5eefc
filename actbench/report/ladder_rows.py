"""A ladder's speed-ups, trends and fitted curves as plain rows."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from actbench.analysis.ladder import Ladder, holding_one
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.report.ladder import sentence


def speedups(results: Analysis) -> Iterator[dict[str, Any]]:
    for ladder in results.ladders:
        for each in ladder.scaling.speedups:
            fields = {
                name: _plain(getattr(each, name)) for name in ("compute", "time", "extrapolated", "reason", "note")
            }
            yield {**_names(ladder, each.activation, each.baseline), "rung": each.rung, "flops": each.flops, **fields}


def trends(results: Analysis) -> Iterator[dict[str, Any]]:
    for ladder in results.ladders:
        for each in ladder.scaling.trends:
            names = ("slope", "trend", "p_holm", "family", "rungs", "extrapolated", "reason")
            yield {
                **_names(ladder, each.activation, each.baseline),
                **{name: _plain(getattr(each, name)) for name in names},
                "finding": ladder.deciding(each.activation).finding if ladder.decisions_of(each.activation) else None,
                "sentence": sentence(results, ladder, each.activation),
            }


def fits(results: Analysis) -> Iterator[dict[str, Any]]:
    for ladder in results.ladders:
        for name, fit in ladder.scaling.fits.items():
            yield {
                **_names(ladder, name),
                **{key: getattr(fit, key) for key in ("rungs", "exponent", "floor", "r_squared", "misfit", "reason")},
                "left_out": len(ladder.left_out[name]),
                "left_out_holding_one": holding_one(ladder.left_out[name]),
            }


def _names(ladder: Ladder, name: str, baseline: str | None = None) -> dict[str, Any]:
    activation = ladder.cells(name)[0].arm.activation
    found = {"model": ladder.model, "activation": activation, **({"name": name} if name != activation else {})}
    found |= {"baseline": ladder.cells(baseline)[0].arm.activation} if baseline else {}
    return {**found, "ablation": ladder.ablation, "rung": None}


def _plain(value: object) -> object:
    return asdict(value) if isinstance(value, Estimate) else value
