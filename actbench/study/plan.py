"""Turns a config into a plan. Every check of the input happens here, before anything is written or trained."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from actbench.analysis.cells import StageRun
from actbench.config import Config, Settings
from actbench.config.defaults import KEYS
from actbench.errors import InputError, concerning, unknown
from actbench.lab import vet
from actbench.models import ModelSpec
from actbench.plugins import forget_results, own_names
from actbench.records import Arm, DataSummary, GroupKey, Manifest, RunSpec
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.study import data_use
from actbench.study.arms import ArmPlanner, PlannedArm, model_key
from actbench.study.facts import with_any_data, with_data, with_defaults
from actbench.study.models import check_rules, model_in
from actbench.study.recipes import TrainingSetup
from actbench.study.reuse import Keys
from actbench.study.suitability import with_own_gates
from actbench.study.sweep import Candidate, Variant, check_rising, resolve_candidates, variants
from actbench.target import Target
from actbench.tasks.scoring import OWN_METRICS
from actbench.translation import Imports


@dataclass(frozen=True)
class Plan:
    """A study that is ready to run.

    Attributes:
        manifest: What the folder records of the plan, which is enough to name every run without JAX.
        arms: The manifest's arms in the same order, each with what training needs.
        target: The devices that the limits were checked against, and that programs are built for.
        config: The config with all its defaults resolved.
    """

    manifest: Manifest
    arms: tuple[PlannedArm, ...]
    target: Target
    config: Config

    @property
    def root(self) -> Path:
        return self.config.root

    @property
    def specs(self) -> dict[str, RunSpec]:
        """The spec behind each key of the plan."""
        return {key: spec for arm in self.arms for key, spec in arm.specs.items()}

    def arm_of(self, run: StageRun) -> PlannedArm:
        """Return the arm that a run belongs to."""
        return self._arms[run.arm.group_key, run.arm.activation]

    @functools.cached_property
    def _arms(self) -> dict[tuple[GroupKey, str], PlannedArm]:
        return {(arm.record.group_key, arm.record.activation): arm for arm in self.arms}


class _Sweep:
    """The activations, models and training setups that a config names. Resolving them needs no data."""

    def __init__(self, config: Config, task: str | None, candidates: list[Candidate]) -> None:
        self.candidates = candidates
        every = variants(config.settings)
        self.variants = [(each, _models(each, every, config, task), _setup(each)) for each in every]


@fixed_settings()
def make_plan(
    config: Config,
    folder: StudyFolder | None = None,
    *,
    target: Target | None = None,
    candidates: list[Candidate] | None = None,
    needs_data: bool = True,
) -> Plan:
    """Check a config, load its data, match its budgets and name its runs. Nothing is written.

    Args:
        config: The user's config.
        folder: The folder that the runs go into. Its defaults, keys and timings apply. None stands for a new folder.
        target: The devices to plan for, by default those of this machine.
        candidates: Activations that stand in for those of the config.
        needs_data: False lets tokens stand in for a language model's missing data. Such a plan can only be costed.
    """
    config = with_defaults(config, folder)
    target = target or Target.local()
    if own_names() & set(re.findall(r"\w+", config.settings.model_dump_json())):
        # What a user's function reads, such as a global, may have changed since it was last traced.
        jax.clear_caches()
        forget_results()
    # Names are checked before the data is read, so that a typing error shows at once.
    imports = Imports(config.root, config.imports)
    sweep = _Sweep(config, None, candidates or resolve_candidates(config.settings, imports))
    functions = (part for each in sweep.candidates for part in each.assignment.reduced.parts.values())
    warnings = [*imports.warnings, *(warning for function in functions for warning in vet(function))]
    config = replace(config, imports=imports.used)  # Planning it again must not import a file that has changed since.
    config, dataset = with_data(config, target) if needs_data else with_any_data(config, target)
    sweep = _Sweep(config, dataset.training.task.name, sweep.candidates)

    if candidates is None:
        every = [model for _, models, _ in sweep.variants for model in models]
        sweep.candidates, damaged = with_own_gates(sweep.candidates, every, config.settings)
        warnings += damaged

    keys, planners, arms = Keys(folder, config.settings.execution), {}, {}
    warnings = [*dataset.warnings, *warnings]
    for variant, models, setup in sweep.variants:
        with concerning(variant.subject):
            for index, model in enumerate(models):
                group_key = GroupKey(variant.name, variant.rung, index)
                planners[group_key] = ArmPlanner(variant, setup, index, model, dataset, target)
                arms[group_key] = planners[group_key].arms(sweep.candidates, keys)
                warnings += planners[group_key].warnings
            _check_against_data(variant.settings, arms[group_key][-1])
        warnings += [*_recipe_warnings(variant, models, sweep.candidates), *setup.warnings(variant.settings.train)]
    manifest = Manifest(
        settings=config.settings,
        given=tuple(key for key in KEYS if key in config.given),
        data=_summary(config.settings, next(iter(arms.values()))[0]),
        arms=tuple(arm.record for group in arms.values() for arm in group),
        own_optimizer=sweep.variants[0][2].optimizer is not None,
        imports=imports.used,
    )
    # A step time is measured at the written number of steps, and then sets the steps of the arm's runs.
    for group_key, ratios in _time_ratios(manifest, folder.step_time_ratios() if folder else {}):
        arms[group_key] = planners[group_key].arms(sweep.candidates, keys, ratios)
    planned = tuple(arm for group in arms.values() for arm in group)
    manifest = manifest.model_copy(update={"arms": tuple(arm.record for arm in planned)})
    check_rising(manifest)
    plan = Plan(manifest, planned, target, config)
    warnings += [*data_use.data_warnings(planned), *_idle_ablations(manifest.arms)]
    warnings += keys.warnings(manifest, plan.specs)
    return replace(plan, manifest=manifest.model_copy(update={"warnings": tuple(dict.fromkeys(warnings))}))


def _time_ratios(manifest: Manifest, measured: Mapping[str, float]) -> Iterator[tuple[GroupKey, dict[str, float]]]:
    """Yield each comparison group whose arms have all been timed, with their ratios by the activation's key."""
    for group_key, arms in manifest.groups().items():
        keys = {arm.activation_key: manifest.timing_key(arm) for arm in arms if arm.timing}
        if keys and all(key in measured for key in keys.values()):
            yield group_key, {activation: measured[key] for activation, key in keys.items()}


