"""A study's settings, frozen and typed.

The docstring under a field is that key's entry in docs/reference/config.md, and `defaults` holds its default.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_serializer,
    model_validator,
)

from actbench.config import recipe as recipes
from actbench.config.cluster import ClusterSettings
from actbench.config.data import DataSettings
from actbench.config.defaults import LENGTHS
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
from actbench.config.section import Section
from actbench.errors import InputError


def _schedule_name(name: Any) -> Any:
    return "cosine" if name in ("warmup_cosine", "warmup-cosine") else name


class TrainSettings(Section):
    """How each run is trained and evaluated."""

    prefix = "train."

    steps: Count
    """The length of a run in steps. Give only one of `steps`, `epochs` and `tokens_per_param`."""
    epochs: Maybe[Positive]
    """The length of a run in passes over the training split, rounded up to whole steps."""
    tokens_per_param: Maybe[Positive]
    """The length of a run on text, in tokens per active parameter of the model as written, embeddings included."""
    batch_size: Count
    """The number of examples in one step. Epochs follow each other without a gap, so every batch is full."""
    accumulate: Count
    """Split each batch into this many micro-batches and average their gradients. It must divide the batch size."""
    remat: bool
    """Save memory by computing each block again in the backward pass."""
    learning_rate: Positive
    """The peak learning rate of the untuned runs (the `swap` stage)."""
    optimizer: Annotated[str, AfterValidator(str.strip)]
    """`adamw`, `adam`, `sgd`, `muon`, or a call of your own `@actbench.optimizer`."""
    momentum: Fraction
    """The momentum of `sgd`."""
    beta1: Fraction
    """Adam's decay rate for the mean of the gradients."""
    beta2: Fraction
    """Adam's decay rate for the mean of the squared gradients."""
    schedule: Annotated[Literal["cosine", "constant", "wsd", "step"], BeforeValidator(_schedule_name)]
    """The learning rate after a linear warm-up. `wsd` stays constant and then falls linearly, and `step` falls to a
    tenth at each of the `milestones`."""
    warmup_steps: Maybe[Natural]
    """The warm-up in steps. Give only one of `warmup_steps` and `warmup_fraction`."""
    warmup_fraction: Maybe[Fraction]
    """The warm-up as a share of the steps. If both keys are `None`, it is 5%, or 0 for a `constant` schedule."""
    decay_fraction: Annotated[Positive, Field(le=1)]
    """The last share of the steps, in which the `wsd` schedule falls."""
    milestones: Many[Annotated[Positive, Field(lt=1)]]
    """The shares of the steps after which the `step` schedule falls. Epoch 40 of 60 is `40 / 60`."""
    final_rate_fraction: Fraction
    """The learning rate at the end of `cosine` and `wsd`, as a fraction of the peak."""
    weight_decay: NonNegative
    """The weight decay. `adamw` and `muon` apply it to the weights; `adam` and `sgd` add it to the gradient.

    With `adamw`, the default `tune.recipe` tunes it on most tasks, unless you set it.
    """
    decay_all: bool
    """Also decay biases, normalisation gains and an activation's learned parameters."""
    clip: Maybe[NonNegative]
    """The largest global norm of the gradient. `None` or 0 turns clipping off."""
    loss: Maybe[str]
    """A call of your own `@actbench.loss` to train on. `None` is the task's loss."""
    label_smoothing: Fraction
    """The share of each training label that is spread evenly over all classes. Reported losses are not smoothed."""
    dtype: Literal["float32", "bfloat16"]
    """The type in which the model computes. Weights, losses and metrics stay in float32."""
    precision: Literal["default", "highest"]
    """`highest` multiplies float32 matrices in full float32 on an accelerator too."""
    shuffle: bool
    """Shuffle the training examples anew in every epoch."""
    augment: Many[Literal["crop", "crop_black", "flip"]]
    """For images: `crop` shifts by up to an eighth of the shorter side, and fills the gap with the mean colour.
    `crop_black` fills it with black, as torchvision's `RandomCrop` does. `flip` mirrors left to right."""
    eval_every: Maybe[Count]
    """The steps between evaluations. `None` gives up to 20 evaluations. The last step is always evaluated."""
    eval_examples: Maybe[Count]
    """The most validation examples that are scored during training. `None` takes what `eval_share` allows."""
    score_examples: Maybe[Count]
    """The most validation examples that score the selected weights. `None` takes what `eval_share` allows. The test
    split is always scored whole."""
    eval_share: Maybe[Positive]
    """The share of training's work that validation may take; scoring the selected weights gets half as much. It has no
    effect if it is `None`, or if `eval_every` or `eval_examples` is set."""
    patience: Maybe[Count]
    """Stop a run after this many evaluations without a better validation score by `select_metric`. An equal score is no
    better. The schedule still spans the whole length, so a decaying rate is cut short. It is refused on a ladder, and
    where steps match FLOPs or time. `None` trains to the end."""
    select: Literal["best", "last"]
    """Which weights a run keeps: the `best` on validation, with ties going to the lower loss, or the `last`."""
    select_metric: Maybe[str]
    """The metric by which weights are `best`. It follows `decision.metric`; `None` is the task's main metric."""
    checkpoint_seconds: NonNegative
    """The time between checkpoints of a run in progress."""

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
        if self.schedule == "step" and not self.milestones:
            raise ValueError("the step schedule needs milestones, such as [0.5, 0.75]")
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
        """Whether `steps` gives the length of a run. If not, it is a placeholder until `in_steps`."""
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
    def milestone_steps(self) -> list[int]:
        """The numbers of steps after which the `step` schedule falls."""
        return [round(share * self.steps) for share in sorted(self.milestones)]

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
    """How scores and costs become findings. Set these keys before the test evaluation."""

    prefix = "decision."

    metric: Maybe[str]
    """The metric that selects weights and trials and decides the findings. `None` is the task's main metric."""
    margin: Annotated[float | str, WrapValidator(_margin)]
    """The smallest difference that matters, in the metric's units or as a share of the baseline's mean, as in
    `"1%"`."""
    alpha: Annotated[Number, Field(gt=0, lt=1), AfterValidator(_computable)]
    """The significance level."""
    max_time_ratio: Maybe[Positive]
    """The most step time that a candidate may take, relative to each baseline. With `None`, time blocks no win."""
    max_memory_ratio: Maybe[Positive]
    """The most peak memory that a candidate may take, relative to each baseline. With `None`, memory blocks no win."""
    settle_at: Annotated[Many[Count], AfterValidator(_rising)]
    """Up to ten rising counts of seeds at which a candidate that has its finding may stop. Empty uses all of
    `seeds`."""

    def margin_at(self, score: float) -> float:
        """Return the margin in the metric's units, against a baseline with this mean score."""
        return float(self.margin[:-1]) / 100 * abs(score) if isinstance(self.margin, str) else self.margin


