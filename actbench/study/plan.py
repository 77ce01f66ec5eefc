"""From settings to a plan. Every check of the input happens here, before anything is written or trained."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from actbench.config import Config, DecisionSettings, Settings
from actbench.data import load_dataset
from actbench.errors import InputError, concerning, unknown
from actbench.lab import vet
from actbench.models import ModelSpec, resolve_model
from actbench.plugins import forget_results, own_names
from actbench.records import Arm, DataSummary, Manifest, Place
from actbench.runtime import configure_jax, fixed_settings
from actbench.store import StudyFolder
from actbench.store.paces import read_paces
from actbench.study import data_use
from actbench.study.arms import ArmPlanner, PlannedArm, model_key
from actbench.study.recipes import TrainingSetup
from actbench.study.reuse import asks_nothing_new, reusing
from actbench.study.sweep import Candidate, Variant, check_rising, resolve_candidates, variants
from actbench.target import Target
from actbench.tasks.scoring import OWN_METRICS

Paces = Mapping[Place, Mapping[str, float]]
"""Where time is matched and has been measured: each step time over the first baseline's, by the activation's key."""


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    arms: tuple[PlannedArm, ...]
    """In the order of the manifest's."""
    target: Target
    """The devices that its limits were checked against, and that its programs are built for."""
    root: Path
    script: Path | None = None
    """The config file, if it defines code that the study uses."""

    @property
    def config(self) -> Config:
        return Config(self.manifest.settings, self.root, self.script)


@fixed_settings()
def make_plan(
    config: Config,
    candidates: list[Candidate] | None = None,
    mended: bool = True,
    paces: Paces | None = None,
    target: Target | None = None,
) -> Plan:
    """`candidates` stand in for the config's activations. Unless `mended`, data is read as for format 1."""
    settings = config.settings
    configure_jax(settings.execution)
    config.load_plugins()
    target = target or Target.local()
    if own_names() & set(re.findall(r"\w+", settings.model_dump_json())):
        # What a user's function reads, such as a global, may have changed since it was last traced.
        jax.clear_caches()
        forget_results()
    # Names are checked before the data is read, so that a typing error shows at once.
    candidates = candidates or resolve_candidates(settings)
    resolved = [(variant, _models(variant, config.root), _setup(variant)) for variant in variants(settings)]
    warnings = [warning for candidate in candidates for warning in vet(candidate.activation)]
    accelerator_bytes = None if target.is_cpu else target.memory_bytes
    dataset = load_dataset(settings.data, config.root, mended=mended, accelerator_bytes=accelerator_bytes)
    arms: list[PlannedArm] = []
    for variant, specs, setup in resolved:
        with concerning(variant.subject):
            for index, spec in enumerate(specs):
                planner = ArmPlanner(variant, setup, index, spec, dataset, target)
                arms += planner.arms(candidates, (paces or {}).get(Place(variant.name, variant.rung, index)))
                warnings += planner.warnings
            _check_against_data(variant.settings, arms[-1])
        warnings += [*_recipe_warnings(variant, specs, candidates), *setup.warnings(variant.settings.train)]
    arms = list(map(data_use.with_passes, arms))
    warnings += data_use.data_warnings(arms)
    records = tuple(arm.record for arm in arms)
    manifest = Manifest(
        settings=settings,
        data=_summary(settings, arms[0]).model_copy(update={"mended": mended}),
        arms=records,
        own_optimizer=resolved[0][2].optimizer is not None,
        warnings=tuple(dict.fromkeys([*dataset.warnings, *warnings, *_idle_ablations(records)])),
    )
    check_rising(manifest)
    manifest = manifest.model_copy(update={"warnings": (*manifest.warnings, *_margin_warnings(manifest))})
    return Plan(manifest, tuple(arms), target, config.root, config.script)


def plan_for(folder: StudyFolder, config: Config) -> Plan:
    """The plan of a config whose runs go into this folder."""
    folder.check_usable()
    stored = folder.manifest() if folder.exists() else None
    plan = _at_written_steps(folder, config, stored)
    if paces := _paces(plan.manifest, read_paces(folder.path)):
        return in_folder(make_plan(config, mended=plan.manifest.data.mended, paces=paces), folder, stored)
    return plan


def _paces(manifest: Manifest, known: Mapping[str, float]) -> Paces:
    """Those of the places in which every arm has been timed."""
    found = {}
    for place, arms in manifest.places().items():
        keys = {arm.activation_key: manifest.pace_key(arm) for arm in arms if arm.timing}
        if keys and all(key in known for key in keys.values()):
            found[place] = {activation: known[key] for activation, key in keys.items()}
    return found


def _at_written_steps(folder: StudyFolder, config: Config, stored: Manifest | None) -> Plan:
    if stored is None or stored.data.mended or stored.settings.data != config.settings.data:
        return in_folder(make_plan(config), folder, stored)
    try:
        plan = make_plan(config)
    except InputError:
        if older := _as_first_read(folder, config, stored):
            return older
        raise
    is_same = _fingerprints(plan.manifest) == _fingerprints(stored)
    return (None if is_same else _as_first_read(folder, config, stored)) or in_folder(plan, folder, stored)


