"""Plans the arms of one model: it sizes each to the budget, resolves its trials, and has them named."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from actbench.activations import Activation, Assignment, sample_shape
from actbench.config import TrainSettings
from actbench.data import Dataset, TrainingData
from actbench.data.tokens.stand_in import StandInData
from actbench.errors import InputError, brief, concerning
from actbench.models import PLAIN, Budget, Match, ModelConfig, ModelSpec, Network, choose_rule
from actbench.models.budget import reference_of
from actbench.models.placement import arm_rule, uneven_shares
from actbench.plugins import at_line
from actbench.records import Arm, Part, RunSpec, Trial, digest
from actbench.records.manifest import Formula
from actbench.study.evaluation_share import within_share
from actbench.study.plugin_checks import (
    check_loss,
    check_metrics,
    check_optimizer,
    counted_loss,
    input_derivative_order,
    smoothness_warnings,
)
from actbench.study.recipes import RecipeSettings, SharedPrograms, TrainingSetup, described, recipe_at, recipes_of
from actbench.study.reuse import Keys
from actbench.study.specs import PlannedTrial, Resolver, forward_behaviour, function_digest, tracer
from actbench.study.suitability import check_behaviour, check_kind, check_limits, check_patience, model_warnings
from actbench.study.sweep import Candidate, TrialPoint, Variant, trial_points
from actbench.target import Target
from actbench.tasks.heads import Objective
from actbench.tasks.scoring import Scorer
from actbench.training.optimizers import Optimizer
from actbench.training.workload import Job, Workload


def in_steps(train: TrainSettings, model: ModelSpec, data: TrainingData) -> TrainSettings:
    """Return the settings with the length of a run in steps, where the config gives epochs or tokens per parameter.

    The parameters are the active ones of the model as written, embeddings included, so all its arms get the same steps.
    """
    if train.epochs and isinstance(data, StandInData):
        raise InputError("train.epochs needs the data, which is missing. Give train.tokens_per_param or train.steps.")
    if train.tokens_per_param is None:
        return train.in_steps(data.examples_per_epoch)
    if model.context is None:
        raise InputError(
            f"train.tokens_per_param needs text, and this task is {data.task.name}. "
            "Set train.tokens_per_param=None, and give train.steps or train.epochs."
        )
    written = ModelConfig(model, PLAIN, "lecun", data.in_shape, data.task.out_dim)
    return train.in_steps(Network(reference_of(written)).active_size / model.context)


_NO_ACTIVATION = Candidate("none", PLAIN, baseline=False, ranges={})


@dataclass(frozen=True)
class PlannedArm:
    """An arm as the manifest records it, with all that training needs for its runs."""

    record: Arm
    dataset: Dataset
    trials: Mapping[str, PlannedTrial]
    """The arm's trials, by key."""
    programs: SharedPrograms

    @property
    def workload(self) -> Workload:
        """The workload of the swap stage, which has the config's settings as they are written."""
        return self.trials[self.record.swap.key].workload

    @property
    def scorer(self) -> Scorer:
        return self.workload.scorer

    @property
    def specs(self) -> dict[str, RunSpec]:
        """The spec behind each of the arm's keys, that of its cost included."""
        cost = self.trials[self.record.swap.key].at_any_rate()
        return {key: trial.spec for key, trial in {**self.trials, self.record.cost_key: cost}.items()}

    def job(self, trial: Trial, seed: int, reported: bool = True) -> tuple[Workload, Job]:
        """Return the workload to compile for a run, and the arguments that make it that run.

        Trials share one workload, unless they differ in something that must be a constant of the program.
        """
        planned = self.trials[trial.key]
        workload, recipe = self.programs(planned.workload)
        return workload, Job(
            trial.run_id(seed), seed, trial.learning_rate, planned.hyperparameters, reported, trial.signature, recipe
        )