Strategy = Literal["evolution", "random"]


class SearchSettings(Section):
    """The search for activations. Only `actbench search` reads these keys."""

    prefix = "search."

    runs: Annotated[Count, Field(le=MAX_RUNS)]
    """The most training runs, over all rungs and strategies."""
    strategies: Annotated[Many[Strategy], Field(min_length=1)]
    """How candidates are proposed. Each strategy gets an equal share of `search.runs`."""
    seed: Natural
    """The seed of the proposals."""
    seeds: Annotated[Many[Natural], Field(min_length=1)]
    """The seeds of the training runs. They may not overlap `seeds` or `tune.seeds`."""
    rungs: Annotated[Count, Field(le=8)]
    """The number of rounds of successive halving."""
    reduction: Annotated[Whole, Field(ge=2, le=10)]
    """Each round keeps one in this many candidates, and trains them this many times as long."""
    finalists: Count
    """The most candidates that go on to the confirming study."""
    population: Count
    """The size of evolution's population."""
    tournament: Count
    """The number of members that compete to be the parent of each new candidate in evolution."""
    brood: Count
    """The number of candidates that a strategy proposes at once. Raise it to fill a cluster."""
    units: Annotated[Count, Field(le=4)]
    """The number of units in a candidate. From `u = z`, each unit computes `u = binary(unary(u), unary(z))`."""
    unary: Annotated[Many[str], Field(min_length=1)]
    """The unary operations, as formulas in `z` without knobs. `z` itself is always one."""
    binary: Annotated[Many[str], Field(min_length=1)]
    """The binary operations, as formulas in `z` and `y`. `z` itself is always one."""


class Searched(Section):
    """The effort that found a study's candidates. `actbench search` writes these keys, and the report quotes them."""

    prefix = "searched."

    proposed: Natural
    """The number of formulas that the search proposed."""
    candidates: Natural
    """The number of distinct candidates that the search trained."""
    runs: Natural
    """The number of training runs of the search."""
    steps: Annotated[Whole, Field(ge=0)]
    """The training steps of those runs together."""
    seconds: NonNegative
    """The time that the search took."""
    seeds: Many[Natural]
    """The seeds that the search trained on, which `seeds` may not repeat."""


MOST_EXTENSIONS = 20
REPAIRED_TUNING_SEEDS = 32
"""How far a study raises `tune.max_seeds` by itself before a look."""
LEADING_TRIALS = 3
"""How many of an arm's best trials get the tuning seeds that `tune.max_seeds` adds."""


class BudgetSettings(Section):
    """How arms are made equally large. The reference is the model as written, with a pointwise activation."""

    prefix = "budget."

    match: Literal["params", "flops", "time", "none"]
    """What all arms of a model have in common: parameters, training FLOPs, measured training time, or nothing."""
    adjust: Literal["width", "steps"]
    """What is changed to match: the hidden `width`, or the number of `steps`, which keeps the widths as written."""
    tolerance: NonNegative
    """The largest relative mismatch. An arm beyond it is refused."""
    multiple_of: Maybe[Count]
    """A matched width is a multiple of this. `None` is 8 where the tolerance allows, and otherwise 1."""

    @property
    def sizes(self) -> "BudgetSettings":
        """The settings by which widths are matched. Where time sets the steps, widths match parameters or stay."""
        if self.match != "time":
            return self
        return self.model_copy(update={"match": "params" if self.adjust == "width" else "none"})


