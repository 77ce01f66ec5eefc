"""The plan of a study as its folder keeps it: enough to name every run and to report without JAX."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, JsonValue

from actbench.config import Settings
from actbench.config.defaults import KEYS
from actbench.config.recipe import Side
from actbench.records.base import Record, digest
from actbench.records.runs import Scores
from actbench.records.translation import Translation
from actbench.tasks.metrics import Metric, known_metrics

GREEK = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda", "mu"),
    *("nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega"),
)
_COMMANDS = (*GREEK, "Phi", "mathrm", "mbox", "left", "right", "frac", "sqrt", "int", "cdot", "le", "ge", "ne", "neg")
_LATEX = (
    rf"^(\\({'|'.join(_COMMANDS)}|wedge|vee)\b|\\(begin|end)\{{array\}}|\\[\\,_{{]|\^\{{|[\w .,+=<>|&(){{}}\[\]-])*$"
)
_MATHML = r"^(</?m(row|i|n|o|text|frac|sup|sub|subsup|sqrt|table|tr|td)>|[^<>])*$"


class Formula(Record):
    """An arm's formula, typeset. Reports insert `latex` and `mathml` as they are, so other markup is refused."""

    text: str
    latex: Annotated[str, Field(pattern=_LATEX)]
    mathml: Annotated[str, Field(pattern=_MATHML)]
    name: str | None = None
    """The name that tables give the formula."""
    knobs: str = ""
    """The knobs' values, as the config writes them."""
    gated: bool = False
    inputs: Literal["z", "g, u"] = "z"
    """The arguments of f. A formula in g and u is a whole gated unit, and a gated one in z is only its gate."""


FORMAT_VERSION = 3
"""The format of the study folders that this release writes. `store.migrate` reads the earlier ones."""


class Trial(Record):
    """An arm at one learning rate, and one setting of its tuned knobs and of the tuned recipe."""

    key: str
    """The name of the trial's `RunSpec` in the folder. It is a digest of all that decides a result but the seed."""
    learning_rate: float
    knobs: dict[str, float] = Field(default_factory=dict)
    signature: str | None = None
    """The signature of its `Computation`, which goes into the record of each of its runs."""
    recipe: dict[str, JsonValue] = Field(default_factory=dict)
    spare: bool = False
    """Whether the trial lies beyond the grid or a range, so that it is tried only if tuning extends that far."""
    widens: str | None = None
    """The key of `tune.recipe` whose value lies beyond its written range, if one does."""
    ends: dict[str, Side] = Field(default_factory=dict)
    """The side of each range on or beyond whose end the trial lies, if there are valid values further out."""

    def run_id(self, seed: int) -> str:
        return f"{self.key}-{seed}"


class Shape(Record):
    """A function's values and derivatives on a grid, with None where not finite. A gated unit shows its gate."""

    z: tuple[float, ...]
    value: tuple[float | None, ...]
    slope: tuple[float | None, ...]

    def contradicts(self, other: "Shape", tolerance: float = 2e-5) -> bool:
        """Whether the two are of different functions. The default tolerance allows for their six digits."""
        was, is_now = (np.array([*shape.value, *shape.slope], float) for shape in (self, other))
        return self.z == other.z and not np.allclose(was, is_now, tolerance, tolerance / 100, equal_nan=True)


class Part(Record):
    """One function of an arm that has several."""

    site: str
    """Its site, such as "norm", and under `layers(...)` its share of the depth, as in "hidden.1"."""
    name: str
    shape: Shape
    formula: Formula | None = None


class GroupKey(NamedTuple):
    """Identifies a comparison group: the arms of one model, rung and ablation, which are tuned and compared."""

    ablation: str | None
    rung: str | None
    model_index: int


