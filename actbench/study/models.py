"""Resolves the models of each rung and ablation, and gives those under muP their base model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from actbench.config import Settings
from actbench.config.defaults import Defaults
from actbench.errors import InputError, concerning
from actbench.models import ModelSpec, resolve_model
from actbench.models.init import MUP
from actbench.study.recipes import recipes_of
from actbench.study.sweep import Variant
from actbench.training.optimizers import check_scalable


def model_in(
    variant: Variant, index: int, every: Sequence[Variant], root: Path, defaults: Defaults, task: str | None
) -> ModelSpec:
    """Resolve one of a variant's models.

    Args:
        variant: The rung and ablation.
        index: The model's place in `models`.
        every: All variants of the study, in their order.
        root: The folder that a path of pretrained weights is relative to.
        defaults: The table that supplies a built-in family's other arguments.
        task: The study's task, on which those defaults may depend.
    """

    def resolved(each: Variant, first: ModelSpec | None = None) -> ModelSpec:
        return resolve_model(each.settings.models[index], each.model_changes, root, defaults, task, first)

    model = resolved(variant)
    if not _is_under_mup(model, variant):
        if model.base is not None and not any(_is_under_mup(resolved(each), each) for each in every):
            raise InputError("only muP reads a base width. Set init='mup', or leave the base width out.")
        return dataclasses.replace(model, base=None)
    _check_training(variant.settings, model)
    if not variant.rung:
        if model.base is None:
            name = "width" if "width" in model.arguments else model.family.adjusts
            raise InputError(
                f"init='mup' needs the width at which it equals the standard rule. Give the model base_{name}=N, such "
                "as the width that the rate was tuned at, or use a ladder, whose first rung is the base."
            )
        return model
    rungs = [each for each in every if each.name == variant.name]
    first = resolved(rungs[0])
    if variant is rungs[-1] is not rungs[0] and not any(resolved(each, first).base for each in rungs):
        raise InputError("init='mup' scales with the width, and no rung has another width. Choose another init.")
    return resolved(variant, first)


def check_rules(variant: Variant, models: Sequence[ModelSpec]) -> None:
    """Refuse muP where it would be a no-op, or where tuning would switch it on and off."""
    settings = variant.settings
    with concerning(variant.subject):
        if MUP in settings.tune.recipe.get("init", ()):
            raise InputError("tune.recipe: init cannot try 'mup', which also scales the rates. Make it an ablation.")
        if settings.init == MUP and all(model.pretrained for model in models):
            raise InputError("init='mup' has nothing to scale, since the weights are given. Leave it out.")


def _is_under_mup(model: ModelSpec, variant: Variant) -> bool:
    """A reference model has no hidden layer, and so nothing that grows."""
    return (model.init or variant.settings.init) == MUP and model.family.has_sites


def _check_training(settings: Settings, model: ModelSpec) -> None:
    if "init" in settings.tune.recipe and not model.init:
        raise InputError("tune.recipe would replace init='mup' in every trial. Take init out of tune.recipe.")
    for each in (settings, *(recipe.settings for recipe in recipes_of(settings))):
        check_scalable(each.train)
