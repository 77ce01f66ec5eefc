"""The command's side of tracking: it starts the followers, tells them when to work, and never waits long for one.

A follower rests while step times are measured. When the command ends it waits for up to 10 minutes, or until a tracker
has been silent for 30 seconds. After Ctrl-C or a kill, the clients get 3 seconds to mark the unfinished runs as
stopped.
"""

import contextlib
import importlib.util
import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from actbench import activity
from actbench.analysis.cells import StageRun
from actbench.errors import InputError
from actbench.records import Manifest
from actbench.store import StudyFolder
from actbench.study.progress import Progress
from actbench.tracking.follower import SECONDS_TO_STOP, Answer
from actbench.tracking.tracker import KINDS

if TYPE_CHECKING:
    from actbench.study.plan import Plan
    from actbench.study.stages import Machines

PATIENCE = 30.0
"""The seconds after which a follower that has not answered is taken to hang."""
LONGEST_FINISH = 600.0
"""The most seconds that the end of a command waits for followers that are slow, but do answer."""
_Mode = Literal["pause", "follow", "finish", "close"]


def require_clients(manifest: Manifest) -> None:
    """Refuse a study whose `track.to` names a tracker that is not installed."""
    for name in manifest.settings.track.to:
        # A folder named `wandb` beside the user's script is found as a package, but has no file.
        if not getattr(importlib.util.find_spec(KINDS[name].library), "origin", None):
            raise InputError(
                f"track.to names {name}, which is not installed. Take it out of track.to, or install actbench with "
                f"its {name} extra: pip install 'PATH[{name}]'"
            )


@contextlib.contextmanager
def tracked(machines: "Machines", manifest: Manifest, folder: StudyFolder, progress: Progress) -> Iterator["Machines"]:
    """Yield machines whose work the trackers of `track.to` follow.

    Raises:
        InputError: A tracker's client is not installed, or W&B has no login. Nothing has been written then.
    """
    if not (names := dict.fromkeys(manifest.settings.track.to)):
        yield machines
        return
    require_clients(manifest)
    # A caller that shows no warnings would otherwise never learn that a tracker lacks runs.
    warn = logging.getLogger("actbench").warning if type(progress).warn is Progress.warn else progress.warn
    links: list[Link] = []
    try:
        for name in names:
            try:
                links.append(Link(name, folder, warn))
            except OSError as error:
                warn(f"{KINDS[name].title} gets nothing, because no process could be started for it: {error}")
        for link in links:
            link.wait_for_answer()
            if link.answer.refusal:
                raise InputError(link.answer.refusal)
        if places := [f"{link.title} gets the runs {link.answer.place}." for link in links if link.answer.place]:
            progress.announce(iter(places))
        yield _Followed(machines, links) if links else machines
    finally:
        for link in links:
            link.set("close")
        for link in links:
            link.wait_for_exit()


