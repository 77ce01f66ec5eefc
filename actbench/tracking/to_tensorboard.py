"""TensorBoard's event files, which `track.to` extends as a study runs and `actbench tensorboard` writes at once."""

import struct
from collections.abc import Iterator

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams, text

from actbench.report.export import Export, File
from actbench.store import StudyFolder
from actbench.store.written import extend_own
from actbench.tracking.runs import TrackedRun, TrackedStudy
from actbench.tracking.tracker import Tracker

_COMMAND, _NAME = "tensorboard", "events.out.tfevents.{}.actbench"


class TensorBoard(Tracker):
    """The files are their own record of what has been sent: each gets the bytes that it lacks."""

    @property
    def place(self) -> str:
        return f"in {self.folder.path / _COMMAND}"

    def connect(self) -> dict[str, str]:
        return {}

    def send(self, run: TrackedRun) -> None:
        root = self.folder.path / _COMMAND
        for name, content in _files(run):
            extend_own(root, _COMMAND, name, content)
            for earlier in set((root / name).parent.glob(_NAME.format("*"))) - {root / name}:
                earlier.unlink()


def export(folder: StudyFolder, keep_names: bool = False) -> Export:
    """Return all event files of a study, as it stands. `keep_names` is that of `Redactor`."""
    study = TrackedStudy(folder, keep_names)
    runs = [*study.runs("running"), study.findings()]
    return Export(_COMMAND, (file for run in runs for file in _files(run)), study.redactor)


def _files(run: TrackedRun) -> Iterator[File]:
    """Yield the run's file under each of its paths, which stand in for the tags that TensorBoard lacks.

    A TensorBoard that is running reads only what is appended to a file, or a file whose name sorts later. So a run's
    events only grow, and the name has a time, by which new findings follow the old ones.
    """
    if run.steps or run.scores or run.text:
        content = b"".join(_framed(event.SerializeToString(deterministic=True)) for event in _events(run))
        name = _NAME.format(f"{run.began:.6f}")
        yield from ((f"{path}/{name}", content) for path in run.paths)


def _events(run: TrackedRun) -> Iterator[Event]:
    def scalars(step: int, time: float, values: dict[str, float]) -> Event:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        return Event(step=step, wall_time=time, summary=summary)

    yield Event(wall_time=run.began, file_version="brain.Event:2")
    if run.text:
        settings = "".join(f"    {key} = {value}\n" for key, value in run.settings.items())
        yield Event(wall_time=run.began, summary=text("findings", run.text))
        yield Event(wall_time=run.began, summary=text("settings", settings))
        return
    names = {key: name for key, name in run.labels.items() if key != "stage"}
    yield Event(wall_time=run.began, summary=_session_start(names | dict(run.settings)))
    yield from (scalars(*point) for point in run.points())
    yield from (scalars(max(run.steps, default=0), run.ended, {tag: score}) for tag, score in run.scores.items())


def _session_start(settings: dict[str, object]) -> object:
    """Return the summary from which TensorBoard's HParams table takes a run's settings, with its bytes in one order."""
    _, summary, _ = hparams(settings, {})
    data = summary.value[0].metadata.plugin_data
    data.content = HParamsPluginData.FromString(data.content).SerializeToString(deterministic=True)
    return summary


def _framed(event: bytes) -> bytes:
    """Return a record of an event file: the length and the event, each followed by its checksum."""
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))
