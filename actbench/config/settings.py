"""A study's settings, frozen and typed. docs/config.md describes each key.

Run IDs leave out a key that is at its default. So a default here never changes, and a new key's default must give the
numbers that its absence gave.
"""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from actbench.config import recipe as recipes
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
    Whole,
    checked_as,
    none_if_blank,
)
from actbench.errors import InputError

_MARKS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "point": "."}


def _mark(value: Any) -> Any:
    return _MARKS.get(value, value) if isinstance(value, str) else value


def _delimiter(value: str) -> str:
    if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
        raise ValueError("should be one character, or comma, semicolon, tab or space")
    return value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be a text encoding, such as utf-8, utf-16 or cp1252") from None
    return name


def _cell(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Cell = Annotated[str, BeforeValidator(_cell)]


class DataSettings(Section):
    source: Text = "mnist1d"
    task: Maybe[Literal["classification", "binary", "regression", "language", "field"]] = None
    target: Maybe[Cell] = None
    head: Literal["identity", "softplus", "tanh"] = "identity"
    val_fraction: Fraction = 0.2
    test_fraction: Fraction = 0.2
    split_seed: Natural = 0
    scale: bool = True
    layout: Maybe[Literal["NHW", "NHWC", "NCHW", "NLC", "NCL"]] = None
    ignore: Many[Cell] = ()
    categorical: Many[Cell] = ()
    max_categories: Count = 100
    missing: Many[Cell] = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?")
    drop_unlabelled: bool = False
    delimiter: Maybe[Annotated[str, BeforeValidator(_mark), AfterValidator(_delimiter)]] = None
    decimal: Annotated[Literal[".", ","], BeforeValidator(_mark)] = "."
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    tfds_dir: Maybe[Text] = None
    metrics: Many[Annotated[str, AfterValidator(str.strip)]] = ()
    tokenizer: Maybe[Annotated[Text, AfterValidator(str.strip)]] = None
    vocab_size: Maybe[Annotated[Count, Field(ge=2, le=2**21)]] = None
    text_field: Cell = "text"

    later_keys = ("metrics", "tokenizer", "vocab_size", "text_field")

    @property
    def names_file(self) -> bool:
        """Whether `source` can only be a path. A bare word may be a built-in, a plugin or a folder."""
        is_path = bool(Path(self.source).suffix) or any(mark in self.source for mark in "/*")
        return is_path and not (self.source.startswith("tfds:") or self.source.endswith(")"))

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self


LENGTHS = ("steps", "epochs", "tokens_per_param")
"""The keys that give the length of a run. A config sets one of them."""
_DEFAULT_STEPS = int("1000")
"""This very object, which `default_config` hands out, means that `steps` was left alone. A user's 1000 is another."""


def _schedule_name(name: Any) -> Any:
    return "cosine" if name in ("warmup_cosine", "warmup-cosine") else name


class TrainSettings(Section):
    steps: Count = _DEFAULT_STEPS
    """While `epochs` or `tokens_per_param` is set, this is not yet known: see `in_steps`."""
    epochs: Maybe[Positive] = None
    tokens_per_param: Maybe[Positive] = None
    batch_size: Count = 100
    accumulate: Count = 1
    remat: bool = False
    learning_rate: Positive = 1e-2
    optimizer: Annotated[str, AfterValidator(str.strip)] = "adamw"
    momentum: Fraction = 0.9
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    schedule: Annotated[Literal["cosine", "constant", "wsd"], BeforeValidator(_schedule_name)] = "cosine"
    warmup_steps: Maybe[Natural] = None
    decay_fraction: Annotated[Positive, Field(le=1)] = 0.2
    final_rate_fraction: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    decay_all: bool = False
    clip: Maybe[NonNegative] = None
    loss: Maybe[str] = None
    label_smoothing: Fraction = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    precision: Literal["default", "highest"] = "default"
    shuffle: bool = True
    augment: Many[Literal["crop", "flip"]] = ()
    eval_every: Maybe[Count] = None
    eval_examples: Maybe[Count] = None
    select: Literal["best", "last"] = "best"
    select_metric: Maybe[str] = None
    checkpoint_seconds: NonNegative = 60.0

    later_keys = (
        "epochs",
        "tokens_per_param",
        "decay_fraction",
        "loss",
        "label_smoothing",
        "accumulate",
        "remat",
        "eval_examples",
    )

    @model_validator(mode="before")
    @classmethod
    def _has_one_length(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if none_if_blank(values.get("steps")) is None or values["steps"] is _DEFAULT_STEPS:
            values = {key: value for key, value in values.items() if key != "steps"}
        given = [key for key in LENGTHS if none_if_blank(values.get(key)) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{given[0]} and {given[1]} both give the length of a run. Keep one, and set the other to None"
            )
        return values

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"accumulate ({self.accumulate}) must divide batch_size ({self.batch_size}), which is the whole "
                "batch of a step"
            )
        return self

    @model_validator(mode="after")
    def _schedule_fits(self) -> Self:
        if not self.has_steps:
            return self  # It is checked again once the data has given the number of steps.
        if self.warmup >= self.steps:
            raise ValueError(f"warmup_steps ({self.warmup}) must be fewer than steps ({self.steps})")
        if self.schedule == "wsd" and self.warmup + self.decay_steps > self.steps:
            raise ValueError(
                f"a warm-up of {self.warmup} steps and a decay of {self.decay_steps} do not fit into {self.steps} "
                "steps. Lower warmup_steps or decay_fraction"
            )
        return self

    def is_left_out(self, key: str) -> bool:
        return super().is_left_out(key) or (key == "steps" and not self.has_steps)

    @property
    def has_steps(self) -> bool:
        """Whether `steps` gives the length of a run."""
        return self.epochs is None and self.tokens_per_param is None

    def in_steps(self, examples: float) -> "TrainSettings":
        """These settings with their length in `steps`, rounded up.

        `examples` are those of one epoch or, with `tokens_per_param`, those that hold one token for each parameter.
        """
        if self.has_steps:
            return self
        key = "epochs" if self.epochs else "tokens_per_param"
        steps = math.ceil(round(min(getattr(self, key) * examples / self.batch_size, 2.0**62), 6))
        try:
            return TrainSettings.model_validate(self.model_dump() | {key: None, "steps": max(1, steps)})
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "steps")
            raise InputError(f"train.{key}={getattr(self, key):g} is {steps:,} steps, and {cause}") from None

    @property
    def micro_batch(self) -> int:
        """The examples that go through the model together."""
        return self.batch_size // self.accumulate

    @property
    def warmup(self) -> int:
        """Steps of linear warm-up."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return 0 if self.schedule == "constant" else self.steps // 20

    @property
    def decay_steps(self) -> int:
        """Steps of linear decay at the end of the `wsd` schedule."""
        return max(1, round(self.decay_fraction * self.steps))

    @property
    def eval_interval(self) -> int:
        """Steps between evaluations."""
        return min(self.eval_every or -(-self.steps // 20), self.steps)


MOST_INTERIM_COUNTS = 10


def _margin(value: Any, _: ValidatorFunctionWrapHandler) -> float | str:
    """A number, or a percentage in one spelling."""
    if isinstance(value, str) and (share := re.fullmatch(r"\s*(.*?)\s*%\s*", value)):
        return f"{checked_as(NonNegative, share[1]):.12g}%"
    return checked_as(NonNegative, value)


def _rising(counts: tuple[int, ...]) -> tuple[int, ...]:
    if any(later <= earlier for earlier, later in itertools.pairwise(counts)):
        raise ValueError(f"the counts must rise, as in [5, 10, 20], and are {list(counts[:20])}")
    if counts and counts[0] < 2:
        raise ValueError("the first count must be 2 or more, because one seed gives no interval")
    if len(counts) > MOST_INTERIM_COUNTS:
        raise ValueError(f"has {len(counts):,} counts, and the limit is {MOST_INTERIM_COUNTS}")
    return counts


class DecisionSettings(Section):
    metric: Maybe[str] = None
    margin: Annotated[float | str, WrapValidator(_margin)] = 0.005
    alpha: Annotated[Number, Field(gt=0, lt=1)] = 0.05
    max_time_ratio: Positive = 1.25
    max_memory_ratio: Positive = 1.25
    settle_at: Annotated[Many[Count], AfterValidator(_rising)] = ()

    later_keys = ("settle_at",)

    def margin_at(self, score: float) -> float:
        """The margin in the metric's units, against a baseline with this mean score."""
        return float(self.margin[:-1]) / 100 * abs(score) if isinstance(self.margin, str) else self.margin


