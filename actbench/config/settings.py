"""A study's settings, frozen and typed. docs/config.md describes each key.

Run IDs leave out a `train` key that is at its default. So a default in `TrainSettings` never changes, and a new key's
default must give the numbers that its absence gave.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from actbench.config.cluster import ClusterSettings
from actbench.config.data import DataSettings
from actbench.config.fields import (
    MAX_RUNS,
    Count,
    Fraction,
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

DEFAULT_TRIAL_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def _schedule_name(name: Any) -> Any:
    return "cosine" if name in ("warmup_cosine", "warmup-cosine") else name


class BudgetSettings(Section):
    match: Literal["params", "flops", "none"] = "params"
    adjust: Literal["width", "steps"] = "width"
    tolerance: NonNegative = 0.05


class TrainSettings(Section):
    steps: Count = 1000
    batch_size: Count = 100
    learning_rate: Positive = 1e-2
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    momentum: Fraction = 0.9
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    schedule: Annotated[Literal["cosine", "constant"], BeforeValidator(_schedule_name)] = "cosine"
    warmup_steps: Maybe[Natural] = None
    final_rate_fraction: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    decay_all: bool = False
    clip: Maybe[NonNegative] = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    precision: Literal["default", "highest"] = "default"
    shuffle: bool = True
    augment: Many[Literal["crop", "flip"]] = ()
    eval_every: Maybe[Count] = None
    select: Literal["best", "last"] = "best"
    select_metric: Maybe[str] = None
    checkpoint_seconds: NonNegative = 60.0

    @model_validator(mode="after")
    def _warmup_ends(self) -> Self:
        if self.warmup >= self.steps:
            raise ValueError(f"warmup_steps ({self.warmup}) must be fewer than steps ({self.steps})")
        return self

    @property
    def warmup(self) -> int:
        """Steps of linear warm-up."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return self.steps // 20 if self.schedule == "cosine" else 0

    @property
    def eval_interval(self) -> int:
        """Steps between evaluations."""
        return min(self.eval_every or -(-self.steps // 20), self.steps)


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
    packing: Literal["auto", "solo", "stacked", "sharded"] = "auto"
    stack_size: Maybe[Count] = None
    workers: Maybe[Count] = None
    deterministic: bool = False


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
