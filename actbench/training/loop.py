"""The host's side of training a pack of runs: the loop over chunks, the history that it keeps, and the final records.

Weights and scores stay on the device. The host reads a few numbers for each chunk, notes divergence, and saves.
"""

import collections
import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from actbench.models import Weights
from actbench.records import DIVERGENCE_FACTOR, Curves, Probes, RunRecord, Scores
from actbench.records.runs import Peaks
from actbench.store import StudyFolder
from actbench.store.curves import CurveLog, TimedCurves
from actbench.tasks.scoring import metrics_of
from actbench.training.batches import SharedOrders, read_ahead
from actbench.training.checkpoints import Checkpoints, Snapshot
from actbench.training.evaluation import Stopped, Validation
from actbench.training.probes import Prober, attempted, if_finite, six_digits
from actbench.training.program import Held, Program
from actbench.training.step import TrainingStatistics
from actbench.training.workload import Job

NEVER = -1
MOST_PEAKS = 11
"""A reported run measures its largest activations at this many evenly spaced evaluations at most."""
_SECONDS_BETWEEN_LOGS = 2.0
_LOGGING_SHARE = 0.002
"""The most of a pack's time that logging its curves takes while it trains. On a slow file system it logs less often."""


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
    folder: StudyFolder | None = None
    """The study folder in which the runs log their curves as they train."""

    @property
    def lanes(self) -> list[Job]:
        """The job of each lane. The last is repeated to fill the stack, since a smaller stack would compile again."""
        return [*self.jobs, *[self.jobs[-1]] * (self.program.lanes - len(self.jobs))]

    @property
    def active_prober(self) -> Prober | None:
        """The prober, if a run is reported. Tuning runs are not probed."""
        return self.prober if any(job.reported for job in self.jobs) else None

    def record(self, job: Job, **outcome: Any) -> RunRecord:
        """Return the record of one of the jobs, with these further fields."""
        environment = self.program.environment
        return RunRecord(id=job.id, seed=job.seed, learning_rate=job.learning_rate, environment=environment, **outcome)


def train(
    pack: Pack,
    checkpoints: Checkpoints,
    stop: threading.Event,
    on_step: Callable[[int], None],
    on_start: Callable[[], None] = lambda: None,
) -> list[TrainedRun] | None:
    """Train a pack from its latest checkpoint to the end.

    Args:
        pack: The program and its jobs.
        checkpoints: Where the pack's progress is restored from and saved to.
        stop: Once this is set, the pack saves a checkpoint and ends.
        on_step: Is called with the number of steps done, after each chunk.
        on_start: Is called when there first is progress to save. Until then, a caller who wants to stop need not wait.

    Returns:
        One result for each job, or None if the pack was stopped.
    """
    try:
        training = _Training(pack, checkpoints, stop, on_step)
    except Stopped:
        return None
    on_start()
    try:
        return None if stop.is_set() else training.finish()
    finally:
        checkpoints.wait()


