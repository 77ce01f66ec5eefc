"""A study's settings, frozen and typed. docs/config.md describes each key, and `defaults` holds its default."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from actbench.config import recipe as recipes
from actbench.config.defaults import DEFAULTS, FROZEN, KEYS, LENGTHS, departures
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
    Table,
    Text,
    Whole,
    checked_as,
    none_if_blank,
)
from actbench.errors import InputError


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys.

    A key that is left out takes its value in `defaults.FROZEN`, so settings that were stored before the key existed
    keep their meaning. `Config` is what applies today's defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    prefix: ClassVar[str] = ""
    """The start of the dotted keys of this section."""

    @model_validator(mode="before")
    @classmethod
    def _with_missing_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {name: FROZEN["all"].get(cls.prefix + name, {}) for name in cls.model_fields} | dict(values)

    def dotted(self) -> dict[str, Any]:
        """Return every value as JSON, by its dotted config key."""
        return flattened(self.model_dump(mode="json"), self.prefix)

    def customised(self) -> dict[str, Any]:
        """Return the values, by dotted key, that are a default neither today nor in `defaults.FROZEN`."""
        return {
            key: value
            for key, value in departures(self.dotted()).items()
            if all(key not in row or row[key] != value for row in DEFAULTS.values())
        }


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into one dictionary with dotted keys. A setting that is a dictionary stays whole."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, Mapping) and not prefix and name not in KEYS and "." not in str(name)
        found |= flattened(value, f"{name}.") if is_section else {f"{prefix}{name}": value}
    return found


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


def _padding(value: Any) -> str | int:
    if isinstance(value, str) and value in ("auto", "keep"):
        return value
    if not re.fullmatch(r"-?[0-9]{1,10}", str(value)):
        raise ValueError('should be "auto", "keep", or the number of the token that pads')
    return int(value)


class DataSettings(Section):
    prefix = "data."

    source: Text
    task: Maybe[Literal["classification", "binary", "regression", "language", "field"]]
    target: Maybe[Cell]
    head: Literal["identity", "softplus", "tanh"]
    val_fraction: Fraction
    test_fraction: Fraction
    max_held_out: Maybe[Count]
    split: Literal["auto", "random", "group", "time"]
    group: Maybe[Cell]
    time: Maybe[Cell]
    split_seed: Natural
    scale: bool
    layout: Maybe[Literal["NHW", "NHWC", "NCHW", "NLC", "NCL"]]
    ignore: Many[Cell]
    keep: Many[Cell]
    counts: Literal["ask", "classes"]
    date_order: Maybe[Literal["dmy", "mdy", "ymd"]]
    categorical: Many[Cell]
    max_categories: Count
    missing: Many[Cell]
    drop_unlabelled: bool
    delimiter: Maybe[Annotated[str, BeforeValidator(_mark), AfterValidator(_delimiter)]]
    decimal: Annotated[Literal[".", ","], BeforeValidator(_mark)]
    encoding: Annotated[str, AfterValidator(_encoding)]
    tfds_dir: Maybe[Text]
    metrics: Many[Annotated[str, AfterValidator(str.strip)]]
    tokenizer: Maybe[Annotated[Text, AfterValidator(str.strip)]]
    vocab_size: Maybe[Annotated[Count, Field(ge=2, le=2**21)]]
    padding: Annotated[Literal["auto", "keep"] | int, BeforeValidator(_padding)]
    text_field: Cell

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


def _schedule_name(name: Any) -> Any:
    return "cosine" if name in ("warmup_cosine", "warmup-cosine") else name


class TrainSettings(Section):
    prefix = "train."

    steps: Count
    """The length of a run. While `epochs` or `tokens_per_param` is set, it is a placeholder until `in_steps`."""
    epochs: Maybe[Positive]
    tokens_per_param: Maybe[Positive]
    batch_size: Count
    accumulate: Count
    remat: bool
    learning_rate: Positive
    optimizer: Annotated[str, AfterValidator(str.strip)]
    momentum: Fraction
    beta1: Fraction
    beta2: Fraction
    schedule: Annotated[Literal["cosine", "constant", "wsd"], BeforeValidator(_schedule_name)]
    warmup_steps: Maybe[Natural]
    warmup_fraction: Maybe[Fraction]
    decay_fraction: Annotated[Positive, Field(le=1)]
    final_rate_fraction: Fraction
    weight_decay: NonNegative
    decay_all: bool
    clip: Maybe[NonNegative]
    loss: Maybe[str]
    label_smoothing: Fraction
    dtype: Literal["float32", "bfloat16"]
    precision: Literal["default", "highest"]
    shuffle: bool
    augment: Many[Literal["crop", "flip"]]
    eval_every: Maybe[Count]
    eval_examples: Maybe[Count]
    score_examples: Maybe[Count]
    eval_share: Maybe[Positive]
    select: Literal["best", "last"]
    select_metric: Maybe[str]
    checkpoint_seconds: NonNegative

    @model_validator(mode="before")
    @classmethod
    def _has_one_length(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if none_if_blank(values.get("steps")) is None:
            values = {key: value for key, value in values.items() if key != "steps"}
        names = (key.removeprefix(cls.prefix) for key in LENGTHS)
        given = [name for name in names if none_if_blank(values.get(name)) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{given[0]} and {given[1]} both give the length of a run. Keep one, and set the other to None, "
                f"as in train.{given[0]}=None"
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
        if self.warmup_steps is not None and self.warmup_fraction is not None:
            raise ValueError("warmup_steps and warmup_fraction both give the warm-up. Set one of them to None")
        if not self.has_steps:
            return self  # It is checked again once the data has given the number of steps.
        if self.warmup >= self.steps:
            raise ValueError(f"warmup_steps ({self.warmup}) must be fewer than steps ({self.steps})")
        if self.schedule == "wsd" and self.warmup + self.decay_steps > self.steps:
            raise ValueError(
                f"a warm-up of {self.warmup} steps and a decay of {self.decay_steps} do not fit into {self.steps} "
                f"steps. Lower warmup_{'steps' if self.warmup_fraction is None else 'fraction'} or decay_fraction"
            )
        return self

    @field_serializer("steps")
    def _known_steps(self, steps: int) -> int | None:
        return steps if self.has_steps else None

    @property
    def has_steps(self) -> bool:
        """Whether `steps` gives the length of a run."""
        return self.epochs is None and self.tokens_per_param is None

    def in_steps(self, examples: float) -> "TrainSettings":
        """Return these settings with their length in `steps`, rounded up.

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
        """The number of examples that go through the model together."""
        return self.batch_size // self.accumulate

    @property
    def warmup(self) -> int:
        """The number of steps of linear warm-up."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        if self.warmup_fraction is not None:
            return min(int(round(self.warmup_fraction * self.steps, 6)), self.steps - 1)
        return 0 if self.schedule == "constant" else self.steps // 20

    @property
    def decay_steps(self) -> int:
        """The number of steps of linear decay at the end of the `wsd` schedule."""
        return max(1, round(self.decay_fraction * self.steps))

    @property
    def eval_interval(self) -> int:
        """The number of steps between evaluations."""
        return min(self.eval_every or -(-self.steps // 20), self.steps)


MOST_INTERIM_COUNTS = 10
LEAST_ALPHA = 1e-12


def _margin(value: Any, _: ValidatorFunctionWrapHandler) -> float | str:
    """Validate a margin, which is a number or a percentage, and give a percentage one spelling."""
    if isinstance(value, str) and value.rstrip().endswith("%"):
        return f"{checked_as(NonNegative, value.rstrip()[:-1].strip()):.12g}%"
    return checked_as(NonNegative, value)


def _rising(counts: tuple[int, ...]) -> tuple[int, ...]:
    if any(later <= earlier for earlier, later in itertools.pairwise(counts)):
        raise ValueError(f"the counts must rise, as in [5, 10, 20], and are {list(counts[:20])}")
    if counts and counts[0] < 2:
        raise ValueError("the first count must be 2 or more, because one seed gives no interval")
    if len(counts) > MOST_INTERIM_COUNTS:
        raise ValueError(f"has {len(counts):,} counts, and the limit is {MOST_INTERIM_COUNTS}")
    return counts


def _computable(alpha: float) -> float:
    if alpha < LEAST_ALPHA:
        raise ValueError(f"should be at least {LEAST_ALPHA:g}, below which rounding decides the intervals")
    return alpha


class DecisionSettings(Section):
    prefix = "decision."

    metric: Maybe[str]
    margin: Annotated[float | str, WrapValidator(_margin)]
    alpha: Annotated[Number, Field(gt=0, lt=1), AfterValidator(_computable)]
    max_time_ratio: Maybe[Positive]
    max_memory_ratio: Maybe[Positive]
    settle_at: Annotated[Many[Count], AfterValidator(_rising)]

    def margin_at(self, score: float) -> float:
        """Return the margin in the metric's units, against a baseline with this mean score."""
        return float(self.margin[:-1]) / 100 * abs(score) if isinstance(self.margin, str) else self.margin