def reopen(folder: StudyFolder, planner: Callable[[Config, StudyFolder], Plan] = make_plan) -> Plan:
    """Return the plan of the folder's latest config, whose plugins and training data must be as they were."""
    manifest, errors = folder.manifest(), []
    if any(arm.timing == "measured" for arm in manifest.arms) and not folder.step_time_ratios():
        raise InputError(
            f"{folder.path / 'paces.json'} is missing. It held the step times that set each arm's steps. Restore it, "
            "or run the study's config again, which measures them anew and trains again."
        )
    for root in dict.fromkeys(folder.roots()):
        try:
            plan = planner(folder.config(root), folder)
        except InputError as error:
            errors.append(error)
            continue
        if [arm.swap.key for arm in plan.manifest.arms] == [arm.swap.key for arm in manifest.arms]:
            return plan
        is_same_data = plan.manifest.data.fingerprint == manifest.data.fingerprint
        changed = "a plugin's or an arm's code" if is_same_data else "the training data"
        cause = f"{changed} has changed since {folder.path} was trained"
        if fault := next((arm.fault for arm in folder.read().manifest.arms if arm.fault), None):
            cause = f"{folder.path} was trained by an earlier version, which {fault}"
        errors.insert(0, InputError(f"{cause}. Run its config again."))
    raise errors[0]