class _Training:
    """One pack's loop. The constructor compiles, restores and shuffles, which is slow and leaves nothing to save."""

    def __init__(
        self, pack: Pack, checkpoints: Checkpoints, stop: threading.Event, on_step: Callable[[int], None]
    ) -> None:
        self._pack, self._checkpoints, self._stop, self._on_step = pack, checkpoints, stop, on_step
        self._program = program = pack.program
        self._settings = program.workload.train
        self._unread: collections.deque[ChunkReport] = collections.deque()
        self._prober = pack.active_prober
        self._held: Held | None = None

        self._step, self._history, self._state = 0, History.blank(program), program.init(pack.lanes)
        blank = Snapshot(self._state, self._history, self._state.weights, program.placement.stacked)
        restored = checkpoints.restore(blank, program.network)
        del blank
        self._resume(*restored) if restored else self._begin()
        self._statistics = jax.device_get(self._state.statistics)
        self._chunks = _chunks(pack, self._step)
        self._next = next(self._chunks, None)
        program.compiled_chunk(pack.jobs[0])

    def finish(self) -> list[TrainedRun] | None:
        program, history, saved_at = self._program, self._history, time.monotonic()
        self._logs = _Logs(self._pack, history)
        try:
            if self._step and history.alive.any() and history.lacks_validation(self._step):
                self._report(self._statistics)
            self._hold_stopped()
            while self._next and history.running.any():
                steps, batches = self._next
                self._state, statistics = program.chunk(self._state, batches, self._step, steps)
                if self._held:
                    self._state, statistics = program.rewound(self._state, self._held, history.stopped)
                self._step += steps
                self._report(statistics)
                self._next = next(self._chunks, None)  # while the device is busy
                self._read(leave=program.chunks_ahead)
                self._hold_stopped()
                goes_on = self._next and history.running.any()
                if goes_on and self._stop.is_set():
                    raise Stopped
                if goes_on and time.monotonic() - saved_at >= self._settings.checkpoint_seconds:
                    self._save()
                    saved_at = time.monotonic()
            self._read()
            self._logs.write()
            last = program.to_score(self._state.weights)
            selected = self._best.weights if self._best else last
            whole = program.validate.on_whole_split(selected, self._stop) if history.alive.any() else None
        except Stopped:
            self._save()
            return None if history.alive.any() else self.finish()
        del self._state, self._held  # Scoring and probing can use the memory of the optimiser's state.
        return results(self._pack, last, selected, self._statistics, history, whole)

    def _begin(self) -> None:
        program, weights = self._program, self._program.to_score(self._state.weights)
        self._best, validation = program.validate(program.validate.first(weights), weights, False, self._stop)
        sample = program.workload.data.sample
        initial = program.evaluate(weights, sample)
        loss = program.evaluate.training_loss(weights, sample, initial, self._pack.lanes)
        self._history.note_start(program, loss, initial.finite, validation)
        self._history.note_largest(0, self._largest(weights))

    def _resume(self, step: int, snapshot: Snapshot) -> None:
        """Continue from a checkpoint, and validate its selected weights again for the score that others must beat."""
        program = self._program
        del self._state
        self._step, self._history = step, snapshot.history
        self._state = jax.device_put(snapshot.state, program.placement.of(snapshot.state))
        self._best = program.validate.first(snapshot.selected)
        if self._best and self._history.selected.any():
            selected = jax.device_put(snapshot.selected, program.placement.of(snapshot.selected))
            self._best, _ = program.validate(self._best, selected, True, self._stop)

    def _report(self, statistics: TrainingStatistics) -> None:
        """Queue the report of the chunk that ends at this step, with a validation if one is due."""
        validation = largest = None
        try:
            if self._history.lacks_validation(self._step):
                weights = self._program.to_score(self._state.weights)
                self._best, validation = self._program.validate(self._best, weights, True, self._stop)
                largest = self._largest(weights)
        finally:
            self._unread.append(ChunkReport(self._step, statistics, validation, largest))
            if self._program.chunks_ahead:
                jax.copy_to_host_async(self._unread[-1])

    def _hold_stopped(self) -> None:
        """Under `train.patience`, wait for an evaluation at this step, and keep a stack's lanes where they stopped.

        A stack trains all its lanes until the last one stops. So those that have stopped are rewound after each chunk,
        and end as they would alone. A checkpoint then holds them too.
        """
        history = self._history
        if self._settings.patience and self._step in history.steps:
            self._read()
        is_due = (history.stopped_step == self._step).any() if self._held else history.stopped.any()
        if is_due and history.running.any():
            self._held = self._program.held(self._state)

    def _largest(self, weights: Weights) -> list[jax.Array] | None:
        """Start to measure the largest activations, if that is due. A prober that gives none is not asked again."""
        if not (self._prober and self._step in self._history.peak_steps):
            return None
        largest = self._prober.largest(weights)
        self._prober = self._prober if largest else None
        return largest

    def _read(self, leave: int = 0) -> None:
        """Record all but the last `leave` reports. Those that follow the end of the last run do not count."""
        while len(self._unread) > leave and self._history.running.any():
            report = self._unread.popleft()
            self._history.note_largest(report.step, report.largest)
            report = jax.tree.map(np.asarray, report._replace(largest=None))
            self._history.note_chunk(self._program, report)
            self._logs.note(report)
            self._statistics = report.statistics
            self._on_step(int(report.step))

    def _save(self) -> None:
        self._read()
        self._logs.write()
        if self._history.alive.any():
            selected = (self._best or self._state).weights
            snapshot = Snapshot(self._state, self._history, selected, self._program.placement.stacked)
            self._checkpoints.save(self._step, snapshot, [job.id for job in self._pack.lanes])