_OWN_OPTIONS = (
    *("array", "clusters", "cpus-per-task", "error", "job-name", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "signal", "time", "wait", "wrap"),
)
"""The sbatch options on which finding, following and requeueing a job depend."""


def _one_line(text: str) -> str:
    """Refuse the characters that quoting cannot keep inside an #SBATCH line."""
    if not text.isprintable() or "\\" in text:
        raise ValueError("cannot hold a line break, a control character or a backslash")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class ClusterSettings(Section):
    prefix = "cluster."

    workers: Count
    cpus: Count
    gpus: Natural
    memory_gb: Maybe[Annotated[Positive, Field(lt=2**31)]]
    runs_per_task: Maybe[Count]
    retries: Natural
    address: Maybe[Line]
    resources: Table[Positive]
    minutes: Count
    partition: Maybe[Line]
    sbatch: Table[bool | int | Line]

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


class SearchSettings(Section):
    prefix = "search."

    runs: Annotated[Count, Field(le=MAX_RUNS)]
    strategies: Annotated[Many[Strategy], Field(min_length=1)]
    seed: Natural
    seeds: Annotated[Many[Natural], Field(min_length=1)]
    rungs: Annotated[Count, Field(le=8)]
    reduction: Annotated[Whole, Field(ge=2, le=10)]
    finalists: Count
    population: Count
    tournament: Count
    brood: Count
    units: Annotated[Count, Field(le=4)]
    unary: Annotated[Many[str], Field(min_length=1)]
    binary: Annotated[Many[str], Field(min_length=1)]


