"""How far a recipe leaves a baseline behind the best trial of all measurements at the same length.

The best of many noisy trials looks better than it is. So tuning seeds only choose the two trials, and both are then
scored on seeds that nothing else has used.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cells import Cell
from experiments import Recipe
from runs import Runs, Settings, filled, parsed
from scipy import stats

_FIRST_SEED = 200


class Regret(NamedTuple):
    rate: float
    decay: float
    score: float
    rival: Settings
    rival_rate: float
    margins: float
    """The rival's mean lead, in default margins."""
    half_width: float
    """Half the width of its 95% interval over seeds."""


def regret(runs: Runs, cell: Cell, recipe: Recipe, seeds: int) -> Regret:
    settings, rate = tuned(runs, cell, recipe)
    own = filled({**cell.fixed, **settings})
    rival, rival_rate = _best(runs, cell, [trial for trial in _trials(runs, cell, own) if trial != (own, rate)])
    unused = range(_FIRST_SEED, _FIRST_SEED + seeds)
    ours, theirs = cell.scores(runs, own, rate, unused), cell.scores(runs, rival, rival_rate, unused)
    leads = [cell.lead(*pair) for pair in zip(theirs, ours, strict=True)]
    changes = {key: value for key, value in rival.items() if value != own[key]}
    half_width = stats.t.ppf(0.975, seeds - 1) * stats.sem(leads)
    return Regret(
        rate, own["weight_decay"], statistics.mean(ours), changes, rival_rate, statistics.mean(leads), half_width
    )


def tuned(runs: Runs, cell: Cell, recipe: Recipe) -> tuple[Settings, float]:
    """Return the settings and the rate of the recipe's best trial.

    As in a study, the rates and the tuned decays gain a value on each side on which the best trial has the last one.
    """
    rates, decays = list(recipe.grid), list(recipe.decays)
    possible_decays = sorted([*recipe.decays, *recipe.further_decays])
    while True:
        points = [{**recipe.settings, "weight_decay": decay} for decay in decays] or [recipe.settings]
        settings, rate = _best(runs, cell, [(point, rate) for rate in rates for point in points])
        more_rates = _beyond(rate, rates, cell.rates)
        more_decays = _beyond(settings["weight_decay"], decays, possible_decays) if decays else []
        if not more_rates and not more_decays:
            return settings, rate
        rates, decays = sorted(rates + more_rates), sorted(decays + more_decays)


def _beyond(best: float, tried: Sequence[float], possible: Sequence[float]) -> list[float]:
    index = possible.index(best)
    return [value for value in possible[max(index - 1, 0) : index + 2] if value not in tried]


def _best(runs: Runs, cell: Cell, trials: Sequence[tuple[Settings, float]]) -> tuple[Settings, float]:
    reference = cell.tuning_score(runs, *trials[0])
    return max(trials, key=lambda trial: cell.lead(cell.tuning_score(runs, *trial), reference))


def _trials(runs: Runs, cell: Cell, own: Settings) -> Iterator[tuple[Settings, float]]:
    """Yield each of the cell's trials that has all tuning seeds, and trains on as many examples of the same data."""

    def budget(settings: Settings) -> tuple[object, ...]:
        return settings["steps"] * settings["batch_size"], *(settings[key] for key in cell.fixed)

    for run in sorted(runs.known):
        if (run.data, run.model, run.activation, run.seed) == (cell.data, cell.model, cell.activation, 0):
            is_whole = all(run._replace(seed=seed) in runs.known for seed in range(cell.tuning_seeds))
            if is_whole and budget(settings := filled(parsed(run.settings))) == budget(own):
                yield settings, run.rate