class _Logs:
    """Notes the time of each evaluation, and now and then appends the new ones to the runs' logs."""

    def __init__(self, pack: Pack, history: "History") -> None:
        self._logs = [CurveLog(pack.folder, job.id) for job in pack.jobs] if pack.folder else []
        self._history, self._constant = history, pack.constant_val
        self._began, self._due = time.time(), time.monotonic() + _SECONDS_BETWEEN_LOGS
        self._times: dict[int, float] = {}
        self._has_news = True  # A checkpoint may hold evaluations that the logs lack.

    def note(self, report: "ChunkReport") -> None:
        if report.validation:
            self._times[int(report.step)], self._has_news = time.time(), True
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if not self._has_news:
            return
        history, start = self._history, time.monotonic()
        for lane, log in enumerate(self._logs):
            # A full disk or a curve that is not finite is met again, and reported, when the record is made.
            with contextlib.suppress(OSError, ValueError):
                is_new = (history.steps > log.last_step()) & ~np.isnan(history.train_loss[lane])
                if (curves := history.curves(lane, self._constant, is_new)).step:
                    log.append(TimedCurves(self._began, tuple(map(self._times.get, curves.step)), curves))
        end, self._has_news = time.monotonic(), False
        self._due = end + max(_SECONDS_BETWEEN_LOGS, (end - start) / _LOGGING_SHARE)


def _chunks(pack: Pack, first: int) -> Iterator[tuple[int, Any]]:
    """Yield each chunk's length and batches from step `first` on. A chunk ends at the next evaluation at the latest."""
    program, seeds = pack.program, [job.seed for job in pack.lanes]
    data, settings, length = program.workload.data, program.workload.train, program.chunk_steps
    indices = pack.orders.of(data.n_train, settings.batch_size, seeds, settings.shuffle, data.computed_order)

    def spans(start: int) -> Iterator[tuple[int, int]]:
        while start < settings.steps:
            since_evaluation = start % settings.eval_interval
            steps = min(
                length - since_evaluation % length, settings.eval_interval - since_evaluation, settings.steps - start
            )
            yield start, steps
            start += steps

    def chunk(span: tuple[int, int]) -> tuple[int, Any]:
        return span[1], program.padded(indices(*span))

    return read_ahead(chunk, spans(first)) if data.streamed else map(chunk, spans(first))


class ChunkReport(NamedTuple):
    """What a chunk of steps sends to the host, which waits for it only when it needs it."""

    step: int
    """The number of steps so far."""
    statistics: TrainingStatistics
    validation: Validation | None
    largest: list[jax.Array] | None
    """Each site's largest output in each lane, if that was measured."""


