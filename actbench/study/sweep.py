"""The axes of a study's sweep: its activations, its rungs and ablations, and the points at which each arm is tuned."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from actbench.activations import Activation, Assignment
from actbench.config import Settings, TrainSettings
from actbench.config import recipe as recipes
from actbench.config.defaults import KEYS, WARMUPS, layered
from actbench.config.fields import Many, Natural, checked_as
from actbench.config.loading import validate
from actbench.config.section import flattened
from actbench.config.settings import TuneSettings
from actbench.errors import InputError, concerning, unknown
from actbench.records import Manifest, digest
from actbench.resolve import resolve_arm
from actbench.translation import Imports

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Candidate:
    """One of a study's activations, which may be a baseline."""

    text: str
    """The activation as the config spells it."""
    activation: Activation | Assignment
    baseline: bool
    ranges: Mapping[str, tuple[float, float]]
    """The knobs that tuning varies."""

    @property
    def key(self) -> str:
        return digest([self.activation.identity, self.ranges])

    @property
    def assignment(self) -> Assignment:
        return Assignment.of(self.activation)


def resolve_candidates(settings: Settings, imports: Imports | None = None) -> list[Candidate]:
    """Resolve the config's `activations`, in order, and refuse duplicates."""
    activations = {text: _resolved(text, "activations", imports) for text in settings.activations}
    _check_names(activations)
    named = functools.partial(_arm_named, activations, imports)
    baselines = {named(text, "baselines") for text in settings.baselines or settings.activations[:1]}
    ranges = {named(text, "tune.knobs"): knobs for text, knobs in settings.tune.knobs.items()}
    if len(ranges) < len(settings.tune.knobs):
        raise InputError("tune.knobs names one arm twice, in two spellings. Give all its ranges under one of them.")
    seen: dict[str, Candidate] = {}
    for text, activation in activations.items():
        candidate = Candidate(text, activation, text in baselines, ranges.get(text, {}))
        with concerning(f"tune.knobs[{text!r}]"):
            _check_ranges(candidate)
        if (first := seen.setdefault(candidate.key, candidate)) is not candidate:
            raise InputError(f"activations has a duplicate: {first.text!r} and {text!r} are the same arm")
    return list(seen.values())


def _resolved(text: str, key: str, imports: Imports | None) -> Activation | Assignment:
    with concerning(key):
        return resolve_arm(text, imports)


def _check_names(activations: Mapping[str, Activation | Assignment]) -> None:
    """Refuse a `name=` that is also another arm's name or spelling. It may hide an activation that is not an arm."""
    taken = set(activations)
    for name in filter(None, (activation.name for activation in activations.values())):
        if name in taken:
            raise InputError(f"activations: the name {name!r} is taken by another arm. Choose another.")
        taken.add(name)


def _arm_named(activations: Mapping[str, Activation | Assignment], imports: Imports | None, text: str, key: str) -> str:
    """Return the spelling of the arm that is spelled or named like this, or of the only one that means the same."""
    for spelled, activation in activations.items():
        if text in (spelled, activation.name):
            return spelled
    identity = _resolved(text, key, imports).identity
    same: Sequence[str] = [name for name, activation in activations.items() if activation.identity == identity]
    if len(same) != 1:
        raise InputError(f"{key}: {text!r} is not an arm. Spell it as in activations: {', '.join(activations)}.")
    return same[0]


def _check_ranges(candidate: Candidate) -> None:
    for name, (low, high) in candidate.ranges.items():
        if name not in candidate.activation.knobs:
            raise unknown("knob", name, candidate.activation.knobs)
        if not low < high:
            raise InputError(f"the range of {name} must be [low, high] with low < high, not [{low:g}, {high:g}]")
        for end in (low, high):
            candidate.activation.with_knobs({name: end})


_VARIABLE = ("init", "models", "budget.", "train.", "tune.learning_rates", "tune.trials", "tune.recipe")
_NAMED = "init, models, models.ARGUMENT, budget.*, train.*, tune.recipe"


