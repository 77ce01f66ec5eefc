"""One model's arms: sized to its budget, with the keys that name their runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from actbench.activations import Activation, sample_shape
from actbench.config import TrainSettings
from actbench.data import Dataset
from actbench.errors import InputError, brief, concerning
from actbench.models import PLAIN, Budget, Hyperparameters, Match, ModelConfig, ModelSpec, Network, choose_rule
from actbench.records import Arm, Trial, digest
from actbench.study.candidates import Candidate, trial_points
from actbench.study.length import in_steps
from actbench.study.limits import check_limits
from actbench.study.mends import mends_of
from actbench.study.plugin_checks import check_loss, check_metrics, check_optimizer, counted_loss
from actbench.study.smoothness import input_derivative_order, smoothness_warnings
from actbench.study.suitability import check_behaviour, check_kind, model_warnings
from actbench.study.training_setup import TrainingSetup
from actbench.study.variants import Variant
from actbench.tasks.losses import Objective
from actbench.tasks.scoring import Scorer
from actbench.training import packing
from actbench.training.optimizers import Optimizer
from actbench.training.workload import REVISION, Job, Workload
from actbench.usercode import at_line

_NO_ACTIVATION = Candidate("none", PLAIN, baseline=False, ranges={})


@dataclass(frozen=True)
class PlannedArm:
    record: Arm
    dataset: Dataset
    setups: dict[str, tuple[Workload, Hyperparameters]]
    """By trial key. Trials share one workload, unless they differ in what must be a constant of the program."""
    specs: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each key as it is made from the config and the source text, the digest of the config's part alone."""

    @property
    def scorer(self) -> Scorer:
        return self.setups[self.record.swap.key][0].scorer

    def job(self, trial: Trial, seed: int, reported: bool = True) -> tuple[Workload, Job]:
        workload, hyperparameters = self.setups[trial.key]
        return workload, Job(trial.run_id(seed), seed, trial.learning_rate, hyperparameters, reported, trial.signature)


class ArmPlanner:
    """Plans the arms of one model in one variant."""

    def __init__(self, variant: Variant, setup: TrainingSetup, index: int, model: ModelSpec, dataset: Dataset) -> None:
        self.warnings: list[str] = []
        self._variant = variant
        self._setup = setup
        self._index = index
        self._text = variant.settings.models[index]
        self._model = model
        self._dataset = dataset
        self._rule = model.init or variant.settings.init
        rule, _ = choose_rule(self._rule, PLAIN)
        with self._blame(self._text):
            check_kind(model, dataset)
            self._dataset = dataset.for_context(model.context)
            data = self._dataset.training
            self._train = train = in_steps(variant.settings.train, model, data)
        self._objective = Objective(data.task, setup.loss, train.label_smoothing)
        with concerning("data.metrics"):
            self._scorer = Scorer.of(data.task, setup.metrics)
            check_metrics(self._scorer, data)
        with self._blame(self._text):
            self._written = ModelConfig(model, PLAIN, rule, data.in_shape, data.task.out_dim, train.dtype)
            budget = functools.partial(Budget, self._written, train.batch_size, train.steps, variant.settings.budget)
            self._budget, self._derivative_order = budget(), 0
            check_behaviour(self._written, self._budget.reference, data, train.batch_size)
            self.warnings += [f"{self._text} {warning}" for warning in model_warnings(self._written, train)]
            if setup.loss:  # Only now that the model is known to be sound can a fault be blamed on the loss.
                network = Network(self._written)
                check_loss(setup.loss, network, data, train.batch_size)
                self._budget = budget(counted_loss(self._objective, data))
                self._derivative_order = input_derivative_order(self._objective, network, data, train.batch_size)

    def arms(self, candidates: list[Candidate]) -> list[PlannedArm]:
        arms = []
        for candidate in candidates if self._model.family.has_sites else [_NO_ACTIVATION]:
            with self._blame(f"{candidate.text} in {self._text}"):
                arms.append(self._arm(candidate))
            if self._setup.loss and candidate is not _NO_ACTIVATION:
                name, loss = arms[-1].record.name, self._setup.loss.plugin.name
                self.warnings += smoothness_warnings(name, candidate.activation, loss, self._derivative_order)
        return arms

    def _arm(self, candidate: Candidate) -> PlannedArm:
        settings, activation = self._variant.settings, candidate.activation
        rule, note = choose_rule(self._rule, activation)
        unsized, setup = dataclasses.replace(self._written, activation=activation, init=rule), self._setup
        data, train = self._dataset.training, self._train
        if setup.loss and activation.definition.source:  # A user's derivative rule may not allow what the loss does.
            check_loss(setup.loss, Network(unsized), data, train.batch_size)
        match = self._budget.match(unsized)
        train = stretched(train, match.steps)
        shared = Workload(match.model_config, match.counts, data, train, self._objective, self._scorer, setup.optimizer)
        shared = dataclasses.replace(shared, mends=mends_of(shared))
        if setup.optimizer:
            network = Network(match.model_config)
            check_optimizer(setup.optimizer, Optimizer.of(network, train, setup.optimizer), network)
        packing.require_room(shared, settings.execution)
        check_limits(shared, settings)
        setups, specs = {}, {}

        def keyed(identity: dict[str, Any]) -> str:
            specs[key := digest(identity)] = digest(
                _without_sources(identity, {source.digest for source in shared.sources})
            )
            return key

        def trial(rate: float, knobs: dict[str, float]) -> Trial:
            tuned = activation.with_knobs(knobs) if knobs else activation
            workload = self._workload_at(shared, tuned)
            key = keyed(_identity(workload, tuned) | {"learning_rate": rate})
            setups[key] = (workload, workload.model_config.hyperparameters(tuned))
            return Trial(key=key, learning_rate=rate, knobs=knobs)

        swap = trial(settings.train.learning_rate, {})
        trials = tuple(trial(*point) for point in trial_points(candidate, settings.tune))
        record = self._record(candidate, match, keyed(_identity(shared, activation)), swap, trials, note)
        return PlannedArm(record, self._dataset, setups, specs)

    def _workload_at(self, shared: Workload, tuned: Activation) -> Workload:
        model_config = shared.model_config
        if tuned is model_config.activation:
            return shared
        rule, _ = choose_rule(self._rule, tuned)
        if model_config.traced_knobs and rule == model_config.init:
            return shared
        return dataclasses.replace(shared, model_config=dataclasses.replace(model_config, activation=tuned, init=rule))

    def _record(
        self, candidate: Candidate, match: Match, cost_key: str, swap: Trial, trials: tuple, note: str | None
    ) -> Arm:
        model_config, is_reference = match.model_config, candidate is _NO_ACTIVATION
        return Arm(
            ablation=self._variant.name,
            model=self._text,
            activation=candidate.text,
            model_index=self._index,
            model_key=model_key(self._model),
            activation_key=candidate.key,
            cost_key=cost_key,
            baseline=candidate.baseline,
            reference=is_reference,
            in_shape=model_config.in_shape,
            out_dim=model_config.out_dim,
            width=model_config.model.width,
            layer_widths=model_config.model.layer_widths,
            params=match.counts.params,
            flops=match.counts.flops,
            mismatch=match.mismatch,
            params_mismatch=match.params_mismatch,
            flops_mismatch=match.flops_mismatch,
            steps=match.steps,
            init=model_config.init,
            notes=tuple(_notes(self._model, match, note)),
            swap=swap,
            trials=trials,
            shape=None if is_reference else sample_shape(candidate.activation),
            formula=candidate.activation.definition.written,
            given_name=candidate.activation.name,
        )

    @contextlib.contextmanager
    def _blame(self, subject: str) -> Iterator[None]:
        """Whatever a user's model raises while it is traced is bad input."""
        source = self._model.family.source
        with concerning(subject):
            try:
                yield
            except InputError:
                raise
            except Exception as error:
                if source is None:
                    raise
                line = at_line(source.file, error)
                place = f"{source.file}{line}: " if line else ""
                shape = self._dataset.training.in_shape
                raise InputError(f"{place}{brief(error)} (an example has shape {shape})") from error