@jax.tree_util.register_dataclass
@dataclass
class History:
    """The curves of a pack's runs, which weights were selected, and when each run diverged or stopped.

    The arrays are on the host and have fixed shapes, so that they go into a checkpoint. Rows are lanes and columns are
    evaluations, of which the first is before any step.
    """

    steps: np.ndarray
    """The step of each evaluation."""
    n_val: np.ndarray
    train_loss: np.ndarray
    val: dict[str, np.ndarray]
    knobs: dict[str, np.ndarray]
    initial_loss: np.ndarray
    diverged_step: np.ndarray
    selected: np.ndarray
    """For each lane, the column whose weights are kept."""
    largest: np.ndarray
    """The sites' largest outputs, of shape (lanes, `peak_steps`, sites). It is empty until the first is measured.

    NaN is one that was not measured, and infinity one that was not finite.
    """
    stopped_step: np.ndarray
    """The step at which each lane ran out of patience. It is empty without `train.patience`."""

    @classmethod
    def blank(cls, program: Program) -> "History":
        data, train = program.workload.data, program.workload.train
        steps = np.array([*range(0, train.steps, train.eval_interval), train.steps])

        def table() -> np.ndarray:
            return np.full((program.lanes, len(steps)), np.nan)

        return cls(
            steps=steps,
            n_val=np.zeros(1, np.int64),
            train_loss=table(),
            val={name: table() for name in (program.workload.scorer.names if data.val else ())},
            knobs={name: table() for name in sorted(program.network.knob_paths)},
            initial_loss=np.full(program.lanes, np.nan),
            diverged_step=np.full(program.lanes, NEVER),
            selected=np.zeros(program.lanes, np.int64),
            largest=np.zeros(0),
            stopped_step=np.full(program.lanes if train.patience else 0, NEVER),
        )

    @property
    def alive(self) -> np.ndarray:
        return self.diverged_step == NEVER

    @property
    def last_step(self) -> np.ndarray:
        """The step at which each lane ends, unless it diverges or stops later."""
        stops = self.stopped_step if self.stopped_step.size else np.full(len(self.selected), NEVER)
        return np.where(stops == NEVER, self.steps[-1], stops)

    @property
    def stopped(self) -> np.ndarray:
        return self.last_step < self.steps[-1]

    @property
    def running(self) -> np.ndarray:
        return self.alive & ~self.stopped

    def reached(self, lane: int, steps: np.ndarray) -> np.ndarray:
        """Return a mask of the steps that a lane took before it stopped or diverged."""
        return (steps <= self.last_step[lane]) & (self.alive[lane] | (steps < self.diverged_step[lane]))

    @property
    def peak_steps(self) -> list[int]:
        """The steps at which the largest activations are measured, which include the first and the last."""
        columns = np.linspace(0, len(self.steps) - 1, min(len(self.steps), MOST_PEAKS))
        return self.steps[columns.round().astype(int)].tolist()

    def lacks_validation(self, step: int) -> bool:
        """Whether a validation is due after `step` steps, and has not been recorded."""
        column = np.searchsorted(self.steps, step)
        return bool(self.steps[column] == step and np.isnan(self.train_loss[:, column]).all())

    def note_start(self, program: Program, loss: np.ndarray, finite: np.ndarray, validation: Validation) -> None:
        """Record the training loss of the initial weights, whether their outputs are finite, and their validation."""
        self.initial_loss = loss
        self.diverge(~finite & (not program.has_batch_statistics), 0)
        self._note_validation(program, jax.device_get(validation), 0)

    def note_chunk(self, program: Program, report: ChunkReport) -> None:
        """Record a report that has come to the host."""
        step, statistics, validation, _ = report
        good_steps = np.asarray(statistics.good_steps)
        self.diverge(self.running & (good_steps < step), good_steps)
        if validation and self.running.any():
            column = int(np.searchsorted(self.steps, step))
            self.train_loss[:, column] = statistics.loss_sum / (step - self.steps[column - 1])
            self.diverge(~np.isfinite(statistics.loss_sum), step)
            self._note_validation(program, validation, column)
            self.selected[self.running & validation.is_best] = column
            if program.workload.train.patience and step < self.steps[-1]:
                self.stopped_step[self.running & self._lacks_patience(program, column)] = step
            if (ends := self.last_step == step).any():
                takes_last = ends & (self.selected == 0)
                self.diverge(takes_last & ~np.asarray(validation.finite), step)
                self.selected[self.alive & takes_last] = column
                for table in self.val.values():
                    self.diverge(ends & ~np.isfinite(table[np.arange(len(table)), self.selected]), step)

    def _lacks_patience(self, program: Program, column: int) -> np.ndarray:
        """Return for each lane whether `train.patience` evaluations have followed the first with its best score.

        The initial weights do not count, and nor does an evaluation that overflowed.
        """
        train, scorer = program.workload.train, program.workload.scorer
        metric = scorer.metrics[train.select_metric or scorer.names[0]]
        is_known = np.isfinite([table[:, 1 : column + 1] for table in self.val.values()]).all(axis=0)
        merits = np.where(is_known, metric.sign * self.val[metric.name][:, 1 : column + 1], -np.inf)
        return np.any(is_known, axis=1) & (column - 1 - merits.argmax(axis=1) >= train.patience)

    def note_largest(self, step: int, largest: list[jax.Array] | None) -> None:
        """Bring the sites' largest outputs to the host, and record them."""
        if largest and (found := attempted(jax.device_get, largest)):
            if not self.largest.size:
                self.largest = np.full((len(self.selected), len(self.peak_steps), len(found)), np.nan)
            self.largest[:, self.peak_steps.index(step)] = np.where(np.isfinite(found), found, np.inf).T

    def peaks(self, lane: int, sites: Sequence[str]) -> Peaks | None:
        """Return a lane's largest activations at the steps that were measured before it ended, if there are any."""
        if self.largest.shape[2:] != (len(sites),):
            return None
        steps, table = np.array(self.peak_steps), self.largest[lane]
        kept = ~np.isnan(table[:, 0]) & self.reached(lane, steps)
        largest = [tuple(if_finite(six_digits(value)) for value in site) for site in table[kept].T]
        return Peaks(step=steps[kept].tolist(), largest=dict(zip(sites, largest, strict=True))) if kept.any() else None

    def scores(self, lane: int, column: int) -> Scores | None:
        metrics = {name: float(table[lane, column]) for name, table in self.val.items()}
        is_known = metrics and np.isfinite(list(metrics.values())).all()
        return Scores(metrics=metrics, n=int(self.n_val[0])) if is_known else None

    def curves(self, lane: int, constant: Scores | None, columns: np.ndarray | bool = True) -> Curves:
        """Return a lane's curves, or the part of them that the mask `columns` selects.

        A validation that overflowed and was passed over shows the `constant` scores.
        """
        is_known = np.isfinite([table[lane] for table in self.val.values()]).all(axis=0)
        val = {
            name: np.where(is_known, table[lane], constant.metrics[name] if constant else np.nan)
            for name, table in self.val.items()
        }
        kept = columns & (self.steps > 0) & self.reached(lane, self.steps)

        def series(values: np.ndarray) -> tuple[float, ...]:
            return tuple(map(six_digits, values[kept].tolist()))

        return Curves(
            step=tuple(self.steps[kept].tolist()),
            train_loss=series(self.train_loss[lane]),
            val={name: series(values) for name, values in val.items()},
            knobs={name: series(table[lane]) for name, table in self.knobs.items()},
        )

    def diverge(self, failed: np.ndarray, step: np.ndarray | int) -> None:
        """Mark the `failed` lanes as diverged at this step, unless they diverged before."""
        self.diverged_step = np.where(self.alive & failed, step, self.diverged_step)

    def _note_validation(self, program: Program, validation: Validation, column: int) -> None:
        totals, scorer = validation.totals, program.workload.scorer
        finite = outputs_finite = np.asarray(validation.finite)
        metrics = metrics_of(scorer, totals) if totals else {}
        self.n_val[0] = totals.predictions[0] if totals else 0
        for tables, values in ((self.val, metrics), (self.knobs, validation.knobs)):
            for name, value in values.items():
                tables[name][:, column] = value
                finite = finite & np.isfinite(value)
        for name, plugin in scorer.plugins.items() if totals and column else ():
            # A user's metric may overflow along with a model that explodes. Anywhere else the fault is its own.
            is_sound = self.alive & outputs_finite & (metrics["loss"] <= DIVERGENCE_FACTOR * self.val["loss"][:, 0])
            if (is_sound & ~np.isfinite(metrics[name])).any():
                raise plugin.refusal(f"is not finite at step {self.steps[column]}, though the model's outputs are")
        # Outside training, nothing bounds a normalised outlier, and a deep gated model can overflow on one while it
        # trains well. Such weights are passed over.
        if not program.has_batch_statistics:
            self.diverge(~(finite if column or not scorer.plugins else outputs_finite), self.steps[column])