class ArmPlanner:
    """Plans the arms of one model in one variant."""

    def __init__(
        self, variant: Variant, setup: TrainingSetup, index: int, model: ModelSpec, dataset: Dataset, target: Target
    ) -> None:
        self._target = target
        self.warnings: list[str] = []
        self._variant = variant
        self._setup = setup
        self._index = index
        self._text = variant.settings.models[index]
        self._model = model
        self._recipes = recipes_of(variant.settings)
        self._dataset = dataset
        self._rule = model.init or variant.settings.init
        rule, _ = choose_rule(self._rule, PLAIN)
        with self._blame(self._text):
            check_kind(model, dataset)
            self._dataset = dataset.for_context(model.context)
            data = self._dataset.training
            train = in_steps(variant.settings.train, model, data)
        self._objective = Objective(data.task, setup.loss, train.label_smoothing)
        with concerning("data.metrics"):
            self._scorer = Scorer.of(data.task, setup.metrics)
            check_metrics(self._scorer, data)
        with self._blame(self._text):
            self._written = ModelConfig(model, PLAIN, rule, data.in_shape, data.task.out_dim, train.dtype)
            budget = functools.partial(
                Budget,
                self._written,
                train.batch_size,
                train.steps,
                variant.settings.budget.sizes,
                is_rung=bool(variant.rung),
            )
            self._budget, self._derivative_order = budget(), 0
            check_behaviour(self._written, self._budget.reference, data, train.batch_size, not target.card)
            self._has_statistics = any(leaf.is_statistic for leaf in Network(self._written).leaves)
            self._train = self._resolved(train)
            self.warnings += [f"{self._text} {warning}" for warning in model_warnings(self._written, train)]
            if setup.loss:  # Only now that the model is known to be sound can a fault be blamed on the loss.
                network = Network(self._written)
                check_loss(setup.loss, network, data, train.batch_size)
                self._budget = budget(counted_loss(self._objective, data))
                self._derivative_order = input_derivative_order(self._objective, network, data, train.batch_size)
        self.warnings += check_patience(variant.settings, self._train, data, bool(variant.rung))

    def arms(
        self, candidates: list[Candidate], keys: Keys, time_ratios: Mapping[str, float] | None = None
    ) -> list[PlannedArm]:
        """Plan the model with each activation.

        Args:
            candidates: The study's activations.
            keys: Names the trials for the study's folder.
            time_ratios: Where time is matched and has been measured, each step time over the first baseline's, by the
                activation's key.
        """
        arms = []
        for candidate in candidates if self._model.family.has_sites else [_NO_ACTIVATION]:
            with self._blame(f"{candidate.text} in {self._text}"):
                arms.append(self._arm(candidate, keys, time_ratios))
            if self._setup.loss and candidate is not _NO_ACTIVATION:
                name, loss = arms[-1].record.name, self._setup.loss.plugin.name
                for function in candidate.assignment.reduced.parts.values():
                    self.warnings += smoothness_warnings(name, function, loss, self._derivative_order)
        return arms

    def _resolved(self, train: TrainSettings) -> TrainSettings:
        """Return the settings with their length in steps, and with the evaluations that `train.eval_share` allows."""
        variant, model, data = self._variant, self._model, self._dataset.training
        study = None if variant.rung else in_steps((variant.ablated or variant.settings).train, model, data)
        return within_share(in_steps(train, model, data), data, study, self._has_statistics)

    def _arm(self, candidate: Candidate, keys: Keys, time_ratios: Mapping[str, float] | None) -> PlannedArm:
        settings, activation = self._variant.settings, candidate.activation
        rule, notes = arm_rule(self._rule, activation)
        assignment = candidate.assignment.reduced
        has_own_code = any(each.definition.source for each in assignment.parts.values())
        unsized, setup = dataclasses.replace(self._written, activation=activation, init=rule), self._setup
        data, train = self._dataset.training, self._train
        if setup.loss and has_own_code:  # A user's derivative rule may not allow what the loss does.
            check_loss(setup.loss, Network(unsized), data, train.batch_size)
        match = self._budget.match(unsized)
        is_timed = settings.budget.match == "time" and candidate is not _NO_ACTIVATION
        if is_timed and time_ratios:
            match = dataclasses.replace(match, steps=max(1, round(match.steps / time_ratios[candidate.key])))
        train = stretched(train, match.steps)
        shared = Workload(
            match.model_config, match.counts, data, train, self._objective, self._scorer, self._target, setup.optimizer
        )
        if setup.optimizer:
            network = Network(match.model_config)
            check_optimizer(setup.optimizer, Optimizer.of(network, train, setup.optimizer), network)
        check_limits(shared, settings)
        tuned = trial_points(candidate.ranges, settings.tune, self._train)
        points = [TrialPoint(settings.train.learning_rate, {}, {}), *tuned]
        planned = self._trials(shared, activation, points)
        shape = None if candidate is _NO_ACTIVATION else sample_shape(assignment.hidden[0])
        trial_keys, cost_key = keys.of_arm(planned, match.counts.params, shape)
        swap, *trials = (
            Trial(key=key, signature=trial.spec.computation.signature, **point._asdict())
            for key, trial, point in zip(trial_keys, planned, points, strict=True)
        )
        config = match.model_config
        is_own = config.model.family.source or has_own_code
        record = Arm(
            ablation=self._variant.name,
            rung=self._variant.rung,
            seed_counts=settings.seed_counts if self._variant.rung else (),
            tokens_per_step=self._model.context and self._model.context * train.batch_size,
            model=self._text,
            activation=candidate.text,
            model_index=self._index,
            model_key=model_key(self._model),
            activation_key=candidate.key,
            cost_key=cost_key,
            baseline=candidate.baseline,
            reference=candidate is _NO_ACTIVATION,
            in_shape=config.in_shape,
            out_dim=config.out_dim,
            width=config.model.width,
            layer_widths=config.model.layer_widths,
            params=match.counts.params,
            active_params=match.counts.active_params if match.counts.active_params < match.counts.params else None,
            flops=match.counts.known_flops,
            mismatch=match.mismatch,
            params_mismatch=match.params_mismatch,
            flops_mismatch=0 if match.counts.uncounted else match.flops_mismatch,
            steps=match.steps,
            passes=None if isinstance(data, StandInData) else match.steps * train.batch_size / data.examples_per_epoch,
            timing=("measured" if time_ratios else "pending") if is_timed else None,
            init=config.init,
            notes=tuple(_notes(self._model, match, notes)),
            swap=swap,
            trials=tuple(trials),
            shape=shape,
            formula=_formula(assignment),
            parts=() if assignment.sole else tuple(itertools.starmap(_part, assignment.parts.items())),
            given_name=activation.name,
            forward=(tracer(), forward_behaviour(config)) if is_own else None,
            function=function_digest(assignment, candidate.ranges) if has_own_code else None,
        )
        by_key = dict(zip(trial_keys, planned, strict=True))
        return PlannedArm(record, self._dataset, by_key, SharedPrograms.of(settings))

    def _trials(
        self, written: Workload, activation: Activation | Assignment, points: list[TrialPoint]
    ) -> list[PlannedTrial]:
        """Resolve the trial at each point. Trials that can share a compiled program get the same workload."""
        resolver, configs, workloads, found = Resolver(), [written.model_config], [written], []
        for point in points:
            tuned = activation.with_knobs(point.knobs) if point.knobs else activation
            recipe = next((recipe for recipe in self._recipes if recipe.point == point.recipe), None)
            if point.recipe and not recipe:  # It lies beyond a written range.
                self._recipes.append(recipe := recipe_at(self._variant.settings, point.recipe))
            workload = self._workload_at(workloads, self._config_at(configs, tuned, recipe), recipe)
            found.append(resolver.trial(workload, tuned, point.learning_rate))
        return found

    def _config_at(
        self, known: list[ModelConfig], tuned: Activation | Assignment, recipe: RecipeSettings | None
    ) -> ModelConfig:
        """Return the config for these knobs and this recipe. A new one joins `known`, whose first is as written."""
        rule, _ = arm_rule(self._model.init or recipe.settings.init if recipe else self._rule, tuned)
        for config in known:
            if config.init == rule and (config.traced_knobs or config.activation.knobs == tuned.knobs):
                return config
        known.append(dataclasses.replace(known[0], activation=tuned, init=rule))
        return known[-1]

    def _workload_at(self, known: list[Workload], config: ModelConfig, recipe: RecipeSettings | None) -> Workload:
        """Return the workload for this config and this recipe. A new one joins `known`, whose first is as written."""
        written = known[0]
        train = written.train
        if recipe:
            with concerning(f"tune.recipe at {described(recipe.point)}"):
                train = stretched(self._resolved(recipe.settings.train), train.steps)
        for workload in known:
            if workload.model_config is config and workload.train == train:
                return workload
        setup = recipe.setup if recipe else self._setup
        if setup.optimizer and train != written.train:
            network = Network(config)
            check_optimizer(setup.optimizer, Optimizer.of(network, train, setup.optimizer), network)
        objective = Objective(written.data.task, setup.loss, train.label_smoothing)
        known.append(
            dataclasses.replace(
                written, model_config=config, train=train, objective=objective, own_optimizer=setup.optimizer
            )
        )
        return known[-1]

    @contextlib.contextmanager
    def _blame(self, subject: str) -> Iterator[None]:
        """Turn whatever a user's model raises while it is traced into an InputError about the subject."""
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


