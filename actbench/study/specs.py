"""Resolves a trial into its `RunSpec`, with a digest of what any code of the user's computes.

The program is lowered for a CPU in its plain form, so a digest is the same on every device. It has lost all names,
comments and unused results, and gained whatever the code read while it ran: globals, modules and files.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from actbench.activations import Activation, Assignment
from actbench.config import ExecutionSettings
from actbench.models import Hyperparameters, ModelConfig, Network
from actbench.records import RunRecord, RunSpec, digest
from actbench.study.opaque import observe
from actbench.tasks.scoring import metrics_of
from actbench.training.batches import BatchOrder
from actbench.training.compiling import abstract
from actbench.training.program import Program
from actbench.training.step import Learner, init_state, train_step
from actbench.training.workload import REVISION, Job, Workload

_SYMBOL = re.compile(r'@("[^"]*"|[\w.$-]+)')
_TOLERANCE = 1e-3
OBSERVED = "observed:"
"""Begins the digest of a program with a callback or a foreign function, whose effect was observed by calling it."""


@functools.cache
def tracer() -> str:
    """Return a digest of the libraries, this one among them, whose versions change how the same code is traced."""
    versions = [importlib.metadata.version(name) for name in ("jaxlib", "flax", "optax")]
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest([jax.__version__, versions, hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()])


def behaviour(workload: Workload, hyperparameters: Hyperparameters) -> str:
    """Return a digest of the initialisation, a training step with its derivative rules and optimiser, and scoring."""
    network, data = Network(workload.model_config), workload.data
    learner = Learner.of(workload, network)

    def run(seed: jax.Array, rate: jax.Array, hyperparameters: Hyperparameters, step: jax.Array, *batch: Any) -> Any:
        first = init_state(network, learner.optimizer, seed, rate, hyperparameters)
        state = train_step(learner, first, step, *batch)
        outputs, _ = network.apply(state.weights, data.inputs(batch[0]))
        return first, state, outputs, workload.scorer.columns(outputs, batch[1])

    whole, real = np.int32(0), np.float32(0.01)
    batch = abstract((data.sample.x[0], data.sample.y[0]), leading=(workload.train.batch_size,))
    sources = [source.digest for source in workload.sources]
    return _digest(run, sources, whole, real, jax.tree.map(np.float32, hyperparameters), whole, *batch)


def forward_behaviour(model_config: ModelConfig) -> str:
    """Return a digest of the forward pass alone, which needs no data."""
    network = Network(dataclasses.replace(model_config, dtype="float32"))
    return _digest(network.apply, [], network.abstract_weights(), model_config.inputs(2))


def function_digest(assignment: Assignment, ranges: Mapping[str, tuple[float, float]]) -> str:
    """Return a digest of an arm's functions, their derivatives and its tuned ranges, whatever the user's text."""
    if assignment.sole:
        return _function_digest(assignment.sole, ranges)
    return digest([{label: _function_digest(part, {}) for label, part in assignment.reduced.parts.items()}, ranges])


def _function_digest(activation: Activation, ranges: Mapping[str, tuple[float, float]]) -> str:
    if activation.definition.source is None:
        return digest(activation.identity)

    def with_derivative(knobs: dict[str, jax.Array], z: jax.Array, u: jax.Array | None) -> Any:
        y, pull_back = jax.vjp(lambda knobs, z, u: activation(z, u, **knobs), knobs, z, u)
        return y, pull_back(z)

    z = np.sinh(np.linspace(-10, 10, 64 * 16, dtype=np.float32)).reshape(16, 64).T
    knobs, u = jax.tree.map(np.float32, activation.traced_knobs), z[::-1] if activation.gated else None
    traced = _digest(with_derivative, [activation.definition.source.digest], knobs, z, u)
    return digest([activation.identity | {"version": traced}, ranges, vars(activation.definition.recipe)])


def reproduces(
    workload: Workload, hyperparameters: Hyperparameters, execution: ExecutionSettings, records: Sequence[RunRecord]
) -> bool:
    """Whether training up to the first evaluation gives each record's loss and scores again, up to rounding."""
    program = Program(workload, execution=execution)
    return all(_reproduces(program, hyperparameters, record) for record in records)


