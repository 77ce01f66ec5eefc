"""Sends runs to MLflow. The store says what it holds, so nothing about it is noted in the study folder."""

import contextlib
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from actbench.records import digest
from actbench.store import StudyFolder
from actbench.tracking.runs import TrackedRun
from actbench.tracking.tracker import Tracker

_STUDY, _RUN, _VERSION = "actbench.study", "actbench.run", "actbench.version"
_STATUSES = {"running": "RUNNING", "stopped": "KILLED", "done": "FINISHED", "diverged": "FINISHED", "crashed": "FAILED"}
_LONGEST_KEY, _LONGEST_PARAM, _LONGEST_TAG = 250, 6000, 8000


class Mlflow(Tracker):
    def __init__(self, folder: StudyFolder) -> None:
        super().__init__(folder)
        self._uri = mlflow.get_tracking_uri()
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or self.study_name
        self._runs: dict[str, Run] = {}
        """Each run as the store held it when it was last read, by its ID in the study."""
        self._steps: dict[str, dict[str, set[int]]] = {}
        """The steps that each curve has in the store, for the runs in progress that this process has sent."""

    @property
    def place(self) -> str:
        uri = re.sub(r"(?<=://)[^/]*@", "", self._uri)
        return f"in the experiment {self._experiment_id or self._experiment_name} at {uri}"

    def connect(self) -> dict[str, str]:
        _make_database(self._uri)
        self._client, self._study_id = mlflow.MlflowClient(self._uri), self.study_id()
        if not self._experiment_id:
            found = self._client.get_experiment_by_name(self._experiment_name)
            self._experiment_id = (
                found.experiment_id if found else self._client.create_experiment(self._experiment_name)
            )
        self._runs, self._steps = {run.data.tags.get(_RUN, ""): run for run in self._stored_runs()}, {}
        return {run_id: run.data.tags.get(_VERSION, "") for run_id, run in self._runs.items()}

    def _stored_runs(self) -> Iterator[Run]:
        page, own = None, f"tags.`{_STUDY}` = '{self._study_id}'"
        while page is None or page.token:
            page = self._client.search_runs([self._experiment_id], own, ViewType.ALL, page_token=page and page.token)
            yield from page

    def send(self, run: TrackedRun) -> None:
        client, stored = self._client, self._stored(run)
        if stored.info.lifecycle_stage == "deleted":
            return  # The user wants it gone.
        own, data = stored.info.run_id, stored.data
        held = self._steps.pop(run.id, None) or {
            key: {point.step for point in client.get_metric_history(own, key)}
            for key in map(_key, run.series)
            if key in data.metrics
        }
        keys = {name: _key(name) for name in run.series}
        metrics = [
            Metric(keys[name], value, _milliseconds(moment), step)
            for step, moment, values in run.points()
            for name, value in values.items()
            if step not in held.get(keys[name], ())
        ]
        # Of several values at one step, MLflow shows the latest. A look at other test data adds such a one.
        last, now = max(run.steps, default=0), _milliseconds(time.time())
        scores = {_key(name): score for name, score in run.scores.items()}
        metrics += [Metric(key, score, now, last) for key, score in scores.items() if data.metrics.get(key) != score]
        # A parameter cannot change, so the labels are also tags, and the stage is only a tag.
        settings = {_key(key): str(value) for key, value in {**run.labels, **run.settings}.items() if key != "stage"}
        params = [Param(key, value[:_LONGEST_PARAM]) for key, value in settings.items() if key not in data.params]
        tags = {**run.labels, **run.findings, "state": run.state, "mlflow.runName": run.name}
        tags |= {"mlflow.note.content": _shortened(run.text)} if run.text else {}
        changed = [RunTag(_key(key), value) for key, value in tags.items() if data.tags.get(_key(key)) != value]
        client.log_batch(own, metrics, params, changed, synchronous=True)
        if run.state == "running":
            self._steps[run.id] = {key: {*held.get(key, ()), *run.steps} for key in keys.values()}
            if stored.info.status != "RUNNING":
                client.update_run(own, "RUNNING")
        else:
            client.set_terminated(own, _STATUSES[run.state], _milliseconds(run.ended))
        client.set_tag(own, _VERSION, run.version, synchronous=True)  # This is last, since it vouches for the rest.

    def _stored(self, run: TrackedRun) -> Run:
        """Return the run as the store has it now. A new one is made with the tags that find it again."""
        if known := self._runs.get(run.id):
            return self._client.get_run(known.info.run_id)
        tags = {_STUDY: self._study_id, _RUN: run.id}
        self._runs[run.id] = self._client.create_run(self._experiment_id, _milliseconds(run.began), tags, run.name)
        return self._runs[run.id]


def _make_database(uri: str) -> None:
    """Make a new SQLite store under another name first. MLflow cannot open one that it was killed while making."""
    path = Path(uri.removeprefix("sqlite:///"))
    if uri.startswith("sqlite:///") and not re.search("[?%:]", path.name + path.parent.name) and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
            mlflow.MlflowClient(f"sqlite:///{Path(scratch, path.name)}")
            with contextlib.suppress(OSError):  # Another study was quicker, or the file system has no links.
                os.link(Path(scratch, path.name), path)


def _key(name: str) -> str:
    """Return a name that MLflow accepts. One that has to change gets a digest, so that different names stay apart."""
    key = re.sub(r"[^\w/. -]+", "_", name)
    key = key if posixpath.normpath(key) == key else key.replace("/", "_")
    return key if key == name and len(key) <= _LONGEST_KEY else f"{key[: _LONGEST_KEY - 7]} {digest(name)[:6]}"


def _shortened(text: str) -> str:
    """Cut text to the length of a tag, at the end of a paragraph, so that no finding loses its qualifications."""
    rest = "\n\nThe rest is in the study's report."
    return text if len(text) <= _LONGEST_TAG else text[: _LONGEST_TAG - len(rest)].rpartition("\n\n")[0] + rest


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