_OWN_OPTIONS = (
    *("array", "clusters", "cpus-per-task", "error", "job-name", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "signal", "time", "wait", "wrap"),
)
"""The sbatch options on which finding, following and requeueing a job depend."""


def _one_line(text: str) -> str:
    """Quoting cannot keep these characters inside an #SBATCH line."""
    if not text.isprintable() or "\\" in text:
        raise ValueError("cannot hold a line break, a control character or a backslash")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class ClusterSettings(Section):
    workers: Count = 16
    cpus: Count = 1
    gpus: Natural = 0
    memory_gb: Maybe[Positive] = None
    runs_per_task: Maybe[Count] = None
    retries: Natural = 3
    address: Maybe[Line] = None
    resources: Table[Positive] = Field(default_factory=dict)
    minutes: Count = 60
    partition: Maybe[Line] = None
    sbatch: Table[bool | int | Line] = Field(default_factory=dict)

    @property
    def has_accelerator(self) -> bool:
        return self.gpus > 0 or "TPU" in self.resources

    @field_validator("sbatch")
    @classmethod
    def _are_options(cls, options: dict[str, bool | int | str]) -> dict[str, bool | int | str]:
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option, such as 'account' or 'mail-type'")
            if name in _OWN_OPTIONS:
                raise ValueError(f"actbench sets {name!r} itself")
        return options

    @field_validator("resources")
    @classmethod
    def _are_custom(cls, resources: dict[str, float]) -> dict[str, float]:
        if resources.keys() & {"CPU", "GPU", "memory"}:
            raise ValueError("ask for these with cluster.cpus, cluster.gpus and cluster.memory_gb")
        return resources


