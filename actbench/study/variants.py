"""The study as written, and each of its ablations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from actbench.config import Settings
from actbench.config.loading import all_keys, validate
from actbench.config.train import LENGTHS
from actbench.errors import InputError, concerning

_VARIABLE = ("init", "models", "budget.", "train.", "tune.learning_rates", "tune.trials")


@dataclass(frozen=True)
class Variant:
    name: str | None
    settings: Settings
    model_changes: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that every model gets, from keys such as `models.norm`."""


def variants(settings: Settings) -> list[Variant]:
    found = [Variant(None, settings)]
    for name, overrides in settings.ablations.items():
        with concerning(f"ablations[{name!r}]"):
            found.append(_ablation(name, dict(_dotted(overrides)), settings))
    return found


def _ablation(name: str, overrides: Mapping[str, Any], written: Settings) -> Variant:
    if not (name and overrides):
        raise InputError("an ablation needs a name and at least one override")
    changes, model_changes = {}, {}
    for key, value in overrides.items():
        section, _, argument = key.partition(".")
        if section in ("models", "model") and argument:
            model_changes[argument] = value
        elif key in all_keys() and not key.startswith(_VARIABLE):
            raise InputError(
                f"{key} cannot vary, or the runs would not pair with the study's. "
                "An ablation may set init, models, models.ARGUMENT, budget.*, train.* and tune.learning_rates."
            )
        else:
            changes[key] = value
    # An ablation that gives the length of a run replaces the study's, whichever key each of them uses.
    lengths = {f"train.{key}": None for key in LENGTHS}
    settings = validate(written.model_dump(), lengths | changes if lengths.keys() & changes.keys() else changes)
    if len(settings.models) != len(written.models):
        raise InputError(f"models must list {len(written.models)}, one for each of the study's")
    if settings.tune.trial_count != written.tune.trial_count:
        raise InputError(f"it must be tuned equally, with {written.tune.trial_count} trials like the study")
    return Variant(name, settings, model_changes)


def _dotted(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in overrides.items():
        if isinstance(value, Mapping) and key not in all_keys():
            yield from ((f"{key}.{leaf}", inner) for leaf, inner in value.items())
        else:
            yield key, value
