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
    """Candidates for each strategy."""


class ScoredCandidate(Record):
    formula: str
    scores: tuple[float, ...]
    """The mean validation metric at each rung that it reached."""
    diverged: bool = False
    """In a run of its last rung."""


class Strand(Record):
    """One strategy's part. A function that two strategies propose is trained once, and counts for both."""

    strategy: Strategy
    proposed: int
    removed: dict[Removal, int]
    runs: int
    steps: int
    candidates: tuple[ScoredCandidate, ...]
    """The best first: by the rung reached, and then by the score there."""

    def standing(self, rung: int, higher_is_better: bool) -> tuple[float | None, float | None]:
        """The best and the median score at a rung."""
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
    """Of the process that drives the search, so without a cluster's workers."""
    proposed: dict[str, int] = Field(default_factory=dict)
    """By each search's key."""
    formulas: tuple[str, ...] = ()
    steps: dict[str, int] = Field(default_factory=dict)
    """By run ID."""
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
    """Identifies all that decides its outcome."""
    source: str
    model: str
    metric: str
    own_metrics: dict[str, bool] = Field(default_factory=dict)
    """For each metric that a plugin defines, whether higher is better."""
    rungs: tuple[Rung, ...]
    strands: tuple[Strand, ...]
    finalists: tuple[Finalist, ...]
    cost: Searched
    screening_seconds: float
    compile_seconds: float
    warnings: tuple[str, ...] = ()

    @property
    def metric_is_gain(self) -> bool:
        """Whether a higher score is a better one."""
        return known_metrics(self.own_metrics)[self.metric].higher_is_better
