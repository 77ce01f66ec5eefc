"""Runs that train together, and what they leave when they end."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from actbench.models import Weights
from actbench.records import Probes, RunRecord, Scores
from actbench.training.batches import SharedOrders
from actbench.training.history import History
from actbench.training.probes import Prober
from actbench.training.program import Program
from actbench.training.step import TrainingStatistics
from actbench.training.workload import Job


@dataclass(frozen=True)
class TrainedRun:
    record: RunRecord
    weights: dict[str, np.ndarray] | None
    """The selected weights by name, for a reported run that did not diverge."""


@dataclass(frozen=True)
class Pack:
    """A single run, or a stack of runs that share a program."""

    program: Program
    jobs: Sequence[Job]
    constant_val: Scores | None = None
    """The constant predictor's validation scores, which a diverged run is given."""
    prober: Prober | None = None
    orders: SharedOrders = field(default_factory=SharedOrders)

    @property
    def lanes(self) -> list[Job]:
        """The jobs, with the last repeated to fill the stack: a smaller stack would compile again."""
        return [*self.jobs, *[self.jobs[-1]] * (self.program.lanes - len(self.jobs))]


def results(
    pack: Pack,
    last: Weights,
    selected: Weights,
    statistics: TrainingStatistics,
    history: History,
    whole: Sequence[Scores | None] | None = None,
) -> list[TrainedRun]:
    """The selected weights come to the host here, and only if some run keeps them.

    `whole` has their scores on the whole validation split, if training validated on a part of it.
    """
    program = pack.program
    sample = program.workload.data.sample
    final = program.evaluate(last, sample)
    final_loss = np.where(final.finite, program.evaluate.training_loss(last, sample, final, pack.lanes), np.nan)
    statistics = jax.device_get(statistics)
    if program.has_batch_statistics:
        # Evaluation normalises otherwise than training does, so only the training batches tell if training diverged.
        history.initial_loss = np.where(statistics.good_steps > 0, statistics.first_loss, np.nan)
        final_loss = np.asarray(statistics.running_loss)
    history.note_final_loss(final_loss)
    if whole:
        history.note_whole_split(whole)
    probes = _probes(pack, last, selected, history)
    keeps = [job.reported and history.alive[lane] for lane, job in enumerate(pack.jobs)]
    named = program.network.named(jax.device_get(selected)) if any(keeps) else {}
    runs = []
    for lane, job in enumerate(pack.jobs):
        done, column = history.alive[lane], history.selected[lane]
        val = whole[lane] if whole else history.scores(lane, column)
        record = RunRecord(
            id=job.id,
            status="done" if done else "diverged",
            seed=job.seed,
            learning_rate=job.learning_rate,
            environment=program.environment,
            signature=job.signature,
            val=val if done else pack.constant_val,
            initial_val=history.scores(lane, 0),
            initial_loss=_if_finite(history.initial_loss[lane]),
            final_loss=_if_finite(final_loss[lane]) if statistics.good_steps[lane] == history.steps[-1] else None,
            selected_step=int(history.steps[column]) if done else None,
            diverged_step=None if done else int(history.diverged_step[lane]),
            max_grad_norm=float(statistics.max_grad_norm[lane]) if statistics.good_steps[lane] else None,
            spikes=int(statistics.spikes[lane]),
            curves=history.curves(lane, pack.constant_val),
            outputs_digest=hashlib.sha256(final.columns["loss"][lane].tobytes()).hexdigest()[:16] if done else None,
            probes=probes[lane] if job.reported else None,
        )
        weights = {name: array[lane, ...] for name, array in named.items()} if keeps[lane] else None
        runs.append(TrainedRun(record, weights))
    return runs


def _probes(pack: Pack, last: Weights, selected: Weights, history: History) -> Sequence[Probes | None]:
    """A run that diverged before its last step has no final weights: a stack, or a queued chunk, trained it further."""
    if pack.prober is None or not any(job.reported for job in pack.jobs):
        return [None] * len(pack.jobs)
    initial, final = pack.prober(pack.program.init(pack.lanes).weights), pack.prober(last)
    ended = history.alive | (history.diverged_step == history.steps[-1])
    deployment = pack.prober.deployment(selected)
    return [
        Probes(
            initial=initial[lane],
            final=final[lane] if ended[lane] else (),
            deployment=deployment[lane] if history.alive[lane] else None,
        )
        for lane in range(len(pack.jobs))
    ]


def _if_finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