def results(
    pack: Pack,
    last: Weights,
    selected: Weights,
    statistics: TrainingStatistics,
    history: History,
    whole: Sequence[Scores | None] | None,
) -> list[TrainedRun]:
    """Score and probe the trained pack, and return each run's record. Weights come to the host only if they are kept.

    `whole` has the selected weights' scores on the whole validation split, if training validated on a part of it.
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
    # For a positive loss this is the factor times the first loss. A user's loss may be negative.
    limit = history.initial_loss + (DIVERGENCE_FACTOR - 1) * np.abs(history.initial_loss)
    history.diverge(~(final_loss <= limit), history.last_step)
    if whole:
        # The selected weights may overflow on a validation example that training skipped.
        history.diverge(np.array([scores is None for scores in whole]), history.last_step)
    probes = _probes(pack, last, selected, history)
    keeps = [job.reported and history.alive[lane] for lane, job in enumerate(pack.jobs)]
    named = program.network.named(jax.device_get(selected)) if any(keeps) else {}
    runs = []
    for lane, job in enumerate(pack.jobs):
        done, column, last_step = history.alive[lane], history.selected[lane], int(history.last_step[lane])
        val = whole[lane] if whole else history.scores(lane, column)
        record = pack.record(
            job,
            status="done" if done else "diverged",
            signature=job.signature,
            val=val if done else pack.constant_val,
            initial_val=history.scores(lane, 0),
            initial_knobs={name: six_digits(table[lane, 0]) for name, table in history.knobs.items() if done},
            initial_loss=if_finite(history.initial_loss[lane]),
            final_loss=if_finite(final_loss[lane]) if statistics.good_steps[lane] == last_step else None,
            selected_step=int(history.steps[column]) if done else None,
            stopped_step=last_step if done and history.stopped[lane] else None,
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
    """Probe the first, last and selected weights of each run that is reported.

    A run that diverged before the end has no final probes, because its stack may have trained it further.
    """
    if (prober := pack.active_prober) is None:
        return [None] * len(pack.jobs)
    initial, final = prober(pack.program.init(pack.lanes).weights), prober(last)
    ended = history.alive | (history.diverged_step == history.last_step)
    deployment = prober.deployment(selected)
    return [
        Probes(
            initial=initial[lane],
            final=final[lane] if ended[lane] else (),
            deployment=deployment[lane] if history.alive[lane] else None,
            peaks=history.peaks(lane, prober.output_sites),
            shapes=prober.shapes(pack.jobs[lane], final[lane]) if history.alive[lane] else (),
        )
        for lane in range(len(pack.jobs))
    ]