def _setup(variant: Variant) -> TrainingSetup:
    with concerning(variant.subject):
        return TrainingSetup.of(variant.settings)


def _models(variant: Variant, every: list[Variant], config: Config, task: str | None) -> list[ModelSpec]:
    found: dict[str, tuple[str, ModelSpec]] = {}
    for index, text in enumerate(variant.settings.models):
        with concerning(f"{variant.subject or 'models'}: {text}"):
            spec = model_in(variant, index, every, config.root, config.defaults, task)
        if (key := model_key(spec)) in found:
            raise InputError(f"models has a duplicate: {found[key][0]!r} and {text!r} are the same model")
        found[key] = (text, spec)
    models = [spec for _, spec in found.values()]
    check_rules(variant, models)
    return models


def _check_against_data(settings: Settings, arm: PlannedArm) -> None:
    data, metrics = arm.dataset.training, arm.scorer.names
    for key, metric in (
        ("decision.metric", settings.decision.metric),
        ("train.select_metric", settings.train.select_metric),
    ):
        if metric is not None and metric not in metrics:
            if metric == "bits_per_byte" and data.task.name == "language" and not data.task.optional_metrics:
                raise InputError(
                    f"{key}: {metric} needs the bytes of the text. Give the text as data.source, or name the tokens' "
                    "data.tokenizer if that is a byte-level one."
                )
            if OWN_METRICS.is_named_by(metric) or metric in data.task.optional_metrics:
                raise InputError(f"{key}: {metric} is not measured. Add it to data.metrics, spelled the same way.")
            raise InputError(f"{key}: {unknown(f'{data.task.name} metric', metric, metrics)}")
    if data.val is None and (settings.tune.learning_rates or settings.train.select == "best"):
        raise InputError(
            "there is no validation split to select on. Set data.val_fraction above 0, "
            "or empty tune.learning_rates and set train.select='last'."
        )
    data.check_augment(settings.train.augment)
    data_use.check_validation(arm)


def _summary(settings: Settings, arm: PlannedArm) -> DataSummary:
    dataset, data, scorer = arm.dataset, arm.dataset.training, arm.scorer
    return DataSummary(
        source=settings.data.source,
        task=data.task.name,
        metrics=scorer.names,
        own_metrics=scorer.directions,
        n_train=len(data.train),
        n_val=len(data.val or ()),
        n_test=len(dataset.test or ()),
        fingerprint=data.fingerprint,
        test_fingerprint=dataset.test_fingerprint,
        constant_val=data_use.constant_val(scorer, data, arm.workload.train.score_examples),
        tokens=data_use.token_counts(dataset),
        split=dataset.split_note,
        test_unit=dataset.test_unit,
    )


def _recipe_warnings(variant: Variant, models: list[ModelSpec], candidates: list[Candidate]) -> Iterator[str]:
    """Warn of a self-normalising activation, which asks for alpha dropout, outside a plain dense stack."""
    for candidate in candidates:
        for text, model in zip(variant.settings.models, models, strict=True):
            is_plain = model.family.name == "mlp" and model.arguments.get("norm") in (None, "none")
            hidden = candidate.assignment.hidden
            is_plain = is_plain and not model.arguments.get("skip") and not any(each.gated for each in hidden)
            if any(each.definition.recipe.alpha_dropout for each in hidden) and model.family.has_sites and not is_plain:
                yield (
                    f"{candidate.text} is used outside its assumptions in {text}: it normalises itself only in a plain "
                    "stack of dense layers, without gates, skips or normalisation layers."
                )


def _idle_ablations(arms: tuple[Arm, ...]) -> Iterator[str]:
    keys: dict[str | None, set[str]] = {}
    for arm in arms:
        keys.setdefault(arm.ablation, set()).update(trial.key for trial in (arm.swap, *arm.trials))
    for name in keys:
        if name is not None and keys[name] == keys[None]:
            yield f"The ablation {name!r} changes nothing: its runs are the study's own."