Strategy = Literal["evolution", "random"]
UNARY = (
    *("-z", "0.5 * z", "1", "abs(z)", "z^2", "z^3", "relu(z)", "min(z, 0)", "exp(z)", "exp(-z^2)", "log1p(abs(z))"),
    *("sigmoid(z)", "softplus(z)", "tanh(z)", "erf(z)", "sin(z)"),
)
BINARY = ("z + y", "z - y", "z * y", "z / y", "max(z, y)", "min(z, y)", "z * sigmoid(y)")


class SearchSettings(Section):
    runs: Annotated[Count, Field(le=MAX_RUNS)] = 600
    strategies: Annotated[Many[Strategy], Field(min_length=1)] = ("evolution", "random")
    seed: Natural = 0
    seeds: Annotated[Many[Natural], Field(min_length=1)] = (1000, 1001, 1002)
    rungs: Annotated[Count, Field(le=8)] = 3
    reduction: Annotated[Whole, Field(ge=2, le=10)] = 3
    finalists: Count = 4
    population: Count = 40
    tournament: Count = 8
    brood: Count = 16
    units: Annotated[Count, Field(le=4)] = 2
    unary: Annotated[Many[str], Field(min_length=1)] = UNARY
    binary: Annotated[Many[str], Field(min_length=1)] = BINARY


class Searched(Section):
    """The effort that found a study's candidates, which its baselines did not get."""

    proposed: Natural = 0
    candidates: Natural = 0
    runs: Natural = 0
    steps: Annotated[Whole, Field(ge=0)] = 0
    seconds: NonNegative = 0.0
    seeds: Many[Natural] = ()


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
