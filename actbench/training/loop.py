"""The training loop of one pack: a single run, or a stack of runs that share a program."""

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from actbench.records import Probes, RunRecord, Scores
from actbench.training.batches import BatchOrder
from actbench.training.checkpoints import Checkpoints, Snapshot
from actbench.training.history import History
from actbench.training.probes import Prober
from actbench.training.program import Program
from actbench.training.step import TrainState
from actbench.training.workload import Job


@dataclass(frozen=True)
class TrainedRun:
    record: RunRecord
    weights: dict[str, np.ndarray] | None
    """The selected weights by name, for a reported run that did not diverge."""


@dataclass(frozen=True)
class Pack:
    program: Program
    jobs: Sequence[Job]
    constant_val: Scores | None = None
    """The constant predictor's validation scores, which a diverged run is given."""
    prober: Prober | None = None

    @property
    def lanes(self) -> list[Job]:
        """The jobs, with the last repeated to fill the stack: a smaller stack would compile again."""
        return [*self.jobs, *[self.jobs[-1]] * (self.program.lanes - len(self.jobs))]


def train(
    pack: Pack, checkpoints: Checkpoints, stop: threading.Event, on_step: Callable[[int], None]
) -> list[TrainedRun] | None:
    """Train from the latest checkpoint to the end. If `stop` is set first, save a checkpoint and return None."""
    program, jobs = pack.program, pack.lanes
    settings, examples = program.workload.train, program.workload.data.n_train
    orders = {job.seed: BatchOrder(examples, settings.batch_size, job.seed, settings.shuffle) for job in jobs}

    def batches(start: int) -> np.ndarray:
        """The indices of the next chunk's examples. A chunk ends at the next evaluation, at the latest."""
        to_evaluation = settings.eval_interval - start % settings.eval_interval
        steps = min(program.chunk_steps, to_evaluation, settings.steps - start)
        by_seed = {seed: order.indices(start, steps) for seed, order in orders.items()}
        return np.stack([by_seed[job.seed] for job in jobs])

    state = program.init(jobs)
    history = History.start(program, state)
    fresh = Snapshot(state, history, program.stack_size is not None)
    step, (state, history, stacked) = checkpoints.restore(fresh, program.network) or (0, fresh)
    del fresh  # A continued run would otherwise hold its initial weights to the end.
    state = jax.device_put(state, program.sharding)
    saved_at = time.monotonic()
    indices = batches(step)
    while history.alive.any():
        state = program.chunk(state, *program.chunk_arguments(indices, step))
        step += indices.shape[1]
        if step < settings.steps:
            indices = batches(step)  # while the device is busy
        history.note_chunk(program, state, step)
        on_step(step)
        if step == settings.steps or not history.alive.any():
            break
        stopping = stop.is_set()
        if stopping or time.monotonic() - saved_at >= settings.checkpoint_seconds:
            checkpoints.save(step, Snapshot(state, history, stacked), [job.id for job in jobs])
            saved_at = time.monotonic()
        if stopping:
            return None
    return _results(pack, state, history)


def _results(pack: Pack, state: TrainState, history: History) -> list[TrainedRun]:
    program = pack.program
    sample = program.workload.data.sample
    final = program.evaluate(state.weights, sample)
    final_loss = np.where(final.finite, program.evaluate.training_loss(state.weights, sample, final), np.nan)
    statistics = jax.device_get(state.statistics)
    if program.has_batch_statistics:
        # Running statistics lag behind the weights, so early on a healthy model can evaluate very badly.
        history.initial_loss = np.where(statistics.good_steps > 0, statistics.first_loss, np.nan)
        final_loss = np.where(final.finite, statistics.running_loss, np.nan)
    history.note_final_loss(final_loss)
    probes = _probes(pack, state)
    results = []
    for lane, job in enumerate(pack.jobs):
        done, selected = history.alive[lane], history.selected[lane]
        record = RunRecord(
            id=job.id,
            status="done" if done else "diverged",
            seed=job.seed,
            learning_rate=job.learning_rate,
            environment=program.environment,
            val=history.scores(lane, selected) if done else pack.constant_val,
            initial_val=history.scores(lane, 0),
            initial_loss=_if_finite(history.initial_loss[lane]),
            final_loss=_if_finite(final_loss[lane]) if statistics.good_steps[lane] == history.steps[-1] else None,
            selected_step=int(history.steps[selected]) if done else None,
            diverged_step=None if done else int(history.diverged_step[lane]),
            max_grad_norm=float(statistics.max_grad_norm[lane]) if statistics.good_steps[lane] else None,
            spikes=int(statistics.spikes[lane]),
            curves=history.curves(lane),
            outputs_digest=hashlib.sha256(final.columns["loss"][lane].tobytes()).hexdigest()[:16] if done else None,
            probes=probes[lane] if job.reported else None,
        )
        weights = jax.tree.map(lambda array, lane=lane: array[lane, ...], history.weights)
        results.append(TrainedRun(record, program.network.named(weights) if done and job.reported else None))
    return results


def _probes(pack: Pack, state: TrainState) -> Sequence[Probes | None]:
    if pack.prober is None or not any(job.reported for job in pack.jobs):
        return [None] * len(pack.jobs)
    initial, final = pack.prober(pack.program.init(pack.lanes).weights), pack.prober(state.weights)
    return [Probes(initial=before, final=after) for before, after in zip(initial, final, strict=True)]


def _if_finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