class Searched(Section):
    """The effort that found a study's candidates, which its baselines did not get."""

    prefix = "searched."

    proposed: Natural
    candidates: Natural
    runs: Natural
    steps: Annotated[Whole, Field(ge=0)]
    seconds: NonNegative
    seeds: Many[Natural]


MOST_EXTENSIONS = 20
REPAIRED_TUNING_SEEDS = 32
"""How far a study raises `tune.max_seeds` by itself before a look."""
LEADING_TRIALS = 3
"""How many of an arm's best trials get the tuning seeds that `tune.max_seeds` adds."""


class BudgetSettings(Section):
    prefix = "budget."

    match: Literal["params", "flops", "time", "none"]
    adjust: Literal["width", "steps"]
    tolerance: NonNegative
    multiple_of: Maybe[Count]

    @property
    def sizes(self) -> "BudgetSettings":
        """The settings by which widths are matched. Where time sets the steps, widths match parameters or stay."""
        if self.match != "time":
            return self
        return self.model_copy(update={"match": "params" if self.adjust == "width" else "none"})


class TuneSettings(Section):
    prefix = "tune."

    learning_rates: Many[Positive]
    seeds: Many[Natural]
    knobs: Table[Table[tuple[Number, Number]]]
    trials: Maybe[Count]
    recipe: Annotated[Table[list[JsonValue]], AfterValidator(recipes.checked)]
    extend: Annotated[Natural, Field(le=MOST_EXTENSIONS)]
    max_seeds: Maybe[Annotated[Count, Field(le=MAX_RUNS)]]
    from_rung_below: bool
    revision: Annotated[Count, Field(le=2)]
    """The rules by which trials are ranked and added. Those of release 0.2.0 are revision 1."""

    @property
    def trial_count(self) -> int:
        """The number of trials that every arm starts with."""
        usual = len(self.learning_rates) * recipes.usual_count(self.recipe)
        return (self.trials or usual) if self.learning_rates else 0

    @property
    def most_trials(self) -> int:
        """The number of trials that an arm has once its grid has been extended as far as it may be.

        The values by which ranges widen are not counted, because they are tried at few rates.
        """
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
        if self.recipe and not self.learning_rates:
            raise ValueError("recipe adds to the trials of learning_rates, which is empty. Give rates, or empty recipe")
        return self


