"""The study as written and each of its ablations, on each rung of its ladder."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from actbench.config import Settings
from actbench.config.fields import Many, Natural, checked_as
from actbench.config.loading import all_keys, validate
from actbench.config.train import LENGTHS
from actbench.errors import InputError, concerning
from actbench.records import Manifest

_VARIABLE = ("init", "models", "budget.", "train.", "tune.learning_rates", "tune.trials", "tune.recipe")
_NAMED = "init, models, models.ARGUMENT, budget.*, train.*, tune.recipe"


@dataclass(frozen=True)
class Variant:
    name: str | None
    """The ablation's."""
    settings: Settings
    model_changes: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that every model gets, from keys such as `models.norm`."""
    rung: str | None = None

    @property
    def subject(self) -> str:
        """What an error in it is put down to. It is empty for the study as written."""
        return _subject(self.rung, self.name)


def variants(settings: Settings) -> list[Variant]:
    """Each ablation's rungs follow the study's own, from small to large."""
    rungs = [Variant(None, settings)] if not settings.ladder else []
    for name, overrides in settings.ladder.items():
        with concerning(_subject(name, None)):
            rungs.append(_rung(name, dict(_dotted(overrides)), settings))
    found = list(rungs)
    for (name, overrides), rung in itertools.product(settings.ablations.items(), rungs):
        with concerning(_subject(rung.rung, name)):
            found.append(_ablation(name, dict(_dotted(overrides)), rung))
    return found


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A change that gives the length of a run replaces the old length, whichever key each of them uses."""
    lengths = {f"train.{key}": None for key in LENGTHS}
    return validate(settings.model_dump(), {**lengths, **changes} if lengths.keys() & changes.keys() else changes)


def check_rising(manifest: Manifest) -> None:
    """Refuse a ladder on which a rung takes no more training FLOPs than the one before it."""
    firsts = [next(iter(manifest.baselines(arms)), arms[0]) for arms in manifest.places().values()]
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
    """A rung with no overrides is the study as written."""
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
    """The seeds themselves, or their number."""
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
    return Variant(name, settings, {**rung.model_changes, **model_changes}, rung.rung)


def _overridden(
    before: Settings, overrides: Mapping[str, Any], variable: tuple[str, ...], refusal: str
) -> tuple[Settings, dict[str, Any]]:
    changes, model_changes = {}, {}
    for key, value in overrides.items():
        section, _, argument = key.partition(".")
        if section in ("models", "model") and argument:
            model_changes[argument] = value
        elif key in all_keys() and not key.startswith(variable):
            raise InputError(f"{key} {refusal}")
        else:
            changes[key] = value
    settings = changed(before, changes)
    if len(settings.models) != len(before.models):
        raise InputError(f"models must list {len(before.models)}, one for each of the study's")
    if "tune.recipe" not in changes and (tuned := sorted(changes.keys() & settings.tune.recipe.keys())):
        raise InputError(f"{tuned[0]} is tuned, so every trial would ignore this value. Set tune.recipe here too.")
    return settings, model_changes


def _dotted(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in overrides.items():
        if isinstance(value, Mapping) and key not in all_keys():
            yield from ((f"{key}.{leaf}", inner) for leaf, inner in value.items())
        else:
            yield key, value
