"""Starting the study, watching it, and comparing it with one that was left alone."""

import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actbench import cli
from actbench.store import StudyFolder

ALWAYS_SAVE = ("--set", "train.checkpoint_seconds=0")
HELD_STEP = 2000
PATIENCE = 600


class Chunk(NamedTuple):
    """A line of the witness's journal."""

    pid: int
    run: str
    step: int


class Command:
    """`actbench run --test`, in a fork of this process, which spares it the imports."""

    def __init__(self, config: Path, out: Path, *options: str) -> None:
        descriptor, name = tempfile.mkstemp(dir=config.parent)
        self._log = Path(name)

        def main() -> None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(descriptor, 2)
            sys.argv = ["actbench", "run", str(config), "--out", str(out), "--test", *options]
            cli.main()

        self.process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        self.process.start()
        os.close(descriptor)

    def said(self, phrase: str) -> bool:
        return phrase in self._log.read_text()

    def reaches(self, condition: Callable[[], Any], every: float = 0.2) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            is_alive = self.process.is_alive()
            if condition():
                return
            assert is_alive, f"it ended:\n{self._log.read_text()}"
            assert time.monotonic() < deadline, f"it hangs:\n{self._log.read_text()}"
            time.sleep(every)

    def send(self, number: int) -> None:
        os.kill(self.process.pid, number)

    def ends(self, code: int, *phrases: str) -> None:
        self.process.join(PATIENCE)
        text = self._log.read_text()
        assert self.process.exitcode == code, f"exit code {self.process.exitcode}, not {code}:\n{text}"
        assert "Traceback" not in text, text
        assert all(phrase in text for phrase in phrases), text


class Subject:
    """A fresh copy of the study, and the results that it must end with."""

    def __init__(self, parent: Path, expected: dict[str, Any]) -> None:
        self.root, self.expected = Path(tempfile.mkdtemp(dir=parent)), expected
        self.out, self.hold = self.root / "out", self.root / "hold"
        shutil.copytree(Path(__file__).with_name("study"), self.root, dirs_exist_ok=True)
        rng, labels = np.random.default_rng(0), np.arange(200) % 3
        np.savez(self.root / "data.npz", x=rng.normal(size=(3, 6))[labels] + rng.normal(size=(200, 6)), y=labels)
        (self.root / "journal").touch()

    def start(self, *options: str) -> Command:
        return Command(self.root / "study.py", self.out, *options)

    def held(self, *options: str, runs: int = 1) -> Command:
        """A command that waits in the middle of this many runs, until `hold` is deleted."""
        self.hold.touch()
        before = len(self.waited())
        command = self.start(*options)
        command.reaches(lambda: len(self.waited()) >= before + runs)
        return command

    def journal(self) -> list[Chunk]:
        lines = map(str.split, (self.root / "journal").read_text().splitlines())
        return [Chunk(int(pid), run, int(step)) for pid, run, step in lines]

    def waited(self) -> list[Chunk]:
        return [chunk for chunk in self.journal() if chunk.step == HELD_STEP]

    def saved(self) -> dict[str, int]:
        """Each run's latest checkpoint."""
        folder = StudyFolder(self.out)
        steps = {run: [int(name.rpartition("/")[2]) for name in folder.saved_steps([run])] for run in self.expected}
        return {run: max(found) for run, found in steps.items() if found}

    def finished(self) -> set[str]:
        folder = StudyFolder(self.out)
        return {
            run
            for run, result in self.expected.items()
            if (record := folder.run(run)) and record.status == "done"
            if folder.has_weights(run) or not result["weights"]
        }

    def recovers(self, *phrases: str, options: tuple[str, ...] = (), saved: dict[str, int] | None = None) -> None:
        """The same command ends with the same bits, and repeats no finished run and no saved step."""
        self.hold.unlink(missing_ok=True)
        saved, finished, before = self.saved() if saved is None else saved, self.finished(), len(self.journal())
        self.start(*options).ends(0, *phrases)
        repeated = [c for c in self.journal()[before:] if c.run in finished or c.step <= saved.get(c.run, 0)]
        assert not repeated, f"saved work was done again: {repeated}"
        self.is_whole()

    def is_whole(self) -> None:
        assert results(self.out) == self.expected, "the results differ"
        assert not [*self.out.glob("checkpoints"), *self.out.rglob("*.partial")], "litter is left"

    def trained_nothing_twice(self) -> None:
        chunks = [(chunk.run, chunk.step) for chunk in self.journal()]
        assert len(chunks) == len(set(chunks)), f"steps were trained twice: {sorted(chunks)}"


def results(out: Path) -> dict[str, dict[str, Any]]:
    """By run ID: the whole record, the weights' bytes and the test scores."""
    folder = StudyFolder(out)
    study = folder.read()
    arms = {trial.key: arm for arm in study.manifest.arms for trial in (arm.swap, *arm.trials)}
    return {
        run: {
            "activation": arms[run.partition("-")[0]].activation,
            "record": record,
            "weights": folder.has_weights(run) and {name: w.tobytes() for name, w in folder.weights(run).items()},
            "test": study.tests.get((study.manifest.data.test_fingerprint, run)),
            "looks": len(study.looks),
        }
        for run, record in study.runs.items()
    }


def require_isolation(slurm: bool = False) -> None:
    allowed = ["slurm"] if slurm else ["slurm", "network"]
    if os.environ.get("ACTBENCH_ISOLATED") not in allowed or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"Run this fault under scripts/isolated{' --slurm' * slurm}.")
