"""What a search did and found. Its scores chose the finalists, so none of them is a verdict."""

import statistics
from typing import Literal

from pydantic import Field

from actbench.config.settings import Searched, Strategy
from actbench.records.base import Record
from actbench.tasks.metrics import known_metrics

Removal = Literal["affine", "repeat", "baseline", "fault"]
"""Why screening removed a proposal."""


class Rung(Record):
    steps: int
    seeds: tuple[int, ...]
    size: int
    """The number of candidates that each strategy trains in this round."""


class ScoredCandidate(Record):
    formula: str
    scores: tuple[float, ...]
    """The candidate's mean validation metric in each round that it reached."""
    diverged: bool = False
    """Whether a run of its last round diverged."""


class StrategyResult(Record):
    """What one strategy did. A function that two strategies propose is trained once, and counts for both."""

    strategy: Strategy
    proposed: int
    removed: dict[Removal, int]
    runs: int
    steps: int
    candidates: tuple[ScoredCandidate, ...]
    """The candidates, best first: by the round that they reached, and then by their score there."""

    def standing(self, rung: int, higher_is_better: bool) -> tuple[float | None, float | None]:
        """Return the best and the median score in one round."""
        scores = sorted(candidate.scores[rung] for candidate in self.candidates if len(candidate.scores) > rung)
        return (scores[-higher_is_better], statistics.median(scores)) if scores else (None, None)


class Finalist(Record):
    name: str
    activation: str
    candidate: ScoredCandidate


class Spent(Record):
    """All the effort that went into a folder, over interruptions and changes of config."""

    seconds: float = 0.0
    screening_seconds: float = 0.0
    compile_seconds: float = 0.0
    """The time that the search's own process spent compiling. It leaves out a cluster's workers."""
    proposed: dict[str, int] = Field(default_factory=dict)
    """The number of proposals, by a key for each sequence of them."""
    formulas: tuple[str, ...] = ()
    steps: dict[str, int] = Field(default_factory=dict)
    """The number of steps of each run, by its ID."""
    seeds: tuple[int, ...] = ()

    @property
    def summary(self) -> Searched:
        return Searched(
            proposed=sum(self.proposed.values()),
            candidates=len(self.formulas),
            runs=len(self.steps),
            steps=sum(self.steps.values()),
            seconds=round(self.seconds, 1),
            seeds=self.seeds,
        )


class Search(Record):
    key: str
    """A digest of all that decides the search's outcome."""
    source: str
    """The name of the data."""
    model: str
    """The model in which the candidates were trained."""
    metric: str
    """The validation metric that ranked them."""
    own_metrics: dict[str, bool] = Field(default_factory=dict)
    """For each metric that a plugin defines, whether higher is better."""
    rungs: tuple[Rung, ...]
    """The steps, seeds and size of each round."""
    strands: tuple[StrategyResult, ...]
    """For each strategy, its effort and its candidates with their scores."""
    finalists: tuple[Finalist, ...]
    """The candidates of the confirming study."""
    cost: Searched
    """The whole effort, as the `searched` keys give it."""
    screening_seconds: float
    """The time spent on screening proposals."""
    compile_seconds: float
    """The time spent on compiling."""
    warnings: tuple[str, ...] = ()
    """What planning and the search noticed."""

    @property
    def metric_is_gain(self) -> bool:
        """Whether a higher score is a better one."""
        return known_metrics(self.own_metrics)[self.metric].higher_is_better