def in_folder(plan: Plan, folder: StudyFolder, stored: Manifest | None = None) -> Plan:
    """The plan with the keys under which this folder holds its runs. `stored` is the folder's latest manifest."""
    return Plan(*reusing(plan.manifest, plan.arms, folder, stored), plan.target, plan.root, plan.script)


def _as_first_read(folder: StudyFolder, config: Config, stored: Manifest) -> Plan | None:
    """An older folder's unchanged study keeps its data as that version read it, even where today's reading differs."""
    try:
        plan = in_folder(make_plan(config, mended=False), folder, stored)
    except InputError:
        return None
    if _fingerprints(plan.manifest) != _fingerprints(stored) or not asks_nothing_new(plan.manifest, folder, stored):
        return None
    warning = (
        f"An earlier version misread {config.settings.data.source}, and these runs keep its reading. To correct "
        "them, run the config in a new folder."
    )
    return replace(plan, manifest=plan.manifest.model_copy(update={"warnings": (*plan.manifest.warnings, warning)}))


def _fingerprints(manifest: Manifest) -> tuple[str, str | None]:
    return manifest.data.fingerprint, manifest.data.test_fingerprint


def reopen(folder: StudyFolder, planner: Callable[[StudyFolder, Config], Plan] = plan_for) -> Plan:
    """The plan of the folder's latest config, whose plugins and training data must be as they were."""
    manifest, errors = folder.manifest(), []
    for root in dict.fromkeys(folder.roots()):
        try:
            plan = planner(folder, Config(manifest.settings, root, folder.script(root)).with_script_run())
        except InputError as error:
            errors.append(error)
            continue
        if [arm.swap.key for arm in plan.manifest.arms] == [arm.swap.key for arm in manifest.arms]:
            return plan
        changed = (
            "the training data"
            if plan.manifest.data.fingerprint != manifest.data.fingerprint
            else "a plugin's or an arm's code"
        )
        errors.insert(0, InputError(f"{changed} has changed since {folder.path} was trained. Run its config again."))
    raise errors[0]


def _setup(variant: Variant) -> TrainingSetup:
    with concerning(variant.subject):
        return TrainingSetup.of(variant.settings)


def _models(variant: Variant, root: Path) -> list[ModelSpec]:
    found: dict[str, tuple[str, ModelSpec]] = {}
    for text in variant.settings.models:
        with concerning(f"{variant.subject or 'models'}: {text}"):
            spec = resolve_model(text, variant.model_changes, root)
        if (key := model_key(spec)) in found:
            raise InputError(f"models has a duplicate: {found[key][0]!r} and {text!r} are the same model")
        found[key] = (text, spec)
    return [spec for _, spec in found.values()]


def _check_against_data(settings: Settings, arm: PlannedArm) -> None:
    data, metrics = arm.dataset.training, arm.scorer.names
    for key, metric in (
        ("decision.metric", settings.decision.metric),
        ("train.select_metric", settings.train.select_metric),
    ):
        if metric is not None and metric not in metrics:
            if metric == "bits_per_byte" and data.task.name == "language" and not data.task.optional_metrics:
                raise InputError(f"{key}: {metric} needs the bytes of the text. Name the tokens' data.tokenizer.")
            if OWN_METRICS.is_named_by(metric) or metric in ("macro_f1", *data.task.optional_metrics):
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
        constant_val=data_use.constant_val(scorer, data),
        tokens=data_use.token_counts(dataset),
    )


def _recipe_warnings(variant: Variant, models: list[ModelSpec], candidates: list[Candidate]) -> Iterator[str]:
    """An activation that asks for alpha dropout normalises itself, which holds in a plain dense stack only."""
    for candidate in candidates:
        for text, model in zip(variant.settings.models, models, strict=True):
            is_plain = model.family.name == "mlp" and model.arguments.get("norm") in (None, "none")
            is_plain = is_plain and not model.arguments.get("skip") and not candidate.activation.gated
            if candidate.activation.definition.recipe.alpha_dropout and model.family.has_sites and not is_plain:
                yield (
                    f"{candidate.text} is used outside its assumptions in {text}: it normalises itself only in a plain "
                    "stack of dense layers, without gates, skips or normalisation layers."
                )


def _margin_warnings(manifest: Manifest) -> Iterator[str]:
    """The default margin is half a point of a score that lies between 0 and 1."""
    default, is_own = DecisionSettings().margin, manifest.metric in manifest.data.own_metrics
    is_share = manifest.metric in ("accuracy", "auc", "macro_f1") and not is_own
    has_candidates = any(not (arm.baseline or arm.reference) for arm in manifest.arms)
    if manifest.settings.decision.margin == default and has_candidates and not is_share:
        yield (
            f"decision.margin is at its default, {default}, which suits accuracy and may not suit {manifest.metric}. "
            'Before you look at the test set, give the smallest difference that matters, as a number or as "1%".'
        )


def _idle_ablations(arms: tuple[Arm, ...]) -> Iterator[str]:
    keys: dict[str | None, set[str]] = {}
    for arm in arms:
        keys.setdefault(arm.ablation, set()).update(trial.key for trial in (arm.swap, *arm.trials))
    for name in keys:
        if name is not None and keys[name] == keys[None]:
            yield f"The ablation {name!r} changes nothing: its runs are the study's own."
