"""Training a list of runs on this machine, and writing their records."""

import concurrent.futures
import itertools
import math
import threading
from collections.abc import Iterable, Iterator

from actbench.analysis.selection import StageRun
from actbench.errors import brief
from actbench.records import Manifest, RunRecord
from actbench.store import CannotWrite, StudyFolder
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.training import device, packing
from actbench.training.checkpoints import Checkpoints
from actbench.training.loop import Pack, TrainedRun, train
from actbench.training.probes import Prober
from actbench.training.program import Program
from actbench.training.workload import Job, Workload


def jobs_of(plan: Plan, runs: Iterable[StageRun]) -> Iterator[tuple[Workload, Job]]:
    """The workload and the job of each of these runs of the plan."""
    planned = {id(arm.record): arm for arm in plan.arms}
    return (planned[id(run.arm)].job(run.trial, run.seed, run.stage != "tune") for run in runs)


class LocalExecutor:
    """Trains packs of runs on a pool of threads. It keeps their programs, so a later stage compiles nothing."""

    def __init__(self, folder: StudyFolder, manifest: Manifest, progress: Progress, cores: int | None = None) -> None:
        self._folder = folder
        self._cores = cores
        self._manifest = manifest
        self._progress = progress
        settings = manifest.settings
        # Packing follows from the config and not from what is left to do, so a continued study repeats it.
        self._runs_per_arm = len(settings.seeds) + settings.tune.trial_count * len(settings.tune.seeds)
        self._programs: dict[Workload, tuple[Program, Prober | None]] = {}
        self._stop = threading.Event()
        if warning := device.unused_accelerator():
            progress.warn(warning)

    def run(self, work: Iterable[tuple[Workload, Job]]) -> None:
        """On KeyboardInterrupt, the runs in progress save a checkpoint before it is raised again."""
        groups: dict[Workload, list[Job]] = {}
        for workload, job in work:
            groups.setdefault(workload, []).append(job)
        # Arms take turns, so that several compile at once and a partial study is balanced.
        turns = itertools.zip_longest(*(self._packs(workload, jobs) for workload, jobs in groups.items()))
        packs = [pack for turn in turns for pack in turn if pack]
        threads = packing.workers(list(groups), self._manifest.settings.execution, self._cores)
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        self._stop.clear()
        try:
            left = {pool.submit(self._train, pack) for pack in packs}
            while left:
                # Ray cancels a task with a simulated interrupt, which Python notices only between waits.
                ended, left = concurrent.futures.wait(left, 1, concurrent.futures.FIRST_EXCEPTION)
                for future in ended:
                    future.result()
        except BaseException:
            self._stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _packs(self, workload: Workload, jobs: list[Job]) -> list[Pack]:
        if workload not in self._programs:
            self._prepare(workload, *packing.layout(workload, self._runs_per_arm, self._manifest.settings.execution))
        program, prober = self._programs[workload]
        return [
            Pack(program, jobs[start : start + program.lanes], self._manifest.data.constant_val, prober)
            for start in range(0, len(jobs), program.lanes)
        ]

    def _prepare(self, workload: Workload, stack_size: int | None, devices: int) -> None:
        settings = self._manifest.settings
        single_threaded = packing.is_single_threaded(
            workload, self._runs_per_arm * len(self._manifest.arms), settings.execution
        )
        program = Program(workload, stack_size, devices, settings.execution, single_threaded)
        self._programs[workload] = (program, Prober(program) if settings.probes.enabled else None)

    def _halve(self, program: Program) -> None:
        """Halve the size of this workload's stacks, after one ran out of memory."""
        if self._programs[program.workload][0] is program:
            half = math.ceil(program.lanes / 2)
            self._progress.warn(f"A stack of {program.lanes} runs ran out of memory. Continuing with {half}.")
            self._prepare(program.workload, half, math.gcd(half, program.devices))

    def _train(self, pack: Pack) -> None:
        if self._stop.is_set():
            return
        program, reached = pack.program, 0
        if self._programs[program.workload][0] is not program:
            for smaller in self._packs(program.workload, list(pack.jobs)):
                self._train(smaller)
            return
        checkpoints = Checkpoints(self._folder.checkpoints_of([job.id for job in pack.jobs], program.stack_size))

        def on_step(step: int) -> None:
            nonlocal reached
            self._progress.advance(0, (step - reached) * len(pack.jobs))
            reached = step

        try:
            outcomes = train(pack, checkpoints, self._stop, on_step)
            if outcomes is None:
                return
        except CannotWrite:
            raise
        except Exception as error:
            too_large = program.lanes > 1 and (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error))
            outcomes = [] if too_large else [TrainedRun(_crash(program, job, error), None) for job in pack.jobs]
        if not outcomes:  # Retry outside `except`, whose traceback keeps the stack's arrays alive.
            on_step(0)
            self._halve(program)
            return self._train(pack)
        for outcome in outcomes:
            self._folder.write_run(outcome.record, outcome.weights)
        if outcomes[0].record.status != "crashed":
            checkpoints.delete()
        on_step(program.workload.train.steps)
        self._progress.advance(len(pack.jobs), 0)


def _crash(program: Program, job: Job, error: Exception) -> RunRecord:
    return RunRecord(
        id=job.id,
        status="crashed",
        seed=job.seed,
        learning_rate=job.learning_rate,
        environment=program.environment,
        error=brief(error),
    )
