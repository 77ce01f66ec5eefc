"""The process that sends one tracker what it lacks of a study: `python -m actbench.tracking.follower NAME DIR`.

It reads one request in each line of its input, works for about a second, and writes an `Answer`. Between requests it
does nothing, so its driver decides when it may use the processor. When its input closes, as it does however the driver
ends, it marks the runs in progress as stopped and exits, whatever the client is doing.
"""

import collections
import concurrent.futures
import os
import pkgutil
import queue
import sys
import threading
import time
from typing import TYPE_CHECKING, Literal, TextIO

import filelock

from actbench.errors import InputError, brief
from actbench.records import Record
from actbench.store import StudyFolder
from actbench.tracking.tracker import KINDS, Tracker

if TYPE_CHECKING:
    from actbench.tracking.runs import TrackedRun

Request = Literal["follow", "finish", "stop"]
"""`follow` is asked while the study runs. The others mark unfinished runs as stopped; `finish` adds the findings."""
SECONDS_TO_STOP = 3.0
_SECONDS_OF_WORK, _LEAST_REST, _MOST_REST = 1.0, 2.0, 30.0
_PROCESSOR_SHARE = 0.03
"""The share of one core that reading the folder again and again may take, unless the rests would grow too long."""
_FAILURES_IN_A_ROW = 3
"""After this many, the tracker is taken to be down, and the other runs wait for the next pass."""
_DEFAULT_VARIABLES = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DOCKER": "",  # W&B would ask Kubernetes for the image's name.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # A repeated request could make a run twice. The follower retries.
}


class Answer(Record):
    left: int = 0
    """The number of runs that this pass over the study has still to send."""
    rest: float = _LEAST_REST
    """The seconds that the driver should let pass before it asks again."""
    error: str | None = None
    """The latest failure in this pass."""
    place: str | None = None
    refusal: str | None = None
    """The first answer, which comes unasked, has the tracker's `place`, the message of an InputError, or an error."""


class Follower:
    """Goes over the study in passes. Each reads the folder once, and sends the runs that have changed."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._lock = filelock.FileLock(tracker.notes / f".{name}.lock")
        self._pool = concurrent.futures.ThreadPoolExecutor(tracker.at_once)
        self._held: dict[str, str] | None = None
        self._due: collections.deque[TrackedRun] = collections.deque()
        self._failed: set[str] = set()
        self._error: str | None = None
        self._request: Request | None = None
        self._failures, self._rest, self._read_at = 0, _LEAST_REST, 0.0

    def answer(self, request: Request) -> Answer:
        # A long pass begins again now and then, so that the runs in progress do not wait for its end.
        is_stale = request == "follow" and time.monotonic() > self._read_at + _MOST_REST
        if request != self._request or is_stale or not self._due:
            self._request = request
            self._due.clear()
            try:
                self._begin_pass(request)
            except Exception as error:
                self._error = brief(error)
        deadline = time.monotonic() + _SECONDS_OF_WORK
        while self._due and time.monotonic() < deadline:
            self._send([self._due.popleft() for _ in range(min(len(self._due), self._tracker.at_once))])
        rest = 0 if self._due else _MOST_REST if self._error else self._rest
        return Answer(left=len(self._due), rest=rest, error=self._error)

    def _begin_pass(self, request: Request) -> None:
        from actbench.tracking.runs import TrackedStudy

        folder = self._tracker.folder
        if not folder.exists() or self._name not in folder.manifest().settings.track.to:
            return  # The command has not yet written its plan.
        if self._held is None or self._error:
            self._lock.acquire()  # The follower of a killed command may still be stopping.
            self._held = self._tracker.connect()
        self._error, self._failures, began = None, 0, time.process_time()
        study = TrackedStudy(folder)
        runs = [*study.runs("running" if request == "follow" else "stopped")]
        runs += [study.findings()] if request == "finish" else []
        due = [run for run in runs if self._held.get(run.id) != run.version]
        self._due.extend(sorted(due, key=lambda run: (run.id in self._failed, run.state not in ("running", "stopped"))))
        if self._read_at:  # The first reading also imports libraries, and so says nothing of the next.
            self._rest = min(max((time.process_time() - began) / _PROCESSOR_SHARE, _LEAST_REST), _MOST_REST)
        self._read_at = time.monotonic()

    def _send(self, runs: "list[TrackedRun]") -> None:
        assert self._held is not None
        for run, sending in [(run, self._pool.submit(self._tracker.send, run)) for run in runs]:
            if error := sending.exception():
                self._failed.add(run.id)
                self._error, self._failures = brief(error), self._failures + 1
            else:
                self._held[run.id], self._failures = run.version, 0
        if self._failures >= _FAILURES_IN_A_ROW:
            self._due.clear()


def serve(name: str, path: str, requests: "queue.Queue[Request]", answers: TextIO) -> None:
    def tell(answer: Answer) -> None:
        print(answer.model_dump_json(), file=answers, flush=True)

    try:
        tracker = pkgutil.resolve_name(KINDS[name].tracker)(StudyFolder(path))
    except Exception as error:
        return tell(Answer(refusal=str(error)) if isinstance(error, InputError) else Answer(error=brief(error)))
    follower, last = Follower(name, tracker), None
    tell(Answer(place=tracker.place))
    try:
        while (request := requests.get()) != "stop":
            last = request
            tell(follower.answer(request))
    finally:
        while last == "follow" and follower.answer("stop").left:
            pass
        tracker.close()


def main(name: str, path: str) -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # Clients print.
    for variable, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(variable, value)
    requests: queue.Queue[Request] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put("finish" if line.strip() == "finish" else "follow")
        requests.put("stop")
        time.sleep(SECONDS_TO_STOP)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        serve(name, path, requests, answers)
    finally:
        os._exit(0)  # Python would first wait for the client's threads.


if __name__ == "__main__":
    main(*sys.argv[1:])
