"""The points at which an arm is tried: the same rates and recipes for every arm, and its own knobs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from actbench.config import recipe as recipes
from actbench.config.settings import TuneSettings
from actbench.errors import InputError


class TrialPoint(NamedTuple):
    learning_rate: float
    knobs: dict[str, float]
    recipe: recipes.Point
    spare: bool = False


def trial_points(ranges: Mapping[str, tuple[float, float]], tune: TuneSettings) -> list[TrialPoint]:
    """The grid, and then the trials by which `tune.extend` may widen it. `ranges` are those of the arm's knobs.

    Every rate is tried with every recipe. With `tune.trials`, so many rates span the range on a log scale, and each
    has one recipe. A rate beyond the grid repeats the knobs and recipes of the rate on that edge.
    """
    written = sorted(tune.learning_rates)
    if not written:
        return []
    rates = _spread(written, tune.trials or len(written))
    shared = recipe_points(tune)
    grid = [
        TrialPoint(rate, knobs, recipe)
        for index, (rate, knobs) in enumerate(zip(rates, _knobs(ranges, len(rates)), strict=True))
        for recipe in ([shared[index]] if tune.trials else shared)
    ]
    return grid + [
        point._replace(learning_rate=rate, spare=True)
        for end, outwards, step in ((rates[0], written[::-1], 1 / 3), (rates[-1], written, 3))
        for rate in itertools.islice(_beyond(outwards, step), tune.extend)
        for point in grid
        if point.learning_rate == end
    ]


def recipe_points(tune: TuneSettings) -> list[recipes.Point]:
    """Without `tune.recipe`, each of them is empty."""
    points = recipes.points(tune.recipe, tune.trials or recipes.usual_count(tune.recipe))
    if tune.trials:
        return points  # Their order pairs them with the rates.
    distinct = {repr(point): point for point in points}.values()
    return sorted(
        distinct, key=lambda point: [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in point.values()]
    )


def _spread(rates: list[float], count: int) -> list[float]:
    if count == len(rates):
        return rates
    if len(rates) < 2 or count < 2:
        raise InputError("tune.trials spreads two or more trials over the range of two or more tune.learning_rates")
    return [recipes.rounded(rate) for rate in np.geomspace(rates[0], rates[-1], count)]


def _knobs(ranges: Mapping[str, tuple[float, float]], count: int) -> list[dict[str, float]]:
    """A Halton sequence, which together with the rates makes a Hammersley set."""
    if not ranges:
        return [{} for _ in range(count)]
    from scipy.stats import qmc

    names = sorted(ranges)
    return [
        {name: recipes.between(*ranges[name], share) for name, share in zip(names, point, strict=True)}
        for point in qmc.Halton(len(names), scramble=False).random(count + 1)[1:]
    ]


def _beyond(rates: Sequence[float], step: float) -> Iterator[float]:
    """Go on past the last rate by repeating the last two steps, so that 0.001, 0.003, 0.01 leads to 0.03 and 0.1."""
    factors = [later / earlier for earlier, later in itertools.pairwise(rates[-3:])] or [step]
    rate = rates[-1]
    for factor in itertools.cycle(factors):
        rate *= factor
        yield recipes.rounded(rate)
