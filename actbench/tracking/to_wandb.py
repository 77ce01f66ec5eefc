"""Sends runs to Weights & Biases, online or offline."""

import os
import re
import shutil
from pathlib import Path

import wandb

from actbench.errors import InputError, brief
from actbench.records import digest
from actbench.store import StudyFolder
from actbench.tracking.runs import Setting, TrackedRun
from actbench.tracking.tracker import Tracker

_OF_ONE_RUN = re.compile(r"WANDB_(SERVICE|RUN_ID|NAME|RESUME.*|FORK_FROM|SWEEP_.*|LAUNCH.*)")
"""The variables that would tie every run to one of the user's own, such as a notebook's or a sweep's."""
_SETTINGS = {
    # By default the client also uploads the code, the git state, the console, the packages and the host's details.
    "save_code": False,
    "disable_git": True,
    "console": "off",
    "x_save_requirements": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_disable_viewer": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "host": "",
    "program": "actbench",
    "silent": True,
    "reinit": "create_new",
    "finish_timeout": 120,
    "finish_timeout_raises": True,
}
_LONGEST_NAME = 128


class Wandb(Tracker):
    """A run's ID in W&B follows from the study's and its own, and the server says from which step it continues.

    Asking about a run costs as much as sending it, so the study folder lists the finished runs that have been sent.
    """

    at_once = 4

    def __init__(self, folder: StudyFolder) -> None:
        super().__init__(folder)
        for name in filter(_OF_ONE_RUN.fullmatch, list(os.environ)):
            del os.environ[name]
        try:
            self._user = user = wandb.setup(wandb.Settings(**_SETTINGS)).settings
            self._is_online = user.mode not in ("offline", "dryrun", "disabled")
            lacks = "you are not logged in" * (self._is_online and not wandb.login(verify=False, prompt=False))
        except wandb.errors.AuthenticationError as error:
            lacks = f"its key cannot be used ({brief(error)})"
        if lacks:
            raise InputError(
                f"track.to names wandb, but {lacks}. Run `wandb login`, or set WANDB_MODE=offline and upload the runs "
                "later with `wandb sync`."
            )
        self._project, self._group = user.project or "actbench", user.run_group or self.study_name[:_LONGEST_NAME]
        self._root = Path(os.environ.get("WANDB_DIR") or folder.path)
        self._open: dict[str, wandb.Run] = {}

    @property
    def place(self) -> str:
        if self._is_online:
            return f"in the group {self._group} of the project {self._project}"
        return (
            "nowhere, since it is disabled" if self._user.mode == "disabled" else f"offline, in {self._root / 'wandb'}"
        )

    def connect(self) -> dict[str, str]:
        user, self._study_id = self._user, self.study_id()
        destination = digest([self._study_id, user.mode, user.base_url, user.entity, self._project, self._group])
        self._sent = self.notes / f"wandb-{destination}.txt"
        lines = self._sent.read_text(errors="replace").splitlines() if self._sent.exists() else []
        return dict(line.partition(" ")[::2] for line in lines)

    def send(self, run: TrackedRun) -> None:
        config = {**run.labels, **run.settings, "study": self._study_id}
        tags = [
            *(self._user.run_tags or ()),
            *run.labels["stage"].split("+"),
            *["diverged"] * (run.state == "diverged"),
        ]
        if remote := self._open.get(run.id):
            remote.config.update(config, allow_val_change=True)
            remote.tags = tags
        else:
            self._note(run.id, "")  # The version that was noted is gone, even if this one never arrives.
            remote = self._open[run.id] = self._start(run, config, tags)
        first = remote.step
        for step, time, values in run.points():
            if step >= first:
                # The client overwrites `_runtime` with its own clock, which tells only when the point was sent.
                remote.log({**values, "_timestamp": time, "seconds": time - run.began}, step=step, commit=True)
        remote.summary.update({**run.scores, **run.findings, "state": run.state})
        log = Path(remote.settings.log_internal)
        if run.state != "running" or _refusal(log):
            self._open.pop(run.id).finish(exit_code=int(run.state not in ("done", "diverged")))
            if refusal := _refusal(log):
                raise ConnectionError(refusal)
            self._note(run.id, run.version)

    def close(self) -> None:
        wandb.teardown(exit_code=1)  # A run that is still open is unfinished.

    def _start(self, run: TrackedRun, config: dict[str, Setting], tags: list[str]) -> wandb.Run:
        own = f"{self._study_id}-{run.id}"
        remote = wandb.init(
            id=own,
            resume="allow" if self._is_online else None,
            dir=self._root,
            project=self._project,
            group=self._group,
            job_type=self._user.run_job_type or run.labels["stage"],
            name=run.name[:_LONGEST_NAME],
            notes=run.text or None,
            tags=tags,
            config=config,
            # The stop button in W&B would otherwise interrupt the follower, and end the tracking of all other runs.
            settings=wandb.Settings(stop_fn=lambda: None),
        )
        if self._user.mode in ("offline", "dryrun"):
            # Offline, the client knows nothing of a run's earlier folders. The new one gets all steps in their place.
            folder = Path(remote.dir).parent
            for earlier in folder.parent.iterdir():
                if earlier != folder and re.fullmatch(rf"offline-run-\w+-{own}(-\d+)?", earlier.name):
                    shutil.rmtree(earlier)
        return remote

    def _note(self, run_id: str, version: str) -> None:
        with self._sent.open("a") as stream:
            stream.write(f"\n{run_id} {version}")  # A line that a kill has cut short spoils no other.


def _refusal(log: Path) -> str | None:
    """Return why the client has given up uploading a run, if it has. It says so in its log, and raises nothing."""
    found = re.search(r'filestream: fatal error: ([^"\\]*)', log.read_text(errors="replace") if log.exists() else "")
    return found and f"the server refused a run ({found[1]})"