def _notes(written: ModelSpec, match: Match, about_init: str | None) -> Iterator[str]:
    """The ways in which the arm departs from the study's rules."""
    _, usage = match.model_config.abstract_model
    if not usage.projections:
        yield "the model initialises its own weights"
    elif about_init:
        yield about_init
    if (widths := match.model_config.model.layer_widths) != written.layer_widths:
        yield f"matched layer by layer: widths {', '.join(map(str, widths))}"
    if usage.alpha_dropout:
        yield "own recipe: alpha dropout"
    if (
        match.model_config.dtype != "float32"
        and (share := match.counts.float32_flops / max(match.counts.flops, 1)) > 0.25
    ):
        yield f"{share:.0%} of its FLOPs stay float32"


def model_key(model: ModelSpec) -> str:
    return digest([model.identity, model.init])


def _identity(workload: Workload, activation: Activation) -> dict[str, Any]:
    """All that decides a run's result, except for its learning rate and seed."""
    train = workload.train.model_dump(exclude_defaults=True, exclude={"learning_rate", "checkpoint_seconds"})
    plugins = {"optimizer": workload.own_optimizer, "loss": workload.objective.plugin}
    metrics = workload.scorer.identity
    return {
        "revision": REVISION,
        "model": workload.model_config.model.identity,
        "activation": activation.identity,
        "init": workload.model_config.init,
        "train": train | {key: plugin.identity for key, plugin in plugins.items() if plugin},
        "data": workload.data.fingerprint,
        **({"metrics": metrics} if metrics else {}),
    }


def _without_sources(identity: Any, digests: set[str]) -> Any:
    if isinstance(identity, dict):
        return {key: _without_sources(value, digests) for key, value in identity.items()}
    return None if isinstance(identity, str) and identity in digests else identity


def stretched(train: TrainSettings, steps: int) -> TrainSettings:
    """The same schedule, and as many evaluations to select from, over another number of steps."""
    if steps == train.steps:
        return train
    changes = {"steps": steps}
    if train.warmup_steps:
        changes["warmup_steps"] = train.warmup_steps * steps // train.steps
    if train.eval_every:
        changes["eval_every"] = -(-train.eval_every * steps // train.steps)
    return train.model_copy(update=changes)
