"""A look at the test set, and the question that it freezes."""

from pydantic import JsonValue, field_validator

from actbench.config.defaults import FROZEN, departures, layered
from actbench.records.base import Record, digest
from actbench.records.manifest import Manifest
from actbench.records.runs import Scores

GRID_KEYS = ("tune.learning_rates", "tune.trials", "tune.knobs")
TRAINING_DATA = "data.fingerprint"
_ALWAYS_STATED = (
    *("seeds", "tune.seeds", "decision.metric", "decision.margin", "decision.alpha"),
    *("decision.max_time_ratio", "decision.max_memory_ratio"),
)
"""The rules that a question's digest always holds. It holds others only if they are set, so a new key changes none."""
_FROZEN_SECTIONS = ("data.", "init", "budget.", "train.", "tune.", "decision.")
_NOT_FROZEN = ("data.source", "data.tfds_dir", "data.tokenizer", "train.checkpoint_seconds")
"""The keys that a look leaves out. They change no result by themselves, and a published ledger must hold no path."""


class TestedArm(Record):
    """An arm's reported runs in one stage, as a look saw them."""

    __test__ = False

    stage: str
    ablation: str | None
    rung: str | None = None
    model: str
    model_key: str
    activation: str
    activation_key: str
    baseline: bool
    reference: bool = False
    runs: dict[int, str]
    """The run IDs by seed. A sequential design that stops early scores only the first of them."""
    grid: tuple[str, ...] | None = None
    """In the swap stage, the sorted keys of the trials that tuning chose from. None if they are not on record."""
    stops: tuple[tuple[int, ...], ...] = ()
    """The sorted seeds of each count at which the arm may stop, if it is on a rung or in a sequential design."""

    @property
    def trial_key(self) -> str:
        return next(iter(self.runs.values())).partition("-")[0]


class OtherLook(Record):
    """An earlier look at the same test split that this user took from another folder."""

    folder: str
    """The folder's name, without its path."""
    time: str | None
    same_question: bool


class Look(Record):
    """One evaluation of a study on the test set, with the question that it asked."""

    test_fingerprint: str
    metric: str
    margin: float | str
    alpha: float
    arms: tuple[TestedArm, ...]
    constant: Scores | None = None
    """What the constant predictor scores on this test set."""
    time: str | None = None
    number: int | None = None
    """The look's position among the folder's looks, from 1. It shows when earlier lines of the ledger have gone."""
    config: dict[str, JsonValue] | None = None
    """The settings at the time, by dotted key, or None if they were neither recorded nor found beside the look."""
    assumed: bool = False
    """Whether the look recorded no settings, so that `config` has those that were stored beside it."""
    elsewhere: tuple[OtherLook, ...] = ()
    until_found: bool = False
    """Whether a sequential design goes on until it has a finding. Otherwise it also ends once a win is unlikely."""

    @field_validator("config")
    @classmethod
    def _with_missing_keys(cls, config: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        """Give each key that did not exist when the look was taken the value that means its absence."""
        return config and layered({key: value for key, value in FROZEN["all"].items() if _is_frozen(key)}, config)

    @property
    def key(self) -> str:
        """A digest that is equal for looks with the same test scores and verdicts, however the config spells them."""
        runs = sorted({run for arm in self.arms for run in arm.runs.values()})
        baselines = sorted({run for arm in self.arms if arm.baseline for run in arm.runs.values()})
        stops = sorted({(arm.trial_key, arm.stops) for arm in self.arms if arm.stops})
        return digest([runs, baselines, self.test_fingerprint, self.metric, self.margin, self.alpha, *stops])

    @property
    def rules(self) -> dict[str, JsonValue]:
        """The settings that bear on every decision, and that no trial key covers."""
        seeds: list[JsonValue] = [*sorted(self.arms[0].runs)] if self.arms else []
        frozen = {key: value for key, value in (self.config or {}).items() if is_rule(key)}
        decision: dict[str, JsonValue] = {"metric": self.metric, "margin": self.margin, "alpha": self.alpha}
        return frozen | {"seeds": seeds} | {f"decision.{key}": value for key, value in decision.items()}

    @property
    def question(self) -> str:
        """A digest of the test data, rules, arms and grids. It does not depend on which trials tuning selected."""
        swapped = [arm for arm in self.arms if arm.stage == "swap"]
        rules = self.rules
        stated = {key: rules[key] for key in _ALWAYS_STATED if key in rules} | departures(rules)
        return digest([self.test_fingerprint, stated, sorted(map(identity, swapped))])

    def repeats(self, earlier: "Look") -> bool:
        """Whether this look asks nothing that the earlier one did not, as far as that one's record can tell."""
        is_on_record = all(arm.grid is not None for arm in earlier.arms if arm.stage == "swap")
        return self.key == earlier.key and (not is_on_record or self.question == earlier.question)

    def frozen(self, manifest: Manifest) -> "Look":
        """Return this look with the manifest's settings and grids as the ones that it was taken under."""
        grids = {
            (arm.ablation, arm.rung, arm.swap.key, name): arm.trials
            for arm in manifest.arms
            for name in (None, arm.activation)
        }

        def with_grid(arm: TestedArm) -> TestedArm:
            place = arm.ablation, arm.rung, arm.trial_key
            trials = grids.get((*place, arm.activation), grids.get((*place, None)))
            if arm.stage != "swap" or trials is None:
                return arm
            return arm.model_copy(update={"grid": tuple(sorted(trial.key for trial in trials))})

        return self.model_copy(update={"config": _config(manifest), "arms": tuple(map(with_grid, self.arms))})


def is_rule(key: str) -> bool:
    """Whether this key is a rule of the decision. Those of `decision` and `tune` are, except for the grid's."""
    return key.startswith(("decision.", "tune.")) and key not in GRID_KEYS


def identity(arm: TestedArm) -> str:
    """Identify an arm by its role and what it trains. Names, and digests of a plugin's source, play no part."""
    return digest([arm.stage, arm.ablation is None, arm.baseline, arm.trial_key, arm.grid, *arm.stops])


def _is_frozen(key: str) -> bool:
    return key.startswith(_FROZEN_SECTIONS) and key not in _NOT_FROZEN


def _config(manifest: Manifest) -> dict[str, JsonValue]:
    """Return the settings that a look freezes, by dotted key. Each ablation and each rung has a key of its own."""
    settings, tune = manifest.settings.dotted(), manifest.settings.tune
    config = {key: value for key, value in settings.items() if _is_frozen(key)}
    config |= {f"{kind}.{name}": value for kind in ("ablations", "ladder") for name, value in settings[kind].items()}
    config["tune.learning_rates"] = sorted(tune.learning_rates)
    config["tune.seeds"] = sorted(tune.seeds) if tune.learning_rates else []
    return config | {TRAINING_DATA: manifest.data.fingerprint}
