"""The log of a run's curves with their wall times, `runs/ID/curves.jsonl`, which grows while the run trains.

No result depends on it. `status` and the trackers read it, and a run's record has the final word on its values.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from actbench.records import Curves
from actbench.store.folder import StudyFolder

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class TimedCurves:
    """Consecutive evaluations of a run. Each line of the log is one of these. Times are in seconds since 1970."""

    began: FiniteFloat
    """When the run took its first step, or the first one after it was continued."""
    times: tuple[FiniteFloat | None, ...]
    """When each evaluation was made. It is None for one that is known only from a checkpoint."""
    curves: Curves


_LINE = TypeAdapter(TimedCurves)


class CurveLog:
    """The log of one run. Only the process that trains the run appends to it, and any process may read it.

    It has each step once: a run that goes back to a checkpoint adds nothing until it has passed the last logged step.
    """

    def __init__(self, folder: StudyFolder, run_id: str) -> None:
        self._file = folder.path / "runs" / run_id / "curves.jsonl"
        self._end: tuple[int, int] | None = None
        """The last step and the size in bytes of the log's sound lines, once they have been read."""

    def read(self) -> TimedCurves | None:
        """Return all that has been logged, or None if nothing has."""
        parts = [part for part, _ in self._lines()]
        if not parts:
            return None

        def joined(pieces: Iterator[Sequence[T]]) -> tuple[T, ...]:
            return tuple(value for piece in pieces for value in piece)

        first, each = parts[0].curves, [part.curves for part in parts]
        curves = Curves.model_construct(
            step=joined(one.step for one in each),
            train_loss=joined(one.train_loss for one in each),
            val={name: joined(one.val[name] for one in each) for name in first.val},
            knobs={name: joined(one.knobs[name] for one in each) for name in first.knobs},
        )
        return TimedCurves(parts[0].began, joined(part.times for part in parts), curves)

    def last_step(self) -> int:
        """Return the step of the last logged evaluation, or 0."""
        return self._sound_end()[0]

    def append(self, new: TimedCurves) -> None:
        """Add evaluations that follow `last_step`, in place of any line that a kill has cut short."""
        line, size = _LINE.dump_json(new) + b"\n", self._sound_end()[1]
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as stream:
            if stream.tell() > size:
                stream.truncate(size)
            stream.write(line)
        self._end = new.curves.step[-1], size + len(line)

    def record_time(self) -> float:
        """Return when the run's record was written, or 0 if it has none."""
        return _modified(self._file.with_name("record.json"))

    def is_in_progress(self) -> bool:
        """Whether the run has logged an evaluation since it last ended, as it has after a crash when it is retried."""
        return _modified(self._file) > self.record_time()

    def _sound_end(self) -> tuple[int, int]:
        if self._end is None:
            lines = list(self._lines())
            self._end = lines[-1][0].curves.step[-1] if lines else 0, sum(size for _, size in lines)
        return self._end

    def _lines(self) -> Iterator[tuple[TimedCurves, int]]:
        """Yield each line with its size, up to the first one that is unfinished or damaged."""
        try:
            *lines, _ = self._file.read_bytes().split(b"\n")
        except OSError:
            return
        before = None
        for line in lines:
            try:
                part = _LINE.validate_json(line)
            except ValidationError:
                return
            if not _continues(part, before):
                return
            yield part, len(line) + 1
            before = part.curves


def _continues(part: TimedCurves, before: Curves | None) -> bool:
    """Whether a line has a value of every curve at each of its steps, and goes on from the line before it."""
    found = part.curves
    series = part.times, found.train_loss, *found.val.values(), *found.knobs.values()
    if not found.step or any(len(values) != len(found.step) for values in series):
        return False
    if before is None:
        return True
    is_alike = (found.val.keys(), found.knobs.keys()) == (before.val.keys(), before.knobs.keys())
    return is_alike and found.step[0] > before.step[-1]


def _modified(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0
