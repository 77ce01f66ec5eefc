"""The score table: one row for each run, grouped into the arms that are compared with each other.

A study makes one from its records (`analysis.state`), and `judge` makes one from a user's file (`judging`). Verdicts,
findings and reports are computed from the table, which declares in `Rules.holds` what evidence it has beside scores.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median
from typing import Literal, TypeVar

import numpy as np

from actbench.analysis.paired import Estimate, Paired, can_pair, estimate, nominal_level
from actbench.config import DecisionSettings
from actbench.records import Arm, Cost, GroupKey, RunRecord, Scores, Trial
from actbench.tasks.metrics import Metric

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
SplitName = Literal["val", "test"]
Stage = Literal["swap", "tune", "tuned"]
ReportedStage = Literal["swap", "tuned"]
Status = Literal["done", "diverged", "crashed", "pending"]
Stop = Literal["found", "out of reach", "test split", "cap"]
"""Why a sequential design gave a candidate no more seeds.

It is `out of reach` if the scores are settled and tuning blocks the finding, and `test split` if no number of seeds
could give one.
"""
Evidence = Literal["training", "tuning", "validation", "examples", "costs", "looks"]
"""What a table may hold beside its scores.

`training` is each run's record and each arm's size, `tuning` the trials that were tried, `validation` a validation
split, `examples` per-example test scores, `costs` a profile of time and memory, and `looks` the ledger of test
evaluations.
"""


@dataclass(frozen=True)
class Rules:
    """What applies to every row of a score table."""

    metric: Metric
    """The metric that selects trials and decides verdicts."""
    decision: DecisionSettings
    holds: frozenset[Evidence]
    """A check applies only if the table holds its evidence, and a report shows only what is held."""
    screening_seeds: int | None = None
    """If tuning may add seeds wherever luck would block a finding, the number on which it first ranks all trials."""


@dataclass(frozen=True)
class ScoredArm:
    """What a score table says about an arm. The fields mean what those of `records.Arm` do."""

    name: str
    activation: str
    model: str
    written_model: str
    """The model as the config has it, before a rung or an ablation changes it."""
    group_key: GroupKey
    baseline: bool
    model_key: str
    activation_key: str
    steps: int
    total_flops: float
    """The training FLOPs of one whole run, or 0 if they are unknown."""
    params: int | None = None
    reference: bool = False
    matches_time: bool = False
    fault: str | None = None

    @property
    def ablation(self) -> str | None:
        return self.group_key.ablation

    @property
    def rung(self) -> str | None:
        return self.group_key.rung

    @property
    def setting(self) -> str:
        return bracketed(self.model, self.rung, self.ablation)

    @property
    def label(self) -> str:
        return f"{self.name} in {self.setting}" if self.setting else self.name


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Group the items by their keys, in the order of first appearance."""
    found: dict[_Key, list[_Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def bracketed(model: str, *names: str | None) -> str:
    """Name a model with its rung or ablation, as in `mlp [S] [no_bias]`. A user's table may name no model."""
    return " ".join(filter(None, [model, *(f"[{name}]" for name in names if name)]))


@dataclass(eq=False, slots=True)
class Row:
    """One run in one stage. It is not frozen only because that would make the many rows of a study slow to build."""

    arm: ScoredArm
    stage: Stage
    seed: int
    status: Status
    val: Scores | None
    test: Scores | None
    diverged: bool
    """Whether the run diverged in training, or gave outputs on the test split that were not finite."""
    id: str | None = None
    trial: Trial | None = None
    record: RunRecord | None = None


@dataclass(frozen=True)
class TrialScore:
    trial: Trial
    diverged: int
    score: float
    """The mean validation metric over the tuning seeds. Its sign is not flipped where lower is better."""
    loss: float = 0
    """The mean validation loss, which breaks ties."""


@dataclass(frozen=True)
class Selection:
    """An arm's trials, best first. It is empty until all of the arm's tuning runs have finished."""

    ranking: tuple[TrialScore, ...] = ()
    winner: Trial | None = None
    """The best trial. None while tuning is unfinished, and if every tuning run diverged."""
    seeds: int = 0
    """The number of tuning seeds on which the winner was chosen."""
    screened: tuple[TrialScore, ...] = ()
    """The ranking on `tune.seeds` alone, before leading trials got more."""
    is_stuck: bool = False
    """Whether even the best trial is no better than the constant predictor."""
    edge: Literal["lowest", "highest", "only"] | None = None
    """The winner's `rate_end`, if a better rate may lie beyond it."""
    range_ends: tuple[tuple[str, Literal["lowest", "highest"]], ...] = ()
    """In the same way, the key and the side of each range of `tune.recipe` whose last value the winner has."""

    @property
    def is_on_edge(self) -> bool:
        return bool(self.edge or self.range_ends)

    @property
    def rate_end(self) -> Literal["lowest", "highest", "only"] | None:
        """Whether the winner has the lowest, the highest or the only learning rate that was tried."""
        if self.winner is None:
            return None
        rates, rate = [score.trial.learning_rate for score in self.ranking], self.winner.learning_rate
        if min(rates) == max(rates):
            return "only"
        return "lowest" if rate == min(rates) else "highest" if rate == max(rates) else None

    @property
    def runner_up_gap(self) -> float | None:
        """The distance in validation score between the two best trials."""
        return abs(self.ranking[0].score - self.ranking[1].score) if len(self.ranking) > 1 else None


Edge = Literal["lowest", "highest", "only", "unfinished"]
"""How a chosen value lies among those tried. It is `unfinished` if no run finished at a setting next to it."""


@dataclass(frozen=True)
class Setting:
    """The runs of one arm at one setting, in a user's table."""

    values: Mapping[str, float | str | None]
    score: float | None
    """The mean of the finite validation scores."""
    seeds: int
    """The number of finished runs."""
    diverged: int
    """How many of those diverged, or logged no number."""
    unfinished: int
    is_known: bool
    """Whether a run finished or was pruned, so that the setting counts as tried."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={spelled(value)}" for name, value in self.values.items() if value is not None)


def spelled(value: float | str) -> str:
    """Write a setting's value for a reader."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Choice:
    """How an arm's setting was chosen among those in a user's table. In a study, a `Selection` says that."""

    column: str
    """The validation column."""
    higher_is_better: bool
    is_held_out: bool
    """False if that column is the score itself, or is named as a test score."""
    settings: tuple[Setting, ...]
    """All of the arm's settings, the chosen one first."""
    seeds: int
    """The number of seeds on which the chosen setting was compared with its closest rival."""
    variance: float
    """The variance of one run's score, which blurs the choice. It is 0 if no other setting came close."""
    optimism: float
    """How much the mean score may gain because the same seeds chose the setting."""
    edges: tuple[tuple[str, Edge], ...]
    """The columns in which a better value may lie beyond those whose result is known."""

    @property
    def tried(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.is_known]

    @cached_property
    def spans(self) -> dict[str, str]:
        """The range of the numbers, and the other values, that were tried in each column that the arm uses."""
        found = {}
        for name in self.settings[0].values:
            values = {setting.values[name] for setting in self.tried}
            numbers = sorted(value for value in values if isinstance(value, int | float))
            span = " to ".join(dict.fromkeys(map(spelled, numbers[:1] + numbers[-1:])))
            found[name] = " or ".join(
                filter(None, [span, *sorted(value for value in values if isinstance(value, str))])
            )
        return {name: span for name, span in found.items() if span}

    def is_equal_to(self, other: "Choice") -> bool:
        """Whether two arms tried equally many settings, over the same ranges of the columns that both use."""
        same_ranges = all(other.spans.get(name, span) == span for name, span in self.spans.items())
        return same_ranges and len(self.tried) == len(other.tried)

    def renamed(self, rename: Callable[[str], str]) -> "Choice":
        """Return the choice with `rename` applied to each of the user's names and words."""

        def own(setting: Setting) -> Setting:
            values = setting.values.items()
            return replace(setting, values={rename(k): rename(v) if isinstance(v, str) else v for k, v in values})

        edges = tuple((rename(name), edge) for name, edge in self.edges)
        return replace(self, column=rename(self.column), settings=tuple(map(own, self.settings)), edges=edges)


class RunTimes(Cost):
    """The cost of an arm in a user's table, which has a step time for each run where a profile has rounds."""

    by_seed: dict[int, float]

    @classmethod
    def of(cls, by_seed: Mapping[int, float]) -> "RunTimes":
        """A time that is the same in every run is one measurement, and gives no interval."""
        seconds = [by_seed[seed] for seed in sorted(by_seed)]
        return cls(
            step_seconds=median(seconds),
            step_seconds_low=min(seconds),
            step_seconds_high=max(seconds),
            rounds=tuple(seconds) if len(set(seconds)) > 1 else (),
            by_seed=dict(by_seed),
        )

    def beside(self, other: "RunTimes") -> "RunTimes":
        """Keep the times that pair with another arm's, as scores do. Arms that cannot be paired keep all."""
        if not can_pair(self.by_seed, other.by_seed):
            return self
        return self.of({seed: seconds for seed, seconds in self.by_seed.items() if seed in other.by_seed})


@dataclass(frozen=True, eq=False)
class Cell:
    """The reported runs of one arm in one stage."""

    rules: Rules
    arm: ScoredArm
    stage: ReportedStage
    seeds: tuple[int, ...]
    """The seeds on which the arm is reported, finished or not, in the order in which they were added."""
    rows: Mapping[int, Row]
    """The finished runs, by seed."""
    stops: tuple[int, ...]
    """The counts of seeds at which the arm may stop. A fixed design has one."""
    key: Hashable | None
    """Equal for cells that have the same runs. None while tuning has selected nothing, so that there are no runs."""
    cost: Cost | None = None
    stop: Stop | None = None
    """Set on a candidate once a sequential design has run to its end."""
    plan: Arm | None = None
    trial: Trial | None = None
    """The learning rate and knobs that the runs used."""
    selection: Selection = field(default_factory=Selection)
    jackknife: Callable[[int], np.ndarray | None] = lambda seed: None
    """Gives a seed's test metric with each block of examples left out in turn, or None without per-example scores."""
    lacks_seeds_of: frozenset[str] = frozenset()
    """The arms that have seeds which a user's table leaves out for this one. Those may have been its worst runs."""
    choice: Choice | None = None
    """How the runs' setting was chosen, if `judge` chose it."""
    _estimates: dict[Hashable, Estimate | None] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def runs(self) -> dict[int, RunRecord]:
        """The records of the finished runs, by seed. Runs that were trained elsewhere have none."""
        return {seed: row.record for seed, row in self.rows.items() if row.record}

    @cached_property
    def scores(self) -> dict[SplitName, dict[int, Scores]]:
        """The scores on each split, by seed."""
        return {
            "val": {seed: row.val for seed, row in self.rows.items() if row.val},
            "test": {seed: row.test for seed, row in self.rows.items() if row.test},
        }

    @cached_property
    def diverged(self) -> int:
        return sum(row.diverged for row in self.rows.values())

    @cached_property
    def tuning_variance(self) -> float | None:
        """The variance over seeds of the validation score by which tuning chose. None if it did not, or is unknown."""
        if self.choice:
            return self.choice.variance
        scores = list(self.values("val").values())
        return float(np.var(scores, ddof=1)) if self.stage == "tuned" and len(scores) > 1 else None

    @property
    def tuning_seeds(self) -> int:
        """The number of seeds on which the runs' setting was chosen."""
        return (self.choice or self.selection).seeds

    @property
    def is_on_edge(self) -> bool:
        """Whether tuning chose these runs' setting, and a better one may lie beyond those that it tried."""
        return bool(self.choice.edges) if self.choice else self.stage == "tuned" and self.selection.is_on_edge

    @property
    def no_valid_setting(self) -> bool:
        """Whether tuning has finished and every trial diverged."""
        return self.trial is None and bool(self.selection.ranking)

    @property
    def level(self) -> float:
        """The significance level of the cell's intervals: alpha, or the nominal level of the count that it reached."""
        return nominal_level(self.stops, len(self.seeds), self.rules.decision.alpha)

    def values(self, split: SplitName, metric: str | None = None) -> dict[int, float]:
        """Return one metric by seed, which is the deciding one unless another is named."""
        name = metric or self.rules.metric.name
        return {seed: scores.metrics[name] for seed, scores in self.scores[split].items() if name in scores.metrics}

    def estimate(self, split: SplitName, metric: str | None = None, alpha: float | None = None) -> Estimate | None:
        """Return the mean of `values`, with an interval at the cell's own level unless another is given."""
        key = split, metric or self.rules.metric.name, alpha or self.level
        if key not in self._estimates:
            self._estimates[key] = estimate(list(self.values(split, metric).values()), key[2])
        return self._estimates[key]

    def margin(self, split: SplitName, seeds: Container[int] | None = None) -> float:
        """Return the margin in the metric's units against this arm, on all of its seeds unless some are named.

        A relative margin is a share of the mean score of the runs that did not diverge, if there are any.
        """
        values = {seed: value for seed, value in self.values(split).items() if seeds is None or seed in seeds}
        sound = [value for seed, value in values.items() if not self.rows[seed].diverged] or list(values.values())
        return self.rules.decision.margin_at(fmean(sound) if sound else 0)

    def first(self, count: int) -> "Cell":
        """Return the cell as it stood after its first `count` seeds."""
        if count >= len(self.seeds):
            return self
        seeds = self.seeds[:count]
        return replace(self, seeds=seeds, rows={seed: row for seed, row in self.rows.items() if seed in seeds})


Question = tuple[Hashable, Hashable, Hashable]
"""Identifies a hypothesis test, so that one repeated in several looks counts once in Holm's correction.

The parts are the test data and metric (None if they are the table's own), the candidate's key and the baseline's key.
"""


@dataclass(frozen=True, eq=False)
class ComparisonGroup:
    """The arms that are compared with each other: those of one model, rung and ablation, in one stage."""

    cells: tuple[Cell, ...]
    baselines: tuple[Cell, ...]
    """The cells that are baselines, in the order in which the user named them."""
    lacks_baseline: bool = False
    """Whether one of the named baselines has no runs here."""
    earlier: Mapping[Question, Paired] = field(default_factory=dict)
    """The tests of other looks at the test set, which Holm's correction also counts."""
    changes: tuple[str, ...] = ()
    """Each way in which the question differs from a look's, as a clause. Any makes the findings exploratory."""

    @property
    def arm(self) -> ScoredArm:
        """The first arm, which stands for the model, rung and ablation that all share."""
        return self.cells[0].arm

    @property
    def stage(self) -> ReportedStage:
        return self.cells[0].stage

    @property
    def stops(self) -> tuple[int, ...]:
        return self.cells[0].stops

    @property
    def metric(self) -> Metric:
        return self.cells[0].rules.metric

    @property
    def candidates(self) -> tuple[Cell, ...]:
        return tuple(cell for cell in self.cells if not (cell.arm.baseline or cell.arm.reference))

    @property
    def is_faulty(self) -> bool:
        """Whether a fault of an earlier release made some arm's runs wrong. Nothing is then concluded in the group."""
        return any(cell.arm.fault for cell in self.cells)

    def mapped(self, change: Callable[[Cell], Cell]) -> "ComparisonGroup":
        """Return the group with `change` applied to each of its cells."""
        cells = {cell: change(cell) for cell in self.cells}
        return replace(self, cells=tuple(cells.values()), baselines=tuple(cells[cell] for cell in self.baselines))


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """All the scores that may be shown. Test scores are in it only once their look has finished."""

    source: str
    """The data set, or the file that the scores came from."""
    rules: Rules
    """In a user's table, a model's scores may improve in the other direction. Its cells' own rules then say so."""
    metrics: tuple[str, ...]
    rows: tuple[Row, ...]
    """Every run, once for each stage that it serves. Tuning runs and unfinished runs are among them."""
    groups: tuple[ComparisonGroup, ...]
    """The reported runs, in the order of the arms, with a model's swap stage before its tuned stage."""
    splits: tuple[SplitName, ...]
    constant: Mapping[SplitName, Scores | None] = field(default_factory=dict)
    """What the best constant prediction scores on each split."""
    is_complete: bool = True
    warnings: tuple[str, ...] = ()
    """What was noticed while the study was planned, or while the file was read."""
    seed_names: Mapping[int, str] = field(default_factory=dict)
    """What a user's table calls each seed, if its seeds are not numbers."""
