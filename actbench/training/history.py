"""The host's side of training: curves, which weights were selected, and when each run diverged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from actbench.records import DIVERGENCE_FACTOR, Curves, Scores
from actbench.tasks.scoring import metrics_of
from actbench.training.evaluation import Validation
from actbench.training.program import Program
from actbench.training.step import TrainingStatistics

NEVER = -1


class ChunkReport(NamedTuple):
    """What a chunk of steps sends to the host. The host waits for it only when it needs it."""

    step: int
    """The number of steps so far."""
    statistics: TrainingStatistics
    validation: Validation | None


@jax.tree_util.register_dataclass
@dataclass
class History:
    """Host arrays of fixed shapes, so that they go into a checkpoint. Rows are lanes, and columns are evaluations.

    Column 0 is before the first step.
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
    """The column whose weights are kept."""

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
        )

    @property
    def alive(self) -> np.ndarray:
        return self.diverged_step == NEVER

    def lacks_validation(self, step: int) -> bool:
        """Whether one is due after `step` steps, and has not been taken in."""
        column = np.searchsorted(self.steps, step)
        return bool(self.steps[column] == step and np.isnan(self.train_loss[:, column]).all())

    def note_start(self, program: Program, loss: np.ndarray, finite: np.ndarray, validation: Validation) -> None:
        """Take in the training loss of the initial weights, whether their outputs are finite, and their validation."""
        self.initial_loss = loss
        self._diverge(~finite & (not program.has_batch_statistics), 0)
        self._note_validation(program, jax.device_get(validation), 0)

    def note_chunk(self, program: Program, report: ChunkReport) -> None:
        """Take in a report that has come to the host."""
        step, statistics, validation = report
        good_steps = np.asarray(statistics.good_steps)
        self._diverge(good_steps < step, good_steps)
        if validation and self.alive.any():
            column = int(np.searchsorted(self.steps, step))
            self.train_loss[:, column] = statistics.loss_sum / (step - self.steps[column - 1])
            self._diverge(~np.isfinite(statistics.loss_sum), step)
            self._note_validation(program, validation, column)
            self.selected[self.alive & validation.is_best] = column
            if step == self.steps[-1]:
                takes_last = self.selected == 0
                self._diverge(takes_last & ~np.asarray(validation.finite), step)
                self.selected[self.alive & takes_last] = column
                for table in self.val.values():
                    self._diverge(~np.isfinite(table[np.arange(len(table)), self.selected]), step)

    def note_final_loss(self, final_loss: np.ndarray) -> None:
        # For a positive loss this is the factor times the first loss. A user's loss may be negative.
        limit = self.initial_loss + (DIVERGENCE_FACTOR - 1) * np.abs(self.initial_loss)
        self._diverge(~(final_loss <= limit), self.steps[-1])

    def note_whole_split(self, scores: Sequence[Scores | None]) -> None:
        """Selected weights that overflow on a validation example that training passed over have diverged, too."""
        self._diverge(np.array([found is None for found in scores]), self.steps[-1])

    def scores(self, lane: int, column: int) -> Scores | None:
        metrics = {name: float(table[lane, column]) for name, table in self.val.items()}
        is_known = metrics and np.isfinite(list(metrics.values())).all()
        return Scores(metrics=metrics, n=int(self.n_val[0])) if is_known else None

    def curves(self, lane: int, constant: Scores | None) -> Curves:
        """A validation that overflowed and was passed over shows the `constant` predictor's scores."""
        is_known = np.isfinite([table[lane] for table in self.val.values()]).all(axis=0)
        val = {
            name: np.where(is_known, table, constant.metrics[name] if constant else np.nan)
            for name, table in self.val.items()
        }
        kept = (self.steps > 0) & (self.alive[lane] | (self.steps < self.diverged_step[lane]))

        def series(table: np.ndarray) -> tuple[float, ...]:
            return tuple(float(f"{value:.6g}") for value in table[lane, kept].tolist())

        return Curves(
            step=tuple(self.steps[kept].tolist()),
            train_loss=series(self.train_loss),
            val={name: series(table) for name, table in val.items()},
            knobs={name: series(table) for name, table in self.knobs.items()},
        )

    def _diverge(self, failed: np.ndarray, step: np.ndarray | int) -> None:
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
            self._diverge(~(finite if column or not scorer.plugins else outputs_finite), self.steps[column])