class Link:
    """A follower process, and the thread that asks it to work for as long as the mode allows."""

    def __init__(self, name: str, folder: StudyFolder, warn: Callable[[str], None]) -> None:
        self.title, self.answer = KINDS[name].title, Answer()
        self._folder, self._warn = folder, warn
        self._mode: _Mode = "pause"
        self._changed = threading.Condition()
        self._asked_at: float | None = time.monotonic()
        self._has_ended = self._has_warned = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "actbench.tracking.follower", name, str(folder.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the command, which then ends its followers.
        )
        threading.Thread(target=self._converse, daemon=True).start()

    def set(self, mode: _Mode) -> None:
        with self._changed:
            self._mode = mode
            if mode == "close" and self._process.stdin:
                self._process.stdin.close()
            self._changed.notify_all()

    def wait_for_answer(self) -> None:
        """Wait until the follower is idle, or hangs."""
        with self._changed:
            while self._asked_at is not None and not self._hangs():
                self._changed.wait(0.2)

    def wait_for_finish(self, deadline: float) -> None:
        """Wait until the follower has sent all, fails or hangs, or until the deadline. Warn unless it has sent all."""
        with self._changed:
            while not (self._has_ended or self._hangs() or time.monotonic() > deadline):
                left = f" ({self.answer.left:,} runs left)" * (self.answer.left > 1)
                with activity.doing(f"sending to {self.title}{left}"):
                    self._changed.wait(0.2)
            late = self._silence if self._hangs() else f"it took over {LONGEST_FINISH / 60:g} minutes"
            if cause := self.answer.error if self._has_ended else late:
                self._warn(
                    f"{self.title} lacks some of the study, because {cause.rstrip('.')}. The folder has it all, and "
                    f"`actbench run {shlex.quote(str(self._folder.path))}` sends the rest."
                )

    def wait_for_exit(self) -> None:
        try:
            self._process.wait(0 if self._hangs() else SECONDS_TO_STOP + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    @property
    def _silence(self) -> str:
        return f"it has not answered for {PATIENCE:g} seconds"

    def _hangs(self) -> bool:
        return (asked_at := self._asked_at) is not None and time.monotonic() - asked_at > PATIENCE

    def _converse(self) -> None:
        """Ask until the study has been sent, or the follower is gone. A last pass that fails is tried once more."""
        try:
            self._listen()
            tries = 2 if self.answer.place else 0
            while tries and (request := self._ask()):
                self._listen()
                if request == "finish" and not self.answer.left:
                    tries = tries - 1 if self.answer.error else 0
        except (OSError, ValueError):
            self.answer = Answer(error="the process that sends to it has ended")
            self._warn_once(self.answer.error)
        with self._changed, self._process.stdout or contextlib.nullcontext():
            self._has_ended, self._asked_at = True, None
            self._changed.notify_all()

    def _ask(self) -> _Mode | None:
        """Make a request once the follower has rested and is not paused, and return it."""
        assert self._process.stdin is not None
        with self._changed:
            self._changed.wait_for(lambda: self._mode in ("finish", "close"), self.answer.rest)
            self._changed.wait_for(lambda: self._mode != "pause")
            if self._mode == "close":
                return None
            self._asked_at = time.monotonic()
            self._process.stdin.write(f"{self._mode}\n".encode())
            return self._mode

    def _listen(self) -> None:
        assert self._process.stdout is not None
        alarm = threading.Timer(PATIENCE, self._warn_once, [self._silence])
        alarm.daemon = True
        alarm.start()
        try:
            answer = Answer.model_validate_json(self._process.stdout.readline())
        finally:
            alarm.cancel()
        self._warn_once(answer.error)
        with self._changed:
            self.answer, self._asked_at = answer, None
            self._changed.notify_all()

    def _warn_once(self, cause: str | None) -> None:
        if cause and self._mode in ("pause", "follow") and not self._has_warned:
            self._has_warned = True
            self._warn(f"{self.title} is falling behind, because {cause.rstrip('.')}. The study goes on.")


class _Followed:
    """Machines that the followers follow while they work."""

    def __init__(self, machines: "Machines", links: Sequence[Link]) -> None:
        self.name, self._machines, self._links = machines.name, machines, links

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._set("follow")
        try:
            with self._machines.working():
                yield
        except Exception:  # Runs that crashed and a refused look leave results too. An interruption does not wait.
            self._finish()
            raise
        self._finish()

    def follow(self, plan: "Plan") -> None:
        self._machines.follow(plan)

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        return self._machines.train(due)

    def time_arms(self) -> None:
        self._undisturbed(self._machines.time_arms)

    def profile(self) -> None:
        self._undisturbed(self._machines.profile)

    def look(self) -> None:
        self._machines.look()

    def _undisturbed(self, measure: Callable[[], None]) -> None:
        """Keep the followers idle while this machine measures step times, which they would bend."""
        from actbench.executors.local import ThisMachine

        if isinstance(self._machines, ThisMachine):
            self._set("pause")
            for link in self._links:
                link.wait_for_answer()
        measure()
        self._set("follow")

    def _finish(self) -> None:
        self._set("finish")
        deadline = time.monotonic() + LONGEST_FINISH
        for link in self._links:
            link.wait_for_finish(deadline)

    def _set(self, mode: _Mode) -> None:
        for link in self._links:
            link.set(mode)
