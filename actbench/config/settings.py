"""A study's settings, frozen and typed. docs/config.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from actbench.config.cluster import ClusterSettings
from actbench.config.data import DataSettings
from actbench.config.fields import (
    MAX_RUNS,
    Count,
    Many,
    Maybe,
    Natural,
    NonNegative,
    Number,
    Positive,
    Section,
    Table,
    Text,
)
from actbench.config.search import Searched, SearchSettings
from actbench.config.train import TrainSettings

DEFAULT_TRIAL_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


class BudgetSettings(Section):
    match: Literal["params", "flops", "none"] = "params"
    adjust: Literal["width", "steps"] = "width"
    tolerance: NonNegative = 0.05
    multiple_of: Count = 1

    later_keys = ("multiple_of",)


class TuneSettings(Section):
    learning_rates: Many[Positive] = DEFAULT_TRIAL_RATES
    seeds: Many[Natural] = (0, 1)
    knobs: Table[Table[tuple[Number, Number]]] = Field(default_factory=dict)
    trials: Maybe[Count] = None

    @property
    def trial_count(self) -> int:
        """The number of trials that every arm gets."""
        return (self.trials or len(self.learning_rates)) if self.learning_rates else 0

    @model_validator(mode="after")
    def _can_tune(self) -> Self:
        if self.learning_rates and not self.seeds:
            raise ValueError("seeds is empty. Give tuning seeds, or empty learning_rates to skip tuning")
        return self


class DecisionSettings(Section):
    metric: Maybe[str] = None
    margin: NonNegative = 0.005
    alpha: Annotated[Number, Field(gt=0, lt=1)] = 0.05
    max_time_ratio: Positive = 1.25
    max_memory_ratio: Positive = 1.25


class Switch(Section):
    enabled: bool = True


class ExecutionSettings(Section):
    packing: Literal["auto", "solo", "stacked", "sharded", "fsdp"] = "auto"
    stack_size: Maybe[Count] = None
    workers: Maybe[Count] = None
    deterministic: bool = False
    cpu_optimizations: bool = True

    later_keys = ("cpu_optimizations",)


class Settings(Section):
    data: DataSettings = DataSettings()
    models: Annotated[Many[str], Field(min_length=1)] = ("mlp(width=100, depth=2)",)
    activations: Annotated[Many[str], Field(min_length=1)] = ("relu", "gelu")
    baselines: Many[str] = ()
    plugins: Many[Text] = ()
    init: str = "matched"
    budget: BudgetSettings = BudgetSettings()
    train: TrainSettings = TrainSettings()
    tune: TuneSettings = TuneSettings()
    seeds: Annotated[Many[Natural], Field(min_length=1)] = tuple(range(100, 110))
    ablations: Table[Table[Any]] = Field(default_factory=dict)
    decision: DecisionSettings = DecisionSettings()
    profile: Switch = Switch()
    probes: Switch = Switch()
    execution: ExecutionSettings = ExecutionSettings()
    cluster: ClusterSettings = ClusterSettings()
    search: SearchSettings = SearchSettings()
    searched: Searched = Searched()

    @property
    def runs_per_arm(self) -> int:
        """The runs of an arm's swap and tune stages, which train together."""
        return len(self.seeds) + self.tune.trial_count * len(self.tune.seeds)

    @model_validator(mode="after")
    def _seeds_are_fresh(self) -> Self:
        shared = sorted(set(self.seeds) & set(self.tune.seeds))
        if shared and self.tune.learning_rates:
            raise ValueError(
                f"seeds and tune.seeds overlap in {shared[:5]}. A winner is reported on seeds that did not choose it"
            )
        if shared := sorted(set(self.seeds) & set(self.searched.seeds)):
            raise ValueError(f"seeds and searched.seeds overlap in {shared[:5]}. A search is confirmed on fresh seeds")
        return self

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        trials = self.tune.trial_count
        per_arm = len(self.seeds) * (2 if trials else 1) + trials * len(self.tune.seeds)
        runs = per_arm * len(self.models) * len(self.activations) * (1 + len(self.ablations))
        if runs > MAX_RUNS:
            raise ValueError(f"this study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it into several")
        return self