def _formula(assignment: Assignment) -> Formula | None:
    written = assignment.sole.definition.written if assignment.sole else None
    return written and written.model_copy(update={"name": assignment.name})


def _part(label: str, function: Activation) -> Part:
    name = function.name or function.definition.name
    if function.gated and not (function.definition.gated or function.name):
        name = f"gated({name})"
    return Part(site=label, name=name, shape=sample_shape(function), formula=function.definition.written)


def _notes(written: ModelSpec, match: Match, about_init: list[str]) -> Iterator[str]:
    """Yield the ways in which the arm departs from the study's rules."""
    _, usage = match.model_config.abstract_model
    if not usage.projections:
        yield "the model initialises its own weights"
    else:
        yield from about_init
    yield from uneven_shares(match.model_config.assignment, match.model_config.survey)
    if (widths := match.model_config.model.layer_widths) != written.layer_widths:
        yield f"matched layer by layer: widths {', '.join(map(str, widths))}"
    if usage.alpha_dropout:
        yield "own recipe: alpha dropout"
    if match.counts.uncounted:
        yield f"the FLOPs of its {', '.join(match.counts.uncounted)} cannot be counted"
    elif (
        match.model_config.dtype != "float32"
        and (share := match.counts.float32_flops / max(match.counts.flops, 1)) > 0.25
    ):
        yield f"{share:.0%} of its FLOPs stay float32"


def model_key(model: ModelSpec) -> str:
    return digest([model.identity, model.init])


def stretched(train: TrainSettings, steps: int) -> TrainSettings:
    """Return the settings for another number of steps, with the same schedule and number of evaluations."""
    if steps == train.steps:
        return train
    changes = {"steps": steps}
    if train.warmup_steps:
        changes["warmup_steps"] = train.warmup_steps * steps // train.steps
    if train.eval_every:
        changes["eval_every"] = -(-train.eval_every * steps // train.steps)
    return train.model_copy(update=changes)
