"""The settings of each point of `tune.recipe`, and the one program that serves all points with the same words."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from actbench.config import Settings, TrainSettings
from actbench.config.recipe import NUMBERS, Point
from actbench.errors import InputError, concerning
from actbench.study.training_setup import TrainingSetup
from actbench.study.trials import recipe_points
from actbench.study.variants import changed
from actbench.training.optimizers import BUILTIN
from actbench.training.workload import Workload


@dataclass(frozen=True, eq=False)
class Recipe:
    point: Point
    settings: Settings
    setup: TrainingSetup


def recipes_of(settings: Settings) -> list[Recipe]:
    """Check every point, and refuse a key that no point would feel."""
    found = []
    for point in recipe_points(settings.tune) if settings.tune.recipe else ():
        with concerning(f"tune.recipe at {described(point)}"):
            at_point = changed(settings, point)
            found.append(Recipe(point, at_point, TrainingSetup.of(at_point)))
    for key in settings.tune.recipe:
        if not any(_is_read(key.removeprefix("train."), recipe) for recipe in found):
            train = settings.train
            raise InputError(f"tune.recipe: {key} has no effect with {train.optimizer} and a {train.schedule} schedule")
    return found


def described(point: Point) -> str:
    return ", ".join(f"{key}={value}" for key, value in point.items())


def _is_read(name: str, recipe: Recipe) -> bool:
    train = recipe.settings.train
    if any(name in keys for keys in BUILTIN.values()):
        return recipe.setup.optimizer is None and name in BUILTIN[train.optimizer]
    unread = {"decay_fraction": train.schedule != "wsd", "final_rate_fraction": train.schedule == "constant"}
    return not unread.get(name)


@dataclass(eq=False)
class SharedPrograms:
    """Turns the tuned numbers of an arm's workloads into arguments, so that they compile nothing new."""

    names: Sequence[str] = ()
    """The fields of `train` that tuning varies."""
    _workloads: dict[tuple, Workload] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> "SharedPrograms":
        return cls([key.removeprefix("train.") for key in settings.tune.recipe if key in NUMBERS])

    def __call__(self, own: Workload) -> tuple[Workload, dict[str, float] | None]:
        """The workload to compile, and the numbers that make it compute `own`."""
        numbers = {name: _value(own.train, name) for name in self.names if _is_argument(own, name)}
        if not numbers:
            return own, None
        # Any value but 0 keeps the part of the step that reads the number.
        train = own.train.model_copy(update=dict.fromkeys(numbers, 1))
        if (key := (id(own.model_config), train, own.mends)) not in self._workloads:
            objective = dataclasses.replace(own.objective, label_smoothing=train.label_smoothing)
            self._workloads[key] = dataclasses.replace(own, train=train, objective=objective)
        return self._workloads[key], numbers


def _value(train: TrainSettings, name: str) -> float:
    return train.warmup if name == "warmup_steps" else getattr(train, name)


def _is_argument(workload: Workload, name: str) -> bool:
    """A plugin takes its number as Python's, and some zeros remove a part of the step or of the optimiser's state."""
    train = workload.train
    if name == "weight_decay":
        return not workload.own_optimizer and bool(train.weight_decay or train.optimizer in ("adamw", "muon"))
    if name == "label_smoothing":
        return not workload.objective.plugin and bool(train.label_smoothing)
    return name != "clip" or bool(train.clip)
