"""The Slurm engine, which submits tasks as job arrays through submitit.

Jobs outlive their driver, and the next driver finds them by name. Nothing is read back from submitit's pickles: a job
writes how it ended as JSON, and its state comes from squeue.
"""

import contextlib
import datetime
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from actbench.config.cluster import ClusterSettings, sbatch_gpus
from actbench.environ import variables
from actbench.errors import ActbenchError, InputError
from actbench.executors.worker import ClusterTask, Ending, Engine, perform
from actbench.records import digest
from actbench.store import StudyFolder, write_bytes
from actbench.study.progress import Progress

_LARGEST_ARRAY = 1000
"""Slurm's default limit on the size of a job array."""
_SECONDS_BETWEEN_POLLS = (1, 30)
_SECONDS_WITHOUT_SQUEUE = 600
_SECONDS_TO_SAVE = 120
_ENDED = frozenset(
    ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
)


class SlurmEngine(Engine):
    name = "Slurm"

    def __init__(self, settings: ClusterSettings, folder: StudyFolder, progress: Progress) -> None:
        path = str(folder.path.resolve())
        if missing := [command for command in ("sbatch", "srun", "squeue") if not shutil.which(command)]:
            raise InputError(
                f"the slurm executor needs {missing[0]}, which is not on the PATH. Run it on a login node."
            )
        if not path.isprintable() or {"%", "\\"} & set(path):
            raise InputError(
                f"Slurm cannot name its logs in {path!r}. Choose an --out without %, backslashes and line breaks."
            )
        self._settings = settings
        self._logs = folder.jobs
        self._progress = progress
        self._job_name = f"actbench-{digest(path)}"
        self._states: dict[str, str] = {}
        self._is_connected = False

    def connect(self) -> None:
        if not self._is_connected:
            if complaint := self._poll():
                raise InputError(f"Slurm does not answer: {complaint}")
            self._is_connected = True

    def is_busy(self) -> bool:
        self._poll_patiently()
        return not _ENDED.issuperset(self._states.values())

    def wait(self, tick: Callable[[], None]) -> None:
        shortest, longest = _SECONDS_BETWEEN_POLLS
        start = time.monotonic()
        try:
            while self.is_busy():
                self.turns.sleep(min(longest, shortest + (time.monotonic() - start) / 20))
                tick()
        except BaseException:
            self._progress.warn(f"The Slurm jobs go on. To stop them: scancel --name={self._job_name}")
            raise

    def run(
        self, tasks: deque[ClusterTask], tick: Callable[[], None]
    ) -> Generator[tuple[ClusterTask, Ending], None, None]:
        """Submit one job array at a time, because Slurm's limit on concurrent jobs applies only within an array."""
        while tasks:
            batch = [tasks.popleft() for _ in range(min(len(tasks), _LARGEST_ARRAY))]
            self._logs.mkdir(exist_ok=True)
            # The folder is new, so a job can load no pickle but the one that is written for it now.
            logs = Path(tempfile.mkdtemp(prefix=f"{datetime.datetime.now():%Y%m%d-%H%M%S}-", dir=self._logs))
            shutil.copymode(self._logs, logs)
            attempts = [Attempt(task, logs / f"ending-{index}.json") for index, task in enumerate(batch)]
            jobs = self._submit(attempts, logs)
            self.wait(tick)
            for attempt, job in zip(attempts, jobs, strict=True):
                yield attempt.task, attempt.ending() or self._ending_from_state(job)

    def _submit(self, attempts: list["Attempt"], logs: Path) -> list[Any]:
        settings = self._settings
        executor = submitit.SlurmExecutor(logs, max_num_timeout=2**31)  # `Attempt` limits the requeues.
        executor.update_parameters(
            job_name=self._job_name,
            partition=settings.partition,
            time=settings.minutes,
            signal_delay_s=min(_SECONDS_TO_SAVE, settings.minutes * 60 // 4),
            ntasks_per_node=1,
            cpus_per_task=settings.cpus,
            srun_args=[f"--cpus-per-task={settings.cpus}"],  # Some versions of srun do not inherit it.
            gpus_per_node=settings.gpus if settings.gpus and not sbatch_gpus(settings) else None,
            mem=f"{max(1, round(settings.memory_gb * 1024))}M" if settings.memory_gb else None,
            array_parallelism=settings.workers,
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={k: v for k, v in ({"requeue": True} | settings.sbatch).items() if v is not False},
        )
        # If the driver is itself a Slurm job, the new jobs must not inherit its allocation's variables.
        inherited = [name for name in os.environ if re.match("SLURMD?_(?!CONF|JWT)", name)]
        try:
            with variables(dict.fromkeys(["SBATCH_JOB_NAME", *(inherited if "SLURM_JOB_ID" in inherited else [])])):
                return executor.submit_array(attempts)
        except (FailedJobError, FailedSubmissionError) as error:
            raise ActbenchError(
                f"Slurm refused the jobs ({_last_line(str(error))}). Correct the cluster keys, and run again."
            ) from None

    def _ending_from_state(self, job: Any) -> Ending:
        state = self._states.get(job.job_id, "gone")
        return Ending(cause=f"its Slurm job {job.job_id} ended as {state}, and its log is {job.paths.stdout}")

    def _poll(self) -> str | None:
        """Update the states of this folder's jobs from squeue, and return its error message if it fails."""
        options = ["--noheader", "--array", "--all", "--states=all", f"--name={self._job_name}", "--format=%i %T"]
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        answer = subprocess.run(["squeue", *options], capture_output=True, text=True, env=unfiltered)
        if answer.returncode:
            return _last_line(answer.stderr) or f"squeue exited with {answer.returncode}"
        ended = {job: state for job, state in self._states.items() if state in _ENDED}
        self._states = ended | {row[0]: row[1] for row in map(str.split, answer.stdout.splitlines()) if len(row) == 2}
        return None

    def _poll_patiently(self) -> None:
        """Poll squeue, retrying for a while if it fails, so that an outage is not mistaken for an empty queue."""
        start = time.monotonic()
        while complaint := self._poll():
            if time.monotonic() - start > _SECONDS_WITHOUT_SQUEUE:
                raise ActbenchError(f"Slurm does not answer: {complaint}. The same command continues when it does.")
            time.sleep(_SECONDS_BETWEEN_POLLS[0] + (time.monotonic() - start) / 10)


class _Signalled(BaseException):
    """Slurm is about to end the job."""


class Attempt(submitit.helpers.Checkpointable):
    """The callable that a Slurm job runs.

    When Slurm warns of the time limit, it saves checkpoints, and requeues itself if it has made progress.
    """

    def __init__(self, task: ClusterTask, ending_file: Path) -> None:
        self.task = task
        self._ending_file = ending_file

    def __call__(self) -> None:
        signals = (signal.SIGTERM, signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"])
        # Replace submitit's handler, which requeues at once and would leave the runs too little time to save.
        requeue, before = signal.getsignal(signals[1]), self.task.milestones()

        def handle_with(handler: Any) -> None:
            for number in signals:
                signal.signal(number, handler)

        def stop(number: int, frame: object) -> None:
            handle_with(lambda *_: None)
            raise _Signalled(number)

        self._ending_file.unlink(missing_ok=True)
        try:
            handle_with(stop)
            ending = perform(self.task)
            handle_with(lambda *_: None)
        except _Signalled as signalled:
            (number,) = signalled.args
            is_cancelled = number == signal.SIGTERM
            cause = "was cancelled or preempted" if is_cancelled else "reached its time limit, cluster.minutes"
            self._leave(Ending(cause=f"its Slurm job {cause}"))
            if not is_cancelled and callable(requeue) and self.task.milestones() - before:
                requeue(number, None)
            raise SystemExit(1) from None
        self._leave(ending)
        if ending.cause:
            raise SystemExit(f"error: {ending.cause}")

    def ending(self) -> Ending | None:
        try:
            return Ending.model_validate_json(self._ending_file.read_bytes())
        except (OSError, ValueError):
            return None

    def _leave(self, ending: Ending) -> None:
        with contextlib.suppress(OSError):
            write_bytes(self._ending_file, ending.model_dump_json().encode())


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
