"""A study's settings, frozen and typed. docs/config.md describes each key."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from actbench.config import recipe as recipes
from actbench.config.cluster import ClusterSettings
from actbench.config.data import DataSettings
from actbench.config.decision import DecisionSettings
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
MOST_EXTENSIONS = 20
LEADING_TRIALS = 3
"""How many of an arm's best trials get the tuning seeds that `tune.max_seeds` adds."""


class BudgetSettings(Section):
    match: Literal["params", "flops", "time", "none"] = "params"
    adjust: Literal["width", "steps"] = "width"
    tolerance: NonNegative = 0.05
    multiple_of: Count = 1

    later_keys = ("multiple_of",)

    @property
    def sizes(self) -> "BudgetSettings":
        """How widths are matched. Where time sets the steps, they match parameters unless `adjust` keeps them."""
        if self.match != "time":
            return self
        return self.model_copy(update={"match": "params" if self.adjust == "width" else "none"})


class TuneSettings(Section):
    learning_rates: Many[Positive] = DEFAULT_TRIAL_RATES
    seeds: Many[Natural] = (0, 1)
    knobs: Table[Table[tuple[Number, Number]]] = Field(default_factory=dict)
    trials: Maybe[Count] = None
    recipe: Annotated[Table[list[JsonValue]], AfterValidator(recipes.checked)] = Field(default_factory=dict)
    extend: Annotated[Natural, Field(le=MOST_EXTENSIONS)] = 0
    max_seeds: Maybe[Annotated[Count, Field(le=MAX_RUNS)]] = None
    from_rung_below: bool = False

    later_keys = ("recipe", "extend", "max_seeds", "from_rung_below")

    @property
    def trial_count(self) -> int:
        """The number of trials that every arm starts with."""
        usual = len(self.learning_rates) * recipes.usual_count(self.recipe)
        return (self.trials or usual) if self.learning_rates else 0

    @property
    def most_trials(self) -> int:
        """The same once the grid has been extended as far as it may be."""
        per_rate = 1 if self.trials else recipes.usual_count(self.recipe)
        return self.trial_count and self.trial_count + 2 * self.extend * per_rate

    @property
    def seed_counts(self) -> list[int]:
        """The numbers of tuning seeds that leading trials may reach, each twice the one before."""
        counts = [len(self.seeds)]
        while self.learning_rates and counts[-1] < (self.max_seeds or 0):
            counts.append(min(2 * counts[-1], self.max_seeds or 0))
        return counts

    @model_validator(mode="after")
    def _can_tune(self) -> Self:
        if self.learning_rates and not self.seeds:
            raise ValueError("seeds is empty. Give tuning seeds, or empty learning_rates to skip tuning")
        if self.max_seeds and self.max_seeds < len(self.seeds):
            raise ValueError(f"max_seeds is {self.max_seeds}, and seeds has {len(self.seeds)} already")
        if self.recipe and not self.learning_rates:
            raise ValueError("recipe adds to the trials of learning_rates, which is empty. Give rates, or empty recipe")
        return self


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
    ladder: Table[Table[Any]] = Field(default_factory=dict)
    decision: DecisionSettings = DecisionSettings()
    profile: Switch = Switch()
    probes: Switch = Switch()
    execution: ExecutionSettings = ExecutionSettings()
    cluster: ClusterSettings = ClusterSettings()
    search: SearchSettings = SearchSettings()
    searched: Searched = Searched()

    later_keys = ("ladder",)

    @property
    def seed_counts(self) -> tuple[int, ...]:
        """The numbers of reported seeds at which the study may stop. The last is all of them."""
        return *(count for count in self.decision.settle_at if count < len(self.seeds)), len(self.seeds)

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        """`tune.seeds`, and then those that `tune.max_seeds` may add: the smallest that nothing else uses."""
        taken = {*self.seeds, *self.tune.seeds, *self.searched.seeds}
        free = (seed for seed in itertools.count() if seed not in taken)
        return *self.tune.seeds, *itertools.islice(free, self.tune.seed_counts[-1] - len(self.tune.seeds))

    @property
    def runs_per_arm(self) -> int:
        """The runs of an arm's swap and tune stages, which train together."""
        return self.seed_counts[0] + self.tune.trial_count * len(self.tune.seeds)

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
    def _counts_are_within_seeds(self) -> Self:
        if (last := max(self.decision.settle_at, default=0)) > len(self.seeds):
            raise ValueError(
                f"decision.settle_at goes up to {last:,}, past the {len(self.seeds):,} of `seeds`, which are the most "
                "that the study may use. Add seeds, or lower the counts"
            )
        return self

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        trials, added = self.tune.most_trials, self.tune.seed_counts[-1] - len(self.tune.seeds)
        per_arm = len(self.seeds) * (2 if trials else 1) + trials * len(self.tune.seeds) + LEADING_TRIALS * added
        runs = per_arm * len(self.models) * len(self.activations) * (1 + len(self.ablations)) * (len(self.ladder) or 1)
        if runs > MAX_RUNS:
            raise ValueError(f"this study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it into several")
        return self