@dataclass(frozen=True)
class Variant:
    """The study as written or under one ablation, on one rung of its ladder."""

    name: str | None
    """The name of the ablation, or None for the study as written."""
    settings: Settings
    model_changes: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that every model gets, from keys such as `models.norm`."""
    rung: str | None = None
    ablated: Settings | None = None
    """The settings that the ablation changes."""

    @property
    def subject(self) -> str:
        """The config keys that an error in this variant is put down to. They are empty for the study as written."""
        return _subject(self.rung, self.name)


def variants(settings: Settings) -> list[Variant]:
    """Return the study as written on each rung, from small to large, and then each ablation on each rung."""
    rungs = [Variant(None, settings)] if not settings.ladder else []
    for name, overrides in settings.ladder.items():
        with concerning(_subject(name, None)):
            rungs.append(_rung(name, flattened(overrides), settings))
    found = list(rungs)
    for (name, overrides), rung in itertools.product(settings.ablations.items(), rungs):
        with concerning(_subject(rung.rung, name)):
            found.append(_ablation(name, flattened(overrides), rung))
    return found


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return the settings with these changes, by dotted key."""
    return validate(layered(flattened(settings.model_dump()), changes))


def check_rising(manifest: Manifest) -> None:
    """Refuse a ladder on which a rung takes no more training FLOPs than the one before it."""
    firsts = [next(iter(manifest.baselines(arms)), arms[0]) for arms in manifest.groups().values()]
    ordered = sorted(firsts, key=lambda arm: (arm.ablation or "", arm.model_index))
    for below, above in itertools.pairwise(ordered):
        is_next = (below.ablation, below.model_index) == (above.ablation, above.model_index)
        if is_next and not above.reference and above.total_flops <= below.total_flops:
            raise InputError(
                f"{_subject(above.rung, above.ablation)}: rungs must rise in compute, but a run of {above.model} takes "
                f"{above.total_flops:.3g} FLOPs here and {below.total_flops:.3g} on {below.rung!r}. "
                "List the rungs from small to large."
            )


def _subject(rung: str | None, ablation: str | None) -> str:
    named = (("ladder", rung), ("ablations", ablation))
    return ", ".join(f"{key}[{name!r}]" for key, name in named if name is not None)


def _rung(name: str, overrides: dict[str, Any], study: Settings) -> Variant:
    """Return the study on one rung of its ladder. A rung with no overrides is the study as written."""
    if not name:
        raise InputError("a rung needs a name")
    if "seeds" in overrides:
        overrides["seeds"] = seeds = _first_seeds(overrides["seeds"], study.seeds)
        overrides.setdefault("decision.settle_at", [count for count in study.decision.settle_at if count < len(seeds)])
    refusal = (
        "cannot vary, or the rungs' scores could not be compared. A rung may set "
        f"{_NAMED}, tune.learning_rates, seeds and decision.settle_at."
    )
    settings, model_changes = _overridden(study, overrides, (*_VARIABLE, "seeds", "decision.settle_at"), refusal)
    return Variant(None, settings, model_changes, name)


def _first_seeds(value: Any, seeds: Sequence[int]) -> list[int]:
    """Return a rung's seeds, which it gives as the first few of the study's or as their number."""
    try:
        given = list(seeds[:value]) if type(value) is int and value > 0 else list(checked_as(Many[Natural], value))
    except ValueError as error:
        raise InputError(f"seeds: {error}") from None
    if not given or set(given) != set(seeds[: len(given)]) or (type(value) is int and value != len(given)):
        raise InputError(
            f"seeds must be the first few of the study's {len(seeds):,}, such as {list(seeds[:2])}, or their number"
        )
    return list(seeds[: len(given)])


