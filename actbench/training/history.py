"""The host's side of training: curves, the selected weights, and when each run diverged."""

from dataclasses import dataclass

import jax
import numpy as np

from actbench.models import Weights
from actbench.records import DIVERGENCE_FACTOR, Curves, Scores
from actbench.tasks.metrics import example_count
from actbench.training.program import Program
from actbench.training.step import TrainState

NEVER = -1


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
    """The column whose weights are in `weights`."""
    weights: Weights

    @classmethod
    def start(cls, program: Program, state: TrainState) -> "History":
        data, train = program.workload.data, program.workload.train
        steps = np.array([*range(0, train.steps, train.eval_interval), train.steps])
        initial = program.evaluate(state.weights, data.sample)

        def table() -> np.ndarray:
            return np.full((program.lanes, len(steps)), np.nan)

        history = cls(
            steps=steps,
            n_val=np.zeros(1, np.int64),
            train_loss=table(),
            val={name: table() for name in (program.workload.scorer.names if data.val else ())},
            knobs={name: table() for name in initial.knobs},
            initial_loss=program.evaluate.training_loss(state.weights, data.sample, initial),
            diverged_step=np.where(initial.finite, NEVER, 0),
            selected=np.zeros(program.lanes, np.int64),
            weights=jax.tree.map(np.array, state.weights),
        )
        history._evaluate(program, state, 0)
        if program.has_batch_statistics:
            # Running statistics have seen no data yet, so they normalise nothing, and a deep gated model overflows.
            history.diverged_step[:] = NEVER
        return history

    @property
    def alive(self) -> np.ndarray:
        return self.diverged_step == NEVER

    def note_chunk(self, program: Program, state: TrainState, step: int) -> None:
        """Take in the state after `step` steps, and evaluate it if that is due."""
        good_steps, loss_sum = jax.device_get((state.statistics.good_steps, state.statistics.loss_sum))
        self._diverge(good_steps < step, good_steps)
        column = int(np.searchsorted(self.steps, step))
        if self.steps[column] == step and self.alive.any():
            self.train_loss[:, column] = loss_sum / (step - self.steps[column - 1])
            self._diverge(~np.isfinite(loss_sum), step)
            self._evaluate(program, state, column)
            self._select(program, state, column)

    def note_final_loss(self, final_loss: np.ndarray) -> None:
        # For a positive loss this is the factor times the first loss. A user's loss may be negative.
        limit = self.initial_loss + (DIVERGENCE_FACTOR - 1) * np.abs(self.initial_loss)
        self._diverge(~(final_loss <= limit), self.steps[-1])

    def scores(self, lane: int, column: int) -> Scores | None:
        metrics = {name: float(table[lane, column]) for name, table in self.val.items()}
        is_known = metrics and np.isfinite(list(metrics.values())).all()
        return Scores(metrics=metrics, n=int(self.n_val[0])) if is_known else None

    def curves(self, lane: int) -> Curves:
        kept = (self.steps > 0) & (self.alive[lane] | (self.steps < self.diverged_step[lane]))

        def series(table: np.ndarray) -> tuple[float, ...]:
            return tuple(float(f"{value:.6g}") for value in table[lane, kept].tolist())

        return Curves(
            step=tuple(self.steps[kept].tolist()),
            train_loss=series(self.train_loss),
            val={name: series(table) for name, table in self.val.items()},
            knobs={name: series(table) for name, table in self.knobs.items()},
        )

    def _diverge(self, failed: np.ndarray, step: np.ndarray | int) -> None:
        self.diverged_step = np.where(self.alive & failed, step, self.diverged_step)

    def _evaluate(self, program: Program, state: TrainState, column: int) -> None:
        if val := program.workload.data.val:
            evaluation = program.evaluate(state.weights, val)
            self.n_val[0] = example_count(evaluation.columns)
        else:
            evaluation = program.evaluate.without_examples(state.weights)
        finite, scorer = evaluation.finite, program.workload.scorer
        metrics = scorer.summarise(evaluation.columns) if val else {}
        for tables, values in ((self.val, metrics), (self.knobs, evaluation.knobs)):
            for name, value in values.items():
                tables[name][:, column] = value
                finite = finite & np.isfinite(value)
        for name, plugin in scorer.plugins.items() if val and column else ():
            # A user's metric may overflow along with a model that explodes. Anywhere else the fault is its own.
            is_sound = self.alive & evaluation.finite & (metrics["loss"] <= DIVERGENCE_FACTOR * self.val["loss"][:, 0])
            if (is_sound & ~np.isfinite(metrics[name])).any():
                raise plugin.refusal(f"is not finite at step {self.steps[column]}, though the model's outputs are")
        self._diverge(~(finite if column or not scorer.plugins else evaluation.finite), self.steps[column])

    def _select(self, program: Program, state: TrainState, column: int) -> None:
        """Keep the weights with the best validation metric; among equals the lowest loss, and then the earliest."""
        train, lanes = program.workload.train, np.arange(program.lanes)
        if train.select == "last":
            chosen = self.alive & (column == len(self.steps) - 1)
        else:
            metric = train.select_metric or program.workload.data.task.metrics[0]
            score, loss = program.workload.scorer.metrics[metric].sign * self.val[metric], self.val["loss"]
            best_score, best_loss = score[lanes, self.selected], loss[lanes, self.selected]
            better = (score[:, column] > best_score) | (score[:, column] == best_score) & (loss[:, column] < best_loss)
            chosen = self.alive & (better | (self.selected == 0))
        if chosen.any():
            self.selected[chosen] = column
            for kept, now in zip(jax.tree.leaves(self.weights), jax.tree.leaves(state.weights), strict=True):
                kept[chosen] = np.asarray(now)[chosen]