class Arm(Record):
    """One model with one activation, at its matched size, in the study as written or in one ablation, on one rung."""

    ablation: str | None = None
    rung: str | None = None
    model: str
    activation: str
    model_index: int = 0
    """The model's position in `models`. It pairs an ablation's arm with the one that it varies."""
    model_key: str
    """A digest of the model as written, whatever its spelling."""
    activation_key: str
    """A digest of the activation, its knobs and its source, whatever its spelling."""
    cost_key: str
    """A digest of all that decides the time and memory of a step."""
    baseline: bool
    reference: bool = False
    """Whether the model has no activation. Its row then stands for comparison, and gets no verdict."""
    in_shape: tuple[int, ...] = ()
    out_dim: int = 0
    width: int | None
    layer_widths: tuple[int, ...] = ()
    """The width of each layer, where one width does not describe them. `width` is then the first."""
    params: int
    active_params: int | None = None
    """The parameters that one token meets in a mixture of experts. None if it meets them all."""
    flops: int | None
    """The matrix and convolution FLOPs of one training step. None if it has a costly part that cannot be counted."""
    mismatch: float
    """The signed excess of the matched quantity in the matched part, as a fraction of the plain model's."""
    params_mismatch: float = 0.0
    flops_mismatch: float = 0.0
    """The whole model's signed excess in each quantity."""
    steps: int
    passes: float | None = None
    """How many times a run goes through the training split."""
    init: str
    notes: tuple[str, ...] = ()
    """Ways in which this arm departs from the study's rules, such as a recipe of its own. Tables mark them."""
    swap: Trial
    trials: tuple[Trial, ...] = ()
    shape: Shape | None = None
    formula: Formula | None = None
    parts: tuple[Part, ...] = ()
    """The arm's functions, if it has several. `shape` is then that of the first."""
    given_name: str | None = None
    """The activation's `name=`."""
    forward: tuple[str, str] | None = None
    """The tracer and a digest of the forward pass that the weights belong to, if that has a user's code."""
    function: str | None = None
    """A digest of what a user's activation computes, whatever its text and the model. Released folders have none."""
    seed_counts: tuple[int, ...] = ()
    """The numbers of seeds at which the arm's rung may stop. They are empty outside a ladder."""
    timing: Literal["pending", "measured"] | None = None
    """Whether `steps` has been set from a measured step time yet. It is None unless time is matched."""
    tokens_per_step: int | None = None
    fault: str | None = None
    """What a fault of an earlier release, since corrected, did to this arm's runs. Such runs support no finding."""

    @property
    def total_flops(self) -> float:
        """The FLOPs of one whole run, or 0 if they are unknown."""
        return float((self.flops or 0) * self.steps)

    @property
    def group_key(self) -> GroupKey:
        return GroupKey(self.ablation, self.rung, self.model_index)

    @property
    def setting(self) -> str:
        """The model's text, with its rung and ablation."""
        return " ".join(filter(None, [self.model, *(f"[{name}]" for name in (self.rung, self.ablation) if name)]))

    @property
    def name(self) -> str:
        """What tables and sentences call the activation: the name that it was given, or the config's text."""
        return self.given_name or self.activation

    def owns(self, run_id: str) -> bool:
        return any(run_id.partition("-")[0] == trial.key for trial in (self.swap, *self.trials))

    @property
    def label(self) -> str:
        return f"{self.name} in {self.setting}" if self.setting else self.name


class DataSummary(Record):
    source: str
    task: str
    metrics: tuple[str, ...]
    """The task's metrics, its main one first, and then those that `data.metrics` adds."""
    own_metrics: dict[str, bool] = Field(default_factory=dict)
    """Whether higher is better, for each metric that a plugin defines."""
    n_train: int
    n_val: int
    n_test: int
    fingerprint: str
    """A digest of the training and validation data."""
    test_fingerprint: str | None
    constant_val: Scores | None
    """What the best constant prediction, fitted on the training rows, scores on validation."""
    tokens: dict[str, int] = Field(default_factory=dict)
    """The number of tokens in each split, for token files and tokenised text."""
    split: str = ""
    """How the data was split, as a sentence."""
    test_unit: str = "test examples"
    """What the jackknife leaves out, in the plural."""

    @property
    def sizes(self) -> str:
        """The sizes of the splits, in words."""
        counts = [self.tokens.get(name, 0) for name in ("train", "val", "test")]
        train, val, test = counts if self.tokens else (self.n_train, self.n_val, self.n_test)
        return f"{train:,} training, {val:,} validation and {test:,} test {'tokens' if self.tokens else 'examples'}"


class Manifest(Record):
    format: int = FORMAT_VERSION
    settings: Settings
    data: DataSummary
    arms: tuple[Arm, ...]
    warnings: tuple[str, ...] = ()
    """What planning noticed about the data, the plugins and the arms."""
    is_rung: bool = False
    """Whether this is the plan of a search's batch, whose candidates are the trials of one arm."""
    own_optimizer: bool = False
    """Whether `train.optimizer` names a plugin, which may have a built-in's name."""
    given: tuple[str, ...] = KEYS
    """The dotted keys that the user set. The others have the defaults of the folder's table."""
    imports: tuple[Translation, ...] = ()
    """The translation of each activation that is imported from PyTorch."""

    def groups(self) -> dict[GroupKey, list[Arm]]:
        found: dict[GroupKey, list[Arm]] = {}
        for arm in self.arms:
            found.setdefault(arm.group_key, []).append(arm)
        return found

    def baselines(self, arms: Iterable[Arm]) -> list[Arm]:
        """Return the baselines among these arms, in the order of the config's `baselines`."""
        order = {name: index for index, name in enumerate(self.settings.baselines)}
        found = (arm for arm in arms if arm.baseline and not arm.reference)
        return sorted(found, key=lambda arm: order.get(arm.activation, order.get(arm.name, len(order))))

    def timing_key(self, arm: Arm) -> str:
        """Return the key of the ratio of an arm's step time, while its timing is pending, to its first baseline's."""
        return digest([arm.cost_key, self.baselines(self.groups()[arm.group_key])[0].cost_key])

    def seed_counts(self, arm: Arm) -> tuple[int, ...]:
        """Return the numbers of reported seeds at which the arm may stop. Each takes the first so many of `seeds`."""
        return arm.seed_counts or self.settings.seed_counts

    def seeds(self, arm: Arm) -> tuple[int, ...]:
        """Return every seed that the arm may be reported on."""
        return self.settings.seeds[: self.seed_counts(arm)[-1]]

    @property
    def metric(self) -> str:
        """The metric that selects trials and decides verdicts."""
        return self.settings.decision.metric or self.data.metrics[0]

    @property
    def metric_definition(self) -> Metric:
        """The direction of `metric`, and how it is computed from per-example scores."""
        return known_metrics(self.data.own_metrics)[self.metric]
