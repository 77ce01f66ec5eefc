"""The optimiser, loss and metrics that a config names, and their settings at each point of `tune.recipe`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from actbench.config import Settings, TrainSettings
from actbench.config.defaults import WARMUPS
from actbench.config.recipe import NUMBERS, Point
from actbench.errors import InputError, concerning
from actbench.plugins import BoundPlugin
from actbench.study.sweep import changed, recipe_points
from actbench.tasks.heads import resolve_loss
from actbench.tasks.scoring import resolve_metrics
from actbench.training.optimizers import BUILTIN, resolve_optimizer
from actbench.training.workload import Workload

_SCHEDULES_THAT_READ = {"decay_fraction": ("wsd",), "milestones": ("step",), "final_rate_fraction": ("cosine", "wsd")}


@dataclass(frozen=True)
class TrainingSetup:
    """The user's optimiser, loss and metrics that a config names. None stands for a built-in one."""

    optimizer: BoundPlugin | None
    loss: BoundPlugin | None
    metrics: Mapping[str, BoundPlugin | None]

    @classmethod
    def of(cls, settings: Settings) -> "TrainingSetup":
        """Resolve the names and check their arguments. This needs no data."""
        with concerning("train.optimizer"):
            optimizer = resolve_optimizer(settings.train)
        with concerning("train.loss"):
            loss = resolve_loss(settings.train)
        with concerning("data.metrics"):
            return cls(optimizer, loss, resolve_metrics(settings.data.metrics))

    def warnings(self, train: TrainSettings) -> Iterator[str]:
        changed = {key.removeprefix("train.") for key in train.customised()}
        if self.optimizer or train.optimizer == "muon":
            read = () if self.optimizer else BUILTIN[train.optimizer]
            for key in sorted(changed & {key for keys in BUILTIN.values() for key in keys} - set(read)):
                yield f"train.{key} has no effect on the optimiser {train.optimizer}."
        for key in ("decay_fraction", "milestones"):
            (reader,) = _SCHEDULES_THAT_READ[key]
            if key in changed and train.schedule != reader:
                yield f"train.{key} has no effect on the {train.schedule} schedule. Set train.schedule to {reader}."
        for bound, key in ((self.optimizer, "weight_decay"), (self.loss, "label_smoothing")):
            parameter = bound.plugin.parameters.get(key) if bound and key not in bound.arguments else None
            if bound and parameter and parameter.default:
                name = bound.plugin.name
                yield (
                    f"train.{key} is 0, so {name} keeps its own default, {key}={parameter.default!r}. "
                    f"Write {name}({key}=0) for none."
                )


@dataclass(frozen=True, eq=False)
class RecipeSettings:
    """The study's settings at one point of `tune.recipe`."""

    point: Point
    settings: Settings
    setup: TrainingSetup


def recipe_at(settings: Settings, point: Point) -> RecipeSettings:
    with concerning(f"tune.recipe at {described(point)}"):
        at_point = changed(settings, point)
        return RecipeSettings(point, at_point, TrainingSetup.of(at_point))


def recipes_of(settings: Settings) -> list[RecipeSettings]:
    """Return the settings at each written point of `tune.recipe`, and refuse a key that has no effect at any."""
    found = [recipe_at(settings, point) for point in (recipe_points(settings.tune) if settings.tune.recipe else ())]
    for key in settings.tune.recipe:
        if not any(_is_read(key.removeprefix("train."), recipe) for recipe in found):
            train = settings.train
            raise InputError(f"tune.recipe: {key} has no effect with {train.optimizer} and a {train.schedule} schedule")
    return found


def described(point: Point) -> str:
    return ", ".join(f"{key}={value}" for key, value in point.items())


def _is_read(name: str, recipe: RecipeSettings) -> bool:
    train = recipe.settings.train
    if any(name in keys for keys in BUILTIN.values()):
        return recipe.setup.optimizer is None and name in BUILTIN[train.optimizer]
    return name not in _SCHEDULES_THAT_READ or train.schedule in _SCHEDULES_THAT_READ[name]


@dataclass(eq=False)
class SharedPrograms:
    """Turns the tuned numbers of an arm's workloads into arguments, so that they compile nothing new."""

    names: Sequence[str] = ()
    """The fields of `train` that tuning varies. The program takes a warm-up in steps, however it is written."""
    _workloads: dict[tuple, Workload] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> "SharedPrograms":
        keys = ("train.warmup_steps" if key in WARMUPS else key for key in settings.tune.recipe if key in NUMBERS)
        return cls([key.removeprefix("train.") for key in keys])

    def __call__(self, own: Workload) -> tuple[Workload, dict[str, float] | None]:
        """Return the workload to compile, and the numbers that make it compute `own`."""
        numbers = {name: _value(own.train, name) for name in self.names if _is_argument(own, name)}
        if not numbers:
            return own, None
        # Any value but 0 keeps the part of the step that reads the number.
        constants = dict.fromkeys(numbers, 1) | dict.fromkeys(["warmup_fraction"] * ("warmup_steps" in numbers))
        train = own.train.model_copy(update=constants)
        if (key := (id(own.model_config), train, own.treatments)) not in self._workloads:
            objective = dataclasses.replace(own.objective, label_smoothing=train.label_smoothing)
            self._workloads[key] = dataclasses.replace(own, train=train, objective=objective)
        return self._workloads[key], numbers


def _value(train: TrainSettings, name: str) -> float:
    return train.warmup if name == "warmup_steps" else getattr(train, name)


def _is_argument(workload: Workload, name: str) -> bool:
    """Whether this `train` number can be an argument of the compiled program.

    A plugin needs its number as a Python float, and some zeros remove a part of the step or of the optimiser's state.
    """
    train = workload.train
    if name == "weight_decay":
        return not workload.own_optimizer and bool(train.weight_decay or train.optimizer in ("adamw", "muon"))
    if name == "label_smoothing":
        return not workload.objective.plugin and bool(train.label_smoothing)
    return name != "clip" or bool(train.clip)