def _reproduces(program: Program, hyperparameters: Hyperparameters, record: RunRecord) -> bool:
    workload, job = program.workload, Job(record.id, record.seed, record.learning_rate, hyperparameters)
    data, train = workload.data, workload.train
    order = BatchOrder(data.n_train, train.batch_size, job.seed, train.shuffle, data.computed_order)
    state = program.init([job])
    for start in range(0, train.eval_interval, program.chunk_steps):
        steps = min(program.chunk_steps, train.eval_interval - start)
        state, statistics = program.chunk(state, program.padded(order.indices(start, steps)[None]), start, steps)
    weights = program.to_score(state.weights)
    totals = jax.device_get(program.validate(program.validate.first(weights), weights, False)[1].totals)
    scores = metrics_of(workload.scorer, totals) if totals else {}
    now = [statistics.loss_sum[0] / train.eval_interval, *(score[0] for score in scores.values())]
    before = [record.curves.train_loss[0], *(record.curves.val[name][0] for name in scores)]
    return bool(np.allclose(now, before, rtol=_TOLERANCE, atol=0))


def _digest(function: Callable[..., Any], sources: list[str], *arguments: Any) -> str:
    """Hash the lowered function, and what its callbacks do. Its source counts too where a trace hides code."""
    compiled = jax.jit(lambda *arguments: function(*arguments))
    try:
        traced = compiled.trace(*arguments)
    except Exception:
        return digest(["untraceable", sources])  # Training meets the same error, and records it.
    shown = _program_digest(traced, sources)
    # A lowered program takes each mutable array that the code closes over as an argument, and so lacks its value.
    if references := [each[...] for each in _constants(traced.jaxpr) if isinstance(each, jax.Ref)]:
        shown = digest([shown, [np.asarray(array).tobytes().hex() for array in references]])
    hidden = observe(traced.jaxpr.jaxpr, compiled, arguments)
    return shown if hidden is None else OBSERVED + digest([shown, sources, hidden])


def _program_digest(traced: Any, sources: list[str]) -> str:
    try:
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    except Exception:  # It has a kernel that no CPU can run.
        constants = [np.asarray(constant).tobytes().hex() for constant in _constants(traced.jaxpr)]
        return digest([str(traced.jaxpr), constants])
    bodies = {}
    for body in text.rstrip().removesuffix("}").split("func.func ")[1:]:
        name = _SYMBOL.search(body)
        assert name is not None
        bodies[name[0]] = body[name.end() :].rstrip()

    @functools.cache
    def by_content(name: str) -> str:
        """Return a digest of a lowered function, whose calls name their callees by content and not as Python did."""
        if name not in bodies:
            return name
        return hashlib.sha256(_SYMBOL.sub(lambda symbol: by_content(symbol[0]), bodies[name]).encode()).hexdigest()

    return digest([by_content("@main"), sources if "callback" in text else None])


def _constants(value: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr and of those within it, which its text leaves out."""
    if isinstance(value, core.ClosedJaxpr):
        yield from value.consts
        value = value.jaxpr
    if isinstance(value, core.Jaxpr):
        value = tuple(param for equation in value.eqns for param in equation.params.values())
    for inner in value if isinstance(value, tuple) else ():
        yield from _constants(inner)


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

    def trial(self, workload: Workload, activation: Activation | Assignment, learning_rate: float) -> PlannedTrial:
        """Return the trial that trains the workload at this rate, with the knobs that the activation has."""
        model, hyperparameters = workload.model_config.model, workload.model_config.hyperparameters(activation)
        if workload.sources and workload not in self._behaviours:
            self._behaviours[workload] = behaviour(workload, hyperparameters)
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
            tracer=tracer() if workload.sources else "",
        )
        return PlannedTrial(spec, workload, hyperparameters)
