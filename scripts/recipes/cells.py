"""A cell is one arm on one data set. This module tunes its learning rate, and compares its scores in margins."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runs import Runs, Settings

THIRDS = tuple(float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3))
DOUBLINGS = tuple(0.001 * 2.0**power for power in range(-6, 10))
_FIRST_FRESH_SEED = 100

_METRICS = {
    "accuracy": (("wine", "cancer", "digits", "mnist1d"), 0.005),
    "psnr": (("china", "flower"), 0.1),
    "rmse": (("diabetes", "friedman", "exact friedman", "small exact friedman"), -0.01),
    "bits per byte": (("speeches", "code"), -0.005),
}
"""Each metric's data sets and default margin. A negative margin is a share of a score of which lower is better."""


@dataclass(frozen=True)
class Cell:
    """An arm on a data set, with the effort that is spent on it.

    Attributes:
        start: The rate from which tuning climbs.
        rates: The rates that it may reach.
        tuning_seeds: The number of seeds that choose the rate.
        fresh_seeds: The number of further seeds at the chosen rate.
        fixed: Settings of this cell that no experiment varies, such as its split.
    """

    data: str
    model: str
    activation: str
    start: float
    rates: Sequence[float] = THIRDS
    tuning_seeds: int = 1
    fresh_seeds: int = 1
    fixed: Settings = field(default_factory=dict)

    @property
    def seeds(self) -> list[int]:
        return [*range(self.tuning_seeds), *range(_FIRST_FRESH_SEED, _FIRST_FRESH_SEED + self.fresh_seeds)]

    @property
    def metric(self) -> str:
        return next(metric for metric, (names, _) in _METRICS.items() if self.data in names)

    def lead(self, score: float, other: float) -> float:
        """Return by how many default margins a score is better than another."""
        margin = _METRICS[self.metric][1]
        return (score - other) / (margin * other if margin < 0 else margin)

    def scores(self, runs: Runs, settings: Settings, rate: float, seeds: Iterable[int]) -> list[float]:
        arm = self.data, self.model, self.activation
        return [runs.score(*arm, {**self.fixed, **settings}, rate, seed) for seed in seeds]

    def tuning_score(self, runs: Runs, settings: Settings, rate: float) -> float:
        return statistics.mean(self.scores(runs, settings, rate, range(self.tuning_seeds)))

    def best_rate(self, runs: Runs, settings: Settings, start: float | None = None) -> float:
        """Climb to a rate that neither neighbour beats on the tuning seeds. A tie stays where it is."""
        index = self.rates.index(start or self.start)
        while True:
            near = [each for each in (index, index - 1, index + 1) if 0 <= each < len(self.rates)]
            scores = {each: self.tuning_score(runs, settings, self.rates[each]) for each in near}
            best = max(near, key=lambda each: self.lead(scores[each], scores[index]))
            if best == index:
                return self.rates[index]
            index = best