class ProfileSettings(Section):
    prefix = "profile."

    enabled: bool


class ProbeSettings(Section):
    prefix = "probes."

    enabled: bool


class ExecutionSettings(Section):
    prefix = "execution."

    packing: Literal["auto", "solo", "stacked", "sharded", "fsdp"]
    stack_size: Maybe[Count]
    workers: Maybe[Count]
    deterministic: bool
    cpu_optimizations: bool


class TrackSettings(Section):
    prefix = "track."

    to: Many[Literal["tensorboard", "wandb", "mlflow"]]


class Settings(Section):
    data: DataSettings
    models: Annotated[Many[str], Field(min_length=1)]
    activations: Annotated[Many[str], Field(min_length=1)]
    baselines: Many[str]
    plugins: Many[Text]
    init: str
    budget: BudgetSettings
    train: TrainSettings
    tune: TuneSettings
    seeds: Annotated[Many[Natural], Field(min_length=1)]
    ablations: Table[Table[Any]]
    ladder: Table[Table[Any]]
    decision: DecisionSettings
    profile: ProfileSettings
    probes: ProbeSettings
    execution: ExecutionSettings
    cluster: ClusterSettings
    track: TrackSettings
    search: SearchSettings
    searched: Searched

    @property
    def seed_counts(self) -> tuple[int, ...]:
        """The numbers of reported seeds at which the study may stop. The last is all of them."""
        return *(count for count in self.decision.settle_at if count < len(self.seeds)), len(self.seeds)

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        """The seeds of `tune.seeds`, and then the smallest unused ones, as many as `tune.max_seeds` may add."""
        taken = {*self.seeds, *self.tune.seeds, *self.searched.seeds}
        free = (seed for seed in itertools.count() if seed not in taken)
        return *self.tune.seeds, *itertools.islice(free, self.tune.seed_counts[-1] - len(self.tune.seeds))

    def unused_seeds(self, count: int) -> list[int]:
        """Return so many seeds above all of `seeds`, which neither tuning nor a search has used."""
        taken = {*self.tuning_seeds, *self.searched.seeds}
        return list(itertools.islice((s for s in itertools.count(max(self.seeds) + 1) if s not in taken), count))

    @property
    def runs_per_arm(self) -> int:
        """The number of runs in an arm's swap and tune stages, which train together."""
        return self.seed_counts[0] + self.tune.trial_count * len(self.tune.seeds)

    @model_validator(mode="after")
    def _seeds_are_fresh(self) -> Self:
        shared = sorted(set(self.seeds) & set(self.tune.seeds))
        if shared and self.tune.learning_rates:
            first = max((*self.seeds, *self.searched.seeds)) + 1
            raise ValueError(
                f"seeds and tune.seeds overlap in {shared[:5]}. A winner is reported on seeds that did not choose it. "
                f"Give other seeds, or set tune.seeds=range({first},{first + len(self.tune.seeds)})"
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
