"""Training batches of candidates, and counting what that costs."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.monitoring

from actbench.executors.choice import machines_for
from actbench.formulas.grammar import Grammar
from actbench.search.screen import Proposal
from actbench.store.search import SearchFolder
from actbench.study.backlog import backlog
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.study.proposals import with_candidates
from actbench.study.stages import crashed

_COMPILING = ("/jax/core/compile/jaxpr_to_mlir_module_duration", "/jax/core/compile/backend_compile_duration")


class Score(NamedTuple):
    """A candidate's result at one rung.

    Tuples sort best first: by diverged runs, then the metric, then the loss. `shortfall` is the mean metric, signed so
    that lower is better.
    """

    diverged: int
    shortfall: float
    loss: float
    mean: float


class Trainer:
    def __init__(self, folder: SearchFolder, grammar: Grammar, first: Plan, executor: str, progress: Progress) -> None:
        self._folder, self._grammar, self._progress = folder, grammar, progress
        self._machines = machines_for(executor, first, folder.rungs, progress)
        self.spent = folder.spent()
        self._compile_seconds: list[float] = []
        self._counted_to = time.monotonic()

    @contextlib.contextmanager
    def working(self, since: float) -> Iterator[None]:
        """A context for training, which tracks the time spent from `since` and saves it even after an interruption.

        The caller must hold the folder's lock.
        """

        def note(event: str, duration_secs: float, **_: Any) -> None:
            self._compile_seconds += [duration_secs] * (event in _COMPILING)

        self.spent, self._counted_to = self._folder.spent(), since
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            with self._machines.working():
                yield
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
            self.count()

    def count(self, **changes: Any) -> None:
        """Add the time since the last call to the record of the search's cost, apply `changes`, and save it."""
        now, compiled, self._compile_seconds = time.monotonic(), self._compile_seconds, []
        changes["seconds"] = self.spent.seconds + now - self._counted_to
        changes["compile_seconds"] = self.spent.compile_seconds + sum(compiled)
        self.spent, self._counted_to = self.spent.model_copy(update=changes), now
        self._folder.write_spent(self.spent)

    def scores(self, rung: Plan, functions: Sequence[Proposal], still_to_do: tuple[int, int]) -> dict[Proposal, Score]:
        """Score the candidates at this rung, training any runs that the folder lacks.

        `still_to_do` is the number of runs and of steps left in the whole search, for the progress display.
        """
        plan = with_candidates(rung, [self._grammar.knobs(function.genes) for function in functions])
        manifest, folder = plan.manifest, self._folder.rungs
        (arm,), seeds = manifest.arms, manifest.settings.tune.seeds
        ids = [[trial.run_id(seed) for seed in seeds] for trial in arm.trials]
        # The cost is saved before training, so that an interrupted batch is counted too.
        self.count(
            formulas=tuple(dict.fromkeys([*self.spent.formulas, *(function.formula for function in functions)])),
            steps=self.spent.steps | {run_id: arm.steps for own in ids for run_id in own},
            seeds=tuple(sorted({*self.spent.seeds, *seeds})),
        )
        left, given_up = backlog(folder, manifest), {}
        if due := [run for run in left.due if run.stage == "tune"]:
            folder.write_manifest(manifest, plan.root)
            self._progress.expect(*still_to_do)
            self._machines.follow(plan)
            given_up = dict(self._machines.train(due))
            left = backlog(folder, manifest)
        if missing := [run for run in left.due if run.stage == "tune"]:
            raise crashed(left.study, missing, given_up)
        found = {}
        for function, own in zip(functions, ids, strict=True):
            records = [left.study.runs[run_id] for run_id in own]
            mean, loss = (
                round(math.fsum(record.val.metrics[name] for record in records if record.val) / len(own), 12)
                for name in (manifest.metric, "loss")
            )
            diverged = sum(record.status == "diverged" for record in records)
            found[function] = Score(diverged, -manifest.metric_definition.sign * mean, loss, mean)
        return found
