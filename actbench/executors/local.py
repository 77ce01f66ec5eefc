"""Runs a study's stages on this machine. It trains packs of runs on a pool of threads, and writes their records."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping

from actbench.analysis.cells import StageRun
from actbench.config.cluster import ClusterSettings
from actbench.errors import InputError, brief, concerning
from actbench.runtime import fixed_settings, thread_pool
from actbench.store import CannotWrite, StudyFolder
from actbench.study.plan import Plan
from actbench.study.profiling import profile, time_arms
from actbench.study.progress import Progress
from actbench.study.suitability import check_limits
from actbench.study.testing import take_look
from actbench.target import is_out_of_memory, unused_accelerator
from actbench.training import cost, packing
from actbench.training.batches import SharedOrders
from actbench.training.checkpoints import Background, Checkpoints
from actbench.training.compiling import compiling_ahead
from actbench.training.loop import Pack, TrainedRun, train
from actbench.training.programs import Programs
from actbench.training.workload import Job, Workload


class ThisMachine:
    """Runs every stage in this process. `Cluster` has the same interface, and sends the work to workers.

    It keeps the compiled programs, so a later stage compiles nothing. `cores` is this process's share of the machine's
    cores, if it does not have all of them.
    """

    def __init__(self, plan: Plan, folder: StudyFolder, progress: Progress, cores: int | None = None) -> None:
        _require_room(plan)
        self.name = plan.target.name
        self.programs = Programs(plan.manifest)
        self._plan, self._folder, self._progress = plan, folder, progress
        self._target = dataclasses.replace(plan.target, cores=cores or plan.target.cores)
        self._execution, self._constant_val = plan.manifest.settings.execution, plan.manifest.data.constant_val
        if warning := unused_accelerator(plan.target):
            progress.warn(warning)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._folder.claim(seconds=1):
            self._folder.sweep()
            yield

    def follow(self, plan: Plan) -> None:
        """Switch to another plan with the same data and execution settings, and keep the compiled programs."""
        self._plan = plan

    def time_arms(self) -> None:
        time_arms(self._plan, self._folder, self._progress, self.programs)

    def profile(self) -> None:
        profile(self._plan, self._folder, self._progress, self.programs)

    def look(self) -> None:
        take_look(self._plan, self._folder, self._progress, self.programs)

    @fixed_settings()
    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        """Train these runs. On KeyboardInterrupt, those in progress save a checkpoint before it is raised again."""
        groups: dict[Workload, list[Job]] = {}
        for run in due:
            workload, job = self._plan.arm_of(run).job(run.trial, run.seed, run.stage != "tune")
            if workload not in groups:
                with concerning(run.arm.label):
                    cost.require_fit(self.programs.of(workload), job)
            groups.setdefault(workload, []).append(job)
        # Arms take turns, so that a partial study is balanced.
        turns = itertools.zip_longest(*(self._packs(workload, jobs) for workload, jobs in groups.items()))
        packs = [pack for turn in turns for pack in turn if pack]
        seeds = (seed for pack in packs for seed in {job.seed for job in pack.jobs})
        orders = SharedOrders(seeds, 1 if self._target.is_cpu else self._target.cores)
        with compiling_ahead(_compilations(packs)):
            self._train_all([dataclasses.replace(pack, orders=orders, folder=self._folder) for pack in packs])
        return {}

    def _train_all(self, packs: list[Pack]) -> None:
        packed = {(pack.program.workload, (pack.program.stack_size, pack.program.devices)) for pack in packs}
        pool = thread_pool(packing.workers(list(packed), self._execution, self._target))
        stop, writer, started = threading.Event(), Background(), {}
        try:
            for pack in packs:
                event = threading.Event()
                started[pool.submit(self._train, pack, stop, writer, event.set)] = event
            left = set(started)
            while left:
                # Ray cancels a task with a simulated interrupt, which Python notices only between waits.
                ended, left = concurrent.futures.wait(left, 1, concurrent.futures.FIRST_EXCEPTION)
                for future in ended:
                    future.result()
        except BaseException as error:
            stop.set()
            # A pack that is still compiling or shuffling has nothing to save, so an interruption does not wait for it.
            pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)
            concurrent.futures.wait([future for future, event in started.items() if event.is_set()])
            raise
        finally:
            pool.shutdown(wait=False)
            writer.wait()

    def _packs(self, workload: Workload, jobs: list[Job]) -> list[Pack]:
        """Group a workload's jobs into packs. Runs that share a checkpoint stay together, even on another device."""
        usual, execution = self.programs.of(workload), self._execution
        saved: dict[int, int | None] = {}
        if execution.packing in ("auto", "stacked") and not execution.stack_size:
            sizes = [usual.stack_size, None, *range(1, packing.MOST_STACKED * usual.devices + 1)]
            saved = self._folder.saved_packs([job.id for job in jobs], sizes)
        packs, start = [], 0
        while start < len(jobs):
            size, program = saved.get(start, usual.stack_size), usual
            if size != usual.stack_size:
                program = self.programs.of(workload, packing.stack_of(size, workload.target) if size else (None, 1))
            ends = [start + program.lanes, *(first for first in saved if start not in saved and first > start)]
            packs.append(Pack(program, jobs[start : min(ends)], self._constant_val, self.programs.prober(program)))
            start = min(ends)
        return packs

    def _train(
        self,
        pack: Pack,
        stop: threading.Event,
        writer: Background,
        on_start: Callable[[], None],
        may_split: bool = False,
    ) -> None:
        """Train one pack and queue the writing of its records. A stack that runs out of memory is halved."""
        if stop.is_set():
            return
        program, reached = pack.program, 0
        folder = self._folder.checkpoints_of([job.id for job in pack.jobs], program.stack_size)
        checkpoints = Checkpoints(folder, self._folder.damaged_checkpoints)
        # Smaller stacks would start from step 0, so a stack that continues from a checkpoint is never split.
        continues = not may_split and checkpoints.exist()
        if self.programs.is_too_large(program) and not continues:
            smaller = self.programs.of(program.workload)
            for start in range(0, len(pack.jobs), smaller.lanes):
                jobs, prober = pack.jobs[start : start + smaller.lanes], self.programs.prober(smaller)
                part = dataclasses.replace(pack, program=smaller, jobs=jobs, prober=prober)
                self._train(part, stop, writer, on_start)
            return

        def on_step(step: int) -> None:
            nonlocal reached
            self._progress.advance(0, (step - reached) * len(pack.jobs))
            reached = step

        def write() -> None:
            for outcome in outcomes:
                self._folder.write_run(outcome.record, outcome.weights)
            if outcomes[0].record.status != "crashed":
                checkpoints.delete()
            on_step(program.workload.train.steps)
            self._progress.advance(len(pack.jobs), 0)

        try:
            if (trained := train(pack, checkpoints, stop, on_step, on_start)) is None:
                return
            outcomes = trained
        except CannotWrite:
            raise
        except Exception as error:
            if stop.is_set():
                return  # The folder may belong to another command by now, and the next one meets the error again.
            too_large = program.lanes > 1 and is_out_of_memory(error)
            if too_large and continues:
                self._progress.warn(
                    f"A stack of {program.lanes} runs ran out of memory, and its checkpoint is kept. "
                    "If that lasts, lower execution.stack_size to train them from step 0."
                )
            crashes = (pack.record(job, status="crashed", error=brief(error)) for job in pack.jobs)
            outcomes = [] if too_large and not continues else [TrainedRun(record, None) for record in crashes]
        if outcomes:
            return writer.submit(write)
        # Retry outside `except`, whose traceback keeps the stack's arrays alive.
        on_step(0)
        if not self.programs.is_too_large(program):
            half = self.programs.halve(program)
            self._progress.warn(f"A stack of {program.lanes} runs ran out of memory. Continuing with {half}.")
        self._train(pack, stop, writer, on_start, may_split=True)


def _require_room(plan: Plan) -> None:
    """Hold the plan to this machine's limits alone. Planning allowed for the workers that `cluster` describes."""
    settings = plan.manifest.settings.model_copy(update={"cluster": ClusterSettings.model_validate({})})
    for arm in plan.arms:
        try:
            check_limits(arm.workload, settings)
        except InputError as error:
            raise InputError(
                f"{arm.record.label}: {error} The limit is that of the {plan.target.name} that would train it. "
                "The `cluster` keys choose another machine only under --executor ray or slurm."
            ) from None


def _compilations(packs: list[Pack]) -> Iterator[Callable[[], object]]:
    """Yield the compilations that these packs need, in the order in which they will need them."""
    for program, job in {pack.program: pack.jobs[0] for pack in packs}.items():
        yield from program.compilations(job)
    for prober, job in {pack.prober: job for pack in packs for job in pack.jobs if job.reported}.items():
        if prober:
            yield functools.partial(prober.compile, job)