class TuneSettings(Section):
    """The tuning that every arm of a model gets alike, on the validation split."""

    prefix = "tune."

    learning_rates: Many[Positive]
    """The grid of peak learning rates. An empty list turns tuning off."""
    seeds: Many[Natural]
    """The seeds of each trial, which may not overlap `seeds`. The default moves to the smallest free ones if it
    would."""
    knobs: Table[Table[tuple[Number, Number]]]
    """Ranges of an activation's parameters to tune, by arm, such as `{"smooth_leaky": {"a": [0.01, 0.3]}}`. Each trial
    takes one point in them, so they add no trials."""
    trials: Maybe[Count]
    """The number of trials per arm, each with its own rate in the grid's range. `None` tries each rate with each
    recipe."""
    recipe: Annotated[Table[list[JsonValue]], AfterValidator(recipes.checked)]
    """Further settings to tune, such as `{"train.warmup_steps": [20, 400], "init": ["matched", "uniform"]}`. Two
    numbers are a range, and any other list is a set of choices."""
    extend: Annotated[Natural, Field(le=MOST_EXTENSIONS)]
    """How many values may be added beyond each end of the grid or of a range, while an arm is best at that end."""
    max_seeds: Maybe[Annotated[Count, Field(le=MAX_RUNS)]]
    """The most tuning seeds that each arm's three best trials get if luck could decide a finding. `None` adds none."""
    from_rung_below: bool
    """On a ladder, start each rung's tuning from what won on the rung below."""
    revision: Annotated[Count, Field(le=2)]
    """The rules by which trials are ranked and added. Folders of release 0.2.0 keep revision 1."""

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
    """The measurement of cost."""

    prefix = "profile."

    enabled: bool
    """Measure each arm's step time and peak memory after training."""


class ProbeSettings(Section):
    """The measurement of hidden activations."""

    prefix = "probes."

    enabled: bool
    """Measure sparsity, outliers and gradients at each hidden site of the reported runs."""


class ExecutionSettings(Section):
    """How runs use this machine's devices. These keys change no run ID."""

    prefix = "execution."

    packing: Literal["auto", "solo", "stacked", "sharded", "fsdp"]
    """`solo` trains runs one by one, and `stacked` trains several together under `vmap`. `sharded` splits each batch
    over all devices, and `fsdp` also splits the parameters and the optimiser's state. `auto` chooses by the device and
    the model's size."""
    stack_size: Maybe[Count]
    """The number of runs in one stack. `None` stacks an arm's runs until they fill the device."""
    workers: Maybe[Count]
    """The runs or stacks in progress at once. `None` is two per core on a CPU, and otherwise up to 4."""
    deterministic: bool
    """On a GPU, use only kernels that give the same bits every time."""
    cpu_optimizations: bool
    """On a CPU, rewrite the program for speed. Only the speed and the rounding depend on this."""


class TrackSettings(Section):
    """Experiment trackers. They change no run ID."""

    prefix = "track."

    to: Many[Literal["tensorboard", "wandb", "mlflow"]]
    """The trackers that follow the study as it runs."""


class Settings(Section):
    """What a study compares. An arm is one model with one activation, and a run trains an arm on one seed."""

    data: DataSettings
    models: Annotated[Many[str], Field(min_length=1)]
    """The models, each written as `family(argument=value, ...)`. Activations are compared within each model."""
    activations: Annotated[Many[str], Field(min_length=1)]
    """The activations, each written as `name`, `name(knob=value, ...)`, `formula("...")`, `torch("FILE:CLASS")`,
    `sites(...)` or `layers(...)`. A knob is a parameter of the activation."""
    baselines: Many[str]
    """The activations that every other one must beat. Empty means the first of `activations`."""
    plugins: Many[Text]
    """Python files that register your own activations, models, data sources, optimisers, losses or metrics."""
    init: str
    """The rule that draws the initial weights of all arms."""
    budget: BudgetSettings
    train: TrainSettings
    tune: TuneSettings
    seeds: Annotated[Many[Natural], Field(min_length=1)]
    """The seeds that are reported. A study stops at an earlier count of `decision.settle_at` if that settles it."""
    ablations: Table[Table[Any]]
    """Named overrides that each run beside the study, such as `{"he": {"init": "he"}, "bn": {"models.norm": "batch"}}`.
    They may set `init`, `budget.*`, `train.*`, `tune.learning_rates`, `tune.recipe`, `models` and `models.ARGUMENT`."""
    ladder: Table[Table[Any]]
    """Named sizes (rungs) from small to large, each with overrides as in `ablations`, such as
    `{"S": {"models.width": 64}}`. A rung may also set `decision.settle_at`, and `seeds` to the first few."""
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