def _ablation(name: str, overrides: Mapping[str, Any], rung: Variant) -> Variant:
    if not (name and overrides):
        raise InputError("an ablation needs a name and at least one override")
    refusal = (
        f"cannot vary, or the runs would not pair with the study's. An ablation may set {_NAMED} and "
        "tune.learning_rates."
    )
    settings, model_changes = _overridden(rung.settings, overrides, _VARIABLE, refusal)
    if settings.tune.trial_count != (trials := rung.settings.tune.trial_count):
        raise InputError(f"it must be tuned equally, with {trials} trials like the study")
    return Variant(name, settings, {**rung.model_changes, **model_changes}, rung.rung, rung.settings)


def _overridden(
    before: Settings, overrides: Mapping[str, Any], variable: tuple[str, ...], refusal: str
) -> tuple[Settings, dict[str, Any]]:
    changes, model_changes = {}, {}
    for key, value in overrides.items():
        section, _, argument = key.partition(".")
        if section in ("models", "model") and argument:
            model_changes[argument] = value
        elif key in KEYS and not key.startswith(variable):
            raise InputError(f"{key} {refusal}")
        else:
            changes[key] = value
    settings = changed(before, changes)
    if len(settings.models) != len(before.models):
        raise InputError(f"models must list {len(before.models)}, one for each of the study's")
    varied = settings.tune.recipe.keys() | set(WARMUPS if settings.tune.recipe.keys() & set(WARMUPS) else ())
    if "tune.recipe" not in changes and (tuned := sorted(changes.keys() & varied)):
        raise InputError(f"{tuned[0]} is tuned, so every trial would ignore this value. Set tune.recipe here too.")
    return settings, model_changes


class TrialPoint(NamedTuple):
    """The fields of a `Trial` that do not depend on what it trains."""

    learning_rate: float
    knobs: dict[str, float]
    recipe: recipes.Point
    spare: bool = False
    widens: str | None = None
    ends: Mapping[str, recipes.Side] = {}


def trial_points(
    ranges: Mapping[str, tuple[float, float]], tune: TuneSettings, train: TrainSettings | None = None
) -> list[TrialPoint]:
    """Return the grid, and then the trials by which `tune.extend` may widen it and the recipe's ranges.

    Every rate is tried with every recipe. With `tune.trials`, so many rates span the range on a log scale, and each
    has one recipe. A rate beyond the grid repeats the knobs and recipes of the rate on that edge, and a value beyond
    a range repeats the trials on that end.

    Args:
        ranges: The ranges of the arm's knobs. They are part of the arm, and never widen.
        tune: The settings of tuning.
        train: The settings of training, with a length in steps. They limit a warm-up and a decay.
    """
    written = sorted(tune.learning_rates)
    if not written:
        return []
    for rate in (rate for rate in written if not _fits(rate)):
        raise InputError(f"tune.learning_rates: {rate:g} does not fit float32, in which a step is computed")
    rates = _spaced(written, tune.trials or len(written))
    shared = recipe_points(tune)
    grid = [
        TrialPoint(rate, knobs, recipe)
        for index, (rate, knobs) in enumerate(zip(rates, _knobs(ranges, len(rates)), strict=True))
        for recipe in ([shared[index]] if tune.trials else shared)
    ]
    points = grid + [
        point._replace(learning_rate=rate, spare=True)
        for end, outwards, step in ((rates[0], written[::-1], 1 / 3), (rates[-1], written, 3))
        for rate in itertools.islice(_beyond(outwards, step), tune.extend)
        for point in grid
        if point.learning_rate == end
    ]
    return _widened(points, tune, train or TrainSettings.model_validate({})) if tune.revision > 1 else points


