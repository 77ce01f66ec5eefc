"""Resolves a trial into its `RunSpec`, and keeps that beside what training needs to carry it out."""

from dataclasses import dataclass, replace

from actbench.activations import Activation
from actbench.models import Hyperparameters
from actbench.records import RunSpec
from actbench.study import behaviour
from actbench.training.workload import REVISION, Workload


@dataclass(frozen=True)
class PlannedTrial:
    """A trial's spec, with the workload and the arguments of its program that the spec describes."""

    spec: RunSpec
    workload: Workload
    hyperparameters: Hyperparameters

    def at_any_rate(self) -> "PlannedTrial":
        """Return the trial without its learning rate. Its key names the time and memory of the arm's steps."""
        return replace(self, spec=self.spec.model_copy(update={"learning_rate": None}))


class Resolver:
    """Resolves the trials of one arm. It traces a user's code once for each workload."""

    def __init__(self) -> None:
        self._behaviours: dict[Workload, str] = {}

    def trial(self, workload: Workload, activation: Activation, learning_rate: float) -> PlannedTrial:
        """Return the trial that trains the workload at this rate, with the knobs that the activation has."""
        model, hyperparameters = workload.model_config.model, workload.model_config.hyperparameters(activation)
        if workload.sources and workload not in self._behaviours:
            self._behaviours[workload] = behaviour.behaviour(workload, hyperparameters)
        plugins = {"optimizer": workload.own_optimizer, "loss": workload.objective.plugin}
        identity = model.identity
        spec = RunSpec(
            revision=REVISION,
            model=identity,
            model_arguments={name: repr(value) for name, value in model.arguments.items()} | identity["arguments"],
            activation=activation.identity,
            init=workload.model_config.init,
            train=workload.train.model_dump(mode="json", exclude={"learning_rate", "checkpoint_seconds"}),
            plugins={key: plugin.identity for key, plugin in plugins.items() if plugin},
            metrics=workload.scorer.identity,
            data=workload.data.fingerprint,
            learning_rate=learning_rate,
            treatments=workload.treatments,
            sources=tuple(source.digest for source in workload.sources),
            behaviour=self._behaviours.get(workload),
            tracer=behaviour.tracer() if workload.sources else "",
        )
        return PlannedTrial(spec, workload, hyperparameters)