def _widened(points: list[TrialPoint], tune: TuneSettings, train: TrainSettings) -> list[TrialPoint]:
    """Mark the points on the open ends of the recipe's ranges, and add those beyond."""
    ends = list(recipes.open_ends(tune.recipe))

    @functools.cache
    def outwards(key: str, side: recipes.Side, recipe: tuple[tuple[str, Any], ...]) -> list[float]:
        """Return one more value than may be tried, which shows whether the last one is an open end."""
        values = recipes.beyond(key, tune.recipe[key], side, _room(train, dict(recipe), key))
        fitting = itertools.takewhile(lambda value: _at(train, {**dict(recipe), key: value}), values)
        return list(itertools.islice(fitting, tune.extend + 1))

    marked, added = [], []
    for point in points:
        recipe: tuple[tuple[str, Any], ...] = tuple(point.recipe.items())
        own = {key: side for key, side, end in ends if point.recipe[key] == end and outwards(key, side, recipe)}
        marked.append(point._replace(ends=own))
        for key, side in own.items():
            values = outwards(key, side, recipe)
            for value in values[: tune.extend]:
                still = {other: own[other] for other in own if other != key or value != values[-1]}
                added.append(point._replace(recipe={**point.recipe, key: value}, spare=True, widens=key, ends=still))
    return marked + added


def _at(train: TrainSettings, recipe: recipes.Point) -> TrainSettings | None:
    """Return the settings of training under a recipe, or None if they do not fit together."""
    values = layered(train.dotted(), {key: value for key, value in recipe.items() if key != "init"})
    try:
        return TrainSettings.model_validate({key.removeprefix("train."): value for key, value in values.items()})
    except ValueError:
        return None


def _room(train: TrainSettings, recipe: recipes.Point, key: str) -> float:
    """Return what the schedule leaves for a warm-up or a decay, in the unit of that key."""
    train = _at(train, recipe) or train
    decay = train.decay_steps if train.schedule == "wsd" else 0
    return {
        "train.warmup_steps": train.steps - max(decay, 1),
        "train.warmup_fraction": 1 - decay / train.steps,
        "train.decay_fraction": 1 - train.warmup / train.steps,
    }.get(key, 1)


def recipe_points(tune: TuneSettings) -> list[recipes.Point]:
    """Return the points of `tune.recipe` that every arm tries. Without a recipe, each point is empty."""
    points = recipes.points(tune.recipe, tune.trials or recipes.usual_count(tune.recipe))
    if tune.trials:
        return points  # Their order pairs them with the rates.
    distinct = {repr(point): point for point in points}.values()
    return sorted(
        distinct, key=lambda point: [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in point.values()]
    )


def _spaced(rates: list[float], count: int) -> list[float]:
    if count == len(rates):
        return rates
    if len(rates) < 2 or count < 2:
        raise InputError("tune.trials spreads two or more trials over the range of two or more tune.learning_rates")
    return [recipes.rounded(rate) for rate in np.geomspace(rates[0], rates[-1], count)]


def _knobs(ranges: Mapping[str, tuple[float, float]], count: int) -> list[dict[str, float]]:
    """Return each trial's knobs from a Halton sequence, which together with the rates makes a Hammersley set."""
    if not ranges:
        return [{} for _ in range(count)]
    from scipy.stats import qmc

    names = sorted(ranges)
    return [
        {name: recipes.between(*ranges[name], share) for name, share in zip(names, point, strict=True)}
        for point in qmc.Halton(len(names), scramble=False).random(count + 1)[1:]
    ]


def _beyond(rates: Sequence[float], step: float) -> Iterator[float]:
    """Go on past the last rate by repeating the last two steps, so that 0.001, 0.003, 0.01 leads to 0.03 and 0.1.

    The rates end where float32 does.
    """
    factors = [later / earlier for earlier, later in itertools.pairwise(rates[-3:])] or [step]
    rate = rates[-1]
    for factor in itertools.cycle(factors):
        if not _fits(rate := rate * factor):
            return
        yield recipes.rounded(rate)


def _fits(rate: float) -> bool:
    """Whether a rate is a normal float32 number. Any other would become infinite or 0 in a step."""
    return float(_FLOAT32.tiny) <= rate <= float(_FLOAT32.max)
